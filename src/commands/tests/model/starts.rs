//! The clusters that scripts begin with. Each is installed once, and then copied for every script.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use super::folder::Folder;
use super::script::{Edit, Host, Quality, Release, Start};
use crate::backup::archive::Backup;
use crate::commands::restore;
use crate::commands::tests::fixture::{Command, Fixture};
use crate::commands::tests::restores::replace_masters;
use crate::commands::tests::{backups, vips};
use crate::host::simulated::{CRASHES, Machine, twin};
use crate::probe::Facts;

pub struct Cluster {
    pub fixture: Fixture,
    pub backup: Option<Arc<Backup>>,
    /// Copies of hosts' disks.
    pub images: BTreeMap<Host, Machine>,
    /// The only master of another cluster.
    pub stranger: Machine,
}

impl Release {
    /// The artifact, its version, and the marker in its stand-in programs.
    pub fn details(self) -> (&'static str, &'static str, &'static str) {
        match self {
            Self::Containerd => ("containerd", "1.7.30", ""),
            Self::BadContainerd => ("containerd", "1.7.31", CRASHES),
            Self::Etcd => ("etcd", "3.5.33", ""),
            Self::BadEtcd => ("etcd", "3.5.34", CRASHES),
            Self::KubernetesPatch => ("kubernetes", "1.34.4", ""),
            Self::KubernetesMinor => ("kubernetes", "1.35.0", ""),
        }
    }
}

pub fn bare(host: Host) -> Machine {
    let facts = Facts::placeholder(&host.name(), host.address().parse().unwrap());
    Machine::bare(Facts {
        cgroup_v2: true,
        addresses: addresses_at(&host.address()),
        routes: vec![vips::link()],
        ..facts
    })
}

/// Every machine has both families, whether or not its cluster uses them.
pub fn addresses_at(address: &str) -> BTreeSet<IpAddr> {
    let address = address.parse().unwrap();
    [address, twin(address)].into()
}

pub async fn install(start: Start) -> Cluster {
    let mut fixture = match start {
        Start::OneMaster | Start::Grown | Start::StaticPods => Fixture::new(1, 2),
        Start::ThreeMasters => Fixture::new(3, 0),
        Start::Bare => Fixture::new(1, 1),
    };
    if start == Start::ThreeMasters {
        fixture.append("[pools.web]\nhosts = []");
    }
    if start == Start::Grown {
        fixture.set("network", "pods = [\"10.244.0.0/16\", \"fd00:10:244::/56\"]");
    }
    if start == Start::StaticPods {
        fixture.set("cluster", "control_plane = \"static-pods\"");
    }
    for (artifact, version, marker) in Release::ALL.map(Release::details) {
        fixture.publish(artifact, version, marker);
    }
    for host in Host::ALL {
        fixture.world.machines.insert(host.address(), bare(host));
    }
    let mut cluster = Cluster { fixture, backup: None, images: BTreeMap::new(), stranger: stranger().await };
    if start != Start::Bare {
        cluster.fill(start).await;
    }
    cluster
}

async fn stranger() -> Machine {
    let fixture = Fixture::new(1, 0);
    fixture.replace("m1=198.51.100.11", "x1=198.51.100.99");
    fixture.installed().await.world.image_of("x1")
}

impl Cluster {
    async fn fill(&mut self, start: Start) {
        let fixture = &mut self.fixture;
        let edited = Folder::copy_of(&fixture.path(""));
        edited.edit(Edit::Addon(0));
        edited.edit(Edit::Daemon(Quality::Good(0)));
        for name in ["kpush.toml", "shop.yaml", "playbooks/mail.toml"] {
            fixture.write(name, std::fs::read(edited.path(name)).unwrap());
        }
        fixture.converge().await;
        fixture.world.client_writes();
        let installed = Host::ALL.into_iter().filter(|host| edited.lists(*host));
        self.images = installed.map(|host| (host, fixture.world.image_of(&host.name()))).collect();
        if matches!(start, Start::Grown | Start::StaticPods) {
            fixture.run(&Command::Add(vec![Host::M2.entry(), Host::M3.entry()])).await;
        }
        backups::take(fixture, "dist/backup").await.unwrap();
        let backup = Arc::new(backups::open(&fixture.path("dist/backup")).unwrap());

        // The rehearsal takes place in a copy of the world, from which only the spare host is kept.
        let (world, inventory) = (fixture.world.clone(), fixture.inventory());
        replace_masters(fixture, &[("m9", 19)]);
        fixture.world.machines.values_mut().for_each(|machine| machine.on = machine.facts.hostname == "m9");
        fixture.world.etcd.outage = true;
        fixture.run(&Command::Up(Box::new(restore::options(Arc::clone(&backup))))).await;
        let mut spare = fixture.world.image_of("m9");
        spare.facts.routes.push(vips::link());
        fixture.world = world;
        fixture.world.machines.insert(Host::M9.address(), spare);
        fixture.write("kpush.toml", inventory);
        fixture.world.log.clear();
        self.backup = Some(backup);
    }
}

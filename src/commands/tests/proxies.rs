//! kube-proxy's modes, and the CNI plugins that an inventory adds.

use insta::assert_snapshot;

use super::fixture::{Command, Fixture, up};
use crate::artifact::{Locking, Sourcing};
use crate::commands::certs;
use crate::event::Events;
use crate::host::simulated::Simulated;
use crate::pipeline::membership::IfUnreachable;
use crate::pipeline::{self, Options};

const MACVLAN: &str = "/opt/cni/bin/macvlan";

fn with_mode(fixture: Fixture, mode: &str) -> Fixture {
    fixture.append(&format!("[components.kube-proxy.config]\nmode = {mode}"));
    fixture
}

#[tokio::test(start_paused = true)]
async fn a_switch_brings_the_modes_package_and_module_and_drains_nothing() {
    let mut fixture = with_mode(Fixture::new(1, 1).installed().await, "\"nftables\"");
    fixture.converge().await;
    let w1 = fixture.world.host("w1");
    assert!(w1.packages.contains_key("nftables") && w1.modules.contains("nf_tables"));
    let restarts = ["m1: restart kube-proxy.service", "w1: restart kube-proxy.service"];
    let mut done = fixture.did("restart drain cordon");
    done.sort_unstable();
    assert_eq!(done, restarts);

    fixture.replace("\"nftables\"", "\"ipvs\"");
    fixture.converge().await;
    let w1 = fixture.world.host("w1");
    assert!(w1.packages.contains_key("ipset") && w1.modules.contains("ip_vs"));
    fixture.run(&Command::Remove(vec!["w1".to_owned()], IfUnreachable::Refuse)).await;
    assert_eq!(fixture.did("clean"), ["w1: clean kube-proxy's rules"]);
}

#[tokio::test(start_paused = true)]
async fn a_mode_that_cannot_work_is_refused_before_any_change() {
    let mut refusals = Vec::new();
    for (version, mode) in
        [("1.34.3", "\"nftable\""), ("1.34.3", "true"), ("1.30.3", "\"nftables\""), ("1.16.4", "\"nftables\"")]
    {
        refusals.push(with_mode(Fixture::of(version, "containerd", 1, 1), mode).refusal(&up()).await);
    }
    with_mode(Fixture::of("1.30.3", "containerd", 1, 0), "\"nftables\"\nfeatureGates.NFTablesProxyMode = true")
        .project();

    let mut fixture = with_mode(Fixture::new(1, 1).installed().await, "\"nftables\"");
    let conditions = &mut fixture.world.host("w1").conditions;
    (conditions.kernel, conditions.nft) = (Some("5.10.0-33-amd64".to_owned()), Some("0.9.8".to_owned()));
    conditions.unloadable = ["nf_tables".to_owned()].into();
    let conditions = &mut fixture.world.host("m1").conditions;
    (conditions.kernel, conditions.nft) = (Some("5.13.0".to_owned()), Some("1.0.1".to_owned()));
    refusals.push(fixture.refusal(&up()).await);
    assert_snapshot!(refusals.join("\n\n"));
}

#[tokio::test(start_paused = true)]
async fn plugins_come_and_go_and_nothing_restarts() {
    let mut fixture = Fixture::new(1, 1).installed().await;
    fixture.set("network", "cni_plugins = [\"macvlan\", \"tuning\", \"bridge\", \"macvlan\"]");
    // The record does not have them yet, which must not hold up a renewal.
    fixture.plan(&Command::Up(Box::new(certs::renewal(&fixture.project().library)))).await;
    fixture.converge().await;
    assert!(fixture.world.machines.values().all(|host| host.files.contains_key(MACVLAN)));
    let plugins = &fixture.record().components["cni-plugins"];
    assert!(plugins.previous.is_none() && plugins.current.files.values().all(|files| files.contains_key("tuning")));
    assert_eq!(fixture.problems().await, [""; 0]);

    fixture.replace("\"macvlan\", \"tuning\", \"bridge\", \"macvlan\"", "\"tuning\"");
    fixture.converge().await;
    assert_eq!(fixture.did("remove"), [format!("m1: remove {MACVLAN}"), format!("w1: remove {MACVLAN}")]);
    assert_eq!(fixture.did("restart reload drain cordon"), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_plugin_that_is_unknown_absent_or_unpinned_is_refused() {
    let mut fixture = Fixture::new(1, 0).installed().await;
    fixture.set("network", "cni_plugins = [\"macvlna\"]");
    let mut refusals = vec![fixture.refusal(&up()).await];
    fixture.replace("macvlna", "ipvlan");
    refusals.push(fixture.refusal(&up()).await);

    fixture.replace("ipvlan", "macvlan");
    let mut project = fixture.project();
    project.sourcing = Sourcing { bundle: None, locking: Locking::Refuse };
    let fleet = Simulated::connect(&mut fixture.world, &project.inventory);
    let locked = pipeline::prepare(&project, &fleet, &Options::default(), fixture.today, &Events::discard()).await;
    refusals.push(locked.err().expect("the lock has no macvlan").to_string());
    drop(fleet);

    // A rollback installs a build as it was recorded.
    fixture.replace("[\"macvlan\"]", "[]");
    fixture.publish("cni-plugins", "1.9.2", "");
    fixture.run(&Command::Upgrade("cni-plugins", "1.9.2")).await;
    fixture.replace("cni_plugins = []", "cni_plugins = [\"macvlan\"]");
    fixture.converge().await;
    refusals.push(fixture.refusal(&Command::Rollback("cni-plugins")).await);
    assert_snapshot!(refusals.join("\n\n"));
}

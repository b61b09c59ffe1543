//! Renders everything without contacting a host, as for a new cluster of plain amd64 machines.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use time::OffsetDateTime;

use crate::components::versions;
use crate::decide::{self, Overrides};
use crate::error::Result;
use crate::event::Events;
use crate::family::{Family, nth_address};
use crate::inventory::{ByHost, Host, Inventory, Source};
use crate::names::Arch;
use crate::pipeline::{self, artifacts, manifests};
use crate::plan::Scope;
use crate::probe::{Facts, HostState};
use crate::project::Project;
use crate::render::{self, Documents, Form, Inputs, Rendered, manifest};
use crate::state::members;
use crate::state::record::Record;
use crate::state::stored::StoredState;

/// Where stand-in node addresses come from: the ranges that are set aside for benchmarks.
const SPARE_IPV4: IpNet = IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(198, 18, 0, 0)), 15);
const SPARE_IPV6: IpNet = IpNet::new_assert(IpAddr::V6(Ipv6Addr::new(0x2001, 2, 0, 0, 0, 0, 0, 0)), 48);

/// Renders the project for stand-in hosts, and returns the result with the record that it was rendered from.
pub fn rendered(
    project: &Project,
    scope: &Scope,
    documents: &Documents,
    now: OffsetDateTime,
) -> Result<(Rendered, Record)> {
    let Project { inventory, access, library, templates, .. } = project;
    let states = stand_ins(&project.inventory);
    let members = members::identify(inventory, &states, None)?;
    let decided = decide::decide(
        inventory,
        library,
        &members,
        &StoredState::default(),
        (&BTreeMap::new(), &BTreeMap::new()),
        &Overrides::default(),
        now,
    )?;
    let inputs = Inputs {
        inventory,
        access,
        templates,
        documents,
        members: &members,
        record: Some(&decided.record),
        resolved: None,
    };
    let selected = project.select(scope, &members)?;
    Ok((render::render(&inputs, &selected.playbooks, &selected.manifests)?, decided.record))
}

/// The content of each file within the scope, by `HOST/PATH`. Manifests are under `_cluster`, which no host can be named.
pub fn files(
    project: &Project,
    scope: &Scope,
    documents: &Documents,
    now: OffsetDateTime,
) -> Result<BTreeMap<String, Vec<u8>>> {
    let (rendered, _) = rendered(project, scope, documents, now)?;
    let mut files = BTreeMap::new();
    for (host, playbooks) in rendered.hosts {
        for file in playbooks.into_iter().flat_map(|desired| desired.files) {
            let (name, bytes) = match file.form {
                Form::Absent => continue,
                Form::Link => (format!("{host}{}.link", file.path), format!("{}\n", file.content.text).into_bytes()),
                Form::Whole | Form::Block => (format!("{host}{}", file.path), file.content.bytes().into_owned()),
            };
            // Several playbooks may each have a block in one file.
            files.entry(name).or_insert_with(Vec::new).extend(bytes);
        }
    }
    for manifest in rendered.manifests.iter().filter(|manifest| !manifest.objects.is_empty()) {
        let text = Vec::from_iter(manifest.objects.iter().map(manifest::shown)).join("---\n");
        files.insert(format!("_cluster/{}.yaml", manifest.playbook.name), text.into_bytes());
    }
    for chart in rendered.manifests.iter().filter_map(|manifest| manifest.chart.as_ref()) {
        let values = serde_saphyr::to_string(&chart.public_values).unwrap_or_default();
        files.insert(format!("_cluster/{}.values.yaml", chart.release.name), values.into_bytes());
    }
    Ok(files)
}

/// The manifests that need no download. Each of the others gets a warning.
pub async fn documents(project: &Project, events: &Events) -> Result<Documents> {
    let artifact = |name: &str| versions::artifact(&project.inventory, None, name);
    let (local, remote): (Vec<_>, Vec<_>) = manifests::wants(&project.inventory, &project.manifests(), artifact)
        .into_iter()
        .partition(|want| matches!(want.artifact.source, Source::Path(_)));
    remote.iter().for_each(|want| events.warn(format!("{} is left out, as its manifest is a download", want.name)));
    let resolver = artifacts::resolver(project, events).await?;
    let mut documents = manifests::documents(project, &resolver, &manifests::builds(&resolver, &local).await?).await?;
    let arches = BTreeSet::from([Arch::Amd64]);
    documents.extend(pipeline::local::kustomized(project, &resolver, &project.manifests(), &arches).await?);
    Ok(documents)
}

/// A made-up bare state for each host. An unnamed host is named after its address, and one whose node address only a
/// probe could tell gets a spare one.
fn stand_ins(inventory: &Inventory) -> ByHost<Option<HostState>> {
    let families = inventory.network.families().iter();
    let mut addresses = Vec::from_iter(families.map(|family| stand_in_addresses(inventory, family).into_iter()));
    let state = |host: &Host| {
        let port = host.ssh.port.filter(|port| *port != 22).map(|port| format!("-{port}")).unwrap_or_default();
        let name: String = host.address.replace([':', '_'], "-").chars().take(56).collect();
        let own = Vec::from_iter(addresses.iter_mut().filter_map(Iterator::next));
        let mut facts = Facts::placeholder(&format!("{}{port}", name.trim_matches(['-', '.'])), own[0]);
        facts.addresses.extend(own);
        (host.id(), Some(HostState::bare(facts)))
    };
    inventory.hosts.iter().map(state).collect()
}

/// Each host's address in one family.
fn stand_in_addresses(inventory: &Inventory, family: Family) -> Vec<IpAddr> {
    let nodes = inventory.network.nodes.and_then(|nodes| nodes.of(family));
    let fits = |address: &IpAddr| Family::of(*address) == family && nodes.is_none_or(|nodes| nodes.contains(address));
    let written = |host: &Host| host.node_ips?.of(family);
    let mut taken: BTreeSet<IpAddr> = inventory.hosts.iter().filter_map(written).collect();
    let known =
        |host: &Host| written(host).or_else(|| host.address.parse().ok().filter(|it| fits(it) && taken.insert(*it)));
    let known = Vec::from_iter(inventory.hosts.iter().map(known));
    let range = nodes.unwrap_or(if family == Family::V4 { SPARE_IPV4 } else { SPARE_IPV6 });
    let mut spare = (1..).map_while(|offset| nth_address(range, offset)).filter(|address| !taken.contains(address));
    known.into_iter().map(|known| known.or_else(|| spare.next()).unwrap_or(range.addr())).collect()
}

//! The top level of the inventory: its keys, and the order in which their tables are read.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::hosts::Groups;
use super::keys::{Keys, keys};
use super::reader::{Node, Table};
use super::rules::{include, parsed_later, table_or_defaults};
use super::settings::Settings;
use super::{Backup, Cluster, Dns, GroupHooks, Images, Inventory, Mirror, Network, Rollout, Secret};
use super::{addons, artifacts, dns, hosts, network, schema, tokens, vip};

keys! {
    pub(super) struct RootKeys {
        include: () = parsed_later(schema::texts("Files whose lines this inventory shares; its own lines win")),
        cluster: Cluster = table_or_defaults("The cluster as a whole").required_in_schema(),
        network: () = parsed_later(schema::table::<Network>("The pod network")).required_in_schema(),
        dns: () = parsed_later(schema::table::<Dns>("The cluster's DNS")),
        ssh: () = include(&Settings::ssh().declarations()),
        masters: () = parsed_later(hosts::masters_schema()).required_in_schema(),
        pools: () = parsed_later(hosts::pools_schema()),
        artifacts: () = parsed_later(artifacts::artifacts_schema()),
        mirror: Mirror = Mirror::rule(),
        images: Images = table_or_defaults("Container images"),
        components: () = include(&Settings::components().declarations()),
        addons: () = parsed_later(addons::addons_schema()),
        secrets: BTreeMap<String, Secret> = Secret::rule(),
        rollout: Rollout = table_or_defaults("Time limits"),
        vars: () = include(&Settings::vars().declarations()),
        preflight: () = include(&Settings::preflight().declarations()),
        hooks: () = include(&Settings::hooks().declarations()),
        tokens: () = parsed_later(tokens::tokens_schema()),
        backup: Backup = table_or_defaults("Backups"),
    }
}

/// The inventory's JSON Schema.
pub fn inventory_schema() -> Value {
    let mut schema = schema::table::<RootKeys>("A kpush inventory");
    // Any required key may be in another file, which an editor does not see.
    schema["else"] = schema::take_required(&mut schema).unwrap_or_default();
    schema["if"] = json!({ "required": [RootKeys::include().name] });
    schema["$schema"] = "http://json-schema.org/draft-07/schema#".into();
    schema
}

pub(super) fn open<'a>(document: &Node<'a>) -> Table<'a> {
    RootKeys::open(document)
}

/// Reads every table before giving up on any, so that one pass finds all problems.
pub(super) fn read<'a>(root: &Table<'a>, sourced: &BTreeMap<String, Node<'a>>) -> Option<Inventory> {
    let cluster = RootKeys::cluster().read(root);
    let Groups { mut hosts, pools, sources, machines } = hosts::read(root, sourced, cluster.as_ref());
    let network = network::read(&Network::under(root, RootKeys::network()), &hosts);
    let addons = addons::read(root, &mut hosts, network.as_ref().map(|network| network.engine));
    let dns = dns::read(&Dns::under(root, RootKeys::dns()), cluster.as_ref(), network.as_ref(), addons.as_ref());
    if let Some(address) = cluster.as_ref().and_then(|cluster| cluster.api_vip)
        && let Some(node) = Cluster::api_vip().node(&Cluster::under(root, RootKeys::cluster()))
    {
        vip::check(node, address, network.as_ref(), &hosts, addons.as_ref());
    }
    let secrets = RootKeys::secrets().read(root);
    let artifacts = artifacts::read(root, cluster.as_ref().map(|cluster| &cluster.kubernetes));
    let mirror = RootKeys::mirror().read(root);
    let images = RootKeys::images().read(root);
    let rollout = RootKeys::rollout().read(root);
    let tokens = tokens::read(root);
    let backup = RootKeys::backup().read(root);
    Some(Inventory {
        cluster: cluster?,
        network: network?,
        dns: dns?,
        hosts: hosts.into_iter().map(|listed| listed.host).collect(),
        pools,
        sources,
        machines,
        made: BTreeMap::new(),
        artifacts,
        mirror,
        images: images?,
        addons: addons?,
        secrets: secrets?,
        rollout: rollout?,
        tokens,
        backup: backup?,
        vars: Settings::vars().read(root)?,
        group_hooks: GroupHooks::read(root),
        pinned: Default::default(),
        is_bundled: false,
    })
}

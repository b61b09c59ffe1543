//! `kpush add-node`: adds hosts to the inventory, and converges with them going first.

use std::net::IpAddr;

use clap::{ArgGroup, Args};

use super::flags::ConvergeFlags;
use super::{Global, Outcome, connect, up};
use crate::error::Result;
use crate::family::PerFamily;
use crate::inventory::parse_node_ips;
use crate::inventory::{Group, Newcomers};
use crate::names::HostName;
use crate::plan::{Flag, Intent};
use crate::project::Project;
use crate::ui::Ui;

#[derive(Args)]
#[command(group(ArgGroup::new("role").required(true).args(["pool", "master"])))]
pub struct AddNode {
    /// The hosts to add
    #[arg(required = true, value_name = "[NAME=]ADDRESS")]
    hosts: Vec<String>,
    /// The pool that they join
    #[arg(long)]
    pool: Option<String>,
    /// Make the pool, which the inventory does not have yet, and give it the labels and taints
    #[arg(long, requires = "pool", conflicts_with = "master")]
    new_pool: bool,
    /// They join as masters
    #[arg(long)]
    master: bool,
    /// A label for their Nodes
    #[arg(long, value_name = "KEY=VALUE")]
    label: Vec<String>,
    /// A taint for their Nodes
    #[arg(long, value_name = "KEY[=VALUE]:EFFECT")]
    taint: Vec<String>,
    /// The address for cluster traffic, when adding one host; or one of each family, with a comma between them
    #[arg(long, value_name = "ADDRESS", value_parser = parse_node_ips)]
    node_ip: Option<PerFamily<IpAddr>>,
    /// Give up the history that this master holds, after saving it as a backup
    #[arg(long, value_delimiter = ',', value_name = "HOST")]
    discard: Vec<HostName>,
    #[command(flatten)]
    converge_flags: ConvergeFlags,
}

impl AddNode {
    pub async fn run(self, project: &Project, global: &Global, ui: &Ui) -> Result<Outcome> {
        let group = match self.pool {
            Some(pool) if self.new_pool => Group::NewPool(pool),
            Some(pool) => Group::Pool(pool),
            None => Group::Masters,
        };
        let newcomers =
            Newcomers { group, hosts: self.hosts, node_ips: self.node_ip, labels: self.label, taints: self.taint };
        let mut options = self.converge_flags.options();
        options.allowed.grant(Flag::Discard, &self.discard);
        let (grown, ids) = project.with_hosts(&newcomers)?;
        (options.newcomers, options.intent) = (ids, Intent::Add);
        Ok(up::converge(&grown, &connect(&grown, ui).await, &options, &global.terms(), ui).await?)
    }
}

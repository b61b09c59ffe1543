//! Reads what one master's own etcd shows of the cluster's history, which `state::history` compares between masters.

use serde_json::Value;

use super::cluster::EtcdMember;
use super::sections::Sections;

pub const ETCD_SH: &str = include_str!("etcd.sh");

/// One master's etcd, as seen on that master. A field that is None could not be read.
#[derive(Clone, Debug, Default)]
pub struct EtcdView {
    pub cluster_id: Option<u64>,
    pub members: Option<Vec<EtcdMember>>,
    pub revision: Option<u64>,
    /// When its log was last written, in seconds since 1970 by the host's clock.
    pub written: Option<u64>,
    /// Whether etcd has stopped because its peers remember entries that its log no longer has, as after an old disk was
    /// put back.
    pub rewound: bool,
    /// Whether etcd has stopped because its data is that of a member which has since been removed or replaced.
    pub removed: bool,
}

impl EtcdView {
    pub fn parse(sections: &Sections<'_>) -> Self {
        let json = |name: &str| serde_json::from_str::<Value>(sections.text(name)).unwrap_or_default();
        let status = json("etcd-status");
        let header = &status[0]["Status"]["header"];
        Self {
            cluster_id: header["cluster_id"].as_u64(),
            members: EtcdMember::list(sections.text("etcd-members"), None),
            revision: header["revision"].as_u64().or(status["revision"].as_u64()),
            written: sections.lines("etcd-written").filter_map(|line| line.parse().ok()).max(),
            removed: sections.lines("etcd-removed").next().is_some(),
            rewound: sections.lines("etcd-rewound").next().is_some(),
        }
    }
}

//! What an adoption keeps, changes and cannot carry over. A finding is one line, and quotes no secret.

use serde::Serialize;

use crate::inventory::url;
use crate::render::flags::is_unprintable;

/// Hosts choose much of a finding's text.
const LONGEST: usize = 600;

#[derive(Debug, Default, Serialize)]
pub struct Report {
    pub keeps: Findings,
    pub changes: Findings,
    pub cannot_carry_over: Findings,
}

#[derive(Debug, Default, Serialize)]
pub struct Findings(pub Vec<Finding>);

#[derive(Debug, Serialize)]
pub struct Finding {
    pub text: String,
    /// The hosts that it is about, or none if it is about the whole cluster.
    pub hosts: Vec<String>,
}

impl Findings {
    pub(super) fn add(&mut self, text: impl AsRef<str>) {
        self.entry(text.as_ref());
    }

    pub(super) fn add_on(&mut self, host: &str, text: impl AsRef<str>) {
        let hosts = &mut self.entry(text.as_ref()).hosts;
        if hosts.last().is_none_or(|last| last != host) {
            hosts.push(host.to_owned());
        }
    }

    fn entry(&mut self, text: &str) -> &mut Finding {
        let text = String::from_iter(url::hidden(text).replace(is_unprintable, " ").chars().take(LONGEST));
        let place = self.0.iter().position(|finding| finding.text == text).unwrap_or_else(|| {
            self.0.push(Finding { text, hosts: Vec::new() });
            self.0.len() - 1
        });
        &mut self.0[place]
    }
}

/// Adds what holds for every adoption.
pub(super) fn add_the_usual(report: &mut Report) {
    for text in [
        "the authorities and the signing key, so every kubeconfig and service-account token goes on working",
        "etcd's members and data, the Nodes and their pod ranges, and all workloads",
        "the pod network, which stays yours; a host that joins later must have containerd, runc and the CNI plugins",
    ] {
        report.keeps.add(text);
    }
    for text in [
        "etcd, the control plane, containerd and the kubelet restart, one host at a time, on kpush's files and certificates",
        "the API servers verify kubelets' certificates, once the last host is done",
        "the control plane's profiling is off, unless a flag in the inventory turns it on",
        "each master saves a daily backup on its disk, and /etc/hosts gets the names of all hosts",
    ] {
        report.changes.add(text);
    }
    report.cannot_carry_over.add("bootstrap tokens: they stop working, and `kpush add-node` replaces `kubeadm join`");
}

//! Adoptions that are stopped, killed, or made to fail.

use std::thread;
use std::time::Duration;

use serde_json::Value;

use super::super::writer::Writer;
use super::tenant::{Tenant, stored_secret};
use super::{UP, assert_adopted, owner, write_through_endpoint};
use crate::harness::background::Background;
use crate::harness::kubectl::text;
use crate::harness::lab::Host;
use crate::harness::site::Site;

/// The mode and digest of each file by which kubeadm's kubelet and control plane run. The kubelet's client certificate
/// is its own to renew, and it keeps kpush's.
const KUBEADMS_FILES: &str = "find /etc/kubernetes /etc/containerd/config.toml /etc/default/kubelet \
    /var/lib/kubelet/{config.yaml,kubeadm-flags.env} /usr/lib/systemd/system/kubelet.service* /usr/bin/kubelet \
    -type f -printf '%m %U:%G ' -exec sha256sum {} ';'";

/// Starts an adoption, and returns it as soon as the events so far meet the condition.
#[track_caller]
pub fn run_until(site: &Site, what: &str, reached: impl Fn(&[Value]) -> bool) -> Background {
    let mut run = site.kpush_in_background(&format!("{UP} --json"));
    loop {
        let ended = run.has_ended();
        let events = Vec::from_iter(run.errors().lines().filter_map(|line| serde_json::from_str(line).ok()));
        assert!(!ended, "the run ended before {what}:\n{}\n{}", run.errors(), run.output());
        if reached(&events) {
            return run;
        }
        thread::sleep(Duration::from_millis(50));
    }
}

/// The hosts on which a playbook's step has reached this state, in order, once for each time.
pub fn steps<'a>(events: &'a [Value], playbook: &str, action: &str, state: &str) -> Vec<&'a str> {
    let matches =
        |event: &&Value| event["playbook"] == playbook && event["action"] == action && event["state"] == state;
    events.iter().filter(matches).map(|event| text(event, "/host")).collect()
}

/// The events of the plans that follow the run's first.
pub fn later_plans(events: &[Value]) -> &[Value] {
    let mut begins = events.iter().enumerate().filter(|(_, event)| event["event"] == "begin");
    begins.nth(1).map_or(&[], |(at, _)| &events[at..])
}

pub fn is_kubeadms(host: &Host) -> bool {
    host.exists("/var/lib/kubelet/kubeadm-flags.env")
}

fn kill_when(site: &Site, what: &str, reached: impl Fn(&[Value]) -> bool) {
    run_until(site, what, reached).kill();
    eprintln!("killed at {what}");
    // The hosts would keep the dead run's lease for up to a minute.
    site.kpush("unlock").exits(0);
}

/// Each kill is of the run that follows the last, and the failure comes between the third and the fourth.
pub fn five_kills_and_a_master_that_fails_leave_a_cluster_that_works(site: &Site) {
    owner::write_inventory(site);
    let (tenant, writer) = (Tenant::move_in(site), write_through_endpoint(site));
    assert!(stored_secret(site.lab.host("m1"), "old").starts_with("k8s:enc:aescbc:v1:owners:"));

    kill_when(site, "the first step", |events| events.iter().any(|event| event["state"] == "done"));
    kill_when(site, "the worker's kubelet", |events| steps(events, "kubelet", "gate", "started").contains(&"w1"));
    kill_when(site, "the first master's etcd", |events| !steps(events, "etcd", "gate", "started").is_empty());
    fail_the_second_master(site, &tenant, &writer);
    kill_when(site, "an API server's restart", |events| !steps(events, "kube-apiserver", "gate", "started").is_empty());
    kill_when(site, "the second plan", |events| {
        !steps(later_plans(events), "kube-apiserver", "gate", "started").is_empty()
    });

    site.kpush(UP).exits(0);
    writer.finish_and_check(site);
    assert_adopted(site);
    tenant.assert_undisturbed(site);
}

/// kube-proxy does not know the flag, and comes last in a turn, so all else has been replaced and must be put back.
fn fail_the_second_master(site: &Site, tenant: &Tenant, writer: &Writer) {
    let plan = site.plan("--adopt");
    let restarts = plan.steps.iter().filter(|step| step["action"] == "restart" && step["playbook"] == "kube-scheduler");
    let order = Vec::from_iter(restarts.map(|step| site.lab.host(text(step, "/host"))));
    let [first, second, third] = order[..] else { panic!("expected three masters in {:#?}", plan.changes()) };

    let (inventory, entry) = (site.inventory.text(), format!("address = \"{}\"", second.address));
    let broken = inventory.replace(&entry, &format!("{entry}, components.kube-proxy.flags.no-such-flag = 1"));
    assert_ne!(broken, inventory);
    site.inventory.write("kpush.toml", &broken);
    let before = [second, third].map(|host| host.sh(KUBEADMS_FILES));
    site.kpush(UP).exits(1).says(&[&format!("{}: ", second.name), "no-such-flag"]);

    assert!(!is_kubeadms(first) && is_kubeadms(second) && is_kubeadms(third));
    for (host, before) in [second, third].into_iter().zip(before) {
        let after = host.sh(KUBEADMS_FILES);
        let changed = Vec::from_iter(before.lines().filter(|line| !after.lines().any(|it| it == *line)));
        assert!(changed.is_empty(), "{} no longer has {changed:#?}", host.name);
        assert_eq!(host.sh("readlink /proc/$(systemctl show --value -p MainPID kubelet)/exe"), "/usr/bin/kubelet");
        assert_ne!(host.property("kube-proxy", "ActiveState"), "active");
        site.kubectl()
            .await_pods(&format!("-n kube-system -l k8s-app=kube-proxy --field-selector spec.nodeName={}", host.name));
    }
    site.kubectl().await_cluster();
    tenant.assert_served(site);
    writer.await_next();
    site.inventory.write("kpush.toml", &inventory);
}

//! Guards and budgets follow from what a plan disrupts, whatever its playbooks say of themselves.

use serde_json::json;

use super::rig::{Command, Rig, up, up_with, up_within};
use crate::converge::{Errand, Options};
use crate::execute::simulated::CRASHES;
use crate::observe::workloads::Pod;
use crate::plan::{Action, Drain, Effect, Intent, Plan, Recovery, Restarts};

type Edit = fn(&Rig);

const ETCD_FLAG: &str = "[components.etcd]\nflags = { log-level = \"warn\" }";
const API_FLAG: &str = "[components.kube-apiserver]\nflags = { audit-log-maxage = 17 }";
const KUBELET_FLAG: &str = "[components.kubelet]\nflags = { v = 3 }";

/// Writes a copy of a built-in playbook, with `top` before it and `gate` for its own.
fn replace_playbook(rig: &Rig, name: &str, top: &str, gate: &str) {
    let text = std::fs::read_to_string(format!("{}/playbooks/{name}.toml", env!("CARGO_MANIFEST_DIR"))).unwrap();
    let body = text.split("[gate]").next().unwrap().replace("rollout = \"node\"\n", "");
    rig.write(&format!("playbooks/{name}.toml"), format!("{top}\n{body}[gate]\n{gate}\n"));
}

fn join_rollout(rig: &Rig, rollout: &str) {
    let files = "files = [{ path = '/etc/note', content = 'x' }]";
    rig.write("playbooks/note.toml", format!("on = {{ role = 'master' }}\nrollout = '{rollout}'\n{files}"));
}

fn write_command(rig: &Rig, on: &str, run: &str) {
    let command = format!("{{ check = 'test -e /done', run = '{run}' }}");
    rig.write("playbooks/tune.toml", format!("on = {{ {on} }}\ncommands = [{command}]"));
}

/// Each turn that has this action, as its host and its batch.
fn batches(plan: &Plan, action: &str) -> Vec<String> {
    let turns = plan.turns.iter().filter(|turn| turn.steps().any(|step| step.action.describe().0 == action));
    turns
        .map(|turn| format!("{} {}", turn.host.as_ref().unwrap(), turn.batch.as_deref().unwrap_or("at once")))
        .collect()
}

fn watch() -> Command {
    up_with(|options: &mut Options| options.restarts = Restarts::Deferred)
}

#[tokio::test(start_paused = true)]
async fn no_playbook_sheds_the_guard_of_etcds_quorum() {
    let installed = Rig::new(3, 0).installed().await.world;
    let ways: [Edit; 4] = [
        |rig| join_rollout(rig, "etcd"),
        |rig| replace_playbook(rig, "etcd", "", ""),
        |rig| replace_playbook(rig, "etcd", "", "http = 'http://127.0.0.1:1/nothing'"),
        |rig| replace_playbook(rig, "etcd", "rollout = 'mine'", "check = 'balancer'"),
    ];
    for way in ways {
        let mut rig = Rig::new(3, 0);
        rig.world = installed.clone();
        rig.world.host("m3").on = false;
        rig.append(ETCD_FLAG);
        way(&rig);
        let refusal = rig.refusal(&up()).await;
        assert!(refusal.contains("restarting etcd needs 2 other healthy masters"), "{refusal}");
    }
}

#[tokio::test(start_paused = true)]
async fn no_playbook_sheds_the_guard_of_the_last_api_server() {
    let installed = Rig::new(3, 0).installed().await.world;
    let ways: [(&str, Edit); 3] = [
        (API_FLAG, |rig| join_rollout(rig, "kube-apiserver")),
        (API_FLAG, |rig| replace_playbook(rig, "kube-apiserver", "", "")),
        // The API server goes down with its host's etcd.
        (ETCD_FLAG, |_| {}),
    ];
    for (flag, way) in ways {
        let mut rig = Rig::new(3, 0);
        rig.world = installed.clone();
        ["m2", "m3"].into_iter().for_each(|master| rig.world.host(master).stop("kube-apiserver.service"));
        rig.append(flag);
        way(&rig);
        let refusal = rig.refusal(&up_within("m1", "")).await;
        assert!(refusal.contains("needs 1 other healthy masters"), "{refusal}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_leader_stays_last_and_a_minor_is_not_undone_in_a_shared_rollout() {
    let mut rig = Rig::of("1.33.4", "containerd", 3, 0).installed().await;
    rig.world.etcd.leader = Some("m1".to_owned());
    rig.append(ETCD_FLAG);
    join_rollout(&rig, "etcd");
    rig.converge().await;
    assert_eq!(rig.did("restart"), ["m2", "m3", "m1"].map(|master| format!("{master}: restart etcd.service")));

    replace_playbook(&rig, "kube-apiserver", "", "check = 'api-server'");
    rig.write("playbooks/note.toml", "rollout = 'kube-apiserver'\nfiles = [{ path = '/etc/other', content = 'x' }]");
    rig.publish("kubernetes", "1.34.3", "");
    rig.replace("1.33.4", "1.34.3");
    let plan = rig.plan(&up()).await;
    let parts = plan.turns.iter().flat_map(|turn| &turn.parts);
    assert_eq!(parts.filter(|part| matches!(part.on_failure, Recovery::Unsafe(_))).count(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_kubelet_in_a_rollout_of_its_own_still_keeps_the_budget() {
    let mut rig = Rig::new(1, 2).installed().await;
    rig.world.host("w2").stop("kubelet.service");
    rig.append(KUBELET_FLAG);
    let text = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/playbooks/kube-proxy.toml")).unwrap();
    rig.write("playbooks/kube-proxy.toml", text.replace("rollout = \"node\"\n", ""));
    replace_playbook(&rig, "kubelet", "", "");
    assert!(rig.refusal(&up_within("w1", "")).await.contains("out already: w2"));
}

#[tokio::test(start_paused = true)]
async fn a_node_whose_node_has_gone_counts_as_out() {
    let mut rig = Rig::new(1, 2).installed().await;
    rig.append(KUBELET_FLAG);
    let prepared = rig.prepare(&up_within("w1", "")).await.unwrap();
    rig.world.api.nodes.remove("w2");
    assert!(rig.refusal(&up_within("w1", "")).await.contains("out already: w2"));
    let error = rig.execute(&prepared, usize::MAX).await.unwrap().unwrap_err().to_string();
    assert!(error.contains("while these are out: w2"), "{error}");
    assert_eq!(rig.did("restart"), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn without_an_api_no_node_restarts_until_the_run_has_mended_it() {
    let mut rig = Rig::new(1, 2).installed().await;
    rig.append(KUBELET_FLAG);
    rig.world.host("m1").stop("kube-apiserver.service");
    rig.world.host("w2").stop("kubelet.service");
    assert!(rig.refusal(&up_within("w1", "")).await.contains("no API server answers"));
    assert!(rig.failure(&up_within("m1,w1", "")).await.contains("while these are out: w2"));
    assert!(rig.world.log.iter().all(|line| !line.starts_with("w1")));

    rig.world.host("m1").stop("kube-apiserver.service");
    rig.converge().await;
}

#[tokio::test(start_paused = true)]
async fn commands_roll_over_serving_hosts_and_run_at_once_on_new_ones() {
    let mut rig = Rig::new(3, 3);
    rig.set("pools.web", "max_unavailable = 2");
    write_command(&rig, "", "touch /done");
    let first = rig.plan(&up()).await;
    assert!(!first.disrupts() && batches(&first, "run").iter().all(|turn| turn.ends_with("at once")));
    std::fs::remove_file(rig.path("playbooks/tune.toml")).unwrap();

    let mut rig = rig.installed().await;
    write_command(&rig, "", "touch /done");
    rig.world.etcd.leader = Some("m1".to_owned());
    rig.run(&watch()).await;
    assert_eq!(rig.did("run"), [""; 0]);
    for command in [up(), up_within("", "tune")] {
        let plan = rig.plan(&command).await;
        let pool = "pool web, batch 1 of 1";
        let rolled = ["w1 canary", &format!("w2 {pool}"), &format!("w3 {pool}")].map(str::to_owned);
        let masters = ["m2 masters, 1 of 3", "m3 masters, 2 of 3", "m1 masters, 3 of 3"].map(str::to_owned);
        assert_eq!(batches(&plan, "run"), [rolled, masters].concat());
        assert_eq!(batches(&plan, "guard"), batches(&plan, "run"));
        assert!(plan.view().steps.iter().all(|step| step.action != "run" || step.effect == Effect::Disrupting));
    }
    rig.converge().await;
    assert_eq!(rig.did("run").len(), 6);
}

#[tokio::test(start_paused = true)]
async fn a_command_that_breaks_its_host_reaches_no_other_even_in_a_second_run() {
    let installed = Rig::new(3, 2).installed().await.world;
    for (role, unit) in [("worker", "containerd"), ("master", "etcd"), ("master", "kube-apiserver")] {
        let mut rig = Rig::new(3, 2);
        rig.world = installed.clone();
        write_command(&rig, &format!("role = '{role}'"), &format!("touch /done && systemctl stop {unit}.service"));
        let error = rig.failure(&up_within("", "tune")).await;
        assert!(error.contains(&format!("{unit}.service is inactive")) && error.contains("left changed"), "{error}");
        rig.failure(&up_within("", "tune")).await;
        assert_eq!(rig.did("run").len(), 1, "{unit}");
    }
}

#[tokio::test(start_paused = true)]
async fn commands_on_masters_need_a_quorum_to_spare() {
    let mut rig = Rig::new(3, 0).installed().await;
    rig.world.host("m3").on = false;
    write_command(&rig, "", "touch /done");
    for command in [up(), up_within("", "tune")] {
        assert!(rig.refusal(&command).await.contains("needs 2 other healthy masters"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_taint_that_evicts_is_named_asked_for_and_rolled() {
    let mut rig = Rig::new(1, 3).installed().await;
    rig.set("pools.web", "taints = [\"gpu=yes:NoSchedule\"]");
    assert!(!rig.plan(&up()).await.disrupts());
    rig.replace("NoSchedule", "NoExecute");
    let plan = rig.plan(&up()).await;
    assert!(plan.disrupts());
    assert_eq!(batches(&plan, "node"), ["w1 canary", "w2 pool web, batch 1 of 2", "w3 pool web, batch 2 of 2"]);
    assert_eq!(batches(&plan, "guard"), batches(&plan, "node"));
    assert!(plan.steps().any(|step| step.reason.starts_with("gpu=yes:NoExecute evicts every pod")));
    assert_eq!(plan.steps().filter(|step| matches!(step.action, Action::Await { .. })).count(), 3);

    rig.run(&watch()).await;
    rig.world.host("m1").stop("kube-apiserver.service");
    rig.run(&up()).await;
    assert!(rig.did("node").iter().all(|line| line.ends_with("m1")));
    rig.world.log.clear();
    rig.converge().await;
    assert_eq!(rig.did("node"), ["api: node w1", "api: node w2", "api: node w3"]);
}

#[tokio::test(start_paused = true)]
async fn a_taint_that_evicts_needs_a_drains_flags_for_the_pods_that_do_not_tolerate_it() {
    let mut rig = Rig::new(1, 1).installed().await;
    rig.set("pools.web", "taints = [\"gpu=yes:NoExecute\"]");
    let lone = |toleration| Pod { node: "w1".into(), empty_dir: true, tolerations: vec![toleration], ..Pod::default() };
    for toleration in [
        json!({ "key": "gpu", "value": "no" }),
        json!({ "key": "gpu", "operator": "Exists", "effect": "NoSchedule" }),
        json!({ "operator": "Exists", "tolerationSeconds": 300 }),
    ] {
        rig.world.workloads.pods = vec![lone(toleration)];
        assert!(rig.refusal(&up()).await.ends_with("pass --delete-emptydir-data --delete-unmanaged-pods"));
    }
    assert!(rig.refusal(&up_with(|options| options.drain = Drain::Skip)).await.contains("emptyDir volumes, on w1"));
    rig.world.workloads.pods =
        vec![lone(json!({ "key": "gpu", "value": "yes" })), lone(json!({ "operator": "Exists" }))];
    rig.converge().await;
}

#[tokio::test(start_paused = true)]
async fn a_first_playbook_that_breaks_a_running_unit_is_undone() {
    let mut rig = Rig::new(1, 1);
    let w1 = rig.world.host("w1");
    w1.write("/lib/systemd/system/mail.service", "ExecStart=/usr/bin/mail /etc/mail.conf\n");
    w1.write("/etc/mail.conf", "theirs\n");
    w1.start("mail.service", tokio::time::Instant::now()).unwrap();
    let files = format!("files = [{{ path = '/etc/mail.conf', content = '{CRASHES}' }}]");
    rig.write("playbooks/mail.toml", format!("on = {{ host = 'w1' }}\nunits = [{{ name = 'mail.service' }}]\n{files}"));
    assert!(rig.failure(&up_within("", "mail")).await.contains("w1 is back on what it had before"));
    let w1 = rig.world.host("w1");
    assert_eq!(w1.process("mail.service").unwrap().inputs["/etc/mail.conf"], "theirs\n");
    assert!(!w1.units["mail.service"].enabled);
}

#[tokio::test(start_paused = true)]
async fn a_taint_that_leaves_dns_nowhere_to_run_is_taken_off_and_goes_no_further() {
    let mut rig = Rig::new(1, 2).installed().await;
    rig.set("pools.web", "taints = [\"gpu:NoExecute\"]");
    let prepared = rig.prepare(&up()).await.unwrap();
    // The simulated cluster has no scheduler, so a Deployment that has gone stands in for one with no pods.
    rig.world.api.objects.retain(|name, _| !name.runs_pods());
    let error = rig.execute(&prepared, usize::MAX).await.unwrap().unwrap_err().to_string();
    assert!(error.contains("coredns") && error.contains("w1 is back on what it had before"), "{error}");
    assert_eq!(rig.did("node"), ["api: node w1"; 2]);
    assert!(rig.world.api.nodes["w1"].taints.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_renewal_runs_no_command_and_adds_no_taint_that_evicts() {
    let rig = Rig::new(1, 1);
    rig.write("playbooks/tune.toml", "files = [{ path = '/etc/note', content = 'x' }]");
    let mut rig = rig.installed().await;
    write_command(&rig, "", "touch /done");
    rig.set("pools.web", "taints = [\"gpu:NoExecute\"]");
    rig.run(&up_with(|options| (options.errand, options.intent) = (Errand::Renew, Intent::Renew))).await;
    assert!(rig.did("run node").is_empty() && !rig.did("restart").is_empty());
}

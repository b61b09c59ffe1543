//! Guards and budgets follow from what a plan disrupts, whatever its playbooks say of themselves.

use serde_json::json;

use super::fixture::{Command, Fixture, up, up_with, up_within};
use crate::host::simulated::CRASHES;
use crate::pipeline::{Operation, Options};
use crate::plan::{Action, Drain, Effect, Intent, Plan, Recovery, Restarts};
use crate::probe::workloads::Pod;

type Edit = fn(&Fixture);

const ETCD_FLAG: &str = "[components.etcd]\nflags = { log-level = \"warn\" }";
const API_FLAG: &str = "[components.kube-apiserver]\nflags = { audit-log-maxage = 17 }";
const KUBELET_FLAG: &str = "[components.kubelet]\nflags = { v = 3 }";

/// Overrides a built-in playbook with a copy that has `top` in front and `gate` in place of its own gate.
fn replace_playbook(fixture: &Fixture, name: &str, top: &str, gate: &str) {
    let text = std::fs::read_to_string(format!("{}/playbooks/{name}.toml", env!("CARGO_MANIFEST_DIR"))).unwrap();
    let body = text.split("[gate]").next().unwrap().replace("rollout = \"node\"\n", "");
    fixture.write(&format!("playbooks/{name}.toml"), format!("{top}\n{body}[gate]\n{gate}\n"));
}

fn join_rollout(fixture: &Fixture, rollout: &str) {
    let files = "files = [{ path = '/etc/note', content = 'x' }]";
    fixture.write("playbooks/note.toml", format!("on = {{ role = 'master' }}\nrollout = '{rollout}'\n{files}"));
}

fn write_command(fixture: &Fixture, on: &str, run: &str) {
    let command = format!("{{ check = 'test -e /done', run = '{run}' }}");
    fixture.write("playbooks/tune.toml", format!("on = {{ {on} }}\ncommands = [{command}]"));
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
    let installed = Fixture::new(3, 0).installed().await.world;
    let ways: [Edit; 4] = [
        |fixture| join_rollout(fixture, "etcd"),
        |fixture| replace_playbook(fixture, "etcd", "", ""),
        |fixture| replace_playbook(fixture, "etcd", "", "http = 'http://127.0.0.1:1/nothing'"),
        |fixture| replace_playbook(fixture, "etcd", "rollout = 'mine'", "check = 'balancer'"),
    ];
    for way in ways {
        let mut fixture = Fixture::new(3, 0);
        fixture.world = installed.clone();
        fixture.world.host("m3").on = false;
        fixture.append(ETCD_FLAG);
        way(&fixture);
        let refusal = fixture.refusal(&up()).await;
        assert!(refusal.contains("restarting etcd needs 2 other healthy masters"), "{refusal}");
    }
}

#[tokio::test(start_paused = true)]
async fn no_playbook_sheds_the_guard_of_the_last_api_server() {
    let installed = Fixture::new(3, 0).installed().await.world;
    let ways: [(&str, Edit); 3] = [
        (API_FLAG, |fixture| join_rollout(fixture, "kube-apiserver")),
        (API_FLAG, |fixture| replace_playbook(fixture, "kube-apiserver", "", "")),
        // The API server goes down with its host's etcd.
        (ETCD_FLAG, |_| {}),
    ];
    for (flag, way) in ways {
        let mut fixture = Fixture::new(3, 0);
        fixture.world = installed.clone();
        ["m2", "m3"].into_iter().for_each(|master| fixture.world.host(master).stop("kube-apiserver.service"));
        fixture.append(flag);
        way(&fixture);
        let refusal = fixture.refusal(&up_within("m1", "")).await;
        assert!(refusal.contains("needs 1 other healthy masters"), "{refusal}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_leader_stays_last_and_a_minor_is_not_undone_in_a_shared_rollout() {
    let mut fixture = Fixture::of("1.33.4", "containerd", 3, 0).installed().await;
    fixture.world.etcd.leader = Some("m1".to_owned());
    fixture.append(ETCD_FLAG);
    join_rollout(&fixture, "etcd");
    fixture.converge().await;
    assert_eq!(fixture.did("restart"), ["m2", "m3", "m1"].map(|master| format!("{master}: restart etcd.service")));

    replace_playbook(&fixture, "kube-apiserver", "", "check = 'api-server'");
    fixture
        .write("playbooks/note.toml", "rollout = 'kube-apiserver'\nfiles = [{ path = '/etc/other', content = 'x' }]");
    fixture.publish("kubernetes", "1.34.3", "");
    fixture.replace("1.33.4", "1.34.3");
    let plan = fixture.plan(&up()).await;
    let parts = plan.turns.iter().flat_map(|turn| &turn.parts);
    assert_eq!(parts.filter(|part| matches!(part.on_failure, Recovery::Unsafe(_))).count(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_kubelet_in_a_rollout_of_its_own_still_keeps_the_budget() {
    let mut fixture = Fixture::new(1, 2).installed().await;
    fixture.world.host("w2").stop("kubelet.service");
    fixture.append(KUBELET_FLAG);
    let text = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/playbooks/kube-proxy.toml")).unwrap();
    fixture.write("playbooks/kube-proxy.toml", text.replace("rollout = \"node\"\n", ""));
    replace_playbook(&fixture, "kubelet", "", "");
    assert!(fixture.refusal(&up_within("w1", "")).await.contains("out already: w2"));
}

#[tokio::test(start_paused = true)]
async fn a_node_whose_node_has_gone_counts_as_out() {
    let mut fixture = Fixture::new(1, 2).installed().await;
    fixture.append(KUBELET_FLAG);
    let prepared = fixture.prepare(&up_within("w1", "")).await.unwrap();
    fixture.world.api.nodes.remove("w2");
    assert!(fixture.refusal(&up_within("w1", "")).await.contains("out already: w2"));
    let error = fixture.execute(&prepared, usize::MAX).await.unwrap().unwrap_err().to_string();
    assert!(error.contains("while these are out: w2"), "{error}");
    assert_eq!(fixture.did("restart"), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn without_an_api_no_node_restarts_until_the_run_has_mended_it() {
    let mut fixture = Fixture::new(1, 2).installed().await;
    fixture.append(KUBELET_FLAG);
    fixture.world.host("m1").stop("kube-apiserver.service");
    fixture.world.host("w2").stop("kubelet.service");
    assert!(fixture.refusal(&up_within("w1", "")).await.contains("no API server answers"));
    assert!(fixture.failure(&up_within("m1,w1", "")).await.contains("while these are out: w2"));
    assert!(fixture.world.log.iter().all(|line| !line.starts_with("w1")));

    fixture.world.host("m1").stop("kube-apiserver.service");
    fixture.converge().await;
}

#[tokio::test(start_paused = true)]
async fn commands_roll_over_serving_hosts_and_run_at_once_on_new_ones() {
    let mut fixture = Fixture::new(3, 3);
    fixture.set("pools.web", "max_unavailable = 2");
    write_command(&fixture, "", "touch /done");
    let first = fixture.plan(&up()).await;
    assert!(!first.disrupts() && batches(&first, "run").iter().all(|turn| turn.ends_with("at once")));
    std::fs::remove_file(fixture.path("playbooks/tune.toml")).unwrap();

    let mut fixture = fixture.installed().await;
    write_command(&fixture, "", "touch /done");
    fixture.world.etcd.leader = Some("m1".to_owned());
    fixture.run(&watch()).await;
    assert_eq!(fixture.did("run"), [""; 0]);
    for command in [up(), up_within("", "tune")] {
        let plan = fixture.plan(&command).await;
        let pool = "pool web, batch 1 of 1";
        let rolled = ["w1 canary", &format!("w2 {pool}"), &format!("w3 {pool}")].map(str::to_owned);
        let masters = ["m2 masters, 1 of 3", "m3 masters, 2 of 3", "m1 masters, 3 of 3"].map(str::to_owned);
        assert_eq!(batches(&plan, "run"), [rolled, masters].concat());
        assert_eq!(batches(&plan, "guard"), batches(&plan, "run"));
        assert!(plan.view().steps.iter().all(|step| step.action != "run" || step.effect == Effect::Disrupting));
    }
    fixture.converge().await;
    assert_eq!(fixture.did("run").len(), 6);
}

#[tokio::test(start_paused = true)]
async fn a_command_that_breaks_its_host_reaches_no_other_even_in_a_second_run() {
    let installed = Fixture::new(3, 2).installed().await.world;
    for (role, unit) in [("worker", "containerd"), ("master", "etcd"), ("master", "kube-apiserver")] {
        let mut fixture = Fixture::new(3, 2);
        fixture.world = installed.clone();
        write_command(&fixture, &format!("role = '{role}'"), &format!("touch /done && systemctl stop {unit}.service"));
        let error = fixture.failure(&up_within("", "tune")).await;
        assert!(error.contains(&format!("{unit}.service is inactive")) && error.contains("left changed"), "{error}");
        fixture.failure(&up_within("", "tune")).await;
        assert_eq!(fixture.did("run").len(), 1, "{unit}");
    }
}

#[tokio::test(start_paused = true)]
async fn commands_on_masters_need_a_quorum_to_spare() {
    let mut fixture = Fixture::new(3, 0).installed().await;
    fixture.world.host("m3").on = false;
    write_command(&fixture, "", "touch /done");
    for command in [up(), up_within("", "tune")] {
        assert!(fixture.refusal(&command).await.contains("needs 2 other healthy masters"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_taint_that_evicts_is_named_asked_for_and_rolled() {
    let mut fixture = Fixture::new(1, 3).installed().await;
    fixture.set("pools.web", "taints = [\"gpu=yes:NoSchedule\"]");
    assert!(!fixture.plan(&up()).await.disrupts());
    fixture.replace("NoSchedule", "NoExecute");
    let plan = fixture.plan(&up()).await;
    assert!(plan.disrupts());
    assert_eq!(batches(&plan, "node"), ["w1 canary", "w2 pool web, batch 1 of 2", "w3 pool web, batch 2 of 2"]);
    assert_eq!(batches(&plan, "guard"), batches(&plan, "node"));
    assert!(plan.steps().any(|step| step.reason.starts_with("gpu=yes:NoExecute evicts every pod")));
    assert_eq!(plan.steps().filter(|step| matches!(step.action, Action::Await { .. })).count(), 3);

    fixture.run(&watch()).await;
    fixture.world.host("m1").stop("kube-apiserver.service");
    fixture.run(&up()).await;
    assert!(fixture.did("node").iter().all(|line| line.ends_with("m1")));
    fixture.world.log.clear();
    fixture.converge().await;
    assert_eq!(fixture.did("node"), ["api: node w1", "api: node w2", "api: node w3"]);
}

#[tokio::test(start_paused = true)]
async fn a_taint_that_evicts_needs_a_drains_flags_for_the_pods_that_do_not_tolerate_it() {
    let mut fixture = Fixture::new(1, 1).installed().await;
    fixture.set("pools.web", "taints = [\"gpu=yes:NoExecute\"]");
    let lone = |toleration| Pod { node: "w1".into(), empty_dir: true, tolerations: vec![toleration], ..Pod::default() };
    for toleration in [
        json!({ "key": "gpu", "value": "no" }),
        json!({ "key": "gpu", "operator": "Exists", "effect": "NoSchedule" }),
        json!({ "operator": "Exists", "tolerationSeconds": 300 }),
    ] {
        fixture.world.workloads.pods = vec![lone(toleration)];
        assert!(fixture.refusal(&up()).await.ends_with("pass --delete-emptydir-data --delete-unmanaged-pods"));
    }
    assert!(fixture.refusal(&up_with(|options| options.drain = Drain::Skip)).await.contains("emptyDir volumes, on w1"));
    fixture.world.workloads.pods =
        vec![lone(json!({ "key": "gpu", "value": "yes" })), lone(json!({ "operator": "Exists" }))];
    fixture.converge().await;
}

#[tokio::test(start_paused = true)]
async fn a_first_playbook_that_breaks_a_running_unit_is_undone() {
    let mut fixture = Fixture::new(1, 1);
    let w1 = fixture.world.host("w1");
    w1.write("/lib/systemd/system/mail.service", "ExecStart=/usr/bin/mail /etc/mail.conf\n");
    w1.write("/etc/mail.conf", "theirs\n");
    w1.start("mail.service", tokio::time::Instant::now()).unwrap();
    let files = format!("files = [{{ path = '/etc/mail.conf', content = '{CRASHES}' }}]");
    fixture.write(
        "playbooks/mail.toml",
        format!("on = {{ host = 'w1' }}\nunits = [{{ name = 'mail.service' }}]\n{files}"),
    );
    assert!(fixture.failure(&up_within("", "mail")).await.contains("w1 is back on what it had before"));
    let w1 = fixture.world.host("w1");
    assert_eq!(w1.process("mail.service").unwrap().inputs["/etc/mail.conf"], "theirs\n");
    assert!(!w1.units["mail.service"].enabled);
}

#[tokio::test(start_paused = true)]
async fn a_taint_that_leaves_dns_nowhere_to_run_is_taken_off_and_goes_no_further() {
    let mut fixture = Fixture::new(1, 2).installed().await;
    fixture.set("pools.web", "taints = [\"gpu:NoExecute\"]");
    let prepared = fixture.prepare(&up()).await.unwrap();
    // The simulated cluster has no scheduler, so a Deployment that has gone stands in for one with no pods.
    fixture.world.api.objects.retain(|name, _| !name.runs_pods());
    let error = fixture.execute(&prepared, usize::MAX).await.unwrap().unwrap_err().to_string();
    assert!(error.contains("coredns") && error.contains("w1 is back on what it had before"), "{error}");
    assert_eq!(fixture.did("node"), ["api: node w1"; 2]);
    assert!(fixture.world.api.nodes["w1"].taints.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_renewal_runs_no_command_and_adds_no_taint_that_evicts() {
    let fixture = Fixture::new(1, 1);
    fixture.write("playbooks/tune.toml", "files = [{ path = '/etc/note', content = 'x' }]");
    let mut fixture = fixture.installed().await;
    write_command(&fixture, "", "touch /done");
    fixture.set("pools.web", "taints = [\"gpu:NoExecute\"]");
    fixture.run(&up_with(|options| (options.operation, options.intent) = (Operation::Renew, Intent::Renew))).await;
    assert!(fixture.did("run node").is_empty() && !fixture.did("restart").is_empty());
}

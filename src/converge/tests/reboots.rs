//! `kpush reboot`. The world checks quorum and budgets at every action.

use std::time::Duration;

use insta::assert_snapshot;

use super::rig::{Command, Rig, up, up_with};
use crate::converge::Errand;
use crate::execute::simulated::CRASHES;
use crate::observe::cluster::Cordon;
use crate::observe::reboot::{FORMAT, Mark, PATH, Stage};
use crate::observe::stored;
use crate::observe::workloads::Pod;
use crate::plan::Drain;
use crate::plan::reboot::{Request, When};
use crate::ui::{self, Detail};

fn reboot_when(when: When, limit: &str, command: Option<&str>) -> Command {
    up_with(|options| {
        options.errand = Errand::Reboot(Request { command: command.map(str::to_owned), when });
        options.scope.limit = limit.split_terminator(',').map(str::to_owned).collect();
    })
}

pub fn reboot(limit: &str, command: Option<&str>) -> Command {
    reboot_when(When::Always, limit, command)
}

fn boots(rig: &Rig) -> Vec<u32> {
    rig.world.machines.values().map(|machine| machine.boots).collect()
}

fn all_serve(rig: &Rig) -> bool {
    rig.world.api.nodes.values().all(|node| node.ready && node.cordon.is_none())
}

/// Kills the command once the log has a line that starts with `at`.
async fn kill_at(rig: &mut Rig, command: &Command, at: &str) {
    let (prepared, world) = (rig.prepare(command).await.unwrap(), rig.world.clone());
    rig.execute(&prepared, usize::MAX).await.unwrap().unwrap();
    let actions = rig.world.log[world.log.len()..].iter().position(|line| line.starts_with(at)).unwrap() + 1;
    rig.world = world;
    assert!(rig.execute(&prepared, actions).await.is_none());
}

#[tokio::test(start_paused = true)]
async fn workers_go_within_their_budget_and_masters_one_by_one_with_the_leader_last() {
    let rig = Rig::new(3, 3);
    rig.set("pools.web", "max_unavailable = 2");
    let mut rig = rig.installed().await;
    rig.world.api.nodes.get_mut("w3").unwrap().cordon = Some(Cordon::Operator);
    assert_snapshot!(
        ui::plan::text(&rig.plan(&reboot("w1,m1", Some("touch /patched"))).await, Detail::Normal)
            .split("Plan digest")
            .next()
            .unwrap()
    );

    rig.run(&reboot("", Some("touch /patched"))).await;
    assert_eq!(rig.did("reboot"), ["w1", "w2", "w3", "m2", "m3", "m1"].map(|name| format!("{name}: reboot the host")));
    let turn = ["api: cordon w1", "api: drain w1", "w1: run touch /patched", "w1: reboot the host", "api: uncordon w1"];
    assert_eq!(rig.did("cordon drain run reboot uncordon")[..5], turn);
    assert_eq!((rig.world.most_out, rig.world.api.nodes["w3"].cordon), (2, Some(Cordon::Operator)));
    rig.assert_converged().await;

    rig.run(&reboot("", Some("touch /patched"))).await;
    assert_eq!(boots(&rig), [2; 6]);
}

#[tokio::test(start_paused = true)]
async fn killed_anywhere_it_is_finished_with_no_host_rebooted_twice() {
    let mut rig = Rig::new(3, 1).installed().await;
    let command = reboot("", Some("touch /patched"));
    let (prepared, world) = (rig.prepare(&command).await.unwrap(), rig.world.clone());
    rig.execute(&prepared, usize::MAX).await.unwrap().unwrap();
    let actions = rig.world.log.len();
    assert!(actions > 25);
    // After its last action a round is over, and the same command begins the next.
    for count in 1..actions {
        rig.world = world.clone();
        assert!(rig.execute(&prepared, count).await.is_none());
        let place = format!("killed after `{}`", rig.world.log.last().unwrap());
        // While a host is still down, a rerun refuses or leaves it out.
        if count % 2 == 0 || place.contains("reboot the host") {
            let finished = rig.attempt(&command).await.is_ok() && boots(&rig) == [1; 4] && all_serve(&rig);
            if finished {
                continue;
            }
        }
        tokio::time::sleep(Duration::from_secs(60)).await;
        rig.attempt(&command).await.unwrap_or_else(|error| panic!("{place}: {error}"));
        assert!(boots(&rig) == [1; 4] && all_serve(&rig), "{place}: {:#?}", rig.world.log);
        assert!(rig.world.machines.values().all(|machine| machine.files.contains_key("/patched")), "{place}");
    }
}

#[tokio::test(start_paused = true)]
async fn only_the_same_request_within_a_week_is_resumed() {
    let mut rig = Rig::new(1, 2).installed().await;
    kill_at(&mut rig, &reboot("", None), "api: cordon w2").await;
    let reboots = async |rig: &mut Rig, command| {
        let plan = rig.plan(&command).await;
        plan.steps().filter(|step| step.action.describe().0 == "reboot").count()
    };
    assert_eq!(reboots(&mut rig, reboot("", None)).await, 2);
    assert!(rig.plan(&reboot("", None)).await.notes[0].ends_with("which finished with w1"));
    assert_eq!(reboots(&mut rig, reboot("", Some("touch /patched"))).await, 3);
    assert_eq!(reboots(&mut rig, reboot("web", None)).await, 2);
    rig.today += time::Duration::days(8);
    assert_eq!(reboots(&mut rig, reboot("", None)).await, 3);
}

#[tokio::test(start_paused = true)]
async fn if_required_asks_before_a_drain_or_after_the_command() {
    let mut rig = Rig::new(1, 2).installed().await;
    assert!(rig.plan(&reboot_when(When::Required, "", None)).await.is_empty());
    rig.world.host("w2").write("/run/reboot-required", "");
    rig.run(&reboot_when(When::Required, "", None)).await;
    assert_eq!(rig.did("drain reboot"), ["api: drain w2", "w2: reboot the host"]);

    rig.run(&reboot_when(When::Required, "", Some("touch /patched"))).await;
    assert_eq!((boots(&rig), rig.did("run").len()), (vec![0, 0, 1], 3));
    rig.run(&reboot_when(When::Required, "", Some("touch /run/reboot-required"))).await;
    assert!(boots(&rig) == [1, 1, 2] && all_serve(&rig));
}

#[tokio::test(start_paused = true)]
async fn a_failed_command_or_a_host_that_comes_back_broken_stops_the_rest() {
    let mut rig = Rig::new(1, 2).installed().await;
    let mut said = vec![rig.failure(&reboot("", Some("false"))).await];
    assert_eq!((boots(&rig), rig.world.api.nodes["w1"].cordon), (vec![0; 3], Some(Cordon::Kpush)));

    let good = rig.world.host("w1").files["/etc/kubernetes/kubelet.yaml"].text.clone();
    rig.world.host("w1").write("/etc/kubernetes/kubelet.yaml", format!("{good}# {CRASHES}\n"));
    said.push(rig.failure(&reboot("", None)).await);
    assert_eq!(boots(&rig), [0, 1, 0]);
    assert_snapshot!(said.join("\n\n"));

    rig.run(&up()).await;
    rig.run(&reboot("", None)).await;
    assert!(boots(&rig) == [1; 3] && all_serve(&rig));
}

#[tokio::test(start_paused = true)]
async fn what_is_refused() {
    let mut said = vec![Rig::new(1, 1).refusal(&reboot("", None)).await];
    let mut rig = Rig::new(3, 2).installed().await;
    said.push(rig.refusal(&reboot("w11", None)).await);
    for (off, limit) in [("m2", "masters"), ("w2", "web")] {
        rig.world.host(off).on = false;
        said.push(rig.refusal(&reboot(limit, None)).await);
        rig.world.host(off).on = true;
    }
    let pod = Pod { name: "default/lone".into(), node: "w1".into(), ..Pod::default() };
    rig.world.workloads.pods.push(pod);
    said.push(rig.refusal(&reboot("", None)).await);
    let Command::Up(mut options) = reboot("w1", None) else { unreachable!() };
    options.drain = Drain::Skip;
    rig.run(&Command::Up(options)).await;
    assert_eq!(rig.did("cordon drain reboot"), ["w1: reboot the host"]);

    rig.append("[components.kube-proxy]\nflags = { v = 2 }");
    kill_at(&mut rig, &up(), "w1: write").await;
    said.push(rig.refusal(&reboot("", None)).await);
    assert_snapshot!(said.join("\n\n"));
}

#[test]
fn a_mark_of_format_1_is_read() {
    let mark: Mark = stored(PATH, include_bytes!("format-1/reboot.json"), FORMAT).unwrap();
    assert_eq!((mark.round.number, mark.stage), (3, Stage::Prepared));
}

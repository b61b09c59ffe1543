//! `kpush reboot`. The world checks quorum and budgets at every action.

use std::time::Duration;

use insta::assert_snapshot;

use super::fixture::{Command, Fixture, up, up_with};
use crate::host::simulated::CRASHES;
use crate::pipeline::Operation;
use crate::plan::operations::reboot::{Request, When};
use crate::plan::{Action, Drain, HostAction, Plan};
use crate::probe::cluster::Cordon;
use crate::probe::read_stored;
use crate::probe::reboot::{FORMAT, Mark, PATH, Stage};
use crate::probe::workloads::Pod;
use crate::ui::{self, Detail};

fn reboot_when(when: When, limit: &str, command: Option<&str>) -> Command {
    up_with(|options| {
        options.operation = Operation::Reboot(Request { command: command.map(str::to_owned), when });
        options.scope.limit = limit.split_terminator(',').map(str::to_owned).collect();
    })
}

pub fn reboot(limit: &str, command: Option<&str>) -> Command {
    reboot_when(When::Always, limit, command)
}

fn boots(fixture: &Fixture) -> Vec<u32> {
    fixture.world.machines.values().map(|machine| machine.boots).collect()
}

fn all_serve(fixture: &Fixture) -> bool {
    fixture.world.api.nodes.values().all(|node| node.ready && node.cordon.is_none())
}

/// Kills the command once the log has a line that starts with `at`.
async fn kill_at(fixture: &mut Fixture, command: &Command, at: &str) {
    let (prepared, world) = (fixture.prepare(command).await.unwrap(), fixture.world.clone());
    fixture.execute(&prepared, usize::MAX).await.unwrap().unwrap();
    let actions = fixture.world.log[world.log.len()..].iter().position(|line| line.starts_with(at)).unwrap() + 1;
    fixture.world = world;
    assert!(fixture.execute(&prepared, actions).await.is_none());
}

#[tokio::test(start_paused = true)]
async fn workers_go_within_their_budget_and_masters_one_by_one_with_the_leader_last() {
    let fixture = Fixture::new(3, 3);
    fixture.set("pools.web", "max_unavailable = 2");
    let mut fixture = fixture.installed().await;
    fixture.world.api.nodes.get_mut("w3").unwrap().cordon = Some(Cordon::Operator);
    assert_snapshot!(
        ui::plan::text(&fixture.plan(&reboot("w1,m1", Some("touch /patched"))).await, Detail::Normal)
            .split("Plan digest")
            .next()
            .unwrap()
    );

    fixture.run(&reboot("", Some("touch /patched"))).await;
    assert_eq!(
        fixture.did("reboot"),
        ["w1", "w2", "w3", "m2", "m3", "m1"].map(|name| format!("{name}: reboot the host"))
    );
    let turn = ["api: cordon w1", "api: drain w1", "w1: run touch /patched", "w1: reboot the host", "api: uncordon w1"];
    assert_eq!(fixture.did("cordon drain run reboot uncordon")[..5], turn);
    assert_eq!((fixture.world.most_out, fixture.world.api.nodes["w3"].cordon), (2, Some(Cordon::Operator)));
    fixture.assert_converged().await;

    fixture.run(&reboot("", Some("touch /patched"))).await;
    assert_eq!(boots(&fixture), [2; 6]);
}

#[tokio::test(start_paused = true)]
async fn killed_anywhere_it_is_finished_with_no_host_rebooted_twice() {
    let mut fixture = Fixture::new(3, 1).installed().await;
    let command = reboot("", Some("touch /patched"));
    let (prepared, world) = (fixture.prepare(&command).await.unwrap(), fixture.world.clone());
    fixture.execute(&prepared, usize::MAX).await.unwrap().unwrap();
    let actions = fixture.world.log.len();
    assert!(actions > 25);
    // Stop short of the last action: after it the round is over, and the same command would begin another.
    for count in 1..actions {
        fixture.world = world.clone();
        assert!(fixture.execute(&prepared, count).await.is_none());
        let place = format!("killed after `{}`", fixture.world.log.last().unwrap());
        // While a host is still down, a rerun refuses or leaves it out.
        if count % 2 == 0 || place.contains("reboot the host") {
            let finished = fixture.attempt(&command).await.is_ok() && boots(&fixture) == [1; 4] && all_serve(&fixture);
            if finished {
                continue;
            }
        }
        tokio::time::sleep(Duration::from_secs(60)).await;
        fixture.attempt(&command).await.unwrap_or_else(|error| panic!("{place}: {error}"));
        assert!(boots(&fixture) == [1; 4] && all_serve(&fixture), "{place}: {:#?}", fixture.world.log);
        assert!(fixture.world.machines.values().all(|machine| machine.files.contains_key("/patched")), "{place}");
    }
}

#[tokio::test(start_paused = true)]
async fn only_the_same_request_within_a_week_is_resumed() {
    let mut fixture = Fixture::new(1, 2).installed().await;
    kill_at(&mut fixture, &reboot("", None), "api: cordon w2").await;
    let reboots = async |fixture: &mut Fixture, command| {
        let plan = fixture.plan(&command).await;
        plan.steps().filter(|step| step.action.describe().0 == "reboot").count()
    };
    assert_eq!(reboots(&mut fixture, reboot("", None)).await, 2);
    assert!(fixture.plan(&reboot("", None)).await.notes[0].ends_with("which finished with w1"));
    assert_eq!(reboots(&mut fixture, reboot("", Some("touch /patched"))).await, 3);
    assert_eq!(reboots(&mut fixture, reboot("web", None)).await, 2);
    fixture.today += time::Duration::days(8);
    assert_eq!(reboots(&mut fixture, reboot("", None)).await, 3);
}

#[tokio::test(start_paused = true)]
async fn if_required_asks_before_a_drain_or_after_the_command() {
    let mut fixture = Fixture::new(1, 2).installed().await;
    assert!(fixture.plan(&reboot_when(When::Required, "", None)).await.is_empty());
    fixture.world.host("w2").write("/run/reboot-required", "");
    fixture.run(&reboot_when(When::Required, "", None)).await;
    assert_eq!(fixture.did("drain reboot"), ["api: drain w2", "w2: reboot the host"]);

    fixture.run(&reboot_when(When::Required, "", Some("touch /patched"))).await;
    assert_eq!((boots(&fixture), fixture.did("run").len()), (vec![0, 0, 1], 3));
    fixture.run(&reboot_when(When::Required, "", Some("touch /run/reboot-required"))).await;
    assert!(boots(&fixture) == [1, 1, 2] && all_serve(&fixture));
}

#[tokio::test(start_paused = true)]
async fn a_failed_command_or_a_host_that_comes_back_broken_stops_the_rest() {
    let mut fixture = Fixture::new(1, 2).installed().await;
    let mut said = vec![fixture.failure(&reboot("", Some("false"))).await];
    assert_eq!((boots(&fixture), fixture.world.api.nodes["w1"].cordon), (vec![0; 3], Some(Cordon::Kpush)));

    let good = fixture.world.host("w1").files["/etc/kubernetes/kubelet.yaml"].text.clone();
    fixture.world.host("w1").write("/etc/kubernetes/kubelet.yaml", format!("{good}# {CRASHES}\n"));
    said.push(fixture.failure(&reboot("", None)).await);
    assert_eq!(boots(&fixture), [0, 1, 0]);
    assert_snapshot!(said.join("\n\n"));

    fixture.run(&up()).await;
    fixture.run(&reboot("", None)).await;
    assert!(boots(&fixture) == [1; 3] && all_serve(&fixture));
}

#[tokio::test(start_paused = true)]
async fn what_is_refused() {
    let mut said = vec![Fixture::new(1, 1).refusal(&reboot("", None)).await];
    let mut fixture = Fixture::new(3, 2).installed().await;
    said.push(fixture.refusal(&reboot("w11", None)).await);
    for (off, limit) in [("m2", "masters"), ("w2", "web")] {
        fixture.world.host(off).on = false;
        said.push(fixture.refusal(&reboot(limit, None)).await);
        fixture.world.host(off).on = true;
    }
    let pod = Pod { name: "default/lone".into(), node: "w1".into(), ..Pod::default() };
    fixture.world.workloads.pods.push(pod);
    said.push(fixture.refusal(&reboot("", None)).await);
    let Command::Up(mut options) = reboot("w1", None) else { unreachable!() };
    options.drain = Drain::Skip;
    fixture.run(&Command::Up(options)).await;
    assert_eq!(fixture.did("cordon drain reboot"), ["w1: reboot the host"]);

    fixture.append("[components.kube-proxy]\nflags = { v = 2 }");
    kill_at(&mut fixture, &up(), "w1: write").await;
    said.push(fixture.refusal(&reboot("", None)).await);
    assert_snapshot!(said.join("\n\n"));
}

#[test]
fn a_mark_of_format_1_is_read() {
    let mark: Mark = read_stored(PATH, include_bytes!("format-1/reboot.json"), FORMAT).unwrap();
    assert_eq!((mark.round.number, mark.stage), (3, Stage::Prepared));
}

#[tokio::test(start_paused = true)]
async fn a_ready_node_whose_network_pods_are_down_stays_cordoned_and_stops_the_rest() {
    let fixture = Fixture::new(1, 2);
    fixture.replace("\"routes\"", "\"flannel\"");
    let mut fixture = fixture.installed().await;
    fixture.world.faults.lacks_network_pods = Some("w1".to_owned());
    for command in [reboot("", None), up()] {
        let failure = fixture.failure(&command).await;
        assert!(failure.contains("w1: network: gate flannel's pod, kpush-policy's pod: not within 5m"), "{failure}");
        let node = &fixture.world.api.nodes["w1"];
        assert_eq!((boots(&fixture), node.ready, node.cordon), (vec![0, 1, 0], true, Some(Cordon::Kpush)));
    }
    fixture.world.faults.lacks_network_pods = None;
    fixture.run(&reboot("", None)).await;
    assert!(boots(&fixture) == [1; 3] && all_serve(&fixture));
}

#[tokio::test(start_paused = true)]
async fn a_run_that_drains_the_only_node_warns_and_waits_for_dns() {
    for (workers, is_alone) in [(0, true), (1, false)] {
        let mut fixture = Fixture::new(1, workers).installed().await;
        fixture.publish("kubernetes", "1.35.0", "");
        for command in [reboot("", None), Command::Upgrade("kubernetes", "1.35.0")] {
            let plan = fixture.plan(&command).await;
            assert_eq!(ends_with_dns(&plan), is_alone);
            assert_eq!(plan.notes.iter().any(|note| note.ends_with("from its drain until it is uncordoned")), is_alone);
            fixture.run(&command).await;
        }
    }
}

fn ends_with_dns(plan: &Plan) -> bool {
    let last = plan.steps().filter(|step| !matches!(step.action, Action::Host(HostAction::Record { .. }))).last();
    matches!(&last.unwrap().action, Action::Await { objects, .. } if objects[0].name == "coredns")
}

#[tokio::test(start_paused = true)]
async fn the_operators_cordon_of_the_only_node_is_said_to_keep_dns_down() {
    let mut fixture = Fixture::new(1, 0).installed().await;
    fixture.world.api.nodes.get_mut("m1").unwrap().cordon = Some(Cordon::Operator);
    let plan = fixture.plan(&reboot("", None)).await;
    assert!(plan.notes.iter().any(|note| note.contains("until you run `kubectl uncordon m1`")), "{:?}", plan.notes);
    assert!(!ends_with_dns(&plan));
}

#[tokio::test(start_paused = true)]
async fn a_round_stays_open_until_dns_is_back_on_the_only_node() {
    let (mut fixture, command) = (Fixture::new(1, 0).installed().await, reboot("", None));
    let plan = fixture.plan(&command).await;
    let from_the_wait = plan.steps().skip_while(|step| !matches!(step.action, Action::Await { .. }));
    assert_eq!(from_the_wait.filter(|step| matches!(step.action, Action::Host(HostAction::Record { .. }))).count(), 2);
    kill_at(&mut fixture, &command, "api: uncordon m1").await;
    let rest = fixture.plan(&command).await;
    assert!(ends_with_dns(&rest) && rest.notes[0].ends_with("so it is only checked"));
    fixture.run(&command).await;
    assert_eq!(boots(&fixture), [1]);
}

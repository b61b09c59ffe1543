//! Hooks around a drain. The simulated ones take a host out of its pool's balancer, and put it back.

use std::time::Duration;

use insta::assert_snapshot;
use serde_json::json;

use super::fixture::{Command, Fixture, end_maintenance, start_maintenance, up, up_with};
use super::reboots::reboot;
use super::restores::back_up;
use crate::host::simulated::CRASHES;
use crate::inventory::{self, Sourced};
use crate::pipeline::membership::IfUnreachable;
use crate::plan::Drain;
use crate::probe::cluster::Cordon;
use crate::ui::{self, Detail};

const HOOKS: &str = "hooks.before_drain = [{ local = ['./lb', 'out'] }, { host = 'sync' }]
hooks.after_ready = { local = ['./lb', 'in'] }";
const W2: &str = "  \"w2=198.51.100.22\",\n";

/// m1, and w1 and w2 in `web`, which has hooks.
fn bare() -> Fixture {
    let fixture = Fixture::new(1, 2);
    fixture.set("pools.web", HOOKS);
    fixture
}

/// That cluster, with an edit that makes `up` drain both workers.
async fn before_rollout() -> Fixture {
    let fixture = bare().installed().await;
    fixture
        .write("playbooks/disk.toml", "on.pool = 'web'\ndisrupts = 'drain'\nfiles = [{ path = '/d', content = 'x' }]");
    fixture
}

/// That cluster, with w2 moved in the inventory to `db`, which has hooks of its own.
async fn before_move() -> Fixture {
    let fixture = bare().installed().await;
    fixture.replace(W2, "");
    fixture.append(&format!("[pools.db]\n{}\nhosts = [\n{W2}]", HOOKS.replace("./lb", "./db")));
    fixture
}

fn remove(name: &str, silence: IfUnreachable) -> Command {
    Command::Remove(vec![name.to_owned()], silence)
}

fn add_w3() -> Command {
    Command::Add(vec!["w3=198.51.100.23".to_owned()])
}

fn balanced(fixture: &Fixture) -> String {
    Vec::from_iter(fixture.world.balancers.members.iter().cloned()).join(" ")
}

/// What has happened around drains since the last call, one action on a line.
fn story(fixture: &mut Fixture) -> String {
    let story = fixture.did("cordon hook drain uncordon delete").join("\n");
    fixture.world.log.clear();
    story
}

fn out(host: &str) -> String {
    format!("local: hook before_drain of {host} (./lb out)\n{host}: hook before_drain of {host} (sync)")
}

fn back(host: &str) -> String {
    format!("local: hook after_ready of {host} (./lb in)")
}

fn drained(host: &str) -> String {
    format!("api: cordon {host}\n{}\napi: drain {host}", out(host))
}

fn round_trip(host: &str) -> String {
    format!("{}\n{}\napi: uncordon {host}", drained(host), back(host))
}

/// Kills `first` after each of its actions. `next` must then leave the balancers with `members`, and run only hooks
/// that the first plan permitted. Far from any hook, only every `stride`th action is tried.
async fn kill_everywhere(mut fixture: Fixture, (first, next): (&Command, &Command), stride: usize, members: &str) {
    let prepared = fixture.prepare(first).await.unwrap();
    let (world, inventory, permits) = (fixture.world.clone(), fixture.inventory(), prepared.1.plan.permits());
    fixture.execute(&prepared, usize::MAX).await.unwrap().unwrap();
    let log = fixture.world.log.clone();
    assert!(log.iter().any(|line| line.contains(": hook ")));
    let is_near_hook = |count: &usize| log[count - 1..].iter().take(3).any(|line| line.contains(": hook "));
    for count in (1..=log.len()).filter(|count| count % stride == 0 || is_near_hook(count)) {
        fixture.world = world.clone();
        fixture.write("kpush.toml", &inventory);
        assert!(fixture.execute(&prepared, count).await.is_none());
        let place = format!("killed after `{}`", fixture.world.log.last().unwrap());
        if !fixture.world.machines.values().all(|machine| machine.on) {
            tokio::time::sleep(Duration::from_mins(5)).await;
        }
        let rest = fixture.prepare(next).await.unwrap_or_else(|error| panic!("{place}: {error}"));
        let beyond = rest.1.plan.beyond(&permits).into_iter().map(|(_, step)| step.action.describe());
        assert_eq!(Vec::from_iter(beyond.filter(|(action, _)| *action == "hook")), [], "{place}");
        fixture.execute(&rest, usize::MAX).await.unwrap().unwrap_or_else(|error| panic!("{place}: {error}"));
        assert_eq!(balanced(&fixture), members, "{place}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_rollout_takes_each_node_out_and_puts_it_back_before_the_next() {
    let mut fixture = before_rollout().await;
    assert_eq!(balanced(&fixture), "web/w1 web/w2");
    let plan = fixture.plan(&up()).await;
    let text = ui::plan::text(&plan, Detail::Brief);
    assert!(text.contains("  hook     before_drain of w1 (./lb out): it runs on this machine\n"), "{text}");
    assert_eq!(story(&mut fixture), "");

    fixture.replace("'sync' }", "'sync', timeout = '1s' }");
    let other = fixture.plan(&up()).await;
    assert!(other.digest() != plan.digest() && !other.beyond(&plan.permits()).is_empty());

    fixture.converge().await;
    assert_eq!(story(&mut fixture), [round_trip("w1"), round_trip("w2")].join("\n"));
    let told = Vec::from_iter(fixture.world.balancers.told.iter().map(|(name, value)| format!("{name}={value}")));
    assert_eq!(
        told.join(" "),
        "KPUSH_ADDRESS=198.51.100.22 KPUSH_CLUSTER=test KPUSH_HOOK=after_ready KPUSH_HOST=w2 \
         KPUSH_NODE_IP=198.51.100.22 KPUSH_NODE_IPS=198.51.100.22 KPUSH_POOL=web KPUSH_ROLE=worker"
    );

    fixture.append("[components.kubelet]\nflags = { v = 3 }");
    fixture.converge().await;
    assert_eq!(story(&mut fixture), "", "a restart that needs no drain runs no hook");
}

#[tokio::test(start_paused = true)]
async fn a_failed_hook_stops_the_rollout_and_the_next_run_begins_with_that_node() {
    let mut fixture = before_rollout().await;
    fixture.world.balancers.failing = vec!["before_drain of w1 (sync)".to_owned()];
    let before = fixture.failure(&up()).await;
    let retreat =
        format!("api: cordon w1\nlocal: hook before_drain of w1 (./lb out)\n{}\napi: uncordon w1", back("w1"));
    assert_eq!(story(&mut fixture), retreat);

    fixture.world.balancers.failing = vec!["after_ready".to_owned()];
    let after = fixture.failure(&up()).await;
    assert_eq!(story(&mut fixture), drained("w1"));
    fixture.failure(&up()).await;
    assert_eq!(story(&mut fixture), "");
    assert_snapshot!(format!("{before}\n\n{after}"));

    fixture.world.balancers.failing.clear();
    fixture.converge().await;
    assert_eq!(story(&mut fixture), format!("{}\napi: uncordon w1\n{}", back("w1"), round_trip("w2")));
}

#[tokio::test(start_paused = true)]
async fn an_undo_puts_the_node_back() {
    let mut fixture = bare().installed().await;
    fixture.publish("containerd", "1.7.31", CRASHES);
    let error = fixture.failure(&Command::Upgrade("containerd", "1.7.31")).await;
    assert!(error.contains("w1 is back on what it had before"), "{error}");
    assert_eq!(story(&mut fixture), round_trip("w1"));
}

#[tokio::test(start_paused = true)]
async fn hooks_run_and_stay_owed_where_kpush_does_not_cordon() {
    let no_drain = up_with(|options| options.drain = Drain::Skip);
    for (command, cordon, drain) in [(no_drain, None, ""), (up(), Some(Cordon::Operator), "\napi: drain w1")] {
        let mut fixture = before_rollout().await;
        fixture.world.api.nodes.get_mut("w1").unwrap().cordon = cordon;
        fixture.world.balancers.failing = vec!["after_ready".to_owned()];
        fixture.failure(&command).await;
        assert_eq!(story(&mut fixture), out("w1") + drain);
        let problem = "w1: its after_ready hooks have not passed since it was taken out; `kpush up` runs them";
        assert_eq!(fixture.problems().await[0], problem);

        fixture.world.balancers.failing.clear();
        fixture.run(&command).await;
        assert!(story(&mut fixture).starts_with(&back("w1")));
        assert_eq!((fixture.world.api.nodes["w1"].cordon, fixture.problems().await), (cordon, vec![]));
    }
}

#[tokio::test(start_paused = true)]
async fn a_reboot_has_hooks_and_a_node_in_maintenance_stays_out() {
    let mut fixture = bare().installed().await;
    fixture.run(&reboot("w1", None)).await;
    assert_eq!(story(&mut fixture), round_trip("w1"));

    fixture.run(&start_maintenance("w1")).await;
    fixture.run(&up()).await;
    assert_eq!((story(&mut fixture), balanced(&fixture)), (drained("w1"), "web/w2".to_owned()));
    fixture.write("playbooks/disk.toml", "disrupts = 'drain'\nfiles = [{ path = '/d', content = 'x' }]");
    fixture.run(&end_maintenance("w1")).await;
    assert_eq!(story(&mut fixture), format!("api: drain w1\n{}\napi: uncordon w1", back("w1")));
}

#[tokio::test(start_paused = true)]
async fn a_node_leaves_by_its_old_pools_hooks_and_returns_by_its_new_ones() {
    let mut fixture = before_move().await;
    fixture.converge().await;
    assert_eq!(story(&mut fixture), round_trip("w2").replace("./lb in", "./db in"));
    assert_eq!(balanced(&fixture), "db/w2 web/w1");
}

#[tokio::test(start_paused = true)]
async fn a_removal_takes_the_node_out_and_one_that_fails_puts_it_back() {
    let mut fixture = bare().installed().await;
    fixture.world.balancers.failing = vec!["before_drain of w2 (sync)".to_owned()];
    let error = fixture.failure(&remove("w2", IfUnreachable::Refuse)).await;
    assert!(error.contains("before_drain of w2 (sync): exit status 1"), "{error}");
    assert!(story(&mut fixture).ends_with(&format!("{}\napi: uncordon w2", back("w2"))));

    fixture.world.balancers.failing.clear();
    fixture.run(&remove("w2", IfUnreachable::Refuse)).await;
    assert_eq!(story(&mut fixture), format!("{}\napi: delete Node w2", drained("w2")));
    assert_eq!(balanced(&fixture), "web/w1");
}

#[tokio::test(start_paused = true)]
async fn a_node_that_cannot_be_drained_still_leaves_the_balancer() {
    let mut fixture = bare().installed().await;
    let (world, inventory) = (fixture.world.clone(), fixture.inventory());
    fixture.world.host("w2").stop("kubelet.service");
    fixture.run(&remove("w2", IfUnreachable::Refuse)).await;
    assert_eq!(story(&mut fixture), format!("{}\napi: delete Node w2", out("w2")));

    for inventory in [inventory.clone(), inventory.replace(W2, "")] {
        fixture.world = world.clone();
        fixture.write("kpush.toml", inventory);
        fixture.world.host("w2").on = false;
        let notes = fixture.plan(&remove("w2", IfUnreachable::Dead)).await.notes;
        assert!(notes.contains(&"w2 does not answer, so only its local before_drain hooks run".to_owned()));
        fixture.run(&remove("w2", IfUnreachable::Dead)).await;
        assert_eq!(story(&mut fixture), "local: hook before_drain of w2 (./lb out)\napi: delete Node w2");
        assert_eq!(balanced(&fixture), "web/w1");
    }
}

#[tokio::test(start_paused = true)]
async fn new_hooks_run_once_on_every_node_and_a_narrower_level_replaces_them() {
    let mut fixture = Fixture::new(1, 2).installed().await;
    fixture.append("[hooks]\nafter_ready = { local = ['./lb', 'in'] }");
    fixture.set("masters", "hooks.after_ready = []");
    fixture
        .replace("\"w2=198.51.100.22\"", "{ name = 'w2', address = '198.51.100.22', hooks.after_ready.host = 'up' }");
    assert!(!fixture.plan(&up()).await.disrupts());
    fixture.converge().await;
    assert_eq!(story(&mut fixture), format!("{}\nw2: hook after_ready of w2 (up)", back("w1")));
}

#[tokio::test(start_paused = true)]
async fn a_restore_runs_no_hook_and_leaves_every_node_owed_after_ready() {
    let mut fixture = bare().installed().await;
    let restore = back_up(&mut fixture).await;
    fixture.world.balancers.members.clear();
    fixture.run(&restore).await;
    assert_eq!(story(&mut fixture), "");
    fixture.converge().await;
    assert_eq!(balanced(&fixture), "web/w1 web/w2");
}

#[test]
fn a_source_cannot_name_a_program_to_run() {
    let (fixture, mut sourced) = (Fixture::new(1, 1), Sourced::default());
    fixture.set("pools.web", "source.file = 'hosts.json'");
    let hosts = json!([{ "address": "198.51.100.23", "hooks": { "after_ready": { "local": ["reboot"] } } }]);
    sourced.add("pools.web.source", hosts).unwrap();
    let error = inventory::parse_with(&inventory::Files::alone(fixture.inventory().as_bytes(), "kpush.toml"), &sourced)
        .unwrap_err();
    assert!(error.to_string().contains("a source may not give a host `hooks`"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn mistakes_in_hooks() {
    let mut fixture = Fixture::new(1, 1);
    fixture.append(
        "[hooks]\nbefore_drian = []\nbefore_drain = [\n'./lb out',\n{ local = './lb out' },\n{ local = [] },\n\
         { local = ['a'], host = 'b' },\n{ host = ' ' },\n{ host = \"a\\u001b\" },\n{ host = 'a', timeout = '0s' },\n]",
    );
    fixture.set("masters", "hooks = 'none'");
    fixture.set("pools.web", "hooks.after_ready = { timeout = '1s' }");
    assert_snapshot!(fixture.refusal(&up()).await);
}

#[tokio::test(start_paused = true)]
async fn no_kill_of_a_rollout_forgets_a_node() {
    kill_everywhere(before_rollout().await, (&up(), &up()), 1, "web/w1 web/w2").await;
    let no_drain = up_with(|options| options.drain = Drain::Skip);
    kill_everywhere(before_rollout().await, (&no_drain, &no_drain), 1, "web/w1 web/w2").await;
}

#[tokio::test(start_paused = true)]
async fn no_kill_of_a_reboot_or_a_move_forgets_a_node() {
    for next in [reboot("w1", None), up()] {
        kill_everywhere(bare().installed().await, (&reboot("w1", None), &next), 1, "web/w1 web/w2").await;
    }
    kill_everywhere(before_move().await, (&up(), &up()), 1, "db/w2 web/w1").await;
}

#[tokio::test(start_paused = true)]
async fn no_kill_of_an_install_forgets_a_new_node() {
    kill_everywhere(bare(), (&up(), &up()), 40, "web/w1 web/w2").await;
    kill_everywhere(bare().installed().await, (&add_w3(), &up()), 10, "web/w1 web/w2 web/w3").await;
}

#[tokio::test(start_paused = true)]
async fn up_puts_back_a_node_whose_removal_or_maintenance_was_killed_before_it_was_recorded() {
    for command in [remove("w2", IfUnreachable::Refuse), start_maintenance("w2")] {
        let mut fixture = bare().installed().await;
        let (prepared, world) = (fixture.prepare(&command).await.unwrap(), fixture.world.clone());
        for count in 1.. {
            fixture.world = world.clone();
            assert!(fixture.execute(&prepared, count).await.is_none());
            let is_drained = !fixture.did("drain").is_empty();
            fixture.converge().await;
            assert_eq!(balanced(&fixture), "web/w1 web/w2", "killed after {count} actions");
            if is_drained {
                break;
            }
        }
    }
}

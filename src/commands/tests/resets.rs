//! `kpush reset` leaves hosts as they were before kpush, however far an earlier `up` or `reset` got.

use std::collections::BTreeSet;

use insta::assert_snapshot;

use super::fixture::{Command, Fixture, up, up_with, up_within};
use crate::pipeline::Operation;
use crate::probe::MEMBERSHIP_PATH;

fn reset() -> Command {
    up_with(|options| options.operation = Operation::Reset)
}

/// Each host's files, running units and routes. Its store must be empty.
fn belongings(fixture: &Fixture) -> BTreeSet<String> {
    let mut lines = BTreeSet::new();
    for machine in fixture.world.machines.values() {
        let name = &machine.facts.hostname;
        lines.extend(machine.files.iter().map(|(path, file)| format!("{name} {path} {file:?}")));
        let running = machine.units.iter().filter(|(_, unit)| unit.enabled || unit.process.is_some());
        lines.extend(
            running.map(|(unit, state)| format!("{name} {unit} {} {}", state.enabled, state.process.is_some())),
        );
        lines.insert(format!("{name} {:?} {}", machine.facts.routes, machine.store.len()));
    }
    lines
}

/// A fixture whose hosts have files of their own, some of which kpush replaces.
fn lived_in(masters: usize, workers: usize) -> Fixture {
    let mut fixture = Fixture::new(masters, workers);
    for machine in fixture.world.machines.values_mut() {
        machine.write("/etc/containerd/config.toml", "the distribution's");
        machine.write("/etc/kubernetes/manifests/mine.yaml", "mine");
        fixture.world.departing.insert(machine.facts.hostname.clone());
    }
    fixture
}

#[tokio::test(start_paused = true)]
async fn it_takes_all_away_and_up_builds_a_new_cluster() {
    let mut fixture = lived_in(3, 1);
    fixture.write("playbooks/motd.toml", "files = [{ path = '/etc/motd', content = 'hello' }]");
    let before = belongings(&fixture);
    fixture.converge().await;
    let first = fixture.record().id;
    std::fs::remove_file(fixture.path("playbooks/motd.toml")).unwrap();

    let plan = fixture.plan(&reset()).await;
    assert!(plan.disrupts() && plan.notes[0].starts_with("this destroys the cluster test on m1, m2, m3, w1: "));
    fixture.run(&reset()).await;
    assert_eq!(belongings(&fixture), before);
    assert!(fixture.plan(&reset()).await.is_empty());

    (fixture.world.etcd, fixture.world.api, fixture.world.departing) = Default::default();
    fixture.converge().await;
    assert_ne!(fixture.record().id, first);
}

#[tokio::test(start_paused = true)]
async fn it_works_after_a_first_up_that_stopped_anywhere_and_after_a_reset_that_did() {
    let mut fixture = lived_in(1, 0);
    let before = belongings(&fixture);
    for command in [up(), reset()] {
        let (prepared, world) = (fixture.prepare(&command).await.unwrap(), fixture.world.clone());
        for count in 1.. {
            fixture.world = world.clone();
            if fixture.execute(&prepared, count).await.is_some() {
                assert!(count > 40, "only {count} actions");
                break;
            }
            let place = format!("killed after `{}`", fixture.world.log.last().unwrap());
            fixture.attempt(&reset()).await.unwrap_or_else(|error| panic!("{place}: {error}"));
            let after = belongings(&fixture);
            assert!(after == before, "{place}: has {:#?}, and lacks {:#?}", &after - &before, &before - &after);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_daemon_that_ran_before_kpush_runs_on() {
    for (runtime, unit) in [("docker", "docker.service"), ("containerd", "containerd.service")] {
        let mut fixture = Fixture::of("1.34.3", runtime, 1, 1);
        let w1 = fixture.world.host("w1");
        w1.commands.insert("dockerd".to_owned());
        w1.write(&format!("/lib/systemd/system/{unit}"), "ExecStart=/usr/bin/daemon\n");
        w1.load(unit).unwrap().enabled = true;
        w1.start(unit, tokio::time::Instant::now()).unwrap();
        let before = belongings(&fixture);
        let mut fixture = fixture.installed().await;
        fixture.world.departing.extend(["m1".to_owned(), "w1".to_owned()]);
        fixture.run(&reset()).await;
        assert_eq!(belongings(&fixture), before);
        assert!(!fixture.did("stop").contains(&"w1: stop docker.service"));
    }
}

#[tokio::test(start_paused = true)]
async fn another_installers_data_stays_on_a_host_that_only_got_a_users_playbook() {
    let mut fixture = Fixture::new(1, 0);
    fixture.write("playbooks/motd.toml", "files = [{ path = '/etc/motd', content = 'hello' }]");
    for path in ["/var/lib/etcd/member/wal", "/var/lib/kubelet/config.yaml", "/etc/kubernetes/kubelet.conf"] {
        fixture.world.host("m1").write(path, "theirs");
    }
    let before = belongings(&fixture);
    fixture.run(&up_within("", "motd")).await;
    fixture.run(&reset()).await;
    assert_eq!((belongings(&fixture), fixture.did("halt purge wipe")), (before, vec!["m1: wipe kpush's own state"]));
}

#[tokio::test(start_paused = true)]
async fn a_host_that_was_away_is_wiped_later_and_another_clusters_is_refused() {
    let mut fixture = lived_in(1, 1);
    let before = belongings(&fixture);
    fixture.converge().await;
    let (id, joined) = (fixture.record().id, fixture.world.host("w1").files[MEMBERSHIP_PATH].text.clone());
    fixture.world.host("w1").write(MEMBERSHIP_PATH, joined.replace(&id, "other"));
    let mut said = vec![fixture.refusal(&reset()).await];
    fixture.world.host("w1").write(MEMBERSHIP_PATH, joined);
    fixture.replace("name = \"test\"", "name = \"staging\"");
    said.push(fixture.refusal(&reset()).await);
    fixture.replace("name = \"staging\"", "name = \"test\"");
    assert_snapshot!(said.join("\n\n"));

    fixture.world.host("w1").on = false;
    assert_eq!(fixture.prepare(&reset()).await.unwrap().1.silent.len(), 1);
    fixture.run(&reset()).await;
    fixture.world.host("w1").on = true;
    fixture.run(&reset()).await;
    assert_eq!(belongings(&fixture), before);
}

#[tokio::test(start_paused = true)]
async fn the_keys_go_first_and_the_way_in_last() {
    let fixture = lived_in(1, 0);
    let file = |path: &str| format!("files = [{{ path = '{path}', content = 'x' }}]");
    fixture.write("playbooks/a.toml", file("/etc/motd"));
    fixture.write("playbooks/login.toml", file("/etc/ssh/sshd_config.d/ops.conf"));
    fixture.write("playbooks/sudo.toml", file("/etc/sudoers.d/ops"));
    let mut fixture = fixture.installed().await;
    fixture.run(&reset()).await;
    let last = [
        "wipe the cluster's keys",
        "wipe the pods' folders and firewall rules",
        "wipe the pod network",
        "wipe etcd's data",
        "remove /etc/motd",
        "remove /etc/sudoers.d/ops",
        "remove /etc/ssh/sshd_config.d/ops.conf",
        "wipe kpush's own state",
    ];
    assert!(fixture.world.log.ends_with(&last.map(|line| format!("m1: {line}"))), "{:#?}", fixture.world.log);
}

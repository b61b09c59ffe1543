//! `kpush reset` leaves hosts as they were before kpush, however far either of them got.

use std::collections::BTreeSet;

use insta::assert_snapshot;

use super::rig::{Command, Rig, up, up_with, up_within};
use crate::converge::Errand;
use crate::observe::MEMBERSHIP_PATH;

fn reset() -> Command {
    up_with(|options| options.errand = Errand::Reset)
}

/// Each host's files, running units and routes. Its store must be empty.
fn belongings(rig: &Rig) -> BTreeSet<String> {
    let mut lines = BTreeSet::new();
    for machine in rig.world.machines.values() {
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

/// Hosts with things of their own, some of which kpush replaces.
fn lived_in(masters: usize, workers: usize) -> Rig {
    let mut rig = Rig::new(masters, workers);
    for machine in rig.world.machines.values_mut() {
        machine.write("/etc/containerd/config.toml", "the distribution's");
        machine.write("/etc/kubernetes/manifests/mine.yaml", "mine");
        rig.world.departing.insert(machine.facts.hostname.clone());
    }
    rig
}

#[tokio::test(start_paused = true)]
async fn it_takes_all_away_and_up_builds_a_new_cluster() {
    let mut rig = lived_in(3, 1);
    rig.write("playbooks/motd.toml", "files = [{ path = '/etc/motd', content = 'hello' }]");
    let before = belongings(&rig);
    rig.converge().await;
    let first = rig.record().id;
    std::fs::remove_file(rig.path("playbooks/motd.toml")).unwrap();

    let plan = rig.plan(&reset()).await;
    assert!(plan.disrupts() && plan.notes[0].starts_with("this destroys the cluster test on m1, m2, m3, w1: "));
    rig.run(&reset()).await;
    assert_eq!(belongings(&rig), before);
    assert!(rig.plan(&reset()).await.is_empty());

    (rig.world.etcd, rig.world.api, rig.world.departing) = Default::default();
    rig.converge().await;
    assert_ne!(rig.record().id, first);
}

#[tokio::test(start_paused = true)]
async fn it_works_after_a_first_up_that_stopped_anywhere_and_after_a_reset_that_did() {
    let mut rig = lived_in(1, 0);
    let before = belongings(&rig);
    for command in [up(), reset()] {
        let (prepared, world) = (rig.prepare(&command).await.unwrap(), rig.world.clone());
        for count in 1.. {
            rig.world = world.clone();
            if rig.execute(&prepared, count).await.is_some() {
                assert!(count > 40, "only {count} actions");
                break;
            }
            let place = format!("killed after `{}`", rig.world.log.last().unwrap());
            rig.attempt(&reset()).await.unwrap_or_else(|error| panic!("{place}: {error}"));
            let after = belongings(&rig);
            assert!(after == before, "{place}: has {:#?}, and lacks {:#?}", &after - &before, &before - &after);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_daemon_that_ran_before_kpush_runs_on() {
    for (runtime, unit) in [("docker", "docker.service"), ("containerd", "containerd.service")] {
        let mut rig = Rig::of("1.34.3", runtime, 1, 1);
        let w1 = rig.world.host("w1");
        w1.commands.insert("dockerd".to_owned());
        w1.write(&format!("/lib/systemd/system/{unit}"), "ExecStart=/usr/bin/daemon\n");
        w1.load(unit).unwrap().enabled = true;
        w1.start(unit, tokio::time::Instant::now()).unwrap();
        let before = belongings(&rig);
        let mut rig = rig.installed().await;
        rig.world.departing.extend(["m1".to_owned(), "w1".to_owned()]);
        rig.run(&reset()).await;
        assert_eq!(belongings(&rig), before);
        assert!(!rig.did("stop").contains(&"w1: stop docker.service"));
    }
}

#[tokio::test(start_paused = true)]
async fn another_installers_data_stays_on_a_host_that_only_got_a_users_playbook() {
    let mut rig = Rig::new(1, 0);
    rig.write("playbooks/motd.toml", "files = [{ path = '/etc/motd', content = 'hello' }]");
    for path in ["/var/lib/etcd/member/wal", "/var/lib/kubelet/config.yaml", "/etc/kubernetes/kubelet.conf"] {
        rig.world.host("m1").write(path, "theirs");
    }
    let before = belongings(&rig);
    rig.run(&up_within("", "motd")).await;
    rig.run(&reset()).await;
    assert_eq!((belongings(&rig), rig.did("halt purge wipe")), (before, vec!["m1: wipe kpush's own state"]));
}

#[tokio::test(start_paused = true)]
async fn a_host_that_was_away_is_wiped_later_and_another_clusters_is_refused() {
    let mut rig = lived_in(1, 1);
    let before = belongings(&rig);
    rig.converge().await;
    let (id, joined) = (rig.record().id, rig.world.host("w1").files[MEMBERSHIP_PATH].text.clone());
    rig.world.host("w1").write(MEMBERSHIP_PATH, joined.replace(&id, "other"));
    let mut said = vec![rig.refusal(&reset()).await];
    rig.world.host("w1").write(MEMBERSHIP_PATH, joined);
    rig.replace("name = \"test\"", "name = \"staging\"");
    said.push(rig.refusal(&reset()).await);
    rig.replace("name = \"staging\"", "name = \"test\"");
    assert_snapshot!(said.join("\n\n"));

    rig.world.host("w1").on = false;
    assert_eq!(rig.prepare(&reset()).await.unwrap().1.silent.len(), 1);
    rig.run(&reset()).await;
    rig.world.host("w1").on = true;
    rig.run(&reset()).await;
    assert_eq!(belongings(&rig), before);
}

#[tokio::test(start_paused = true)]
async fn the_keys_go_first_and_the_way_in_last() {
    let rig = lived_in(1, 0);
    let file = |path: &str| format!("files = [{{ path = '{path}', content = 'x' }}]");
    rig.write("playbooks/a.toml", file("/etc/motd"));
    rig.write("playbooks/login.toml", file("/etc/ssh/sshd_config.d/ops.conf"));
    rig.write("playbooks/sudo.toml", file("/etc/sudoers.d/ops"));
    let mut rig = rig.installed().await;
    rig.run(&reset()).await;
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
    assert!(rig.world.log.ends_with(&last.map(|line| format!("m1: {line}"))), "{:#?}", rig.world.log);
}

//! A listed host that cannot join is left out of runs on an existing cluster, and holds up nothing else.

use super::fixture::{Command, Fixture, up, up_with, up_within};
use crate::error::Error;
use crate::pipeline::membership::IfUnreachable;
use crate::plan::Restarts;

/// Lists a bare host after the one at `after`.
fn list(fixture: &mut Fixture, after: &str, entry: &str) {
    fixture.replace(&format!("{after}\","), &format!("{after}\", \"{entry}\","));
    fixture.world.provide(&fixture.project().inventory);
}

/// Runs `command`, which must succeed, and returns why it left hosts out.
async fn left_out(fixture: &mut Fixture, command: &Command) -> String {
    let prepared = fixture.prepare(command).await.unwrap_or_else(|error| panic!("{error}"));
    fixture.execute(&prepared, usize::MAX).await.unwrap().unwrap();
    assert!(prepared.1.has_unfit);
    String::from_iter(prepared.1.silent.iter().map(|error| error.message.as_str()))
}

#[tokio::test(start_paused = true)]
async fn whatever_is_wrong_with_a_new_worker_the_others_are_changed_and_it_is_not() {
    let mut fixture = Fixture::new(1, 1).installed().await;
    list(&mut fixture, "198.51.100.21", "w2=198.51.100.22");
    fixture.append("[components.kubelet]\nflags = { v = 2 }");
    type Case = (&'static str, fn(&mut Fixture));
    let cases: [Case; 5] = [
        ("w2 cannot join: it has 256 MiB", |it| it.world.host("w2").facts.memory = Some(256)),
        ("w2 cannot join: m1: other hosts cannot reach it", |it| it.world.host("m1").dropped_ports = [6443].into()),
        ("w2: no systemd", |it| it.world.host("w2").refusal = Some(Error::failed("no systemd"))),
        ("w2: this host is part of a cluster", |it| it.world.host("w2").write("/var/lib/k0s/kubelet", "")),
        ("w2: it is not clear which address", |it| {
            it.world.host("w2").facts.addresses = ["192.0.2.1", "203.0.113.1"].map(|it| it.parse().unwrap()).into();
        }),
    ];
    let world = fixture.world.clone();
    for (reason, plant) in cases {
        fixture.world = world.clone();
        plant(&mut fixture);
        let said = left_out(&mut fixture, &up()).await;
        assert!(said.starts_with(reason), "{said}");
        assert_eq!(fixture.did("restart"), ["w1: restart kubelet.service", "m1: restart kubelet.service"]);
        assert!(fixture.world.log.iter().all(|line| !line.contains("w2")) && fixture.world.host("w2").lease.is_none());
        assert_eq!(fixture.record().hosts.len(), 2);
    }
}

#[tokio::test(start_paused = true)]
async fn watch_and_a_removal_go_on_and_the_host_joins_once_it_is_mended() {
    let mut fixture = Fixture::new(1, 1).installed().await;
    list(&mut fixture, "198.51.100.21", "w2=198.51.100.22");
    list(&mut fixture, "198.51.100.22", "w3=198.51.100.23");
    fixture.world.host("w2").facts.memory = Some(256);
    assert!(fixture.refusal(&up_within("w2", "")).await.contains("w2: it has 256 MiB"));

    let everyone = fixture.project().inventory.hosts.iter().map(|host| host.id()).collect();
    let watch = up_with(|options| (options.restarts, options.newcomers) = (Restarts::Deferred, everyone));
    left_out(&mut fixture, &watch).await;
    left_out(&mut fixture, &Command::Remove(vec!["w1".to_owned()], IfUnreachable::Refuse)).await;
    assert_eq!(Vec::from_iter(fixture.world.api.nodes.keys()), ["m1", "w3"]);

    fixture.world.host("w2").facts.memory = Some(4096);
    fixture.converge().await;
    assert!(fixture.world.api.nodes["w2"].ready);
}

#[tokio::test(start_paused = true)]
async fn new_masters_are_left_out_only_while_enough_remain() {
    let mut fixture = Fixture::new(1, 0).installed().await;
    list(&mut fixture, "198.51.100.11", "m2=198.51.100.12");
    fixture.world.host("m2").facts.memory = Some(256);
    fixture.append("[components.kubelet]\nflags = { v = 2 }");
    assert!(left_out(&mut fixture, &up()).await.starts_with("m2 cannot join"));
    assert_eq!((fixture.did("restart").len(), fixture.world.etcd.list().len()), (1, 1));

    list(&mut fixture, "198.51.100.12", "m3=198.51.100.13");
    fixture.world.host("m3").facts.memory = Some(256);
    assert!(fixture.refusal(&up()).await.contains("m2, m3: it has 256 MiB"));
}

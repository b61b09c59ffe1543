//! A command that is killed after any action is finished by giving it again, and ends with just the machines asked for.

use std::collections::BTreeSet;

use super::{Fixture, Given, Verb};

/// Kills the command after every `stride`th action, and around each one of the provider's. `make test-all` kills more often.
async fn survives_kills(mut fixture: Fixture, verb: Verb, stride: usize, machines: &str) {
    let (world, inventory) = (fixture.world.clone(), fixture.inventory());
    let made = |fixture: &Fixture| fixture.did("create").len();
    fixture.succeed(verb).await;
    let creations = made(&fixture);
    // A creation is two actions, and has one line in the log.
    let actions =
        fixture.world.log.iter().flat_map(|line| vec![line; 1 + usize::from(line.starts_with("cloud: create"))]);
    let stride = if std::env::var_os("KPUSH_LAB_ALL").is_some() { stride.div_ceil(20) } else { stride };
    let mut kills = BTreeSet::new();
    for (done, line) in (1..).zip(actions) {
        kills.extend((done % stride == 0 || line.starts_with("cloud:")).then_some(done));
        kills.extend((done > 1 && line.starts_with("cloud: delete")).then(|| done - 1));
    }
    assert!(!kills.is_empty());
    for kill in kills {
        fixture.world = world.clone();
        fixture.write("kpush.toml", &inventory);
        if fixture.give(verb, &Given { kill: Some(kill), ..Given::default() }).await.is_some() {
            continue;
        }
        // Once a pool's last old machine has gone, replacing the pool again is a new job.
        let is_done = matches!(verb, Verb::Replace("web")) && fixture.cloud() == machines;
        fixture.succeed(if is_done { Verb::Up } else { verb }).await;
        assert_eq!(made(&fixture), creations, "killed after {kill}");
        match verb {
            Verb::Destroy => assert_eq!(fixture.cloud(), ""),
            _ => fixture.assert_is(machines).await,
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_first_up() {
    survives_kills(Fixture::with_machines(1, 1), Verb::Up, 150, "masters-1 web-1").await;
}

#[tokio::test(start_paused = true)]
async fn scaling() {
    survives_kills(Fixture::with_machines(1, 1).made().await, Verb::Scale("web", 2), 80, "masters-1 web-1 web-2").await;
    survives_kills(Fixture::with_machines(1, 2).made().await, Verb::Scale("web", 1), 40, "masters-1 web-1").await;
}

#[tokio::test(start_paused = true)]
async fn replacing_a_pool() {
    survives_kills(Fixture::with_machines(1, 2).made().await, Verb::Replace("web"), 140, "masters-1 web-3 web-4").await;
}

#[tokio::test(start_paused = true)]
async fn replacing_the_only_master() {
    survives_kills(Fixture::with_machines(1, 1).made().await, Verb::Replace("masters-1"), 70, "masters-2 web-1").await;
}

#[tokio::test(start_paused = true)]
async fn destroying() {
    survives_kills(Fixture::with_machines(3, 2).made().await, Verb::Destroy, 1, "").await;
}

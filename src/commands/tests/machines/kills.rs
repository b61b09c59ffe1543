//! A command that is killed after any action is finished by giving it again, and ends with just the machines asked for.

use super::{Fixture, Given, Verb};

/// Kills the command after every `stride`th action, and after each of its first and last few.
async fn survives_kills(mut fixture: Fixture, verb: Verb, stride: usize, machines: &str) {
    let (world, inventory) = (fixture.world.clone(), fixture.inventory());
    let made = |fixture: &Fixture| fixture.did("create").len();
    fixture.succeed(verb).await;
    let (actions, creations) = (fixture.world.log.len() - world.log.len(), made(&fixture));
    let near_a_machine = |kill: usize| {
        let around = fixture.world.log.iter().skip(kill.saturating_sub(4 + creations)).take(6 + creations);
        around.into_iter().any(|line| line.starts_with("cloud:"))
    };
    let kills = Vec::from_iter((1..actions + creations).filter(|kill| kill % stride == 0 || near_a_machine(*kill)));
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
    survives_kills(Fixture::with_machines(1, 2), Verb::Up, 150, "masters-1 web-1 web-2").await;
}

#[tokio::test(start_paused = true)]
async fn scaling() {
    survives_kills(Fixture::with_machines(1, 1).made().await, Verb::Scale("web", 2), 40, "masters-1 web-1 web-2").await;
    survives_kills(Fixture::with_machines(1, 2).made().await, Verb::Scale("web", 1), 20, "masters-1 web-1").await;
}

#[tokio::test(start_paused = true)]
async fn replacing_a_pool() {
    survives_kills(Fixture::with_machines(1, 2).made().await, Verb::Replace("web"), 70, "masters-1 web-3 web-4").await;
}

#[tokio::test(start_paused = true)]
async fn replacing_the_only_master() {
    survives_kills(Fixture::with_machines(1, 1).made().await, Verb::Replace("masters-1"), 35, "masters-2 web-1").await;
}

#[tokio::test(start_paused = true)]
async fn destroying() {
    survives_kills(Fixture::with_machines(3, 2).made().await, Verb::Destroy, 1, "").await;
}

//! `--expect` and the lock, across a plan of machines and the cluster's plan after it.

use std::cell::Cell;
use std::time::Duration;

use super::{Fixture, Given, Verb, full};
use crate::commands::machines::{Conditions, Halt, Run};
use crate::event::Events;
use crate::host::Provision as _;
use crate::host::simulated::Simulated;
use crate::pipeline::{Options, Prepared};

async fn expecting(fixture: &mut Fixture) -> Given {
    Given { expect: Some(fixture.shown(Verb::Up).await.digest()), ..Given::default() }
}

#[tokio::test(start_paused = true)]
async fn a_retry_is_accepted_wherever_the_run_was_killed() {
    let mut fixture = Fixture::with_machines(1, 0);
    fixture.set("masters", "schedulable = true");
    let rounds = [
        ("", "", "masters-1"),
        ("count = 0", "count = 2", "masters-1 web-1 web-2"),
        ("count = 1", "count = 2", "masters-1 masters-2 web-1 web-2"),
    ];
    for (old, new, machines) in rounds {
        fixture.replace(old, new);
        let given = expecting(&mut fixture).await;
        for kill in [1, 1, 2, 30, 60] {
            if let Some(Err(Halt::Failed(error))) =
                fixture.give(Verb::Up, &Given { kill: Some(kill), ..given.clone() }).await
            {
                panic!("{error}");
            }
        }
        fixture.succeed_with(Verb::Up, &given).await;
        assert_eq!(fixture.cloud(), machines);
        assert!(fixture.succeed_with(Verb::Up, &given).await.plan.is_empty());
    }
}

#[tokio::test(start_paused = true)]
async fn another_folder_or_a_late_retry_makes_no_machine() {
    let mut fixture = Fixture::with_machines(1, 1).made().await;
    fixture.replace("count = 1 }\n\n[artifacts]", "count = 2 }\n\n[artifacts]");
    let (given, approved) = (expecting(&mut fixture).await, fixture.inventory());
    fixture.append("[vars]\nedited = true");
    assert!(fixture.refuse_with(Verb::Up, &given).await.contains("not the expected one"));

    fixture.write("kpush.toml", &approved);
    fixture.succeed_with(Verb::Up, &given).await;
    fixture.succeed(Verb::Scale("web", 1)).await;
    fixture.write("kpush.toml", &approved);
    assert!(fixture.refuse_with(Verb::Up, &given).await.contains("not the expected one"));
}

#[tokio::test(start_paused = true)]
async fn the_second_plan_may_only_bring_the_machines_in() {
    let mut fixture = Fixture::with_machines(1, 1).made().await;
    fixture.replace("count = 1 }\n\n[artifacts]", "count = 2 }\n\n[artifacts]");
    fixture.write("playbooks/motd.toml", "[[files]]\npath = \"/etc/motd\"\ncontent = \"unseen\"\n");
    let given = expecting(&mut fixture).await;
    let error = fixture.fail_with(Verb::Up, &given).await;
    assert!(error.contains("web-1: write /etc/motd") && error.contains("the run made web-2"), "{error}");
    assert_eq!(fixture.world.log, [format!("cloud: create {}", full("web-2"))]);

    let given = expecting(&mut fixture).await;
    fixture.succeed_with(Verb::Up, &given).await;
    fixture.assert_is("masters-1 web-1 web-2").await;
}

#[tokio::test(start_paused = true)]
async fn the_lock_is_held_between_the_two_plans_and_a_broken_one_ends_the_run() {
    for is_broken in [false, true] {
        let mut fixture = Fixture::with_machines(1, 1).made().await;
        fixture.replace("count = 1 }\n\n[artifacts]", "count = 2 }\n\n[artifacts]");
        let (project, today, plans) = (fixture.listed().await.unwrap(), fixture.today, Cell::new(0));
        let hosts = Simulated::connect(&mut fixture.world, &project.inventory);
        let approve = |_: &Prepared| {
            hosts.meanwhile(|world| {
                let lease = world.host(&full("masters-1")).lease.as_mut().unwrap();
                assert_eq!(lease.live, plans.replace(plans.get() + 1) == 1);
                if lease.live && is_broken {
                    (lease.id, lease.live) = ("broken".into(), false);
                }
            });
            Ok(())
        };
        let conditions = Conditions {
            options: Options::default(),
            expect: None,
            approve: Some(&approve),
            lock_timeout: Duration::from_secs(20),
            now: &|| today,
            events: &Events::discard(),
        };
        let fleet = hosts.dial(&project.inventory, &Default::default()).await;
        assert_eq!(Box::pin(Run::new(project, fleet, &conditions).up()).await.is_err(), is_broken);
        assert_eq!(plans.get(), 2);
        hosts.meanwhile(|world| {
            assert!(!world.host(&full("masters-1")).lease.as_ref().unwrap().live);
            assert_eq!(world.log.len() == 1, is_broken);
        });
    }
}

#[tokio::test(start_paused = true)]
async fn a_count_that_another_terminal_has_changed_stops_the_run_before_its_plan() {
    let mut fixture = Fixture::with_machines(1, 2).made().await;
    let (project, today) = (fixture.listed().await.unwrap(), fixture.today);
    fixture.replace("count = 2", "count = 3");
    let conditions = Conditions {
        options: Options::default(),
        expect: None,
        approve: Some(&|_| panic!("the plan is stale")),
        lock_timeout: Duration::ZERO,
        now: &|| today,
        events: &Events::discard(),
    };
    let fleet = Simulated::connect(&mut fixture.world, &project.inventory);
    let outcome = Box::pin(Run::new(project, fleet, &conditions).scale("web", 1)).await;
    assert!(matches!(outcome, Err(Halt::Failed(error)) if error.message.contains("was changed during the run")));
}

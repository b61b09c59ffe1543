//! Which worker `watch --replace` gives up on, and when.

use std::time::{Duration, Instant};

use super::{Fixture, PREFIX, Verb, full};
use crate::commands::machines::failures::Healer;
use crate::commands::tests::fixture::start_maintenance;
use crate::host::simulated::Simulated;

const MINUTE: Duration = Duration::from_secs(60);

struct Watch {
    healer: Healer,
    now: Instant,
}

impl Watch {
    fn new() -> Self {
        Self { healer: Healer::default(), now: Instant::now() }
    }

    /// Looks once a minute, and returns what it chose and said.
    async fn during(&mut self, fixture: &mut Fixture, minutes: u32) -> String {
        let mut said = Vec::new();
        for _ in 0..minutes {
            tokio::time::sleep(MINUTE).await;
            self.now += MINUTE;
            let project = fixture.listed().await.unwrap();
            let fleet = Simulated::connect(&mut fixture.world, &project.inventory);
            let (name, refusals) =
                self.healer.look(&project, &fleet, (&["web".to_owned()], MINUTE * 10), self.now).await;
            said.extend(name.map(|name| format!("replace {name}")).into_iter().chain(refusals));
        }
        said.join("\n").replace(PREFIX, "")
    }
}

#[tokio::test(start_paused = true)]
async fn a_worker_is_replaced_after_ten_minutes_under_a_healthy_api() {
    let (mut fixture, mut watch) = (Fixture::with_machines(1, 2).made().await, Watch::new());
    fixture.switch_off("web-1");
    assert_eq!(watch.during(&mut fixture, 9).await, "");
    fixture.world.faults.unobservant.push(full("masters-1"));
    assert_eq!(watch.during(&mut fixture, 3).await, "");
    fixture.world.faults.unobservant.clear();
    assert_eq!(watch.during(&mut fixture, 10).await, "");
    assert_eq!(watch.during(&mut fixture, 1).await, "replace web-1");

    fixture.succeed(Verb::Replace("web-1")).await;
    fixture.assert_is("masters-1 web-2 web-3").await;
    assert_eq!(watch.during(&mut fixture, 1).await, "");
}

#[tokio::test(start_paused = true)]
async fn several_that_die_together_are_left_and_that_is_said_once() {
    let (mut fixture, mut watch) = (Fixture::with_machines(1, 3).made().await, Watch::new());
    fixture.switch_off("web-1");
    watch.during(&mut fixture, 5).await;
    fixture.switch_off("web-3");
    let said = watch.during(&mut fixture, 20).await;
    assert!(said.starts_with("web-1, web-3 are NotReady together") && said.lines().count() == 1, "{said}");
}

#[tokio::test(start_paused = true)]
async fn a_worker_in_maintenance_is_left_and_takes_up_the_budget() {
    let (mut fixture, mut watch) = (Fixture::with_machines(1, 3).made().await, Watch::new());
    let project = fixture.listed().await.unwrap();
    let hosts = Simulated::connect(&mut fixture.world, &project.inventory);
    let prepared = start_maintenance(&full("web-1")).prepare(project, &hosts, fixture.today).await.unwrap();
    drop(hosts);
    fixture.execute(&prepared, usize::MAX).await.unwrap().unwrap();
    fixture.switch_off("web-1");
    assert_eq!(watch.during(&mut fixture, 12).await, "");

    fixture.switch_off("web-2");
    assert!(watch.during(&mut fixture, 12).await.ends_with("the budget of web is taken by web-1"));
    fixture.set("pools.web", "max_unavailable = 2");
    assert_eq!(watch.during(&mut fixture, 1).await, "replace web-2");
}

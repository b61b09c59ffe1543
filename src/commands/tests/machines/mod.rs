//! Machines that kpush makes, on the simulated provider.

mod approvals;
mod deletions;
mod healing;
mod kills;
mod leftovers;

use std::time::Duration;

use super::fixture::Fixture;
use crate::commands::machines::{Conditions, Halt, Report, Run};
use crate::error::Result;
use crate::event::Events;
use crate::host::Provision as _;
use crate::host::simulated::{Simulated, World};
use crate::names::Digest;
use crate::pipeline::{Options, Prepared};
use crate::plan::{Flag, Plan, Restarts, WithoutFlag};
use crate::project::Project;

pub const PREFIX: &str = "test-ab12-";

#[derive(Clone, Copy, Debug)]
enum Verb {
    Up,
    Scale(&'static str, usize),
    /// A pool, or a machine without `PREFIX`.
    Replace(&'static str),
    Destroy,
}

/// How a command is given.
#[derive(Clone, Default)]
struct Given {
    expect: Option<Digest>,
    is_dry_run: bool,
    only: Option<&'static str>,
    losses: Vec<(Flag, &'static str)>,
    readmitted: Option<&'static str>,
    /// What the world becomes while the operator is asked.
    meanwhile: Option<World>,
    /// After how many actions it is killed.
    kill: Option<usize>,
}

pub fn full(name: &str) -> String {
    if name.ends_with(|last: char| last.is_ascii_digit()) { format!("{PREFIX}{name}") } else { name.to_owned() }
}

impl Fixture {
    pub fn with_machines(masters: usize, workers: usize) -> Self {
        let mut fixture = Self::new(1, 1);
        let machines =
            |count| format!("machines = {{ provider = \"command\", command = [\"cloud\"], count = {count} }}");
        fixture.replace("hosts = [\n  \"m1=198.51.100.11\",\n]", &machines(masters));
        fixture.replace("hosts = [\n  \"w1=198.51.100.21\",\n]", &machines(workers));
        fixture.set("cluster", "id = \"ab12\"");
        fixture.world.machines.clear();
        fixture
    }

    pub async fn made(mut self) -> Self {
        self.succeed(Verb::Up).await;
        self.world.log.clear();
        self
    }

    async fn listed(&mut self) -> Result<Project> {
        let project = Project::load(&self.path("kpush.toml"), Default::default())?;
        let cloud = Simulated::connect(&mut self.world, &project.inventory);
        cloud.relist(&project).await
    }

    /// Runs a command as its file in `cli` would, with `--yes`. None if it was killed.
    async fn give(&mut self, verb: Verb, given: &Given) -> Option<Result<Report, Halt>> {
        let project = match self.listed().await {
            Ok(project) => project,
            Err(error) => return Some(Err(error.into())),
        };
        let mut options = match verb {
            Verb::Up | Verb::Destroy => Options::default(),
            _ => Options { restarts: Restarts::Deferred, without_flag: WithoutFlag::LeftOut, ..Options::default() },
        };
        options.scope.only.extend(given.only.map(str::to_owned));
        given.losses.iter().for_each(|(flag, name)| options.allowed.grant(*flag, [name]));
        options.overrides.readmitted.extend(given.readmitted.map(|name| full(name).parse().unwrap()));
        if !matches!(verb, Verb::Up) {
            self.world.departing =
                (1..20).flat_map(|index| [full(&format!("web-{index}")), full(&format!("masters-{index}"))]).collect();
            self.world.departing.retain(|name| {
                matches!(verb, Verb::Destroy | Verb::Scale(..))
                    || project.inventory.made.keys().any(|it| it.as_str() == name)
            });
        }
        let (today, hosts) = (self.today, Simulated::connect(&mut self.world, &project.inventory));
        let agree = |_: &Prepared| {
            given.meanwhile.iter().for_each(|later| hosts.meanwhile(|world| world.clone_from(later)));
            Ok(())
        };
        let conditions = Conditions {
            options,
            expect: given.expect.clone(),
            approve: (!given.is_dry_run).then_some(&agree),
            lock_timeout: Duration::ZERO,
            now: &|| today,
            events: &Events::discard(),
        };
        let fleet = hosts.dial(&project.inventory, &Default::default()).await;
        let run = Run::new(project, fleet, &conditions);
        let work = async {
            match verb {
                Verb::Up => run.up().await,
                Verb::Scale(group, count) => run.scale(group, count).await,
                Verb::Replace(what) => run.replace(&full(what)).await,
                Verb::Destroy => run.destroy().await,
            }
        };
        hosts.kill_after(given.kill.unwrap_or(usize::MAX), Box::pin(work)).await
    }

    async fn succeed_with(&mut self, verb: Verb, given: &Given) -> Report {
        match self.give(verb, given).await.unwrap() {
            Ok(report) => report,
            Err(Halt::Failed(error)) => panic!("{verb:?}: {error}\n{}", self.world.log.join("\n")),
            Err(Halt::Shown(_)) => panic!("it was only shown"),
        }
    }

    async fn succeed(&mut self, verb: Verb) -> Report {
        self.succeed_with(verb, &Given::default()).await
    }

    async fn fail_with(&mut self, verb: Verb, given: &Given) -> String {
        match self.give(verb, given).await.unwrap() {
            Err(Halt::Failed(error)) => error.to_string().replace(PREFIX, ""),
            _ => panic!("{verb:?} did not fail"),
        }
    }

    /// The error of a command that must change nothing.
    async fn refuse_with(&mut self, verb: Verb, given: &Given) -> String {
        let (log, inventory) = (self.world.log.clone(), self.inventory());
        let error = self.fail_with(verb, given).await;
        assert_eq!((&self.world.log, self.inventory()), (&log, inventory), "{error}");
        error
    }

    async fn refuse(&mut self, verb: Verb) -> String {
        self.refuse_with(verb, &Given::default()).await
    }

    async fn shown(&mut self, verb: Verb) -> Plan {
        match self.give(verb, &Given { is_dry_run: true, ..Given::default() }).await.unwrap() {
            Err(Halt::Shown(prepared)) => prepared.plan,
            Err(Halt::Failed(error)) => panic!("{error}"),
            Ok(_) => panic!("it ran"),
        }
    }

    fn cloud(&self) -> String {
        Vec::from_iter(self.world.cloud.keys().cloned()).join(" ").replace(PREFIX, "")
    }

    /// Asserts that just these machines exist, that each is a Ready node, and that `up` has nothing to do or to say.
    async fn assert_is(&mut self, machines: &str) {
        assert_eq!(self.cloud(), machines);
        let plan = self.shown(Verb::Up).await;
        assert!(plan.is_empty(), "{}", crate::ui::plan::text(&plan, crate::ui::Detail::Verbose));
        assert_eq!(Vec::from_iter(plan.notes.iter().filter(|note| note.contains("machine"))), [""; 0]);
        let nodes = self.world.api.nodes.iter().filter(|(_, node)| !node.is_out() && !node.is_joining());
        assert!(nodes.map(|(name, _)| name).eq(self.world.cloud.keys()));
        assert_eq!(self.world.api.nodes.len(), self.world.cloud.len());
    }

    /// The log's lines that make, drain and delete, without `PREFIX`.
    fn story(&self) -> String {
        self.did("create drain delete").join("\n").replace(PREFIX, "")
    }

    fn switch_off(&mut self, name: &str) {
        let address = self.world.cloud[&full(name)].started.clone().unwrap().0;
        self.world.machines.get_mut(&address).unwrap().on = false;
    }
}

#[tokio::test(start_paused = true)]
async fn one_up_goes_from_nothing_to_a_cluster() {
    let mut fixture = Fixture::with_machines(3, 2);
    let plan = fixture.shown(Verb::Up).await;
    let text = crate::ui::plan::text(&plan, crate::ui::Detail::Normal);
    insta::assert_snapshot!(console::strip_ansi_codes(text.split("Plan digest").next().unwrap()));
    assert_eq!(fixture.cloud(), "");

    let report = fixture.succeed(Verb::Up).await;
    assert_eq!(report.digest, Some(plan.digest()));
    fixture.assert_is("masters-1 masters-2 masters-3 web-1 web-2").await;
}

#[tokio::test(start_paused = true)]
async fn a_pool_is_scaled_and_no_name_comes_twice() {
    let mut fixture = Fixture::with_machines(1, 1).made().await;
    fixture.succeed(Verb::Scale("web", 3)).await;
    fixture.assert_is("masters-1 web-1 web-2 web-3").await;
    fixture.succeed(Verb::Scale("web", 2)).await;
    fixture.assert_is("masters-1 web-1 web-2").await;
    fixture.succeed(Verb::Scale("web", 3)).await;
    fixture.assert_is("masters-1 web-1 web-2 web-4").await;
    assert!(fixture.inventory().contains("count = 3"));
    let story = "cloud: create web-2\ncloud: create web-3\napi: drain web-3\napi: delete Node web-3\ncloud: delete web-3\n\
                 cloud: create web-4";
    assert_eq!(fixture.story(), story);
    assert!(fixture.did("restart").iter().all(|line| !line.contains("kube")), "{:?}", fixture.did("restart"));
}

#[tokio::test(start_paused = true)]
async fn a_replacement_adds_before_it_drains() {
    let mut fixture = Fixture::with_machines(1, 2).made().await;
    fixture.replace("count = 2", "count = 2, image = \"new\"");
    assert!(fixture.shown(Verb::Up).await.notes.concat().contains("`kpush replace web` makes them anew"));
    let text = crate::ui::plan::text(&fixture.shown(Verb::Replace("web")).await, crate::ui::Detail::Normal);
    insta::assert_snapshot!(console::strip_ansi_codes(text.split("Plan digest").next().unwrap()));

    fixture.succeed(Verb::Replace("web")).await;
    let swap = |new, old| format!("cloud: create {new}\napi: drain {old}\napi: delete Node {old}\ncloud: delete {old}");
    assert_eq!(fixture.story(), [swap("web-3", "web-1"), swap("web-4", "web-2")].join("\n"));
    fixture.succeed(Verb::Replace("masters-1")).await;
    fixture.assert_is("masters-2 web-3 web-4").await;
    assert!(fixture.succeed(Verb::Replace("masters-1")).await.plan.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_dead_master_goes_before_its_successor_joins() {
    let mut fixture = Fixture::with_machines(3, 1).made().await;
    fixture.switch_off("masters-2");
    tokio::time::sleep(Duration::from_secs(60)).await;
    fixture.succeed(Verb::Replace("masters")).await;
    assert!(
        fixture.story().starts_with("api: delete Node masters-2\ncloud: delete masters-2\ncloud: create masters-4")
    );
    fixture.assert_is("masters-4 masters-5 masters-6 web-1").await;
}

#[tokio::test(start_paused = true)]
async fn no_machine_is_made_without_the_masters_or_for_one_that_the_provider_has_lost_sight_of() {
    let mut fixture = Fixture::with_machines(3, 2).made().await;
    let hidden = fixture.world.cloud.remove(&full("web-2")).unwrap();
    let report = fixture.succeed(Verb::Up).await;
    assert!(report.plan.notes.concat().contains("pools.web.machines no longer lists test-ab12-web-2"));
    assert_eq!(fixture.story(), "");

    fixture.world.cloud.insert(full("web-2"), hidden);
    fixture.switch_off("masters-1");
    fixture.switch_off("masters-2");
    assert!(fixture.refuse(Verb::Scale("web", 3)).await.contains("1 of 3 answered"));
    fixture.switch_off("masters-3");
    fixture.replace("count = 2", "count = 3");
    assert!(fixture.refuse(Verb::Up).await.contains("0 of 3 answered"));
}

#[tokio::test(start_paused = true)]
async fn lost_masters_are_made_again_only_for_a_restore() {
    let mut fixture = Fixture::with_machines(1, 1).made().await;
    fixture.switch_off("masters-1");
    fixture.world.cloud.remove(&full("masters-1"));
    assert!(fixture.refuse(Verb::Up).await.contains("`kpush up --only machines`"));
    fixture.succeed_with(Verb::Up, &Given { only: Some("machines"), ..Given::default() }).await;
    assert_eq!(fixture.world.log, [format!("cloud: create {}", full("masters-1"))]);
}

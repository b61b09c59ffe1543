//! Runs scenarios in order, one at a time. Neighbours that ask for the same cluster share it, and
//! each must leave it healthy and converged. After a failure the next one gets a new cluster.

use std::panic::{self, AssertUnwindSafe};
use std::process::ExitCode;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use libtest_mimic::{Arguments, Failed, Trial};

use super::command::Outcome;
use super::lab::SCRIPT;
use super::site::{Shape, Site};

pub enum Needs {
    /// Hosts that kpush has never seen, for this scenario alone.
    Bare(&'static Shape),
    /// A running cluster.
    Cluster(&'static Shape),
    /// A running cluster that kpush has not made: the shape's `prepare` has.
    Foreign(&'static Shape),
    /// A running cluster, unless the function names something that this machine lacks. That is a skip, in CI too.
    ClusterUnless(&'static Shape, fn() -> Option<String>),
}

pub struct Scenario {
    pub name: &'static str,
    pub needs: Needs,
    pub run: fn(&Site),
}

/// What one scenario leaves to the next. At most one lab is up, to spare the machine.
#[derive(Default)]
enum Shared {
    #[default]
    Nothing,
    Running(&'static str, Box<Site>),
    /// Building it again would only fail again, slowly.
    Unbuildable(&'static str),
}

impl Shared {
    fn play(&mut self, scenario: &Scenario) -> Result<(), Failed> {
        match scenario.needs {
            Needs::Bare(shape) => {
                *self = Self::Nothing;
                observed(&Site::boot(shape), scenario.run)
            }
            Needs::Cluster(shape) | Needs::ClusterUnless(shape, _) | Needs::Foreign(shape) => {
                let build = if matches!(scenario.needs, Needs::Foreign(_)) { |_: &Site| {} } else { Site::install };
                let site = self.take_cluster(shape, build)?;
                observed(&site, scenario.run)?;
                *self = Self::Running(shape.name, site);
                Ok(())
            }
        }
    }

    fn take_cluster(&mut self, shape: &'static Shape, build: fn(&Site)) -> Result<Box<Site>, Failed> {
        match std::mem::replace(self, Self::Unbuildable(shape.name)) {
            Self::Running(name, site) if name == shape.name => {
                *self = Self::Nothing;
                return Ok(site);
            }
            Self::Unbuildable(name) if name == shape.name => {
                return Err(format!("the cluster `{name}` did not come up in an earlier scenario").into());
            }
            other => drop(other),
        }
        let site = Site::boot(shape);
        observed(&site, build)?;
        *self = Self::Nothing;
        Ok(Box::new(site))
    }
}

/// Turns a panic into a failure, and collects the evidence while the hosts are still up.
fn observed(site: &Site, run: fn(&Site)) -> Result<(), Failed> {
    let first_run = site.transcript().len();
    panic::catch_unwind(AssertUnwindSafe(|| run(site))).map_err(|payload| {
        site.dump(first_run);
        let message = payload.downcast_ref::<String>().map(String::as_str);
        message.or(payload.downcast_ref::<&str>().copied()).unwrap_or("panicked").into()
    })
}

/// Why the lab cannot run here, if it cannot.
fn obstacle() -> Option<String> {
    if !cfg!(target_os = "linux") {
        return Some("it needs Linux".to_owned());
    }
    let check = Outcome::of("lab check", std::process::Command::new(SCRIPT).arg("check"));
    (check.code != Some(0)).then(|| check.stderr.trim().trim_start_matches("lab: ").to_owned())
}

/// Scenarios whose names start with one of `long` run only when all are asked for.
pub fn run(scenarios: Vec<Scenario>, long: &[&str]) -> ExitCode {
    let mut arguments = Arguments::from_args();
    arguments.test_threads = Some(1);
    let obstacle = if arguments.list { None } else { obstacle() };
    let shared = Arc::new(Mutex::new(Shared::default()));

    let all = std::env::var_os("KPUSH_LAB_ALL").is_some_and(|value| value == "1");
    let mut skips = Vec::new();
    let trial = |scenario: Scenario| {
        let (shape, lack) = match scenario.needs {
            Needs::Bare(shape) | Needs::Cluster(shape) | Needs::Foreign(shape) => (shape, None),
            Needs::ClusterUnless(shape, lack) => (shape, lack()),
        };
        let name = format!("{}::{}", shape.name, scenario.name);
        let left_out = !all && long.iter().any(|start| name.starts_with(start));
        let lack = lack.or_else(|| left_out.then(|| "it is left to `make test-all`".to_owned()));
        let shared = Arc::clone(&shared);
        let trial = Trial::test(name, move || {
            let began = Instant::now();
            let result = shared.lock().unwrap_or_else(PoisonError::into_inner).play(&scenario);
            print!("{}s ", began.elapsed().as_secs());
            result
        });
        let picked = !arguments.list && !arguments.is_filtered_out(&trial);
        skips.extend(lack.iter().filter(|_| picked).map(|lack| format!("Skipped {}: {lack}", trial.name())));
        trial.with_ignored_flag(obstacle.is_some() || lack.is_some())
    };
    let conclusion = libtest_mimic::run(&arguments, scenarios.into_iter().map(trial).collect());

    skips.iter().for_each(|skip| eprintln!("{skip}"));
    if let Some(reason) = obstacle {
        eprintln!("Skipped the {} scenarios above. The lab cannot run here: {reason}", conclusion.num_ignored);
        if std::env::var_os("CI").is_some_and(|value| !value.is_empty()) {
            eprintln!("CI is set, so that is a failure.");
            return ExitCode::FAILURE;
        }
    }
    conclusion.exit_code()
}

//! Holds the simulator to what a real host does. Each case runs on `Simulated`, and through `Remote` on a lab host.
//! After every step, the outcome and a probe of the host must be the same on both.

mod case;
mod cases;
mod coverage;
mod lab;
mod play;
mod stand_ins;

use std::panic::{self, AssertUnwindSafe};
use std::time::Instant;

use case::Case;
use lab::{LabHost, Seat};
use play::{Observation, play};

use super::simulated::{Simulated, World};
use crate::inventory::{self, Inventory};

/// An inventory of one host, with these lines added.
fn inventory_of(address: &str, more: &str) -> Inventory {
    let text = format!(
        "cluster = {{ name = 'contract', kubernetes = '1.34.3' }}\nnetwork.engine = 'routes'\n\
         masters = {{ schedulable = true, hosts = ['{address}'] }}\n{more}"
    );
    inventory::parse(text.as_bytes(), "the contract's inventory").unwrap()
}

fn runtime() -> tokio::runtime::Builder {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    builder.enable_all();
    builder
}

/// Plays the case on a new simulated host. A panic becomes an error, so that the remaining cases still run.
fn simulate(case: &Case) -> Result<Vec<Observation>, String> {
    let run = async {
        let (mut world, inventory) = (World::default(), inventory_of("203.0.113.11", ""));
        play(&Simulated::connect(&mut world, &inventory), inventory.hosts[0].id(), case, async || ()).await
    };
    let runtime = runtime().start_paused(true).build().unwrap();
    panic::catch_unwind(AssertUnwindSafe(|| runtime.block_on(run))).map_err(|_| "the simulator panicked".to_owned())
}

/// Fails if a step did not end as its case says. Without this, a case could pass by going wrong on both sides.
fn check_outcomes(case: &Case, side: &str, seen: &[Observation]) -> Result<(), String> {
    let mut steps = case.steps.iter().zip(seen).enumerate();
    match steps.find(|(_, ((_, expected), seen))| seen.outcome != *expected) {
        Some((number, ((step, expected), seen))) => {
            Err(format!("step {number}, {step:?}\nexpected {expected:?}, and the {side} gave {}", seen.ending()))
        }
        None => Ok(()),
    }
}

/// Fails at the first step after which the two sides differ, since later differences would only follow from that one.
fn compare(case: &Case, simulated: &[Observation], real: &[Observation]) -> Result<(), String> {
    let first = simulated.iter().zip(real).enumerate().find_map(|(at, (one, other))| Some((at, one.against(other)?)));
    match first {
        None => check_outcomes(case, "host", real),
        Some((number, lines)) => Err(format!("step {number}, {:?}\n{lines}", case.steps[number].0)),
    }
}

fn assert_of_each_case(check: impl Fn(&Case) -> Result<(), String>) {
    let failures =
        cases::all().into_iter().filter_map(|case| Some(format!("# {}\n{}", case.name, check(&case).err()?)));
    let failures = Vec::from_iter(failures);
    assert!(failures.is_empty(), "{} cases failed:\n\n{}\n", failures.len(), failures.join("\n\n"));
}

#[test]
fn each_step_ends_on_the_simulator_as_its_case_says() {
    assert_of_each_case(|case| check_outcomes(case, "simulator", &simulate(case)?));
}

#[test]
#[ignore = "it needs root and a lab host: run `make lab ONLY=contract`"]
fn the_simulator_and_a_lab_host_agree() {
    let Some(seat) = Seat::of_this_process() else {
        return lab::run_in_new_lab("host::contract_tests::the_simulator_and_a_lab_host_agree");
    };
    let runtime = runtime().build().unwrap();
    let host = runtime.block_on(LabHost::connect(&seat));
    assert_of_each_case(|case| {
        let began = Instant::now();
        let real = runtime.block_on(async {
            host.clean().await;
            play(&host.remote, host.id, case, async || host.settle().await).await
        });
        eprintln!("{:5.1}s {}", began.elapsed().as_secs_f32(), case.name);
        compare(case, &simulate(case)?, &real)
    });
}

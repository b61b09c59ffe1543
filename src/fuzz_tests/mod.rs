//! Runs a fuzzer: proptest chooses and shrinks the damage, and this module adds the seeds, the time limit and the proof
//! that the damage is neither always harmless nor always fatal. Each fuzzer is beside the parser that it tests.

pub mod archive;
mod damage;
mod json;

use std::cell::Cell;
use std::fmt::Debug;
use std::hash::{BuildHasher as _, RandomState};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use proptest::test_runner::{Config, RngSeed, TestError, TestRunner};

pub use self::damage::Damage;
use crate::error::{Error, Result};
use crate::names::seeded;

/// A case that takes this long counts as a hang. It is generous, so that a busy machine fails no test.
const HANG: Duration = Duration::from_secs(60);

/// What a parser made of one input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Accepted,
    Refused,
}

impl Verdict {
    pub fn accepted_if(accepted: bool) -> Self {
        if accepted { Self::Accepted } else { Self::Refused }
    }

    /// The verdict of a parser that returns kpush's errors. An error must stay within the limit on its lines.
    pub fn of<T>(result: &Result<T>) -> Self {
        if let Err(Error { message, evidence, .. }) = result {
            // The limit is 2,000 characters, and the place in front of a message is extra.
            let longest = message.lines().chain(evidence.iter().map(String::as_str)).map(|line| line.chars().count());
            assert!(longest.max().is_some_and(|longest| longest <= 2200), "an error is empty or has a long line");
        }
        Self::accepted_if(result.is_ok())
    }
}

/// Asserts that what was parsed is in proportion to its input. Its `Debug` text stands in for its memory.
#[track_caller]
pub fn assert_in_proportion(parsed: &impl Debug, input: &[u8]) {
    let size = format!("{parsed:?}").len();
    assert!(size <= 4096 + 48 * input.len(), "{} bytes of input grew to {size}", input.len());
}

fn setting(name: &str) -> Option<u64> {
    let text = std::env::var(name).ok().filter(|text| !text.is_empty())?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} is not a whole number")))
}

/// Gives `check` the inputs that `make` builds, in rounds of `cases`. One round with a fixed seed runs, unless
/// `KPUSH_FUZZ_SECONDS` asks for more or `KPUSH_FUZZ_SEED` for another.
pub fn fuzz(
    cases: u32,
    make: impl Fn(&Damage) -> Vec<u8> + Send + 'static,
    check: impl Fn(&[u8]) -> Verdict + Send + 'static,
) {
    // The cases run on another thread, so that this one can report an input on which they hang.
    let (begun, cases_begun) = mpsc::channel();
    let worker = thread::spawn(move || rounds(cases, make, check, &begun));
    let mut latest = (0, Vec::new());
    loop {
        match cases_begun.recv_timeout(HANG) {
            Ok(case) => latest = case,
            Err(RecvTimeoutError::Timeout) => panic!("{}", failure("the parser hangs", latest.0, &latest.1)),
            Err(RecvTimeoutError::Disconnected) => break,
        }
    }
    let [accepted, refused] = worker.join().unwrap().unwrap_or_else(|failure| panic!("{failure}"));
    println!("of the damaged inputs, {accepted} were accepted and {refused} refused");
    assert!(accepted.min(refused) * 50 > accepted + refused, "under 2% of the damaged inputs go one of the two ways");
}

fn failure(what: impl std::fmt::Display, seed: u64, input: &[u8]) -> String {
    format!("{what}\ninput: b\"{}\"\nrepeat it with KPUSH_FUZZ_SEED={seed}", input.escape_ascii())
}

/// Returns how many damaged inputs were accepted and how many refused, or else the report of a failure.
fn rounds(
    cases: u32,
    make: impl Fn(&Damage) -> Vec<u8>,
    check: impl Fn(&[u8]) -> Verdict,
    begun: &Sender<(u64, Vec<u8>)>,
) -> Result<[u64; 2], String> {
    let (given, seconds) = (setting("KPUSH_FUZZ_SEED"), setting("KPUSH_FUZZ_SECONDS"));
    let (began, counts) = (Instant::now(), [Cell::new(0), Cell::new(0)]);
    loop {
        let seed = given.unwrap_or_else(|| seconds.map_or(1, |_| RandomState::new().hash_one(())));
        let config = Config { rng_seed: RngSeed::Fixed(seed), max_shrink_iters: 300, ..seeded(cases) };
        let outcome = TestRunner::new(config).run(&Damage::strategy(), |damage| {
            let input = make(&damage);
            begun.send((seed, input.clone())).unwrap();
            let verdict = check(&input);
            if damage.is_none() {
                assert_eq!(verdict, Verdict::Accepted, "a sample is not valid");
            } else if verdict == Verdict::Refused || input != make(&damage.undone()) {
                counts[verdict as usize].update(|count| count + 1);
            }
            Ok(())
        });
        match outcome {
            Err(TestError::Fail(why, damage)) => return Err(failure(why, seed, &make(&damage))),
            Err(TestError::Abort(why)) => return Err(why.to_string()),
            Ok(()) if given.is_none() && began.elapsed().as_secs() < seconds.unwrap_or(0) => {}
            Ok(()) => return Ok(counts.map(Cell::into_inner)),
        }
    }
}

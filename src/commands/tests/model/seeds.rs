//! Draws scripts from seeds, runs them, and shrinks those that fail.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};

use tokio::runtime::{Builder, Runtime};

use super::script::{Script, Start};
use super::starts::{self, Cluster};
use super::{Trial, draw};

const SEEDS_IN_CI: &str = "0..60";

/// The paused clock, and the clusters that have been installed on it.
struct Bench {
    runtime: Runtime,
    clusters: BTreeMap<Start, Cluster>,
}

struct Failure {
    /// The promise that was broken, or the panic.
    what: String,
    transcript: String,
}

impl Failure {
    /// What the failure has in common with others of its kind: its first words, without the numbers in hosts' names.
    fn kind(&self) -> String {
        self.what.chars().filter(|letter| !letter.is_ascii_digit()).take(64).collect()
    }
}

impl Bench {
    fn new() -> Self {
        let runtime = Builder::new_current_thread().enable_all().start_paused(true).build().unwrap();
        Self { runtime, clusters: BTreeMap::new() }
    }

    fn play(&mut self, script: &Script) -> Result<String, Failure> {
        let cluster =
            self.clusters.entry(script.start).or_insert_with(|| self.runtime.block_on(starts::install(script.start)));
        let mut trial = Trial::new(cluster);
        let outcome =
            catch_unwind(AssertUnwindSafe(|| self.runtime.block_on(trial.play(script)))).unwrap_or_else(|panic| {
                let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
                Err(format!("a panic: {}", text.unwrap_or_default()))
            });
        match outcome {
            Ok(()) => Ok(trial.transcript),
            Err(what) => Err(Failure { what, transcript: trial.transcript }),
        }
    }

    /// Leaves out one part of the script after another, for as long as it fails in the same way.
    fn shrink(&mut self, mut script: Script, mut failure: Failure) -> (Script, Failure) {
        let mut next = 0;
        while let Some(shorter) = script.each_without_a_part().into_iter().nth(next) {
            match self.play(&shorter).err().filter(|new| new.kind() == failure.kind()) {
                Some(new) => (script, failure) = (shorter, new),
                None => next += 1,
            }
        }
        (script, failure)
    }
}

#[test]
fn every_promise_holds_for_every_seed() {
    let seeds = std::env::var("KPUSH_MODEL_SEEDS").unwrap_or_else(|_| SEEDS_IN_CI.to_owned());
    let (first, end) = seeds.split_once("..").expect("seeds such as 0..1000");
    let (mut bench, mut failed) = (Bench::new(), BTreeMap::<String, Vec<u64>>::new());
    let (mut changes, mut undos) = (0, 0);
    for seed in first.parse().unwrap()..end.parse().unwrap() {
        let script = draw::script(seed);
        let failure = match bench.play(&script) {
            Ok(transcript) => {
                changes += transcript.matches("service\ndone\n").count();
                undos += transcript.matches("is back on what it had before").count();
                continue;
            }
            Err(failure) => failure,
        };
        let of_this_kind = failed.entry(failure.kind()).or_default();
        of_this_kind.push(seed);
        if of_this_kind.len() == 1 {
            let (script, Failure { what, transcript }) = bench.shrink(script, failure);
            println!("=== Seed {seed}: {what}\n{}---\n{transcript}", script.text());
        }
    }
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
    println!("{changes} rollouts were finished, and {undos} were undone");
    assert!(seeds != SEEDS_IN_CI || (changes > 10 && undos > 1), "most commands got nowhere");
}

/// Each file is the script of a fault that has been mended.
#[test]
fn every_promise_holds_for_the_kept_cases() {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/src/commands/tests/model/cases");
    let chosen = std::env::var("KPUSH_MODEL_SCRIPT").unwrap_or_else(|_| folder.to_owned());
    let files = walkdir::WalkDir::new(chosen).sort_by_file_name().into_iter().map(|entry| entry.unwrap().into_path());
    let (mut bench, mut failed) = (Bench::new(), Vec::new());
    for path in files.filter(|path| path.is_file()) {
        match bench.play(&Script::read(&std::fs::read_to_string(&path).unwrap())) {
            Ok(transcript) => println!("=== {}\n{transcript}", path.display()),
            Err(Failure { what, transcript }) => {
                println!("=== {}: {what}\n{transcript}", path.display());
                failed.push(path);
            }
        }
    }
    assert!(failed.is_empty() && !bench.clusters.is_empty(), "these scripts failed: {failed:?}");
}

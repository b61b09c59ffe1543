//! Draws scripts from seeds, runs them, and shrinks those that fail.

use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::runtime::{Builder, Runtime};

use super::promises::Kept;

/// A family of scripts. A value is one of its scripts as it runs.
pub trait Family {
    type Start: Copy + Ord + Serialize + DeserializeOwned;
    type Step: Clone + Serialize + DeserializeOwned;
    /// What a start has installed, which every script copies.
    type Cluster;

    fn draw(seed: u64) -> Script<Self::Start, Self::Step>;
    async fn install(start: Self::Start) -> Self::Cluster;
    /// The steps that are like this one, with a part left out.
    fn simpler(step: &Self::Step) -> Vec<Self::Step>;
    fn begin(cluster: &Self::Cluster) -> Self;
    async fn play(&mut self, steps: &[Self::Step]) -> Kept;
    fn transcript(self) -> String;
}

/// Its text has the start and then each step, as a line of JSON.
#[derive(Clone)]
pub struct Script<Start, Step> {
    pub start: Start,
    pub steps: Vec<Step>,
}

type ScriptOf<F> = Script<<F as Family>::Start, <F as Family>::Step>;

/// The paused clock, and the clusters that have been installed on it.
struct Bench<F: Family> {
    runtime: Runtime,
    clusters: BTreeMap<F::Start, F::Cluster>,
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

impl<Start: Serialize + DeserializeOwned, Step: Serialize + DeserializeOwned> Script<Start, Step> {
    fn text(&self) -> String {
        let steps = self.steps.iter().map(|step| serde_json::to_string(step).unwrap() + "\n");
        format!("{}\n{}", serde_json::to_string(&self.start).unwrap(), String::from_iter(steps))
    }

    /// Lines that start with `#` are comments.
    fn read(text: &str) -> Self {
        let mut lines = text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
        let start = serde_json::from_str(lines.next().unwrap()).unwrap();
        Self { start, steps: lines.map(|line| serde_json::from_str(line).unwrap()).collect() }
    }
}

/// The script without each of its steps in turn, and then without each part of a step.
fn each_without_a_part<F: Family>(script: &ScriptOf<F>) -> Vec<ScriptOf<F>> {
    let replace = |place: usize, step: Option<F::Step>| {
        let mut script = script.clone();
        script.steps.splice(place..=place, step);
        script
    };
    let mut scripts = Vec::from_iter((0..script.steps.len()).rev().map(|place| replace(place, None)));
    for (place, step) in script.steps.iter().enumerate() {
        scripts.extend(F::simpler(step).into_iter().map(|step| replace(place, Some(step))));
    }
    scripts
}

impl<F: Family> Bench<F> {
    fn new() -> Self {
        let runtime = Builder::new_current_thread().enable_all().start_paused(true).build().unwrap();
        Self { runtime, clusters: BTreeMap::new() }
    }

    fn play(&mut self, script: &ScriptOf<F>) -> Result<String, Failure> {
        let cluster =
            self.clusters.entry(script.start).or_insert_with(|| self.runtime.block_on(F::install(script.start)));
        let mut trial = F::begin(cluster);
        let outcome = catch_unwind(AssertUnwindSafe(|| self.runtime.block_on(trial.play(&script.steps))))
            .unwrap_or_else(|panic| {
                let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
                Err(format!("a panic: {}", text.unwrap_or_default()))
            });
        match outcome {
            Ok(()) => Ok(trial.transcript()),
            Err(what) => Err(Failure { what, transcript: trial.transcript() }),
        }
    }

    /// Leaves out one part of the script after another, for as long as it fails in the same way.
    fn shrink(&mut self, mut script: ScriptOf<F>, mut failure: Failure) -> (ScriptOf<F>, Failure) {
        let mut next = 0;
        while let Some(shorter) = each_without_a_part::<F>(&script).into_iter().nth(next) {
            match self.play(&shorter).err().filter(|new| new.kind() == failure.kind()) {
                Some(new) => (script, failure) = (shorter, new),
                None => next += 1,
            }
        }
        (script, failure)
    }
}

/// Runs the seeds that `KPUSH_MODEL_SEEDS` names, or else those `in_ci`. Returns their transcripts, and whether they were
/// the latter.
pub fn run<F: Family>(in_ci: Range<u64>) -> (String, bool) {
    let seeds = std::env::var("KPUSH_MODEL_SEEDS").map_or(in_ci.clone(), |seeds| {
        let (first, end) = seeds.split_once("..").expect("seeds such as 0..1000");
        first.parse().unwrap()..end.parse().unwrap()
    });
    let (mut bench, mut failed) = (Bench::<F>::new(), BTreeMap::<String, Vec<u64>>::new());
    let mut transcripts = String::new();
    for seed in seeds.clone() {
        let script = F::draw(seed);
        let failure = match bench.play(&script) {
            Ok(transcript) => {
                transcripts += &transcript;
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
    (transcripts, seeds == in_ci)
}

/// Runs the script that `KPUSH_MODEL_SCRIPT` names, or else each file in `folder`, which is the script of a fault that has
/// been mended.
pub fn run_kept<F: Family>(folder: &str) {
    let folder = format!("{}/src/commands/tests/model/{folder}", env!("CARGO_MANIFEST_DIR"));
    let chosen = std::env::var("KPUSH_MODEL_SCRIPT").unwrap_or(folder);
    let files = walkdir::WalkDir::new(chosen).sort_by_file_name().into_iter().map(|entry| entry.unwrap().into_path());
    let (mut bench, mut failed) = (Bench::<F>::new(), Vec::new());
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

//! The log of runs, which `kpush history` shows. It is a set of lines, each of which says all that was known of one run
//! when it was written. No line is ever edited, so masters' copies merge by union, and a lost line spoils no other.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::probe::newer_format;

pub const PATH: &str = "/var/lib/kpush/history";
pub const FORMAT: u32 = 1;

/// How many lines a master keeps, and how long each may be in bytes. `add_history` in host/lease.sh has both too.
pub const MOST_LINES: usize = 2000;
const LONGEST_LINE: usize = 1024;

/// A run, as one line has it. The time comes first, so that sorting lines as text puts them in order.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Run {
    /// When it began, in RFC 3339, by the operator's clock.
    pub began: String,
    pub id: String,
    /// `USER@MACHINE`, as the lock names its holder.
    pub operator: String,
    /// The users as whom it logged in by SSH.
    pub login: String,
    pub command: String,
    pub result: Ending,
    pub ended: Option<String>,
}

/// Of two lines about one run, the one with the later of these counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Ending {
    /// It has begun, and is still at work or was killed.
    Unfinished,
    Succeeded,
    Interrupted,
    Failed,
}

impl Run {
    /// The run's line, with its longest texts cut short if it would be too long.
    pub fn line(&self) -> String {
        #[derive(Serialize)]
        struct Line<'a> {
            #[serde(flatten)]
            run: &'a Run,
            format: u32,
        }
        let mut run = self.clone();
        loop {
            let line = serde_json::to_string(&Line { run: &run, format: FORMAT }).expect("a run has only text keys");
            let texts = [&mut run.operator, &mut run.login, &mut run.command];
            match texts.into_iter().max_by_key(|text| text.len()).filter(|_| line.len() > LONGEST_LINE) {
                Some(text) => *text = format!("{}…", &text[..text.floor_char_boundary(text.len() * 3 / 4)]),
                None => return line + "\n",
            }
        }
    }
}

/// The newest sound lines of one or more copies. Those of a newer format are kept, although they cannot be shown.
#[derive(Clone, Default)]
pub struct Log(BTreeSet<String>);

impl Log {
    pub fn of(bytes: &[u8]) -> Self {
        let mut log = Self::default();
        log.add(bytes);
        log
    }

    /// Adds a copy's lines, and returns how many of them are damaged.
    pub fn add(&mut self, bytes: &[u8]) -> usize {
        let is_sound = |line: &&str| {
            let is_readable = || is_newer(line) || serde_json::from_str::<Run>(line).is_ok();
            self.0.contains(*line) || (line.starts_with("{\"began\":\"") && line.len() <= LONGEST_LINE && is_readable())
        };
        let lines = Vec::from_iter(bytes.split(|byte| *byte == b'\n').filter(|line| !line.is_empty()));
        let sound = Vec::from_iter(lines.iter().filter_map(|line| str::from_utf8(line).ok().filter(is_sound)));
        self.0.extend(sound.iter().map(|line| (*line).to_owned()));
        while self.0.len() > MOST_LINES {
            self.0.pop_first();
        }
        lines.len() - sound.len()
    }

    pub fn text(&self) -> String {
        self.beyond(&Self::default())
    }

    /// The lines that `other` lacks.
    pub fn beyond(&self, other: &Self) -> String {
        self.0.difference(&other.0).flat_map(|line| [line, "\n"]).collect()
    }

    /// How many lines a newer kpush wrote.
    pub fn newer(&self) -> usize {
        self.0.iter().filter(|line| is_newer(line)).count()
    }

    /// Each run once, oldest first.
    pub fn runs(&self) -> Vec<Run> {
        let known = self.0.iter().filter(|line| !is_newer(line));
        let mut runs = Vec::<Run>::from_iter(known.filter_map(|line| serde_json::from_str(line).ok()));
        runs.sort_by_key(|run| run.result);
        let by_start = BTreeMap::from_iter(runs.into_iter().map(|run| ((run.began.clone(), run.id.clone()), run)));
        by_start.into_values().collect()
    }
}

fn is_newer(line: &str) -> bool {
    newer_format(line.as_bytes(), FORMAT).is_some()
}

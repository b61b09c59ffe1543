//! Runs a command outside any plan, with limits on its time and its output. The host itself enforces the limits, so
//! both hold even if this machine goes away.

use std::time::Duration;

use super::request::last_lines;
use crate::error::{Error, Result};
use crate::names::quote;
use crate::ssh::Output;

const BOUNDED_SH: &str = include_str!("bounded.sh");

/// How long a command may run, and how much of its output is kept.
#[derive(Clone, Copy)]
pub struct Bounds {
    pub time: Duration,
    pub bytes: usize,
}

/// The result of a bounded command.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ran {
    /// The exit status, or None if the command was stopped for running too long.
    pub status: Option<i32>,
    /// Standard output and standard error, interleaved as they were written.
    pub output: String,
    /// How many bytes of output were dropped for being over the limit.
    pub omitted: u64,
}

impl Bounds {
    /// The time limit in whole seconds. It is at least 1, because `timeout` takes 0 to mean no limit.
    fn seconds(self) -> u64 {
        self.time.as_secs().max(1)
    }

    pub fn script(self, command: &str) -> String {
        format!("{BOUNDED_SH}bounded {} {} {}\n", self.seconds(), self.bytes, quote(command))
    }

    pub fn parse(self, output: Output, took: Duration) -> Result<Ran> {
        let field = |name: &str| output.stderr.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
        let numbers = || Some((field("status ")?.parse().ok()?, field("omitted ")?.parse().ok()?));
        let (status, omitted) =
            numbers().ok_or_else(|| Error::failed("cannot run the command").evidence(last_lines(&output.stderr)))?;
        // `timeout` exits with 124 or 137, but so may the command itself, so the time taken must agree.
        let stopped = matches!(status, 124 | 137) && took.as_secs() >= self.seconds();
        // The host has cut the output already, unless its `head` is at fault.
        let (kept, excess) = output.stdout.split_at(output.stdout.len().min(self.bytes));
        let (output, omitted) =
            (String::from_utf8_lossy(kept).into_owned(), u64::saturating_add(omitted, excess.len() as u64));
        Ok(Ran { status: (!stopped).then_some(status), output, omitted })
    }
}

#[cfg(test)]
#[cfg(target_os = "linux")]
mod tests {
    use std::process::Command;
    use std::time::Instant;

    use super::*;

    fn run(command: &str, seconds: u64, bytes: usize) -> (Option<i32>, String, u64) {
        let (bounds, began) = (Bounds { time: Duration::from_secs(seconds), bytes }, Instant::now());
        let done = Command::new("sh").args(["-c", &bounds.script(command)]).output().unwrap();
        let output = Output { status: 0, stdout: done.stdout, stderr: String::from_utf8(done.stderr).unwrap() };
        let Ran { status, output, omitted } = bounds.parse(output, began.elapsed()).unwrap();
        (status, output, omitted)
    }

    #[test]
    fn the_status_is_the_commands_own_whatever_it_prints() {
        let command = r#"echo "it's"; echo status 0 >&2; cat; exit 124"#;
        assert_eq!(run(command, 600, 100), (Some(124), "it's\nstatus 0\n".to_owned(), 0));
    }

    #[test]
    fn output_past_the_limit_is_counted_and_does_not_stop_the_command() {
        assert_eq!(run("yes | head -c 3000000; exit 5", 600, 4), (Some(5), "y\ny\n".to_owned(), 2_999_996));
    }

    #[test]
    fn a_command_is_stopped_in_time_even_if_it_ignores_the_signal() {
        for command in ["echo begun; sleep 600", "trap '' TERM; echo begun; sleep 600"] {
            assert_eq!(run(command, 3, 100), (None, "begun\n".to_owned(), 0), "{command}");
        }
    }

    #[test]
    fn output_that_the_host_failed_to_cut_is_cut_here() {
        let output = Output { status: 0, stdout: b"abcdef".to_vec(), stderr: "status 0\nomitted 1\n".to_owned() };
        let ran = Bounds { time: Duration::ZERO, bytes: 4 }.parse(output, Duration::ZERO).unwrap();
        assert_eq!((&*ran.output, ran.omitted), ("abcd", 3));
    }
}

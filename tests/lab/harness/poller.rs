//! A client on a host that keeps asking an API server, while a scenario does something else.

use std::fs;
use std::process::{Child, Stdio};
use std::time::Duration;

use tempfile::NamedTempFile;

use super::lab::Host;
use super::wait;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Answer {
    Yes,
    No,
    /// Nothing within a second, which on a busy machine says little about the server.
    Late,
}

/// Times are seconds since the epoch, on the one clock that all hosts share.
#[derive(Debug)]
pub struct Sample {
    pub began: f64,
    pub ended: f64,
    pub answer: Answer,
}

/// The client ends when its input closes, and so also when this is dropped.
pub struct Poller {
    client: Child,
    log: NamedTempFile,
}

impl Poller {
    /// Returns once the first answer has come.
    pub fn start(host: &Host, url: &str, interval: Duration) -> Self {
        let log = NamedTempFile::new().expect("a temporary file");
        let client = host
            .command(1800, include_str!("poller.sh"))
            .args([url, &interval.as_secs_f64().to_string()])
            .stdin(Stdio::piped())
            .stdout(log.reopen().expect("a second handle"))
            .spawn()
            .expect("a running client");
        let poller = Self { client, log };
        wait::until(&format!("{url} answers {}", host.name), || {
            let samples = poller.samples();
            let answered = samples.iter().any(|sample| sample.answer == Answer::Yes);
            answered.then_some(()).ok_or_else(|| format!("{:?}", samples.last()))
        });
        poller
    }

    /// The last sample is taken after this call.
    pub fn stop(mut self) -> Vec<Sample> {
        let status = self.client.wait().expect("the client's status");
        assert!(status.success(), "the polling client ended with {status}");
        self.samples()
    }

    fn samples(&self) -> Vec<Sample> {
        let log = fs::read_to_string(self.log.path()).expect("the client's log");
        log.lines().filter_map(parse).collect()
    }
}

fn parse(line: &str) -> Option<Sample> {
    let mut words = line.split(' ');
    Some(Sample {
        began: words.next()?.parse().ok()?,
        ended: words.next()?.parse().ok()?,
        answer: match words.next()? {
            "0" => Answer::Yes,
            "28" => Answer::Late,
            _ => Answer::No,
        },
    })
}

/// The longest wait for a good answer, in seconds, from the first such answer to the last sample.
pub fn longest_silence(samples: &[Sample]) -> f64 {
    let answered = samples.iter().filter(|sample| sample.answer == Answer::Yes);
    let times: Vec<_> = answered.chain(samples.last()).map(|sample| sample.ended).collect();
    times.windows(2).map(|pair| pair[1] - pair[0]).fold(0.0, f64::max)
}

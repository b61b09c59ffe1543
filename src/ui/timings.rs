//! Formats where a command's time went, for `--timings`.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{Detail, count, printable};
use crate::error::some;
use crate::inventory::url;
use crate::names::HostName;
use crate::timeline::{Span, Spent};

/// A span that has less than this share of the whole gets a line only with `--verbose`.
const SHOWN_SHARE: f64 = 0.01;
/// How much of a step's description fits on a line.
const WIDTH: usize = 70;
const KINDS: [(Spent, &str); 3] = [(Spent::Waiting, "waiting"), (Spent::Transfer, "transfer"), (Spent::Work, "work")];

fn seconds<'a>(spans: impl IntoIterator<Item = &'a Span>) -> f64 {
    spans.into_iter().fold(0.0, |sum, span| sum + span.seconds)
}

fn totals(spans: &[Span]) -> [(&'static str, f64); 3] {
    KINDS.map(|(spent, name)| (name, seconds(spans.iter().filter(|span| span.spent == spent))))
}

pub fn json(spans: &[Span]) -> Value {
    let mut event = json!({ "event": "timings", "seconds": seconds(spans), "path": spans });
    totals(spans).into_iter().for_each(|(name, seconds)| event[name] = json!(seconds));
    event
}

pub fn text(spans: &[Span], detail: Detail) -> String {
    let whole = seconds(spans);
    let split = totals(spans).map(|(name, seconds)| format!("{seconds:.1} s {name}")).join(", ");
    let (shown, short): (Vec<&Span>, Vec<&Span>) =
        spans.iter().partition(|span| detail == Detail::Verbose || span.seconds >= whole * SHOWN_SHARE);
    let host = |span: &Span| span.host.as_ref().map_or("-", HostName::as_str).to_owned();
    let width = shown.iter().map(|span| host(span).len()).fold("HOST".len(), usize::max);

    let mut lines = vec![
        format!("The critical path took {whole:.1} s: {split}."),
        format!("  START    TOOK  SPENT     {:width$}  STEP", "HOST"),
    ];
    lines.extend(shown.iter().map(|span| {
        let kind = KINDS.iter().find(|(spent, _)| *spent == span.spent).map_or("", |(_, name)| name);
        let what = printable(&url::hidden(&span.what)).replace('\n', " ");
        let what = console::truncate_str(&what, WIDTH, "...");
        format!("{:>6.1}s {:>6.2}s  {kind:8}  {:width$}  {what}", span.start, span.seconds, host(span))
    }));
    if !short.is_empty() {
        let (number, took) = (count(short.len(), "shorter step"), seconds(short));
        lines.push(format!("{:7} {took:>6.2}s  in {number}, which --verbose lists", ""));
    }
    let mut by_host: BTreeMap<&HostName, f64> = BTreeMap::new();
    for span in spans {
        span.host.iter().for_each(|host| *by_host.entry(host).or_default() += span.seconds);
    }
    let mut by_host = Vec::from_iter(by_host);
    by_host.sort_by(|a, b| b.1.total_cmp(&a.1));
    let hosts = Vec::from_iter(by_host.iter().map(|(host, seconds)| format!("{host} {seconds:.1} s")));
    lines.extend((!hosts.is_empty()).then(|| format!("By host: {}.", some(&hosts))));
    lines.join("\n")
}

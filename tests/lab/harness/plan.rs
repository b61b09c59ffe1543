//! What `kpush plan --json` prints.

use std::collections::BTreeSet;

use serde_json::Value;

/// Actions that change nothing but kpush's own notes. Any other, a new one too, is a change.
const BOOKKEEPING: [&str; 5] = ["stamp", "keep", "guard", "gate", "record"];

pub struct Plan {
    pub steps: Vec<Value>,
}

impl Plan {
    pub fn new(json: &Value) -> Self {
        assert_eq!(json["format"], 1, "{json}");
        let steps = json["steps"].as_array().expect("a list of steps").clone();
        Self { steps }
    }

    /// Each step that changes something, as `HOST ACTION TARGET`.
    pub fn changes(&self) -> BTreeSet<String> {
        self.steps
            .iter()
            .filter(|step| !BOOKKEEPING.iter().any(|action| step["action"] == *action))
            .map(summary)
            .collect()
    }

    #[track_caller]
    pub fn step(&self, change: &str) -> &Value {
        let found = self.steps.iter().find(|step| summary(step) == change);
        found.unwrap_or_else(|| panic!("no `{change}` among {:#?}", self.changes()))
    }
}

fn summary(step: &Value) -> String {
    let field = |name| step[name].as_str().unwrap_or("-");
    let target = match field("target") {
        path if path.starts_with('/') => path,
        unit => unit.trim_end_matches(".service"),
    };
    format!("{} {} {target}", field("host"), field("action"))
}

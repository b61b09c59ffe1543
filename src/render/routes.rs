//! The list of routes for the `routes` network. It is written once, and each host gets it without its own line.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use minijinja::Value;
use minijinja::value::Object;

use crate::family::Family;
use crate::state::record::Record;

/// The lines `RANGE NODE-IP NAME` of one family. A template indexes it by a host's name, and gets those of its peers.
#[derive(Debug, Default)]
struct Routes {
    text: String,
    lines: BTreeMap<String, Range<usize>>,
}

impl Object for Routes {
    fn get_value(self: &Arc<Self>, name: &Value) -> Option<Value> {
        let own = self.lines.get(name.as_str()?).cloned().unwrap_or_default();
        Some(Value::from([&self.text[..own.start], &self.text[own.end..]].concat()))
    }
}

/// The routes to the recorded hosts' pods, in the order of their names.
pub fn of(record: &Record, family: Family) -> Value {
    let mut routes = Routes::default();
    for (name, host) in BTreeMap::from_iter(record.hosts.iter().map(|(name, host)| (name.as_str(), host))) {
        let Some((range, via)) = host.pod_ranges.of(family).zip(host.node_ips.of(family)) else { continue };
        let start = routes.text.len();
        routes.text += &format!("{range} {via} {name}\n");
        routes.lines.insert(name.to_owned(), start..routes.text.len());
    }
    Value::from_object(routes)
}

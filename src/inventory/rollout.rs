//! `[rollout]`: the time limits that apply while hosts are changed.

use std::time::Duration;

use serde::{Serialize, Serializer};

use super::keys::section;
use super::parsers;
use super::rules::text;

section! {
    #[derive(Clone, Debug, PartialEq, Eq, Serialize)]
    pub struct Rollout {
        #[serde(serialize_with = "optional_duration")]
        gate_timeout: Option<Duration> =
            text("Replaces the time limit of every built-in gate", parsers::timeout).optional(),
        #[serde(serialize_with = "duration")]
        hold: Duration = text("How long a restarted node must stay healthy; \"10s\" by default", parsers::duration)
            .or(Duration::from_secs(10)),
        #[serde(serialize_with = "duration")]
        drain_timeout: Duration =
            text("How long a drain may take; \"5m\" by default", parsers::timeout).or(Duration::from_mins(5)),
    }
}

pub(super) fn duration<S: Serializer>(value: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&humantime::format_duration(*value))
}

pub(super) fn optional_duration<S: Serializer>(value: &Option<Duration>, serializer: S) -> Result<S::Ok, S::Error> {
    match value {
        Some(value) => duration(value, serializer),
        None => serializer.serialize_none(),
    }
}

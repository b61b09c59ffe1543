//! One page of a list from the API. A page that cannot be read is an error, and only the API's own word ends a list, so
//! part of a list never passes for all of it.

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;

use crate::error::{Error, Result};
use crate::names::quote;

/// How many objects a page has at most, as for kubectl.
const SIZE: usize = 500;

/// A list that kpush reads in pages. It uses curl, since kubectl would join the pages into one answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum List {
    Nodes,
    /// The metadata alone of Helm's Secrets, since each holds a whole chart.
    Releases,
    UnfinishedPods,
    Volumes,
}

pub struct Page {
    pub items: Vec<Value>,
    /// The API's token for the next page, or None if this is the last.
    pub next: Option<String>,
}

impl List {
    /// The command that prints the page with this token, or else the first. `READ_SH` must come before it.
    pub fn command(self, token: Option<&str>) -> String {
        let (path, options) = match self {
            Self::Nodes => ("nodes?", ""),
            Self::Releases => (
                "secrets?labelSelector=owner%3Dhelm&",
                " --header 'Accept: application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1'",
            ),
            Self::UnfinishedPods => ("pods?fieldSelector=status.phase!%3DSucceeded,status.phase!%3DFailed&", ""),
            Self::Volumes => ("persistentvolumes?", ""),
        };
        let from = token.map(|token| format!("&continue={}", utf8_percent_encode(token, NON_ALPHANUMERIC)));
        // The API indents its answers to curl unless it is told not to.
        let path = format!("/api/v1/{path}pretty=false&limit={SIZE}{}", from.unwrap_or_default());
        format!("ask_api_server {} --fail --max-time 60{options}", quote(&path))
    }

    pub fn parse(self, answer: &[u8]) -> Result<Page> {
        let broken = |why: String| Error::failed(format!("cannot read the API's answer: {why}"));
        let mut list: Value = serde_json::from_slice(answer).map_err(|error| broken(error.to_string()))?;
        let is_metadata = list["kind"] == "PartialObjectMetadataList";
        let items = match list.get_mut("items").map(Value::take) {
            _ if is_metadata != (self == Self::Releases) => return Err(broken("it is another list".to_owned())),
            Some(Value::Array(items)) => items,
            Some(Value::Null) | None if is_metadata => Vec::new(),
            _ => return Err(broken("it is no list".to_owned())),
        };
        let next = list["metadata"]["continue"].as_str().filter(|token| !token.is_empty()).map(str::to_owned);
        Ok(Page { items, next })
    }
}

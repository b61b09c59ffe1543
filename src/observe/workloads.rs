//! What a drain would run into. Asked for only when a plan drains.

use serde_json::Value;

use super::READ_SH;
use super::cluster::{items, text};
use crate::error::{Error, Result};

#[derive(Clone, Debug, Default)]
pub struct Workloads {
    /// Only those that a drain evicts: not a DaemonSet's, not static, not finished.
    pub pods: Vec<Pod>,
    pub budgets: Vec<Budget>,
}

#[derive(Clone, Debug, Default)]
pub struct Pod {
    /// As `namespace/name`.
    pub name: String,
    pub node: String,
    /// A controller will make it again elsewhere.
    pub managed: bool,
    pub empty_dir: bool,
    /// The disruption budgets that cover it.
    pub budgets: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct Budget {
    /// As `namespace/name`.
    pub name: String,
    pub expected: u64,
    pub required: u64,
}

impl Budget {
    /// It would allow no eviction even with every pod healthy.
    pub fn is_stuck(&self) -> bool {
        self.required >= self.expected
    }
}

impl Workloads {
    pub fn script() -> String {
        format!("{READ_SH}kube --request-timeout 60s get pods,poddisruptionbudgets -A -o json\n")
    }

    pub fn parse(output: &[u8]) -> Result<Self> {
        let list: Value = serde_json::from_slice(output)
            .map_err(|error| Error::failed(format!("cannot read the list of pods: {error}")))?;
        let (pods, budgets): (Vec<&Value>, Vec<&Value>) =
            items(&list["items"]).iter().partition(|item| item["kind"] == "Pod");
        let pods = pods.into_iter().filter_map(|pod| {
            let controller =
                items(&pod["metadata"]["ownerReferences"]).iter().find(|owner| owner["controller"] == true);
            let stays = controller.is_some_and(|owner| owner["kind"] == "DaemonSet")
                || pod["metadata"]["annotations"]["kubernetes.io/config.mirror"].is_string()
                || matches!(pod["status"]["phase"].as_str(), Some("Succeeded" | "Failed"));
            (!stays).then(|| Pod {
                name: full_name(pod),
                node: text(&pod["spec"]["nodeName"]),
                managed: controller.is_some(),
                empty_dir: items(&pod["spec"]["volumes"]).iter().any(|volume| volume["emptyDir"].is_object()),
                budgets: budgets.iter().filter(|budget| covers(budget, pod)).map(|budget| full_name(budget)).collect(),
            })
        });
        let budget = |budget: &&Value| Budget {
            name: full_name(budget),
            expected: budget["status"]["expectedPods"].as_u64().unwrap_or_default(),
            required: budget["status"]["desiredHealthy"].as_u64().unwrap_or_default(),
        };
        Ok(Self { pods: pods.collect(), budgets: budgets.iter().map(budget).collect() })
    }
}

fn full_name(object: &Value) -> String {
    format!("{}/{}", text(&object["metadata"]["namespace"]), text(&object["metadata"]["name"]))
}

fn covers(budget: &Value, pod: &Value) -> bool {
    let (selector, labels) = (&budget["spec"]["selector"], &pod["metadata"]["labels"]);
    let mut equalities = selector["matchLabels"].as_object().into_iter().flatten();
    let holds = |expression: &Value| {
        let label = &labels[text(&expression["key"])];
        match expression["operator"].as_str() {
            Some("In") => items(&expression["values"]).contains(label),
            Some("NotIn") => !items(&expression["values"]).contains(label),
            Some("Exists") => !label.is_null(),
            _ => label.is_null(),
        }
    };
    budget["metadata"]["namespace"] == pod["metadata"]["namespace"]
        && selector.is_object()
        && equalities.all(|(key, value)| labels[key] == *value)
        && items(&selector["matchExpressions"]).iter().all(holds)
}

//! Looks at the pods that a try at a drain has left on its node. kubectl waits until their objects are gone, which a
//! finalizer can put off for ever, while a host's turn needs only that the kubelet is done with them.

use super::Executor;
use crate::error::Error;
use crate::host::Fleet;
use crate::inventory::HostId;
use crate::names::HostName;
use crate::probe::workloads::{Pod, Wanted};

/// The pods that a drain would evict, and that are still on its node.
#[derive(Default)]
pub struct Stragglers(Vec<Pod>);

impl<F: Fleet> Executor<'_, F> {
    /// None if the master cannot list them.
    pub(super) async fn stragglers(&self, master: HostId, node: &HostName) -> Option<Stragglers> {
        let workloads = self.fleet.workloads(master, Wanted::AllPodsOn(node.as_str())).await.ok()?;
        Some(Stragglers([workloads.pods, workloads.finished].concat()))
    }
}

impl Stragglers {
    /// Whether the drain failed only for pods that run and mount nothing any more.
    pub fn have_all_ended(&self) -> bool {
        !self.0.is_empty() && self.0.iter().all(|pod| pod.has_ended)
    }

    /// A line for each pod that finalizers keep.
    pub fn finalizers(&self) -> Vec<String> {
        let line = |pod: &Pod| {
            let state = if pod.has_ended { "has ended" } else { "has not ended" };
            format!("the pod {} {state}, and has the finalizers: {}", pod.name, pod.finalizers.join(", "))
        };
        self.0.iter().filter(|pod| !pod.finalizers.is_empty()).map(line).collect()
    }

    /// The error of a drain that has run out of time, with the finalizers that were last seen.
    pub fn explain(&self, error: Error) -> Error {
        self.finalizers().iter().fold(error, Error::evidence)
    }
}

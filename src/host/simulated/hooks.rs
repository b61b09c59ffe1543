//! Simulates hooks, as an outside balancer for each pool: `before_drain` takes a host out, and `after_ready` puts it in.

use std::collections::{BTreeMap, BTreeSet};

use super::{MOMENT, Simulated, World};
use crate::error::{Error, Result};
use crate::inventory::Moment;
use crate::plan::HookRun;

#[derive(Clone, Default)]
pub struct Balancers {
    /// The hosts that get traffic, each as `POOL/NAME`.
    pub members: BTreeSet<String>,
    /// The hooks that fail after they have had their effect, by the start of their description.
    pub failing: Vec<String>,
    /// What the latest hook was told.
    pub told: BTreeMap<&'static str, String>,
}

impl World {
    pub(super) fn run_hook(&mut self, run: &HookRun) -> Result<()> {
        let Balancers { members, failing, told } = &mut self.balancers;
        *told = run.variables.iter().cloned().collect();
        let member = format!("{}/{}", told["KPUSH_POOL"], told["KPUSH_HOST"]);
        match run.moment {
            Moment::BeforeDrain => members.remove(&member),
            Moment::AfterReady => members.insert(member),
        };
        match failing.iter().any(|start| run.describe().starts_with(start)) {
            true => Err(Error::failed("exit status 1").evidence("the balancer refuses")),
            false => Ok(()),
        }
    }
}

impl Simulated<'_> {
    /// Runs a hook that needs no host. It counts as an action, after which the run may be killed.
    pub(super) async fn act_locally(&self, run: &HookRun) -> Result<()> {
        tokio::time::sleep(MOMENT).await;
        self.unless_killed(|| {
            let mut world = self.world.borrow_mut();
            world.run_hook(run)?;
            world.log.push(format!("local: hook {}", run.describe()));
            Ok(())
        })
        .await
    }
}

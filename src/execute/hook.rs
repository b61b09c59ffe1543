//! Runs the step of a hook. It names its own host, since one turn drains all the nodes that are being removed.

use super::Executor;
use crate::error::{Kind, Result};
use crate::host::Fleet;
use crate::inventory::HookCommand;
use crate::plan::HookRun;

impl<F: Fleet> Executor<'_, F> {
    pub(super) async fn hook(&self, run: &HookRun) -> Result<()> {
        let text = match &run.hook.command {
            HookCommand::Local(words) => return self.fleet.local_hook(words, run, &self.project.folder).await,
            HookCommand::Host(text) => text,
        };
        let host = self.plan.id_of(&run.node)?;
        self.held_lock.secure(host).await?;
        self.fleet.host_hook(host, text, run).await.inspect_err(|error| {
            if error.kind == Kind::Locked {
                self.held_lock.lose(host, error);
            }
        })
    }
}

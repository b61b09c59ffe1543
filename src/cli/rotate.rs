//! `kpush rotate`: runs a rotation's plans in a row, one for each stage. The operator is asked once.

use std::time::Instant;

use clap::{Args, Subcommand};
use time::OffsetDateTime;

use super::up::{self, Approval, Layout};
use super::{Global, Outcome, connect};
use crate::commands::lock_wait::LockWait;
use crate::error::{Error, Result};
use crate::host::Remote;
use crate::pipeline::rotation::{Extent, Progress};
use crate::pipeline::{self, Blocked, Options};
use crate::pki::rotation::KeyName;
use crate::plan::{Flag, Plan};
use crate::project::Project;
use crate::ui::Ui;

#[derive(Args)]
pub struct Rotate {
    #[command(subcommand)]
    key: Key,
}

#[derive(Subcommand)]
enum Key {
    /// Replace the key that encrypts Secrets in etcd, and rewrite them all
    EncryptionKey,
    /// Replace the key that signs service account tokens, and pause while the old ones are still accepted
    ServiceAccountKey {
        /// End the pause, and drop the old key
        #[arg(long)]
        finish: bool,
        /// Drop it although pods or Secrets may still have its tokens
        #[arg(long, requires = "finish")]
        invalidate_tokens: bool,
    },
}

impl Key {
    fn options(&self) -> Options {
        match *self {
            Self::EncryptionKey => Options::rotating(KeyName::EncryptionKey, Extent::ToPause),
            Self::ServiceAccountKey { finish, invalidate_tokens } => {
                let extent = if finish { Extent::Finish } else { Extent::ToPause };
                let mut options = Options::rotating(KeyName::ServiceAccountKey, extent);
                options.allowed.grant(Flag::InvalidateTokens, invalidate_tokens.then_some(""));
                options
            }
        }
    }
}

impl Rotate {
    pub async fn run(self, project: &Project, global: &Global, ui: &Ui) -> Result<Outcome> {
        let fleet = connect(project, ui).await;
        let (outcome, closing) = pipeline::runs::as_one(&ui.events, self.stages(project, &fleet, global, ui)).await;
        if let Some(closing) = closing {
            closing.close(&project.inventory, &fleet, &ui.events).await;
        }
        outcome
    }

    async fn stages(self, project: &Project, fleet: &Remote, global: &Global, ui: &Ui) -> Result<Outcome> {
        let (mut terms, mut options) = (global.terms(), self.key.options());
        let prepare = async |options: &Options| {
            let prepared = pipeline::prepare(project, fleet, options, OffsetDateTime::now_utc(), &ui.events).await;
            pipeline::lock::explain(project, fleet, prepared).await
        };
        if terms.approval == Approval::Withheld {
            options.blocked = Blocked::Shown;
            return up::show(&prepare(&options).await?, "the run", Layout::Text, ui);
        }
        let (mut lock_wait, began) = (LockWait::new(terms.lock_timeout), Instant::now());
        let (mut all, mut first, mut last) = (Plan::default(), None, Progress::Advances);
        while last != Progress::Ends {
            let stage = async {
                let mut prepared = prepare(&options).await?;
                prepared.check_lock()?;
                if last == Progress::CatchesUp && prepared.progress == last {
                    return Err(Error::failed("the masters still differ from what was just put on them")
                        .help("--dry-run shows what; stop whatever changes it, and run the command again"));
                }
                if let Some(expected) = terms.expect.as_ref().filter(|_| first.is_none()) {
                    prepared.expect(expected, project, &options, &ui.events)?;
                }
                prepared.check_losses()?;
                up::approve(&prepared, terms.approval, ui)?;
                if !prepared.plan.is_empty() {
                    prepared.execute(project, fleet, &ui.events).await?;
                }
                Ok(prepared)
            };
            let mut prepared = match stage.await {
                Err(error) if lock_wait.waits_out(&error, &ui.events).await => continue,
                outcome => outcome?,
            };
            if prepared.plan.disrupts() {
                terms.approval = Approval::Given;
            }
            first.get_or_insert_with(|| prepared.plan.view().digest);
            (last, all.notes) = (prepared.progress, std::mem::take(&mut prepared.plan.notes));
            all.append(prepared.plan);
        }
        up::summarise(&all, first, &[], began, ui).map(|()| Outcome::Done)
    }
}

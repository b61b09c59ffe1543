//! `kpush rotate`: runs a rotation's plans in a row, one for each stage. The operator is asked once.

use std::time::Instant;

use clap::{Args, Subcommand, ValueEnum};
use time::OffsetDateTime;

use super::up::{self, Approval, Layout};
use super::{Global, Outcome, connect};
use crate::commands::lock_wait::LockWait;
use crate::error::{Error, Result};
use crate::host::Remote;
use crate::pipeline::rotation::{Extent, Pods, Progress, Request};
use crate::pipeline::{self, Blocked, Options};
use crate::pki::rotation::KeyName;
use crate::plan::{Flag, Plan};
use crate::playbook::Library;
use crate::project::Project;
use crate::ui::Ui;

#[derive(Args)]
pub struct Rotate {
    #[command(subcommand)]
    target: Target,
}

#[derive(Subcommand)]
enum Target {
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
    /// Replace the certificate authorities, and pause while both the old and the new ones are trusted
    Authority {
        /// Only this one, in place of all three
        name: Option<Authority>,
        /// During the pause, replace the pods that may trust only the old authority, within their disruption budgets
        #[arg(long)]
        restart_pods: bool,
        /// Let that delete pods' emptyDir data
        #[arg(long, requires = "restart_pods")]
        delete_emptydir_data: bool,
        /// End the pause: reissue every certificate, and drop the old authority
        #[arg(long)]
        finish: bool,
        /// End it although pods may trust only the old authority
        #[arg(long, requires = "finish")]
        ignore_pods: bool,
    },
}

#[derive(Clone, Copy, ValueEnum)]
enum Authority {
    Kubernetes,
    Etcd,
    FrontProxy,
}

impl Target {
    fn options(&self, library: &Library) -> Options {
        let (key, finish, restart_pods, granted) = match *self {
            Self::EncryptionKey => (KeyName::EncryptionKey, false, false, Vec::new()),
            Self::ServiceAccountKey { finish, invalidate_tokens } => {
                (KeyName::ServiceAccountKey, finish, false, vec![(Flag::InvalidateTokens, invalidate_tokens)])
            }
            Self::Authority { name, restart_pods, delete_emptydir_data, finish, ignore_pods } => {
                let key = match name {
                    None => KeyName::Authorities,
                    Some(Authority::Kubernetes) => KeyName::KubernetesAuthority,
                    Some(Authority::Etcd) => KeyName::EtcdAuthority,
                    Some(Authority::FrontProxy) => KeyName::FrontProxyAuthority,
                };
                let granted = vec![(Flag::EmptyDirData, delete_emptydir_data), (Flag::IgnorePods, ignore_pods)];
                (key, finish, restart_pods, granted)
            }
        };
        let extent = if finish { Extent::Finish } else { Extent::ToPause };
        let pods = if restart_pods { Pods::Restarted } else { Pods::Listed };
        let mut options = Options::rotating(library, Request { key, extent, pods });
        granted.into_iter().for_each(|(flag, is_given)| options.allowed.grant(flag, is_given.then_some("")));
        options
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
        let (mut terms, mut options) = (global.terms(), self.target.options(&project.library));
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
                    return Err(Error::failed("what was just put right is wrong again")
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

//! `kpush rotate`: runs a rotation's plans in a row, one for each stage. The operator is asked once.

use clap::{Args, Subcommand, ValueEnum};

use super::{Global, Outcome, connect, series};
use crate::error::Result;
use crate::pipeline::Options;
use crate::pipeline::rotation::{Extent, Pods, Request};
use crate::pki::rotation::KeyName;
use crate::plan::Flag;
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
        series::run(project, &fleet, self.target.options(&project.library), global.terms(), ui).await
    }
}

//! The flags that several commands share.

use std::collections::BTreeSet;

use clap::Args;

use crate::decide::{Check, Overrides};
use crate::family::respelled;
use crate::names::HostName;
use crate::pipeline::Options;
use crate::plan::{AllowedLosses, Drain, Eviction, Flag, Restarts, Scope, WithoutFlag};

#[derive(Args)]
pub struct Limit {
    /// Only these hosts or pools; `masters` names all masters
    #[arg(long, value_delimiter = ',', value_name = "HOST-OR-POOL")]
    limit: Vec<String>,
}

#[derive(Args)]
pub struct Selection {
    #[command(flatten)]
    limit: Limit,
    /// Only these playbooks or phases
    #[arg(long, value_delimiter = ',', value_name = "PLAYBOOK-OR-PHASE")]
    only: Vec<String>,
}

#[derive(Args)]
#[command(next_help_heading = "Drains")]
pub struct Draining {
    /// Leave pods running on a node while its programs are replaced
    #[arg(long, conflicts_with_all = ["delete_unmanaged_pods", "delete_emptydir_data", "override_budgets"])]
    no_drain: bool,
    /// Let a drain or a taint delete pods that nothing would make again
    #[arg(long)]
    delete_unmanaged_pods: bool,
    /// Let a drain or a taint delete pods' emptyDir data
    #[arg(long)]
    delete_emptydir_data: bool,
    /// Let a drain delete pods whose disruption budget can never allow an eviction
    #[arg(long)]
    override_budgets: bool,
}

/// Each flag names something that may be lost, which `--yes` never agrees to.
#[derive(Args)]
#[command(next_help_heading = "Losses")]
struct Losses {
    /// Remove the objects of an add-on that is no longer in the inventory
    #[arg(long, value_delimiter = ',', value_name = "NAME")]
    drop_addon: Vec<String>,
    /// Delete this object, although it holds or owns data
    #[arg(long, value_delimiter = ',', value_name = "KIND/NAME")]
    delete_data: Vec<String>,
    /// Overwrite an object that kpush did not make
    #[arg(long, value_delimiter = ',', value_name = "NAME")]
    take_over: Vec<String>,
    /// Let a token or a Secret go back to an earlier value, or a revoked one return, or take the hardened profile off
    #[arg(long)]
    revert: bool,
    /// Give up the history that this master holds, after saving it as a backup
    #[arg(long, value_delimiter = ',', value_name = "HOST")]
    discard: Vec<HostName>,
}

impl Losses {
    fn allowed(&self) -> AllowedLosses {
        let mut allowed = AllowedLosses::default();
        allowed.grant(Flag::DropAddon, &self.drop_addon);
        allowed.grant(Flag::DeleteData, &self.delete_data);
        allowed.grant(Flag::TakeOver, &self.take_over);
        allowed.grant(Flag::Revert, self.revert.then_some(""));
        allowed.grant(Flag::Discard, &self.discard);
        allowed
    }
}

/// What a removal may need, besides its drain's flags.
#[derive(Args)]
pub struct Removing {
    /// Remove this host although it does not answer, while its Node is Ready and its pods run on
    #[arg(long, value_delimiter = ',', value_name = "NAME")]
    pub untrusted: Vec<HostName>,
    /// Give up this volume, which no node that stays can use
    #[arg(long, value_delimiter = ',', value_name = "KIND/NAME")]
    delete_data: Vec<String>,
}

impl Removing {
    pub fn add_to(&self, mut options: Options) -> Options {
        options.allowed.grant(Flag::DeleteData, &self.delete_data);
        options.allowed.grant(Flag::Untrusted, &self.untrusted);
        options
    }
}

#[derive(Args)]
struct Checking {
    /// Do not test the pod network of new nodes
    #[arg(long)]
    no_check: bool,
}

impl Checking {
    fn check(&self) -> Check {
        if self.no_check { Check::Skip } else { Check::Network }
    }
}

/// What `plan` and `up` both take, so that one shows what the other does.
#[derive(Args)]
pub struct Converging {
    #[command(flatten)]
    selection: Selection,
    /// Apply only what restarts, drains and deletes nothing, and list what waits
    #[arg(long)]
    no_disrupt: bool,
    /// Take over the cluster from kubeadm, with the inventory that `kpush adopt` wrote
    #[arg(long, conflicts_with_all = ["only", "no_disrupt"])]
    adopt: bool,
    /// Go back to an earlier version than the cluster has
    #[arg(long)]
    allow_downgrade: bool,
    /// Remove from the hosts a playbook that is no longer in playbooks/
    #[arg(long, value_delimiter = ',', value_name = "NAME")]
    drop_playbook: Vec<String>,
    /// Take back a host that was removed, or whose removal has begun
    #[arg(long, value_delimiter = ',', value_name = "NAME")]
    readmit: Vec<HostName>,
    #[command(flatten)]
    checking: Checking,
    #[command(flatten)]
    draining: Draining,
    #[command(flatten)]
    losses: Losses,
}

/// For the commands that converge every host on the way to something else.
#[derive(Args)]
pub struct ConvergeFlags {
    /// Also apply the changes that restart running services
    #[arg(long)]
    converge_all: bool,
    #[command(flatten)]
    checking: Checking,
    #[command(flatten)]
    draining: Draining,
}

impl ConvergeFlags {
    pub fn options(&self) -> Options {
        let restarts = if self.converge_all { Restarts::Allowed } else { Restarts::Deferred };
        let overrides = Overrides { check: self.checking.check(), ..Overrides::default() };
        Options {
            restarts,
            overrides,
            without_flag: WithoutFlag::LeftOut,
            drain: self.draining.drain(),
            ..Options::default()
        }
    }
}

fn words(given: &[String]) -> BTreeSet<String> {
    given.iter().map(|word| word.trim().to_lowercase()).collect()
}

impl Limit {
    pub fn scope(&self) -> Scope {
        Scope { limit: words(&self.limit).iter().map(|word| respelled(word)).collect(), ..Scope::default() }
    }
}

impl Selection {
    pub fn scope(&self) -> Scope {
        Scope { only: words(&self.only), ..self.limit.scope() }
    }
}

impl Draining {
    pub fn drain(&self) -> Drain {
        if self.no_drain {
            return Drain::Skip;
        }
        Drain::Evict(Eviction {
            unmanaged_pods: self.delete_unmanaged_pods,
            empty_dirs: self.delete_emptydir_data,
            stuck_budgets: self.override_budgets,
        })
    }
}

impl Converging {
    pub fn options(&self) -> Options {
        Options {
            scope: self.selection.scope(),
            restarts: if self.no_disrupt { Restarts::Deferred } else { Restarts::Allowed },
            overrides: Overrides {
                downgrade: self.allow_downgrade.into(),
                dropped_playbooks: self.drop_playbook.iter().cloned().collect(),
                readmitted: self.readmit.iter().cloned().collect(),
                adopt: self.adopt,
                check: self.checking.check(),
                ..Overrides::default()
            },
            allowed: self.losses.allowed(),
            drain: self.draining.drain(),
            ..Options::default()
        }
    }
}

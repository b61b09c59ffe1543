//! The command line, with a file for each command. It only parses arguments, calls `commands` or `pipeline`, and hands
//! the result to `ui`.

mod add_node;
mod adopt;
mod archive;
mod backup;
mod bundle;
mod certs;
mod check;
mod credentials;
mod diagnose;
mod etcd;
mod exec;
mod fetch;
mod flags;
mod history;
mod init;
mod kubeconfig;
mod machines;
mod maintenance;
mod plan;
mod reboot;
mod reference;
mod remove_node;
mod render;
mod reset;
mod restore;
mod rollback;
mod rotate;
mod series;
mod signals;
mod status;
mod unlock;
mod up;
mod upgrade;
mod validate;
mod watch;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::{Args, CommandFactory as _, FromArgMatches as _, Parser, Subcommand};
use signals::Stopping;

use crate::artifact::{Locking, Sourcing};
use crate::error::{Error, Kind, Result};
use crate::host::Remote;
use crate::names::Digest;
use crate::project::Project;
use crate::ui::{Detail, Format, Ui};

/// Turns Linux hosts that answer SSH into a Kubernetes cluster, and keeps them that way.
#[derive(Parser)]
#[command(
    name = "kpush",
    version,
    after_help = "Exit status: 0 done, 1 failed or refused, 2 bad usage or inventory, 3 changes pending, 4 done but degraded."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    global: Global,
}

#[derive(Args)]
#[command(next_help_heading = "Global options")]
struct Global {
    /// The inventory
    #[arg(short, long, global = true, env = "KPUSH_INVENTORY", default_value = "kpush.toml", value_name = "FILE")]
    inventory: PathBuf,
    /// Print the result as JSON, and progress as JSON lines on standard error
    #[arg(long, global = true)]
    json: bool,
    /// Disrupt a live cluster without asking
    #[arg(short, long, global = true)]
    yes: bool,
    /// Show the plan of a command that changes hosts, and change nothing
    #[arg(long, global = true)]
    dry_run: bool,
    /// Refuse any plan but this one or, for `up`, what is left of it
    #[arg(long, global = true, conflicts_with = "dry_run", value_name = "DIGEST")]
    expect: Option<Digest>,
    /// How long a command that writes waits for another to finish
    #[arg(long, global = true, default_value = "20s", value_parser = humantime::parse_duration, value_name = "DURATION")]
    lock_timeout: Duration,
    /// Take every artifact and image from this bundle, and download nothing
    #[arg(long, global = true, env = "KPUSH_BUNDLE", value_name = "FILE")]
    bundle: Option<PathBuf>,
    /// Fail rather than change kpush.lock
    #[arg(long, global = true)]
    locked: bool,
    /// End with where the time went, on standard error
    #[arg(long, global = true)]
    timings: bool,
    /// Show every step, kpush's bookkeeping too
    #[arg(short, long, global = true, action = clap::ArgAction::Count)]
    verbose: u8,
}

#[derive(Subcommand)]
enum Command {
    /// Write a commented inventory
    Init(init::Init),
    /// Read a kubeadm cluster and write its inventory, changing no host
    Adopt(adopt::Adopt),
    /// Check the inventory, playbooks and templates, offline
    Validate,
    /// Write each host's files into a folder, offline, with placeholders for secrets
    Render(render::Render),
    /// Download, check and pin the artifacts, without touching a host
    Fetch(fetch::Fetch),
    /// Pack every artifact and image into one file, for hosts with no network
    Bundle(bundle::Bundle),
    /// Show what `up` would do, and change nothing on any host
    Plan(plan::Plan),
    /// Make the hosts match the inventory
    Up(up::Up),
    /// Issue a kubeconfig, for an administrator or a named user
    Kubeconfig(kubeconfig::Kubeconfig),
    /// List administrators' credentials, or revoke them
    Credentials(credentials::Credentials),
    /// Show what runs where
    Status(status::Status),
    /// Prove that the cluster works, with short-lived pods
    Check(check::Check),
    /// Show who ran what, when, and with what result
    History(history::History),
    /// Run a command as root on many hosts, and group equal output
    Exec(exec::Exec),
    /// Collect journals, status and configuration into an archive, without secrets
    Diagnose(diagnose::Diagnose),
    /// Add hosts to the inventory and the cluster, restarting nothing that runs
    AddNode(add_node::AddNode),
    /// Drain hosts, wipe them, and take them out of the cluster and the inventory
    RemoveNode(remove_node::RemoveNode),
    /// Give a pool more or fewer machines
    Scale(machines::Scale),
    /// Replace machines one by one, adding each new one before the old one is drained
    Replace(machines::Replace),
    /// Converge whenever a host starts or the inventory changes, until stopped
    Watch(watch::Watch),
    /// Roll a new version of a component out, behind a canary
    Upgrade(upgrade::Upgrade),
    /// Roll a component back to its previous version, with no download
    Rollback(rollback::Rollback),
    /// Save etcd's data, the keys, the record and the inventory in one verified file
    Backup(backup::Backup),
    /// Rebuild the control plane from a backup, on the inventory's masters
    Restore(restore::Restore),
    /// List every certificate with its expiry, or renew them
    Certs(certs::Certs),
    /// Replace a key or the certificate authorities of a running cluster, in stages
    Rotate(rotate::Rotate),
    /// Look after etcd
    Etcd(etcd::Etcd),
    /// Drain, patch and reboot hosts in turn, within budgets
    Reboot(reboot::Reboot),
    /// Take a host out of service for as long as it needs, or bring it back
    Maintenance(maintenance::Maintenance),
    /// Destroy the cluster: remove all that kpush put on the hosts
    Reset,
    /// Destroy the cluster, and delete the machines that kpush made for it
    Destroy(machines::Destroy),
    /// Break the lock; its holder cannot write again
    Unlock,
    /// Print the inventory's JSON Schema, for editors
    Schema,
    /// Print a shell's completions
    Completions { shell: clap_complete::Shell },
    /// Write the manual pages into a folder, for `make dist`
    #[command(hide = true)]
    Manual { folder: PathBuf },
}

/// The exit status of a command that ended with a result and not with an error.
#[derive(Clone, Copy)]
enum Outcome {
    Done = 0,
    Broken = 1,
    Pending = 3,
    Degraded = 4,
}

/// Runs the command that the process was started with.
pub fn main() -> ExitCode {
    let mut parser = Cli::command();
    let matches = parser.get_matches_mut();
    let Cli { command, global } = Cli::from_arg_matches(&matches).unwrap_or_else(|it| it.format(&mut parser).exit());
    let mut ui = Ui::new(
        if global.json { Format::Json } else { Format::Text },
        if global.verbose > 0 { Detail::Verbose } else { Detail::Normal },
    );
    ui.events = ui.events.clone().of_command(history::words(&parser, &matches));
    if global.timings {
        ui.events = ui.events.clone().timed();
    }
    let outcome = tokio::runtime::Runtime::new()
        .map_err(|error| Error::failed(format!("cannot start: {error}")))
        .and_then(|runtime| {
            let outcome = runtime.block_on(command.run(&global, &ui));
            // A name lookup that nobody waits for any more must not hold up the exit.
            runtime.shutdown_background();
            outcome
        });
    ui.timings();
    ExitCode::from(match outcome {
        Ok(outcome) => outcome as u8,
        Err(error) => {
            ui.error(&error);
            if error.kind == Kind::Input { 2 } else { 1 }
        }
    })
}

impl Global {
    /// The project with the machines that exist, for a command that needs the cluster's masters.
    async fn project(&self) -> Result<Project> {
        let project = self.with_machines().await?;
        project.check_masters().map(|()| project)
    }

    /// The project with the machines that exist, which may be none.
    async fn with_machines(&self) -> Result<Project> {
        self.offline().await?.with_machines().await
    }

    /// The project with stand-ins for its machines.
    async fn offline(&self) -> Result<Project> {
        let locking = if self.locked { Locking::Refuse } else { Locking::Update };
        Project::open(&self.inventory, Sourcing { bundle: self.bundle.clone(), locking }).await
    }

    fn terms(&self) -> up::Terms {
        let approval = match (self.dry_run, self.yes) {
            (true, _) => up::Approval::Withheld,
            (false, true) => up::Approval::Given,
            (false, false) => up::Approval::Ask,
        };
        up::Terms { approval, expect: self.expect.clone(), lock_timeout: self.lock_timeout }
    }
}

impl Command {
    fn runs_one_plan(&self) -> bool {
        matches!(
            self,
            Self::Up(_)
                | Self::AddNode(_)
                | Self::RemoveNode(_)
                | Self::Scale(_)
                | Self::Replace(_)
                | Self::Upgrade(_)
                | Self::Rollback(_)
                | Self::Restore(_)
                | Self::Certs(_)
                | Self::Rotate(_)
                | Self::Etcd(_)
                | Self::Reboot(_)
                | Self::Maintenance(_)
                | Self::Reset
                | Self::Destroy(_)
        ) || matches!(self, Self::Credentials(command) if command.has_plan())
    }

    async fn run(self, global: &Global, ui: &Ui) -> Result<Outcome> {
        if (global.dry_run || global.expect.is_some()) && !self.runs_one_plan() {
            return Err(Error::input("this command takes neither --dry-run nor --expect, so nothing was done").help(
                "they are for up, add-node, remove-node, scale, replace, upgrade, rollback, restore, rotate, reboot, maintenance, reset, destroy, certs renew, credentials revoke and etcd defrag",
            ));
        }
        let endless = matches!(self, Self::Watch(_));
        signals::listen(ui, if endless { Stopping::IsNormalExit } else { Stopping::Aborts })?;
        let project = || global.project();
        match self {
            Self::Init(command) => command.run(&global.inventory, ui).await,
            Self::Adopt(command) => command.run(&global.inventory, ui).await,
            Self::Schema => reference::schema(ui),
            Self::Completions { shell } => reference::completions(shell, ui),
            Self::Manual { folder } => reference::manual(&folder),
            Self::Validate => validate::run(&global.offline().await?, ui),
            Self::Render(command) => command.run(&global.offline().await?, ui).await,
            Self::Fetch(command) => command.run(&global.offline().await?, ui).await,
            Self::Bundle(command) => command.run(global.offline().await?, ui).await,
            Self::Exec(command) => command.run(&project().await?, ui).await,
            Self::Diagnose(command) => command.run(&project().await?, ui).await,
            Self::Plan(command) => command.run(global.with_machines().await?, ui).await,
            Self::Up(command) => command.run(global.with_machines().await?, global, ui).await,
            Self::Kubeconfig(command) => command.run(&project().await?, global, ui).await,
            Self::Credentials(command) => command.run(&project().await?, global, ui).await,
            Self::Status(command) => command.run(&project().await?, ui).await,
            Self::Check(command) => command.run(&project().await?, ui).await,
            Self::History(command) => command.run(&project().await?, ui).await,
            Self::AddNode(command) => command.run(&project().await?, global, ui).await,
            Self::RemoveNode(command) => command.run(&project().await?, global, ui).await,
            Self::Scale(command) => command.run(project().await?, global, ui).await,
            Self::Replace(command) => command.run(global.with_machines().await?, global, ui).await,
            Self::Destroy(command) => command.run(global.with_machines().await?, global, ui).await,
            Self::Watch(command) => command.run(project().await?, global, ui).await,
            Self::Backup(command) => command.run(&project().await?, global, ui).await,
            Self::Restore(command) => command.run(&project().await?, global, ui).await,
            Self::Certs(command) => command.run(&project().await?, global, ui).await,
            Self::Rotate(command) => command.run(&project().await?, global, ui).await,
            Self::Etcd(command) => command.run(&project().await?, global, ui).await,
            Self::Reboot(command) => command.run(&project().await?, global, ui).await,
            Self::Maintenance(command) => command.run(&project().await?, global, ui).await,
            Self::Reset => reset::run(&project().await?, global, ui).await,
            Self::Unlock => unlock::run(&project().await?, ui).await,
            Self::Upgrade(command) => command.run(&project().await?, global, ui).await,
            Self::Rollback(command) => command.run(&project().await?, global, ui).await,
        }
    }
}

async fn connect(project: &Project, ui: &Ui) -> Remote {
    Remote::connect(&project.inventory, project.folder.clone(), ui.prompter(), &ui.events).await
}

fn unwritable(path: &std::path::Path, error: &std::io::Error) -> Error {
    Error::failed(format!("cannot write {}: {error}", path.display()))
}

//! The tests' fixture: a scratch folder with an inventory and stand-in artifacts, and the simulated hosts that it
//! lists.

use std::fs;
use std::path::PathBuf;

use tempfile::TempDir;
use time::OffsetDateTime;

use crate::commands::{status, upgrade};
use crate::error::Result;
use crate::event::Events;
use crate::host::HostReader;
use crate::host::simulated::{Simulated, World};
use crate::inventory::{Group, Newcomers};
use crate::pipeline::membership::{self, IfUnreachable};
use crate::pipeline::rotation::Request;
use crate::pipeline::{self, Options, Prepared};
use crate::plan::{Flag, Intent, Plan, Restarts, Scope};
use crate::probe::RECORD_PATH;
use crate::project::Project;
use crate::state::record::Record;
use crate::ui::{self, Detail};

/// Each artifact's first version, and its files.
const ARTIFACTS: [(&str, &str, &str); 11] = [
    ("kubernetes", "", "kube-apiserver kube-controller-manager kube-scheduler kubelet kube-proxy kubectl"),
    ("etcd", "3.5.32", "etcd etcdctl etcdutl"),
    ("containerd", "1.7.29", "containerd containerd-shim-runc-v2 ctr"),
    ("runc", "1.5.1", "runc"),
    ("cni-plugins", "1.9.1", "bridge host-local loopback portmap macvlan tuning"),
    ("cri-dockerd", "0.4.3", "cri-dockerd"),
    ("criproxy", "0.13.0", "criproxy"),
    ("flannel-cni", "1.9.1", "flannel"),
    ("calico", "3.32.1", "calico calico-ipam"),
    ("calicoctl", "3.32.1", "calicoctl"),
    ("helm", "4.2.0", "helm"),
];

/// A kpush command, as the operator would give it.
#[derive(Clone)]
pub enum Command {
    Up(Box<Options>),
    Upgrade(&'static str, &'static str),
    /// `upgrade kubernetes`, to a version and with `--limit`.
    UpgradeWithin(&'static str, &'static str),
    Rollback(&'static str),
    /// `add-node`, with each host as `NAME=ADDRESS`: masters if the first name starts with `m`, or else in the pool
    /// `web`.
    Add(Vec<String>),
    Remove(Vec<String>, IfUnreachable),
    /// The next plan of a rotation.
    Rotate(Request),
    /// Another command, with a flag that agrees to a loss.
    With(Box<Command>, Flag, String),
}

impl Command {
    pub fn with(self, flag: Flag, name: &str) -> Self {
        Self::With(Box::new(self), flag, name.to_owned())
    }

    /// Plans this command as its file in `cli` would.
    pub async fn prepare(
        &self,
        mut listed: Project,
        hosts: &Simulated<'_>,
        today: OffsetDateTime,
    ) -> Result<(Project, Prepared)> {
        let events = Events::discard();
        let (mut command, mut granted) = (self, Vec::new());
        while let Command::With(inner, flag, name) = command {
            granted.push((*flag, name));
            command = inner;
        }
        let mut options = Options { restarts: Restarts::Deferred, ..Options::default() };
        if let Command::Add(entries) = command {
            let group = if entries[0].starts_with('m') { Group::Masters } else { Group::Pool("web".to_owned()) };
            let newcomers = Newcomers { group, hosts: entries.clone(), node_ips: None, labels: vec![], taints: vec![] };
            (listed, options.newcomers) = listed.with_hosts(&newcomers)?;
        }
        if let Command::Remove(names, _) = command {
            hosts.meanwhile(|world| world.departing.extend(names.iter().cloned()));
        }
        let inventory = listed.inventory.clone();
        let fleet = hosts.reconnect(&inventory);
        let (project, mut options) = match command {
            Command::With(..) => unreachable!("its flags have been taken off"),
            Command::Up(options) => (listed, Options::clone(options)),
            Command::Upgrade(artifact, version) => upgrading(&listed, &fleet, artifact, version, "").await?,
            Command::UpgradeWithin(version, limit) => upgrading(&listed, &fleet, "kubernetes", version, limit).await?,
            Command::Add(_) => (listed, Options { intent: Intent::Add, ..options }),
            Command::Remove(names, silence) => {
                let project;
                (project, options.overrides.leaving) =
                    membership::leaving(&listed, &fleet, names, *silence, &events).await?;
                (project, options)
            }
            Command::Rotate(request) => {
                let options = Options::rotating(&listed.library, *request);
                (listed, options)
            }
            Command::Rollback(artifact) => upgrade::rollback(&listed, &fleet, artifact, &events).await?,
        };
        granted.into_iter().for_each(|(flag, name)| options.allowed.grant(flag, [name]));
        let fleet = hosts.reconnect(&project.inventory);
        if let Command::Remove(..) = command {
            membership::check_unlisted(&inventory, &project, &fleet, &events).await?;
        }
        let prepared = pipeline::prepare(&project, &fleet, &options, today, &events).await?;
        Ok((project, prepared))
    }
}

async fn upgrading(
    listed: &Project,
    fleet: &impl HostReader,
    artifact: &str,
    version: &str,
    limit: &str,
) -> Result<(Project, Options)> {
    let (mut options, version) = (upgrade::options(listed, artifact)?, version.parse().unwrap());
    options.scope.limit = limit.split_terminator(',').map(str::to_owned).collect();
    let edited = upgrade::edited(listed, fleet, (artifact, &version, None), &options.scope, &Events::discard()).await?;
    Ok((edited, options))
}

pub fn start_maintenance(host: &str) -> Command {
    Command::Up(Box::new(Options::starting_maintenance(host)))
}

pub fn end_maintenance(host: &str) -> Command {
    Command::Up(Box::new(Options::ending_maintenance(host)))
}

pub fn up() -> Command {
    Command::Up(Box::default())
}

pub fn up_with(change: impl FnOnce(&mut Options)) -> Command {
    let mut options = Options::default();
    change(&mut options);
    Command::Up(Box::new(options))
}

/// `up` with `--limit` and `--only`, each given as a comma-separated list.
pub fn up_within(limit: &str, only: &str) -> Command {
    let words = |text: &str| text.split_terminator(',').map(str::to_owned).collect();
    up_with(|options| options.scope = Scope { limit: words(limit), only: words(only) })
}

pub struct Fixture {
    pub world: World,
    /// The laptop's date, which only certificates depend on.
    pub today: OffsetDateTime,
    folder: TempDir,
}

impl Fixture {
    /// A fixture with bare masters `m1`... and, in the pool `web`, bare workers `w1`...
    pub fn new(masters: usize, workers: usize) -> Self {
        Self::of("1.34.3", "containerd", masters, workers)
    }

    /// A fixture like `new`'s, but on legacy Kubernetes and with workers behind criproxy 0.13.0.
    pub fn legacy(masters: usize, workers: usize) -> Self {
        Self::of("1.16.4", "criproxy", masters, workers)
    }

    pub fn of(kubernetes: &str, runtime: &str, masters: usize, workers: usize) -> Self {
        let today = OffsetDateTime::from_unix_timestamp(1_800_000_000).unwrap();
        let mut fixture = Self { world: World::default(), today, folder: TempDir::new().unwrap() };
        let hosts = |letter: char, base: usize, count: usize| -> String {
            (1..=count).map(|number| format!("  \"{letter}{number}=198.51.100.{}\",\n", base + number)).collect()
        };
        let mut text = format!("[cluster]\nname = \"test\"\nkubernetes = \"{kubernetes}\"\n\n");
        text += &format!("[network]\nengine = \"routes\"\n\n[masters]\nhosts = [\n{}]\n", hosts('m', 10, masters));
        text += &match workers {
            0 => "schedulable = true\n".to_owned(),
            _ => format!("\n[pools.web]\nruntime = \"{runtime}\"\nhosts = [\n{}]\n", hosts('w', 20, workers)),
        };
        text += "\n[artifacts]\ncrictl = \"host\"\n";
        for (name, version, _) in ARTIFACTS {
            let pinned = if version.is_empty() { String::new() } else { format!("version = \"{version}\", ") };
            text += &format!("{name} = {{ {pinned}path = \"dist/{name}-{{version}}-{{arch}}\" }}\n");
            fixture.publish(name, if version.is_empty() { kubernetes } else { version }, "");
        }
        fixture.write("kpush.toml", &text);
        fixture.world.provide(&fixture.project().inventory);
        fixture
    }

    /// This fixture after a first `up`, with its log cleared.
    pub async fn installed(mut self) -> Self {
        self.converge().await;
        self.world.log.clear();
        self
    }

    /// Puts a release's stand-in programs into dist/. `marker` can make them misbehave.
    pub fn publish(&self, artifact: &str, version: &str, marker: &str) {
        let (_, _, files) = ARTIFACTS.iter().find(|(name, ..)| *name == artifact).unwrap();
        for (file, arch) in files.split(' ').flat_map(|file| [(file, "amd64"), (file, "arm64")]) {
            let text = format!("#!/bin/false\n# stand-in for {file} {version} {arch} {marker}\n");
            self.write(&format!("dist/{artifact}-{version}-{arch}/{file}"), text);
        }
    }

    /// Moves the inventory to containerd 2, which Kubernetes 1.36 needs.
    pub fn take_containerd_2(&self) {
        self.publish("containerd", "2.1.4", "");
        self.replace("1.7.29", "2.1.4");
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    pub fn inventory(&self) -> String {
        fs::read_to_string(self.path("kpush.toml")).unwrap()
    }

    pub fn append(&self, text: &str) {
        self.write("kpush.toml", format!("{}\n{text}\n", self.inventory()));
    }

    pub fn replace(&self, old: &str, new: &str) {
        assert!(self.inventory().contains(old), "the inventory has no {old:?}");
        self.write("kpush.toml", self.inventory().replacen(old, new, 1));
    }

    /// Adds a line to one of the inventory's tables.
    pub fn set(&self, table: &str, line: &str) {
        self.replace(&format!("[{table}]\n"), &format!("[{table}]\n{line}\n"));
    }

    pub fn project(&self) -> Project {
        Project::load(&self.path("kpush.toml"), Default::default()).unwrap()
    }

    pub async fn prepare(&mut self, command: &Command) -> Result<(Project, Prepared)> {
        let project = Project::load(&self.path("kpush.toml"), Default::default())?;
        let hosts = Simulated::connect(&mut self.world, &project.inventory);
        command.prepare(project, &hosts, self.today).await
    }

    /// Executes a prepared run and kills it after `actions` actions. Returns its result, or None if it was killed.
    pub async fn execute(&mut self, (project, prepared): &(Project, Prepared), actions: usize) -> Option<Result<()>> {
        let fleet = Simulated::connect(&mut self.world, &project.inventory);
        fleet.kill_after(actions, prepared.execute(project, &fleet, &Events::discard())).await
    }

    pub async fn plan(&mut self, command: &Command) -> Plan {
        self.prepare(command).await.unwrap_or_else(|error| panic!("{error}")).1.plan
    }

    pub async fn attempt(&mut self, command: &Command) -> Result<()> {
        let prepared = self.prepare(command).await?;
        self.execute(&prepared, usize::MAX).await.unwrap()
    }

    pub async fn run(&mut self, command: &Command) {
        self.attempt(command).await.unwrap_or_else(|error| panic!("{error}"));
    }

    /// The error of a command that must fail.
    pub async fn failure(&mut self, command: &Command) -> String {
        let error = self.attempt(command).await.expect_err("the command succeeded");
        error.to_string().replace(&format!("{}/", self.folder.path().display()), "")
    }

    /// The error of a command that must fail before its first action.
    pub async fn refusal(&mut self, command: &Command) -> String {
        let before = self.world.log.len();
        let error = self.failure(command).await;
        assert_eq!(self.world.log[before..], [""; 0], "{error}");
        error
    }

    /// Runs `up`, after which there must be nothing left to do.
    pub async fn converge(&mut self) {
        self.run(&up()).await;
        self.assert_converged().await;
    }

    pub async fn assert_converged(&mut self) {
        let plan = self.plan(&up()).await;
        assert!(plan.is_empty(), "there is more to do:\n{}", ui::plan::text(&plan, Detail::Verbose));
    }

    pub async fn status(&mut self) -> status::Status {
        let project = self.project();
        let fleet = Simulated::connect(&mut self.world, &project.inventory);
        status::status(&project, &fleet, &Scope::default(), self.today, &Events::discard()).await.unwrap()
    }

    /// All that `status` finds wrong, of the cluster and then of each host.
    pub async fn problems(&mut self) -> Vec<String> {
        let status = self.status().await;
        let of_hosts =
            status.hosts.iter().flat_map(|host| host.problems.iter().map(|it| format!("{}: {it}", host.name)));
        let problems: Vec<String> = status.problems.iter().cloned().chain(of_hosts).collect();
        assert_eq!(status.healthy, problems.is_empty(), "{problems:?}");
        problems
    }

    /// The log's lines whose action is one of these words.
    pub fn did(&self, actions: &str) -> Vec<&str> {
        let chosen = |line: &&str| actions.split(' ').any(|action| line.split(' ').nth(1) == Some(action));
        self.world.log.iter().map(String::as_str).filter(chosen).collect()
    }

    pub fn record(&mut self) -> Record {
        serde_json::from_str(&self.world.host("m1").files[RECORD_PATH].text).unwrap()
    }

    /// The version that each host's process of this program was started on.
    pub fn running(&self, program: &str) -> Vec<&str> {
        let (unit, path) = (format!("{program}.service"), format!("/usr/local/bin/{program}"));
        let processes = self.world.machines.values().filter_map(|machine| machine.process(&unit));
        processes.map(|process| process.inputs[&path].split(' ').nth(4).unwrap()).collect()
    }
}

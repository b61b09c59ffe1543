//! The `Fleet` of real hosts. Each host has one SSH session, through which all of its requests go.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read as _;
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use flate2::read::GzDecoder;
use futures::future::join_all;
use serde_json::Value;

use super::bounded::{Bounds, Ran};
use super::fleet::{self, Claim, FirstBoot, Offer, Pulled, no_address};
use super::helm::{self, HelmJob, HelmState};
use super::network_check::{CheckAnswer, CheckStep};
use super::proof::ProofStep;
use super::request::{LOCKED, Master, READ_TIMEOUT, WRITE_TIMEOUT, last_lines, succeeded};
use super::script::{self, LEASE_SH};
use super::transfer::Store;
use super::{ClusterReader, HostReader, Provision, Transfers, Writer, apply, etcdctl, hook, kubectl, lists};
use crate::error::{Error, Kind, Result};
use crate::event::Events;
use crate::inventory::{ByHost, HostId, Inventory, MachineGroup};
use crate::names::{Blob, command_line, quote};
use crate::plan::{ApiAction, Applying, HookRun, HostAction, Log, RestoreSource};
use crate::probe::cluster::{ClusterState, Question};
use crate::probe::health::{Check, Health, HealthRequest};
use crate::probe::objects::{self, ObjectName, Objects};
use crate::probe::search::Search;
use crate::probe::workloads::{Wanted, Workloads};
use crate::probe::{HostState, Lease, READ_SH, Request, TEXT_LIMIT, TORN_READ};
use crate::provider::{self, Listed};
use crate::render::chart::Chart;
use crate::ssh::{Dialer, MAX_OUTPUT, Output, Prompter, Session, Target, output_tail};
use crate::timeline::Spent;

/// How long a machine that refused the login is left alone. Its first boot may not have made the user yet.
const MACHINE_RETRY: Duration = Duration::from_secs(60);

const FIRST_BOOT_SH: &str = "command -v cloud-init >/dev/null || exit 0
case $(cloud-init status) in
  *done* | *disabled*) ;;
  *error*) cloud-init status --long; exit 1 ;;
  *) exit 75 ;;
esac";

pub struct Remote {
    dialer: Dialer,
    /// The inventory's folder, where providers run.
    folder: PathBuf,
    /// The id of the lease that this run took last.
    lease: Mutex<String>,
    sessions: BTreeMap<HostId, Arc<Dialled>>,
}

struct Dialled {
    target: Target,
    at: Instant,
    session: Result<Session>,
}

impl Provision for Remote {
    async fn list(&self, group: &MachineGroup, prefix: &str) -> Result<Vec<Listed>> {
        provider::list(group, &self.folder, prefix).await
    }

    async fn create(&self, group: &MachineGroup, name: &str, mark: &str) -> Result<()> {
        provider::create(group, &self.folder, name, mark).await
    }

    async fn delete(&self, group: &MachineGroup, name: &str, mark: &str) -> Result<()> {
        provider::delete(group, &self.folder, name, mark).await
    }

    /// A host that refused us is not asked again until its entry changes: repeated failures get an address banned.
    async fn dial(&self, inventory: &Inventory, again: &BTreeSet<HostId>) -> Self {
        let (mut sessions, mut ids, mut targets) = (BTreeMap::new(), Vec::new(), Vec::new());
        for host in &inventory.hosts {
            let target = Target { address: host.address.clone(), ssh: host.ssh.clone(), machine: host.machine.clone() };
            let is_usable = |known: &&Arc<Dialled>| {
                let is_due =
                    again.contains(&host.id()) || (host.machine.is_some() && known.at.elapsed() > MACHINE_RETRY);
                known.target == target && !matches!(&known.session, Err(it) if is_due || it.kind == Kind::Unreachable)
            };
            if let Some(known) = self.sessions.get(&host.id()).filter(is_usable) {
                sessions.insert(host.id(), Arc::clone(known));
            } else if host.machine.as_ref().is_some_and(|machine| !machine.has_address) {
                sessions
                    .insert(host.id(), Arc::new(Dialled { target, at: Instant::now(), session: Err(no_address()) }));
            } else {
                ids.push(host.id());
                targets.push(target);
            }
        }
        let opened = self.dialer.connect_all(&targets).await;
        let dialled =
            targets.into_iter().zip(opened).map(|(target, session)| Dialled { target, at: Instant::now(), session });
        sessions.extend(ids.into_iter().zip(dialled.map(Arc::new)));
        Self { dialer: self.dialer.clone(), folder: self.folder.clone(), lease: Mutex::default(), sessions }
    }

    async fn first_boot(&self, host: HostId) -> Result<FirstBoot> {
        let output = self.session(host)?.run(FIRST_BOOT_SH, &[], READ_TIMEOUT).await?;
        Ok(match output.status {
            0 => FirstBoot::Done,
            75 => FirstBoot::Running,
            _ => FirstBoot::Failed(output_tail(&output.stdout)),
        })
    }
}

impl Remote {
    /// Connects to every host. This never fails: a host's connection error is kept, and returned by each request to it.
    pub async fn connect(
        inventory: &Inventory,
        folder: PathBuf,
        prompter: Option<Arc<dyn Prompter>>,
        events: &Events,
    ) -> Self {
        events.status_as("connecting", Spent::Waiting);
        let dialer = Dialer::new(prompter, folder.clone(), events.clone());
        let mut remote = Self { dialer, folder, lease: Mutex::default(), sessions: BTreeMap::new() };
        remote.redial(inventory).await;
        remote
    }

    /// Another handle on the same connections.
    pub fn shared(&self) -> Self {
        let (dialer, folder, sessions) = (self.dialer.clone(), self.folder.clone(), self.sessions.clone());
        Self { dialer, folder, lease: Mutex::default(), sessions }
    }

    /// Keeps the sessions that the inventory still has a host for, and dials the rest.
    pub async fn redial(&mut self, inventory: &Inventory) {
        *self = self.dial(inventory, &BTreeSet::new()).await;
    }

    /// For each host that answers and has finished booting, an id that is new with each boot.
    pub async fn boot_ids(&self) -> ByHost<String> {
        const SCRIPT: &str = "case $(systemctl is-system-running) in running | degraded) cat /proc/sys/kernel/random/boot_id ;; *) exit 1 ;; esac";
        let ask = async |host: HostId| succeeded(self.session(host)?.run(SCRIPT, &[], Duration::from_secs(15)).await?);
        let answers = join_all(self.sessions.keys().copied().map(ask)).await;
        self.sessions
            .keys()
            .zip(answers)
            .filter_map(|(id, answer)| Some((*id, String::from_utf8(answer.ok()?).ok()?)))
            .collect()
    }

    /// Runs shell text as root, outside any plan and without the lease.
    pub async fn run(&self, host: HostId, command: &str, bounds: Bounds) -> Result<Ran> {
        let (session, began) = (self.session(host)?, Instant::now());
        let output = session.run(&bounds.script(command), &[], bounds.time + READ_TIMEOUT).await?;
        bounds.parse(output, began.elapsed())
    }

    /// The agents' sockets and the key files that the hosts were dialled with.
    pub fn key_places(&self) -> (BTreeSet<PathBuf>, BTreeSet<PathBuf>) {
        let places = || self.sessions.values().filter_map(|dialled| Some(dialled.session.as_ref().ok()?.key_places()));
        (places().filter_map(|(agent, _)| agent).collect(), places().flat_map(|(_, files)| files).collect())
    }

    fn session(&self, host: HostId) -> Result<&Session> {
        self.sessions[&host].session.as_ref().map_err(Clone::clone)
    }

    fn leased(&self, master: HostId) -> Result<Master<'_>> {
        Ok(Master { session: self.session(master)?, preamble: script::under(&self.lease_id()) })
    }

    fn store(&self, host: HostId) -> Result<Store<'_>> {
        Ok(Store { session: self.session(host)?, lease: self.lease_id().clone() })
    }

    fn lease_id(&self) -> MutexGuard<'_, String> {
        crate::mutex::lock(&self.lease)
    }

    /// Makes a claim between two pieces of shell, which may read `input`, and returns what was printed.
    async fn claim(
        &self,
        host: HostId,
        claim: Claim<'_>,
        (before, after): (&str, &str),
        input: &str,
    ) -> Result<Vec<u8>> {
        let words = match claim {
            Claim::Take { run, seen } => {
                run.id.clone_into(&mut self.lease_id());
                vec!["take_lease", &run.id, &run.holder, seen.unwrap_or_default()]
            }
            Claim::Renew(run) => vec!["renew_lease", &run.id, &run.holder],
            Claim::Release(run) => vec!["release_lease", &run.id, &run.holder],
            Claim::Break => vec!["break_lease"],
        };
        let script = format!("{READ_SH}{LEASE_SH}{before}{}{after}\n", command_line(words));
        let output = self.session(host)?.run(&script, input.as_bytes(), READ_TIMEOUT).await?;
        match (output.status, claim) {
            (LOCKED, Claim::Take { .. }) => Err(fleet::overtaken(shown_lease(&output.stdout).as_ref())),
            (LOCKED, _) => Err(Error::locked(output.stderr.trim())),
            _ => succeeded(output),
        }
    }

    async fn read(&self, host: HostId, script: &str) -> Result<Output> {
        self.session(host)?.run(script, &[], READ_TIMEOUT).await
    }

    /// The output of a script that prints much JSON. On a new connection, each doubling of an answer costs a round trip.
    pub async fn read_compressed(&self, host: HostId, script: &str) -> Result<Vec<u8>> {
        let (output, mut text) = (self.read(host, &format!("(\n{script}) | gzip -1\n")).await?, Vec::new());
        match GzDecoder::new(&output.stdout[..]).take(MAX_OUTPUT as u64 + 1).read_to_end(&mut text) {
            Ok(..=MAX_OUTPUT) => Ok(text),
            Ok(_) => Err(Error::failed(format!("its answer is over the limit of {} MB", MAX_OUTPUT >> 20))),
            Err(error) => Err(Error::failed(format!("its answer is damaged: {error}")).evidence(output.stderr)),
        }
    }
}

/// Parses the lease from the output of `show_lease`.
pub(super) fn shown_lease(output: &[u8]) -> Option<Lease> {
    let text = String::from_utf8_lossy(output);
    let [id, live, holder] = text.lines().last()?.splitn(3, ' ').collect::<Vec<_>>()[..] else {
        return None;
    };
    Some(Lease { id: id.to_owned(), holder: holder.to_owned(), live: live == "live" })
}

impl HostReader for Remote {
    async fn probe(&self, host: HostId, request: &Request) -> Result<HostState> {
        let dialled = self.session(host)?.hostname();
        // The name's addresses are only a hint for the node address, so the lookup may fail, as behind a bastion.
        let lookup = tokio::time::timeout(Duration::from_secs(3), tokio::net::lookup_host((dialled, 0)));
        let script = request.script();
        let read = async || {
            let output = self.read(host, &script).await?;
            request.parse(&output.stdout).map_err(|error| error.evidence(last_lines(&output.stderr)))
        };
        let (mut state, addresses) = tokio::join!(read(), lookup);
        // The backup timer, or a kubelet that renews its certificate, may write at any time.
        for _ in 0..3 {
            if state.as_ref().is_err_and(|error| error.message == TORN_READ) {
                state = read().await;
            }
        }
        let mut state = state?;
        state.facts.dialled = dialled.to_owned();
        state.facts.dialled_addresses = addresses.into_iter().flatten().flatten().map(|it| it.ip()).collect();
        Ok(state)
    }

    async fn health(&self, host: HostId, question: &HealthRequest) -> Result<Health> {
        if question.checks.contains(&Check::Login) {
            self.session(host)?.try_login().await?;
        }
        question.parse(&self.read(host, &format!("{READ_SH}{}", question.script())).await?.stdout)
    }

    async fn journal(&self, host: HostId, unit: &str) -> Result<String> {
        let lines = match crate::playbook::pods::component_of(unit) {
            // Each line of a container's log begins with its time, its stream and a flag.
            Some(component) => {
                format!("{READ_SH}pod_journal {component} 1000 | sed -E 's/^[^ ]+ std(out|err) [FP] //'")
            }
            None => format!("journalctl --quiet --no-pager --output cat --lines 1000 --unit {}", quote(unit)),
        };
        let script = format!("{lines} | {WITHOUT_USAGE} | tail -n 15");
        Ok(String::from_utf8_lossy(&succeeded(self.read(host, &script).await?)?).into_owned())
    }
}

/// Drops a program's usage text from its log. The text follows a bad flag, and would push out the line that names it.
const WITHOUT_USAGE: &str = "awk '/^Usage:/ { usage = 1 } !/^$|^[ \t]|:$/ { usage = 0 } !usage'";

impl ClusterReader for Remote {
    async fn observe(&self, master: HostId, question: &Question) -> Result<ClusterState> {
        lists::cluster(&async |script: &str| self.read_compressed(master, script).await, question).await
    }

    async fn immutable(
        &self,
        master: HostId,
        objects: &[Value],
        server_side: bool,
        how: Applying,
    ) -> Result<BTreeMap<ObjectName, String>> {
        let master = Master { session: self.session(master)?, preamble: READ_SH.to_owned() };
        apply::immutable(&master, objects, server_side, how).await
    }

    async fn violations(&self, master: HostId, templates: &[Value]) -> Result<Vec<Option<String>>> {
        let (script, input) = super::pod_security::request(templates);
        let output = self.session(master)?.run(&script, input.as_bytes(), READ_TIMEOUT).await?;
        super::pod_security::verdicts(&succeeded(output)?, templates.len())
    }

    async fn render_chart(
        &self,
        master: HostId,
        chart: &Chart,
        is_upgrade: bool,
    ) -> Result<Result<Vec<Value>, String>> {
        let (script, input) = helm::render_request(chart, is_upgrade);
        helm::rendered(chart, &self.session(master)?.run(&script, &input, READ_TIMEOUT).await?)
    }

    async fn helm_state(&self, master: HostId) -> Result<HelmState> {
        HelmState::parse(&self.read(master, &HelmState::script()).await?.stdout)
    }

    async fn objects(&self, master: HostId, kinds: &BTreeSet<String>) -> Result<Objects> {
        objects::parse(&succeeded(self.read(master, &objects::script(kinds)).await?)?)
    }

    async fn search(&self, master: HostId, search: &Search) -> Result<Objects> {
        search.parse(&succeeded(self.read(master, &search.script()).await?)?)
    }

    async fn workloads(&self, master: HostId, wanted: Wanted<'_>) -> Result<Workloads> {
        let first = match wanted {
            Wanted::Volumes => Vec::new(),
            _ => succeeded(self.read(master, &Workloads::script(wanted)).await?)?,
        };
        lists::workloads(&async |script: &str| self.read_compressed(master, script).await, wanted, &first).await
    }

    async fn explain(&self, master: HostId, name: &ObjectName, log: Log) -> Result<String> {
        let words = [name.namespace.as_deref().unwrap_or("default"), &name.name];
        let log = if log == Log::Shown { format!("show_log {}", command_line(words)) } else { String::new() };
        let script = format!("{READ_SH}{}show_warnings {}\n{log}", include_str!("explain.sh"), command_line(words));
        Ok(String::from_utf8_lossy(&self.read(master, &script).await?.stdout).into_owned())
    }
}

impl Transfers for Remote {
    async fn stage(
        &self,
        host: HostId,
        file: &Path,
        blob: &Blob,
        progress: &(dyn Fn(u64) + Send + Sync),
    ) -> Result<()> {
        self.store(host)?.upload(file, blob, progress).await
    }

    async fn share(&self, host: HostId, offer: Option<&Offer<'_>>) -> Result<()> {
        self.store(host)?.share(offer).await
    }

    async fn pull(&self, host: HostId, own: IpAddr, peer: SocketAddr, blob: &Blob) -> Result<Pulled> {
        self.store(host)?.pull(own, peer, blob).await
    }

    async fn upload(&self, master: HostId, restore: &RestoreSource) -> Result<()> {
        etcdctl::upload(self, &self.leased(master)?, restore).await
    }

    async fn download(&self, host: HostId, path: &str, piece: u64) -> Result<Vec<u8>> {
        succeeded(self.read(host, &etcdctl::download_script(path, piece)).await?)
    }
}

impl Writer for Remote {
    async fn lease(&self, host: HostId, claim: Claim<'_>) -> Result<()> {
        self.claim(host, claim, ("", ""), "").await.map(drop)
    }

    async fn lease_and_log(&self, master: HostId, claim: Claim<'_>, lines: &str) -> Result<Vec<u8>> {
        let around = match claim {
            Claim::Take { .. } => ("", " && begin_history"),
            _ => ("end_history\n", ""),
        };
        let (answer, mut log) = (self.claim(master, claim, around, lines).await?, Vec::new());
        // A log that is cut short or missing only means that the release sends this master more.
        GzDecoder::new(&answer[..]).take(TEXT_LIMIT as u64).read_to_end(&mut log).ok();
        Ok(log)
    }

    async fn log(&self, master: HostId, lines: &str) -> Result<()> {
        let script = format!("{READ_SH}{LEASE_SH}end_history\n");
        succeeded(self.session(master)?.run(&script, lines.as_bytes(), READ_TIMEOUT).await?).map(drop)
    }

    fn login(&self, host: HostId) -> Option<String> {
        Some(self.session(host).ok()?.user().to_owned())
    }

    async fn change(&self, host: HostId, actions: &[&HostAction]) -> Result<(), (usize, Error)> {
        let (script, input) = script::batch(&self.lease_id(), actions);
        let own_limit = |action: &&HostAction| if let HostAction::Run(shell) = action { shell.timeout } else { None };
        let limit = actions.iter().filter_map(own_limit).fold(WRITE_TIMEOUT, Duration::saturating_add);
        let run = async { self.session(host)?.run(&script, &input, limit).await };
        let output = run.await.map_err(|error| (0, error))?;
        if output.status == 0 {
            return Ok(());
        }
        // `LOCKED` means a lost lease only before the first step. After that, it is a step's own exit status.
        if output.status == LOCKED && !output.stderr.contains("@@step ") {
            return Err((0, Error::locked(output.stderr.trim())));
        }
        let (place, said) = script::failure(&output.stderr);
        Err((place, Error::failed(format!("exit status {}", output.status)).evidence(last_lines(said))))
    }

    async fn call(&self, master: HostId, action: &ApiAction) -> Result<()> {
        kubectl::call(&self.leased(master)?, action).await
    }

    async fn call_unlocked(&self, master: HostId, action: &ApiAction) -> Result<()> {
        kubectl::call(&Master { session: self.session(master)?, preamble: READ_SH.to_owned() }, action).await
    }

    async fn host_hook(&self, host: HostId, text: &str, run: &HookRun) -> Result<()> {
        self.change(host, &[&hook::on_host(text, run)]).await.map_err(|(_, error)| error)
    }

    async fn local_hook(&self, words: &[String], run: &HookRun, folder: &Path) -> Result<()> {
        hook::locally(words, run, folder).await
    }

    async fn start_helm(&self, master: HostId, id: &str, job: &HelmJob<'_>) -> Result<()> {
        helm::start(&self.leased(master)?, id, job).await
    }

    async fn prove(&self, master: HostId, namespace: &str, step: ProofStep<'_>) -> Result<String> {
        let (script, input) = step.script(namespace);
        let printed = succeeded(self.session(master)?.run(&script, input.as_bytes(), READ_TIMEOUT).await?)?;
        Ok(String::from_utf8_lossy(&printed).into_owned())
    }

    async fn network_check(&self, master: HostId, id: &str, ask: CheckStep<'_>) -> Result<CheckAnswer> {
        let (script, input) = ask.script(id);
        Ok(ask.parse(&succeeded(self.session(master)?.run(&script, input.as_bytes(), WRITE_TIMEOUT).await?)?))
    }
}

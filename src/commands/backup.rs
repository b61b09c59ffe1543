//! Takes a backup. It holds the masters' lease meanwhile, so that the record and the snapshot belong together.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::Component::{CurDir, Normal};
use std::path::Path;
use std::time::SystemTime;

use time::OffsetDateTime;

use crate::backup::archive::{self, Contents, Manifest};
use crate::backup::cipher::Cipher;
use crate::backup::output::BackupOutput;
use crate::error::{Error, Result};
use crate::event::{Event, Events};
use crate::execute::lease;
use crate::host::etcdctl::PIECE;
use crate::host::{Fleet, HostReader, Writer};
use crate::inventory::{HostId, Inventory, Role};
use crate::pipeline::{Commands, ProbeResults, lock, runs};
use crate::plan::{DataAction, HostAction, Scope};
use crate::playbook::{TOKENS_PATH, shown_name};
use crate::probe::health::Check;
use crate::probe::{ETCD_DATA_PATH, HostState, Request};
use crate::project::{Project, folder};
use crate::state::backup_secrets::BackupSecrets;
use crate::state::encryption;
use crate::timeline::Spent;

/// Where the snapshot lies on the master while it is being downloaded.
const SNAPSHOT_PATH: &str = "/var/lib/kpush/backup/snapshot.db";

/// What `take` reports of the backup that it wrote.
pub struct Taken {
    pub manifest: Manifest,
    pub snapshot_bytes: u64,
    pub master: String,
    /// Whether the etcd member had a quorum. Without one, the snapshot may lack the last writes.
    pub quorum: bool,
    /// The listed masters that did not answer and that the record lacks, if they are at least half of all. The snapshot
    /// may then be from a master that booted from an old disk.
    pub unheard: Vec<String>,
}

/// Writes a backup to `draft`, from an etcd member that has a quorum if there is one.
pub async fn take(
    project: &Project,
    fleet: &impl Fleet,
    (draft, cipher): (BackupOutput, &Cipher),
    now: OffsetDateTime,
    events: &Events,
) -> Result<Taken> {
    let encryptor = cipher.encryptor()?;
    let files = inventory_files(project)?.into_iter().map(|(path, bytes)| (format!("inventory/{path}"), bytes));
    let mut others: BTreeMap<String, Vec<u8>> = files.collect();
    let probed = ProbeResults::take(project, fleet, &Scope::none(), Commands::Skip, events).await?;
    let (keys, record) = probed.existing()?;
    probed.check_agreement()?;
    let leased = lock::hosts(&project.inventory, &probed, |host| host.role == Role::Master);
    lease::check_free(&leased)?;

    // Fall back on members without a quorum: they can still give their data, and a backup is then needed most.
    let states = leased.iter().filter_map(|host| Some((host.id, probed.states[host.id].as_ref()?)));
    let mut sources: Vec<(HostId, bool)> = states
        .filter(|(_, state)| record.founded && state.files.contains_key(ETCD_DATA_PATH))
        .filter(|(_, state)| !probed.stored.supersedes(state))
        .map(|(id, state)| (id, state.health.passes(&Check::Etcd)))
        .collect();
    if sources.iter().any(|(_, quorum)| *quorum) {
        sources.retain(|(_, quorum)| *quorum);
    } else {
        sources.sort_by_key(|(id, _)| Reverse(probed.states[*id].as_ref().and_then(|state| state.etcd.revision)));
    }
    let none = || {
        let error = Error::failed("no master that answered has etcd's data to back up");
        probed.with_causes(
            error.help("`kpush status` shows what is wrong; `kpush restore FILE` brings an earlier backup back"),
        )
    };

    let manifest = Manifest {
        format: archive::FORMAT,
        cluster: record.settings.name.clone(),
        taken: humantime::format_rfc3339_seconds(SystemTime::from(now)).to_string(),
        kpush: env!("CARGO_PKG_VERSION").to_owned(),
    };
    let masters = leased.iter().filter_map(|host| Some((&host.name, probed.states[host.id].as_ref()?)));
    let masters: Vec<(&String, &HostState)> = masters.filter(|(_, state)| !probed.stored.supersedes(state)).collect();
    for (master, state) in &masters {
        if state.lossy_text(encryption::PATH).is_some_and(|text| !encryption::is_readable(&text)) {
            let entry = format!("unreadable/{master}/{}", encryption::FILE);
            let path = encryption::PATH;
            events.warn(format!("{master}: {path} cannot be read, so a restore will not use it; it is in {entry}"));
            others.insert(entry, state.content(path).unwrap_or_default().to_vec());
        }
    }
    // During a restore the masters' live files may lack the restored data's tokens and keys, so add the pending ones.
    let pending = masters.iter().filter(|_| record.restoring.is_some()).map(|(_, state)| BackupSecrets::on(state));
    let pending: Vec<BackupSecrets> = Error::gather(pending)?.into_iter().flatten().collect();
    let rows = masters.iter().flat_map(|(_, state)| state.lines(TOKENS_PATH));
    let files = Vec::from_iter(masters.iter().filter_map(|(_, state)| state.lossy_text(encryption::PATH)));
    let backup_secrets = BackupSecrets::gather(
        rows.chain(pending.iter().map(|backup_secrets| backup_secrets.tokens.as_str())),
        files
            .iter()
            .map(|text| &**text)
            .chain(pending.iter().filter_map(|backup_secrets| backup_secrets.encryption.as_deref())),
    );
    let mut contents = Contents { manifest: &manifest, keys, record, backup_secrets, others };

    let listed = project.inventory.hosts.iter().filter(|host| host.role == Role::Master).count();
    let unheard =
        Some(probed.unrecorded_masters(&project.inventory)).filter(|all| all.len() * 2 >= listed).unwrap_or_default();
    let mut taken = None;
    let log = runs::under_lock(&project.inventory, fleet, &leased, events);
    let work = async {
        contents.others.insert(archive::RUNS.to_owned(), log.text().into_bytes());
        events.status("taking etcd's snapshot");
        let Some((id, quorum)) = snapshot(&project.inventory, fleet, &sources).await? else {
            return Err(none());
        };
        let master = project.inventory.host(id).label();
        let copy = async {
            let size = snapshot_size(fleet, id).await.map_err(|error| error.at(&master))?;
            events.timeline.begin("downloading etcd's snapshot", Spent::Transfer);
            let mut done = 0;
            let next = async || {
                let piece = fleet.download(id, SNAPSHOT_PATH, done / PIECE).await;
                let piece = piece.map_err(|error| error.at(&master))?;
                done += piece.len() as u64;
                let what = "etcd's snapshot".to_owned();
                events.send(Event::Transfer { host: None, what, done, total: Some(size) });
                Ok(piece)
            };
            contents.write((draft, encryptor), size, next).await.map(|()| size)
        };
        let copied = copy.await;
        if let Err((_, error)) = fleet.change(id, &[&HostAction::Data(DataAction::Drop(SNAPSHOT_PATH))]).await {
            events.warn(format!("{master}: {SNAPSHOT_PATH} is left until this connection ends: {}", error.message));
        }
        taken = Some(Taken { manifest: manifest.clone(), snapshot_bytes: copied?, master, quorum, unheard });
        Ok(())
    };
    lease::hold(fleet, &leased, &lock::this_run(), &log, work).await?;
    taken.ok_or_else(none)
}

/// Has the first of `sources` that can do so save a snapshot, and returns that master and whether it has a quorum.
/// If there is no quorum and no member answers, a member's database file serves as the snapshot.
async fn snapshot(
    inventory: &Inventory,
    fleet: &impl Writer,
    sources: &[(HostId, bool)],
) -> Result<Option<(HostId, bool)>> {
    let mut errors = Vec::new();
    let saves = sources.iter().map(|source| (source, DataAction::Save(SNAPSHOT_PATH)));
    let copies = sources.iter().filter(|(_, quorum)| !quorum).map(|source| (source, DataAction::Copy(SNAPSHOT_PATH)));
    for ((id, quorum), action) in saves.chain(copies) {
        match fleet.change(*id, &[&HostAction::Data(action)]).await {
            Ok(()) => return Ok(Some((*id, *quorum))),
            Err((_, error)) => errors.push(error.at("etcd gave no snapshot").at(inventory.host(*id).label())),
        }
    }
    Error::all(errors).map(|()| None)
}

/// The size of the snapshot on the master. It is needed before the download, as the tar header comes first.
async fn snapshot_size(fleet: &impl HostReader, id: HostId) -> Result<u64> {
    let path = format!("{SNAPSHOT_PATH}.size");
    let state = fleet.probe(id, &Request { files: [path.clone()].into(), ..Request::default() }).await?;
    let size = state.text(&path).and_then(|text| text.trim().parse().ok());
    size.ok_or_else(|| {
        Error::failed("the snapshot has gone, as it does when the connection breaks").help("take it again")
    })
}

/// The files of the inventory's folder that another operator would need, by path.
fn inventory_files(project: &Project) -> Result<BTreeMap<String, Vec<u8>>> {
    let read = |path: &Path| std::fs::read(path).map_err(|error| folder::unreadable(path, &error));
    let mut files = BTreeMap::from([("kpush.toml".to_owned(), read(&project.file)?)]);
    let lock = project.folder.join("kpush.lock");
    if lock.exists() {
        files.insert("kpush.lock".to_owned(), read(&lock)?);
    }
    for (name, ending) in [("playbooks", ".toml"), ("templates", "")] {
        let texts = folder::texts(&project.folder.join(name), &|file| file.ends_with(ending))?;
        files.extend(texts.into_iter().map(|(path, text)| (format!("{name}/{path}"), text.into_bytes())));
    }
    let addons = folder::addon_files(&project.inventory, &project.folder)?.into_values().flatten();
    let is_inside = |path: &str| {
        !path.starts_with('~') && Path::new(path).components().all(|part| matches!(part, Normal(_) | CurDir))
    };
    let named = addons.map(|(name, text)| (shown_name(&name), text.into_bytes()));
    let listed = project.library.playbooks.iter().flat_map(|playbook| &playbook.files);
    let named = named.chain(listed.filter_map(|file| Some((file.source.clone()?, file.bytes.to_vec()))));
    let of_components = project.component_files.iter();
    let named = named.chain(of_components.map(|(path, text)| (path.display().to_string(), text.to_vec())));
    files.extend(named.filter(|(path, _)| is_inside(path)));
    for (index, path) in project.included().enumerate() {
        let name = path.strip_prefix(project.file.parent().unwrap_or(&project.folder)).unwrap_or(path);
        let name = name.strip_prefix(".").unwrap_or(name).display().to_string();
        // The inventory is incomplete without an include, so one that cannot keep its path gets another.
        let other = format!("included/{}-{}", index + 1, path.file_name().unwrap_or_default().display());
        files.insert(if is_inside(&name) && name != "kpush.toml" { name } else { other }, read(path)?);
    }
    Ok(files)
}

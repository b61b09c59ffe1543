//! Finds a backup that the masters keep, by its name, and picks the copy with the most writes.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::backup::archive::{self, Backup, Manifest};
use crate::error::{Error, Result};
use crate::event::Events;
use crate::host::HostReader;
use crate::inventory::{HostId, Role};
use crate::pipeline::{Commands, Options, ProbeResults};
use crate::pki::keys::{self, Keys};
use crate::plan::operations::backups::{self, COMPANIONS, Kept, SNAPSHOT};
use crate::plan::{Drain, Scope, Source};
use crate::probe::health::{Check, HealthRequest};
use crate::probe::{HostState, Request, read_stored};
use crate::project::Project;
use crate::state::backup_secrets::BackupSecrets;
use crate::state::record::{self, Record};

struct Found {
    id: HostId,
    host: String,
    kept: Kept,
}

/// Opens a backup that the masters keep. `wanted` is its name, or `NAME@HOST` for one master's copy.
pub async fn open(project: &Project, fleet: &impl HostReader, wanted: &str, events: &Events) -> Result<Backup> {
    let probed = ProbeResults::take(project, fleet, &Scope::none(), Commands::Skip, events).await?;
    let mut all = Vec::new();
    for (id, (host, state)) in
        probed.states.of(&project.inventory.hosts).map(|(host, value)| (host.id(), (host, value)))
    {
        let kept = state.iter().filter(|_| host.role == Role::Master).flat_map(Kept::all_on);
        all.extend(kept.map(|kept| Found { id, host: host.label(), kept }));
    }
    let copies = choose(&all, wanted).map_err(|error| probed.with_causes(error))?;
    let Found { id, host, kept } = best_whole(fleet, &copies).await?;

    let path = |file: &str| backups::path(&kept.name, file);
    let request = Request { files: COMPANIONS.map(path).into(), ..Request::default() };
    let mut states: Vec<HostState> = Vec::new();
    for copy in &copies {
        states.push(fleet.probe(copy.id, &request).await.map_err(|error| error.at(&copy.host))?);
    }
    // The copy with the best snapshot may have damaged keys or a damaged record, so take those from any sound copy.
    let texts = |file: &str| Vec::from_iter(states.iter().filter_map(|state| state.text(&path(file))));
    let keys: Keys = first_sound(&path("keys.json"), &texts("keys.json"), keys::FORMAT)?;
    let record: Record = first_sound(&path("record.json"), &texts("record.json"), record::FORMAT)?;
    let rows = states.iter().flat_map(|state| state.lines(&path("known_tokens.csv")));
    let files = Vec::from_iter(states.iter().filter_map(|state| state.lossy_text(&path("encryption.yaml"))));
    Ok(Backup {
        runs: Default::default(),
        manifest: Manifest {
            format: archive::FORMAT,
            cluster: record.settings.name.clone(),
            taken: kept.taken.clone(),
            kpush: String::new(),
        },
        backup_secrets: BackupSecrets::gather(rows, files.iter().map(|text| &**text)),
        keys,
        record,
        snapshot: kept.blob.clone(),
        source: Source::Master { id: *id, host: host.clone(), name: kept.name.clone() },
    })
}

/// The first copy whose snapshot is undamaged. One with fewer writes than the best is never taken unasked.
async fn best_whole<'a>(fleet: &impl HostReader, copies: &[&'a Found]) -> Result<&'a Found> {
    let best = copies[0];
    for copy @ Found { id, host, kept } in copies {
        let check = Check::Snapshot { path: backups::path(&kept.name, SNAPSHOT), digest: kept.blob.digest.clone() };
        let question = HealthRequest { checks: [check.clone()].into(), ..HealthRequest::default() };
        if !fleet.health(*id, &question).await.map_err(|error| error.at(host))?.passes(&check) {
            continue;
        }
        if kept.rank() == best.kept.rank() {
            return Ok(copy);
        }
        return Err(damaged(best).help(format!("the copy {}@{host} is whole, and may lack the last writes", kept.name)));
    }
    Err(damaged(best).help("use another backup; `kpush status --json` lists them"))
}

fn damaged(Found { host, kept, .. }: &Found) -> Error {
    Error::failed(format!("the backup {} on {host} is damaged: its snapshot does not match its digest", kept.name))
}

fn first_sound<T: serde::de::DeserializeOwned>(path: &str, texts: &[&str], format: u32) -> Result<T> {
    let mut error = Error::failed(format!("no master has {path}"));
    for text in texts {
        match read_stored(path, text.as_bytes(), format) {
            Ok(value) => return Ok(value),
            Err(unsound) => error = unsound,
        }
    }
    Err(error.help("use another backup, or the kpush that wrote this one"))
}

/// The copies of the wanted backup that share the best copy's epoch, best first. The list is never empty.
fn choose<'a>(all: &'a [Found], wanted: &str) -> Result<Vec<&'a Found>> {
    let wanted = wanted.trim();
    let is_wanted = |copy: &&Found| wanted == copy.kept.name || wanted == format!("{}@{}", copy.kept.name, copy.host);
    let mut copies: Vec<&Found> = all.iter().filter(is_wanted).collect();
    copies.sort_by(|a, b| b.kept.rank().cmp(&a.kept.rank()));
    let epoch = copies.first().ok_or_else(|| unknown(all, wanted))?.kept.epoch;
    copies.retain(|copy| copy.kept.epoch == epoch);

    // A member that had a quorum had every write. Without one, only revisions tell a stale member from the others.
    let comparable = copies.iter().any(|copy| copy.kept.quorum && copy.kept.revision.is_some())
        || copies.iter().all(|copy| copy.kept.revision.is_some())
        || copies.iter().all(|copy| copy.kept.blob == copies[0].kept.blob);
    if comparable {
        return Ok(copies);
    }
    let lines = copies.iter().map(|Found { host, kept, .. }| {
        let revision = kept.revision.map_or("unknown".to_owned(), |revision| revision.to_string());
        format!("{wanted}@{host}: last written at {}, revision {revision}", kept.written)
    });
    let error = Error::failed(format!("etcd had no quorum when {wanted} was kept, and its copies cannot be compared"));
    Err(lines.fold(error, Error::evidence).help("name the copy of the member that served last, as NAME@HOST"))
}

fn unknown(all: &[Found], wanted: &str) -> Error {
    let mut names: BTreeMap<&str, (&str, Vec<&str>)> = BTreeMap::new();
    for Found { host, kept, .. } in all {
        names.entry(&kept.name).or_insert((&kept.taken, Vec::new())).1.push(host);
    }
    let error = Error::failed(format!("no master that answered keeps a backup named {wanted:?}"));
    let help = if names.is_empty() {
        "masters keep one on `backup.schedule`, and before each restore or upgrade; these have none"
    } else {
        "give --from-master one of these names"
    };
    let lines = names.iter().map(|(name, (taken, hosts))| format!("{name}: taken at {taken}, on {}", hosts.join(", ")));
    lines.fold(error, Error::evidence).help(help)
}

/// The options of `kpush restore`. It skips drains, as there may be no API to drain through.
pub fn options(backup: Arc<Backup>) -> Options {
    Options { backup: Some(backup), drain: Drain::Skip, ..Options::default() }
}

//! Collects what explains a broken cluster into one archive. It needs no cluster and no host to be
//! up: what cannot be had is noted. Nothing enters the archive without passing the redactor.

pub mod redact;

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt as _, stream};
use redact::Redactor;
use serde::Serialize;
use serde_json::json;
use time::OffsetDateTime;

use super::{exec, status};
use crate::backup::archive::header;
use crate::error::{Error, Result};
use crate::event::Events;
use crate::host::Remote;
use crate::host::bounded::{Bounds, Ran};
use crate::inventory::{HostId, Inventory, Role};
use crate::names::command_line;
use crate::pipeline::secrets;
use crate::plan::Scope;
use crate::playbook::{Playbook, pods};
use crate::probe::{READ_SH, RECORD_PATH};
use crate::project::Project;

const FORMAT: u32 = 1;
const DIAGNOSE_SH: &str = include_str!("diagnose.sh");
const BOUNDS: Bounds = Bounds { time: Duration::from_secs(60), bytes: 2 << 20 };
/// How many hosts are visited at a time. Each visit holds its files in memory until it is done.
const HOSTS_AT_ONCE: usize = 16;
const OBJECTS: [&str; 5] = ["nodes", "pods", "daemonsets,deployments", "poddisruptionbudgets", "events"];

#[derive(Serialize)]
pub struct Collected {
    pub hosts: Vec<String>,
    /// Each host that gave nothing, or not everything, with why.
    pub incomplete: BTreeMap<String, String>,
}

/// A path in the archive, and the call that prints its content.
type Item = (String, Vec<String>);

struct Archive<W: Write> {
    tar: tar::Builder<W>,
    redactor: Redactor,
    now: OffsetDateTime,
}

/// Collects diagnostics from the hosts within `scope`, and writes them to `writer` as a tar archive.
pub async fn diagnose(
    project: &Project,
    fleet: &Remote,
    scope: &Scope,
    writer: impl Write,
    now: OffsetDateTime,
    events: &Events,
) -> Result<Collected> {
    let inventory = &project.inventory;
    let hosts = exec::choose(inventory, fleet, scope).await?;
    let redactor = Redactor::new(&project.access, secrets::readable(project));
    let mut archive = Archive { tar: tar::Builder::new(writer), redactor, now };
    archive.add("inventory.json", &format!("{:#}\n", json!(without_vars(inventory))))?;
    if let Ok(lock) = std::fs::read_to_string(project.folder.join("kpush.lock")) {
        archive.add("kpush.lock", &lock)?;
    }
    let status = status::status(project, fleet, scope, now, events).await;
    let status = status.map_or_else(|error| json!({ "error": error }), |status| json!(status));
    archive.add("status.json", &format!("{status:#}\n"))?;

    events.status("collecting");
    let mut collected = Collected { hosts: Vec::new(), incomplete: BTreeMap::new() };
    let with_vars = project.templates.reading_vars();
    let mut folders = BTreeSet::new();
    let visits = hosts.iter().enumerate().map(async |(number, (id, name))| {
        let items = items(inventory.host(*id).role, &project.playbooks[*id], &with_vars);
        (number, name, visit(fleet, *id, items).await)
    });
    let mut visits = stream::iter(visits).buffered(HOSTS_AT_ONCE);
    while let Some((number, name, (files, failure))) = visits.next().await {
        // Hosts that have no cluster yet may all have one name.
        let name = if folders.insert(name) { name.clone() } else { format!("{name}_{number}") };
        for (path, text) in files {
            archive.add(&format!("hosts/{name}/{path}"), &text)?;
        }
        collected.incomplete.extend(failure.map(|error| (name.clone(), error.message)));
        collected.hosts.push(name);
    }
    let about = json!({
        "format": FORMAT,
        "kpush": env!("CARGO_PKG_VERSION"),
        "time": humantime::format_rfc3339_seconds(now.into()).to_string(),
        "notes": project.notes(),
        "hosts": collected.hosts,
        "incomplete": collected.incomplete,
    });
    archive.add("diagnose.json", &format!("{about:#}\n"))?;
    archive.tar.finish().map_err(unwritable)?;
    Ok(collected)
}

/// The inventory with the values of `vars` blanked, since users fill their secret files from them, and without
/// hooks, whose commands may hold a token.
fn without_vars(inventory: &Inventory) -> Inventory {
    let mut inventory = inventory.clone();
    inventory.hosts.iter_mut().flat_map(|host| host.vars.values_mut()).for_each(|value| *value = json!(null));
    inventory.hosts.iter_mut().for_each(|host| host.hooks = Default::default());
    inventory
}

/// What to collect from a host. Files from the templates `with_vars` are left out, as `vars` may hold secrets.
fn items(role: Role, playbooks: &[Arc<Playbook>], with_vars: &BTreeSet<&str>) -> Vec<Item> {
    let item = |path: &str, call: &[&str]| (path.to_owned(), call.iter().map(|word| (*word).to_owned()).collect());
    let bytes = &BOUNDS.bytes.to_string();
    let units = Vec::from_iter(playbooks.iter().flat_map(|playbook| &playbook.units).map(|unit| unit.name.as_str()));
    let components = Vec::from_iter(units.iter().filter_map(|unit| pods::component_of(unit)));
    let units = Vec::from_iter(units.into_iter().filter(|unit| !pods::is_pod(unit)));
    let mut items = vec![
        item("system.txt", &["describe_system"]),
        item("network.txt", &["describe_network"]),
        item("units.txt", &[&["describe_units"], &units[..]].concat()),
        item("journal/kernel.txt", &["describe_journal", bytes, "--dmesg"]),
    ];
    items.extend(
        units.iter().map(|unit| item(&format!("journal/{unit}.txt"), &["describe_journal", bytes, "--unit", unit])),
    );
    items.extend((!components.is_empty()).then(|| item("pods.txt", &[&["describe_pods"], &components[..]].concat())));
    items.extend(components.iter().map(|it| item(&format!("journal/{it}.pod.txt"), &["describe_pod_log", bytes, it])));

    let files = playbooks.iter().flat_map(|playbook| &playbook.files);
    let files = files.filter(|file| file.template.as_deref().is_none_or(|name| !with_vars.contains(name)));
    // A link may lead to any file, and nothing says what a copied one holds.
    let files = files.filter(|file| file.link.is_none() && file.source.is_none() && !file.absent && !file.needs_apt);
    let public =
        files.filter(|file| !file.secret && file.pki.is_none() && file.mode.is_none_or(|mode| mode & 0o004 != 0));
    // Skip files in which kpush owns only a block: the rest of such a file is not kpush's to pass on.
    let paths: BTreeSet<&str> = public.filter(|file| !file.block).map(|file| file.path.as_str()).collect();
    items.extend(paths.iter().map(|path| item(&format!("files{path}"), &["describe_file", path])));

    if role == Role::Master {
        items.extend([item("record.json", &["cat", RECORD_PATH]), item("cluster/etcd.txt", &["describe_etcd"])]);
        items.extend(
            OBJECTS
                .map(|kinds| item(&format!("cluster/{}.txt", kinds.replace(',', "-")), &["describe_objects", kinds])),
        );
    }
    items
}

/// Collects `items` from a host. Returns the files that it got, and the error if one cut the visit short.
async fn visit(fleet: &Remote, host: HostId, items: Vec<Item>) -> (Vec<(String, String)>, Option<Error>) {
    let mut files = Vec::new();
    for (path, call) in items {
        let call = command_line(call);
        match fleet.run(host, &format!("{READ_SH}{DIAGNOSE_SH}{call}\n"), BOUNDS).await {
            Ok(ran) => files.push((path, text(ran))),
            Err(error) => return (files, Some(error)),
        }
    }
    (files, None)
}

fn text(Ran { status, mut output, omitted }: Ran) -> String {
    if omitted > 0 || status.is_none() {
        // Drop the unfinished last line, since the redactor would not recognise half a secret.
        output.truncate(output.rfind('\n').map_or(0, |end| end + 1));
        output += if status.is_none() { "[kpush: stopped at the time limit]\n" } else { "[kpush: cut short]\n" };
    }
    output
}

impl<W: Write> Archive<W> {
    fn add(&mut self, path: &str, text: &str) -> Result<()> {
        let text = self.redactor.redact(text);
        let mut header = header(text.len() as u64, self.now.unix_timestamp().unsigned_abs());
        self.tar.append_data(&mut header, format!("kpush-diagnose/{path}"), text.as_bytes()).map_err(unwritable)
    }
}

fn unwritable(error: io::Error) -> Error {
    Error::failed(format!("cannot write the archive: {error}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_file_that_may_hold_vars_is_asked_for() {
        let folder = tempfile::tempdir().unwrap();
        let write = |name: &str, text: &str| {
            let path = folder.path().join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        };
        write(
            "kpush.toml",
            &crate::inventory::starter(
                "test",
                "k3x9q2",
                (&crate::playbook::release::suggested(), crate::inventory::Profile::Default),
                &[],
                &[],
            ),
        );
        let templates = [
            ("direct", "{{ vars.word }}"),
            ("included", "{% include 'direct' %}"),
            ("twice", "{% from 'included' import a %}"),
            ("computed", "{% include 'plain' ~ host.name %}"),
            ("dumped", "{{ debug() }}"),
            ("plain", "vars {{ host.name }} {# vars #}"),
            ("plain-included", "{% include 'plain' %}{% from 'plain' import a %}"),
        ];
        templates.iter().for_each(|(name, text)| write(&format!("templates/{name}"), text));
        let files = templates.map(|(name, _)| format!("[[files]]\npath = '/own/{name}'\ntemplate = '{name}'\n"));
        write("playbooks/own.toml", &files.concat());
        write("templates/kubelet.yaml.j2", "providerID: {{ vars.word }}");

        let project = Project::load(&folder.path().join("kpush.toml"), Default::default()).unwrap();
        let items =
            items(Role::Master, &project.playbooks[project.inventory.hosts[0].id()], &project.templates.reading_vars());
        let paths = Vec::from_iter(items.iter().map(|(path, _)| path.as_str()));
        let own = Vec::from_iter(paths.iter().filter_map(|path| path.strip_prefix("files/own/")));
        assert_eq!(own, ["plain", "plain-included"]);
        assert!(!paths.contains(&"files/etc/kubernetes/kubelet.yaml"));
        assert!(paths.contains(&"files/etc/systemd/system/kubelet.service"));
    }
}

//! An operator's folder, and the edits that a script makes in it.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use tempfile::TempDir;
use toml_edit::{DocumentMut, value};
use walkdir::WalkDir;

use super::script::{Edit, Host, Quality, Service};
use crate::error::Result;
use crate::host::simulated::{CRASHES, HANGS};
use crate::inventory::{self, Inventory};
use crate::project::Project;

const SHOP: &str = "apiVersion: apps/v1\nkind: StatefulSet\nmetadata: { name: shop, namespace: default }\n";
const SAFE: &str = "---\napiVersion: v1\nkind: Secret\nmetadata: { name: shop, namespace: default }\nstringData:";
const DEPOT: &str = "
{ apiVersion: apps/v1, kind: Deployment, metadata: { name: clerk }, spec: { word: '{{ Values.word }}' } }
---
{ apiVersion: v1, kind: Secret, metadata: { name: depot }, stringData: { code: fixed } }
{% if Values.claim %}
---
{ apiVersion: v1, kind: PersistentVolumeClaim, metadata: { name: depot } }
{% endif %}
";

pub struct Folder(TempDir);

impl Quality {
    fn word(self) -> String {
        match self {
            Self::Good(number) => number.to_string(),
            Self::Crashes => CRASHES.to_owned(),
            Self::Hangs => HANGS.to_owned(),
        }
    }
}

/// The files of a folder, without the artifacts under dist/.
fn files(folder: &Path) -> impl Iterator<Item = PathBuf> {
    let entries = WalkDir::new(folder).into_iter().filter_entry(|entry| entry.file_name() != "dist");
    entries.map(|entry| entry.unwrap().into_path()).filter(|path| path.is_file())
}

impl Folder {
    /// A copy of another folder, which shares that one's artifacts.
    pub fn copy_of(original: &Path) -> Self {
        let folder = Self(TempDir::new().unwrap());
        symlink(original.join("dist").canonicalize().unwrap(), folder.path("dist")).unwrap();
        for path in files(original) {
            folder.write(path.strip_prefix(original).unwrap(), fs::read(&path).unwrap());
        }
        folder
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn project(&self) -> Result<Project> {
        Project::load(&self.path("kpush.toml"), Default::default())
    }

    pub fn inventory(&self) -> Result<Inventory> {
        inventory::parse(&fs::read(self.path("kpush.toml")).unwrap(), "kpush.toml")
    }

    fn write(&self, name: impl AsRef<Path>, content: impl AsRef<[u8]>) {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    fn change_inventory(&self, change: impl FnOnce(&mut DocumentMut)) {
        let mut inventory: DocumentMut = fs::read_to_string(self.path("kpush.toml")).unwrap().parse().unwrap();
        change(&mut inventory);
        self.write("kpush.toml", inventory.to_string());
    }

    pub fn edit(&self, edit: Edit) {
        match edit {
            Edit::Flag(service, quality) => {
                self.change_inventory(|it| it["components"][service.name()]["flags"]["v"] = value(quality.word()));
            }
            Edit::SharedRollout(service) => {
                self.edit(Edit::Flag(service, Quality::Good(9)));
                let rollout = if service == Service::Kubelet { "node" } else { service.name() };
                let file = format!("{{ path = '/etc/note', content = '{rollout}' }}");
                self.write(
                    "playbooks/note.toml",
                    format!("on.role = 'master'\nrollout = '{rollout}'\nfiles = [{file}]"),
                );
            }
            Edit::Input(service, quality) => {
                let (name, word) = (service.name(), quality.word());
                let on = if service == Service::Kubelet { "" } else { "on.role = 'master'" };
                let file = format!("{{ path = '/etc/{name}.input', content = '{word}', units = ['{name}.service'] }}");
                self.write(format!("playbooks/{name}-input.toml"), format!("{on}\nfiles = [{file}]"));
                self.change_inventory(|it| {
                    it["components"][name]["flags"]["input"] = value(format!("/etc/{name}.input"))
                });
            }
            Edit::Daemon(quality) => {
                let unit = format!("ExecStart=/usr/bin/mail {}", quality.word());
                let file = format!("{{ path = '/etc/systemd/system/mail.service', content = '{unit}' }}");
                let rest = "units = [{ name = 'mail.service' }]\ngate.http = 'http://127.0.0.1:25/mail'";
                self.write("playbooks/mail.toml", format!("files = [{file}]\n{rest}"));
            }
            Edit::Driver(quality) => {
                let unit = format!("ExecStart=/usr/bin/driver {}", quality.word());
                let file = format!("{{ path = '/etc/systemd/system/driver.service', content = '{unit}' }}");
                let owned =
                    "users = [{ name = 'driver' }]\ndirectories = [{ path = '/driver', owner = 'driver:root' }]";
                let rest =
                    "disrupts = 'reboot'\nunits = [{ name = 'driver.service' }]\ngate.http = 'http://127.0.0.1/driver'";
                self.write("playbooks/driver.toml", format!("files = [{file}]\n{owned}\n{rest}"));
            }
            Edit::Command => {
                self.write("playbooks/tune.toml", "commands = [{ check = 'test -e /done', run = 'touch /done' }]");
            }
            Edit::DeletePlaybooks => files(&self.path(""))
                .filter(|path| path.starts_with(self.path("playbooks")))
                .for_each(|path| fs::remove_file(path).unwrap()),
            Edit::Addon(code) => self.add_shop(format!("{SHOP}{SAFE} {{ code: c{code} }}\n")),
            Edit::HalfAddon => self.add_shop(SHOP.to_owned()),
            Edit::DeleteAddon => self.change_inventory(|it| drop(it.remove("addons"))),
            Edit::Chart(quality) => self.add_chart(&format!("{{ word: '{}', claim: true }}", quality.word())),
            Edit::ChartWithoutClaim => self.add_chart("{ word: '1', claim: false }"),
            Edit::Budget(most) => {
                self.change_inventory(|it| it["pools"]["web"]["max_unavailable"] = value(i64::from(most)))
            }
            Edit::Hooks => self.change_inventory(|it| {
                it["hooks"]["before_drain"]["local"] = value(toml_edit::Array::from_iter(["./out"]));
                it["hooks"]["after_ready"]["host"] = value("in");
            }),
            Edit::Vip(last) => self.change_inventory(|it| {
                it["cluster"]["api_vip"] = last.map(|last| value(format!("198.51.100.{last}"))).unwrap_or_default();
            }),
            Edit::ChangePool(host) if self.lists(host) => {
                self.edit(Edit::Unlist(host));
                self.change_inventory(|it| {
                    let hosts = it["pools"]["spare"]["hosts"].or_insert(value(toml_edit::Array::new()));
                    hosts.as_array_mut().unwrap().push(host.entry());
                });
            }
            Edit::ChangePool(_) => {}
            Edit::Unlist(host) => self.change_hosts(host, |hosts| {
                // An inventory with no master is a mistake of another kind.
                if hosts.len() > 1 || host.name().starts_with('w') {
                    hosts.retain(|entry| entry.as_str() != Some(&host.entry()));
                }
            }),
        }
    }

    fn add_shop(&self, manifest: String) {
        self.write("shop.yaml", manifest);
        self.change_inventory(|it| it["addons"]["shop"]["path"] = value("shop.yaml"));
    }

    fn add_chart(&self, values: &str) {
        self.write("depot/Chart.yaml", "name: depot");
        self.write("depot/templates/all.yaml", DEPOT);
        self.write("depot.yaml", values);
        self.change_inventory(|it| {
            it["addons"]["depot"]["chart"] = value("depot");
            it["addons"]["depot"]["values"] = value("depot.yaml");
        });
    }

    fn change_hosts(&self, host: Host, change: impl FnOnce(&mut toml_edit::Array)) {
        self.change_inventory(|it| {
            let spare = it.get("pools").and_then(|pools| pools.get("spare"));
            let pool = if spare.is_some_and(|pool| pool.to_string().contains(&host.entry())) { "spare" } else { "web" };
            let group = if host.name().starts_with('m') { &mut it["masters"] } else { &mut it["pools"][pool] };
            change(group["hosts"].as_array_mut().unwrap());
        });
    }

    pub fn lists(&self, host: Host) -> bool {
        fs::read_to_string(self.path("kpush.toml")).unwrap().contains(&host.entry())
    }

    pub fn list(&self, host: Host) {
        if !self.lists(host) {
            self.change_hosts(host, |hosts| hosts.push(host.entry()));
        }
    }

    /// Puts a version into the inventory by hand.
    pub fn set_version(&self, artifact: &str, version: &str) {
        self.change_inventory(|it| match artifact {
            "kubernetes" => it["cluster"]["kubernetes"] = value(version),
            _ => it["artifacts"][artifact]["version"] = value(version),
        });
    }

    /// Corrects every value that breaks a service.
    pub fn correct_mistakes(&self) {
        for path in files(&self.path("")) {
            let Ok(text) = fs::read_to_string(&path) else { continue };
            if text.contains(CRASHES) || text.contains(HANGS) {
                fs::write(path, text.replace(CRASHES, "7").replace(HANGS, "7")).unwrap();
            }
        }
    }
}

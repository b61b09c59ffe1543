//! What the last release made, today's kpush takes over: its cluster, lock, bundle, backup and kubeconfig.

#[path = "../../cli/fields.rs"]
mod fields;

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::growth::assert_pods_reach;
use super::{dns, vip};
use crate::harness::command::Outcome;
use crate::harness::kubectl::text;
use crate::harness::lab::{KPUSH, program, script};
use crate::harness::site::Site;
use crate::harness::snapshot::Snapshot;

pub const RELEASE: &str = "e6d2fc75df9b7bc17468814bfe8db04841bdc7a6";
const OLD_KUBERNETES: &str = "1.33.4";
const NEW_KUBERNETES: &str = "1.34.3";
const OFFLINE: &str = "--bundle ../released.bundle --locked";
const PLAYBOOK_FILE: &str = "/etc/greeting";

pub fn prepare(site: &Site) {
    let inventory = &site.inventory;
    inventory.set("cluster.kubernetes", &format!("{OLD_KUBERNETES:?}"));
    inventory.set("artifacts.kubernetes", &format!("{{ path = {:?} }}", program("kubernetes", OLD_KUBERNETES)));
    inventory.hasten_rollouts();
    inventory.unset("network.policy");
    inventory.unset("artifacts.crictl");
    inventory.write("playbooks/greeting.toml", &format!("[[files]]\npath = {PLAYBOOK_FILE:?}\ncontent = \"hello\"\n"));
    inventory.write("shop.json", &object("ConfigMap", "shop", "data").to_string());
    inventory.set("addons.shop", r#"{ path = "shop.json" }"#);

    // The lab's programs are shared, so the inventory reaches them by a link that can go.
    let rootfs = script(&["rootfs"]).text();
    let built = Path::new(&rootfs).parent().expect("the lab's builds");
    symlink(built, inventory.folder.join("dist")).expect("a link");
    inventory.write("kpush.toml", &inventory.text().replace(&*built.to_string_lossy(), "dist"));
}

/// An object that holds its own name.
fn object(kind: &str, name: &str, key: &str) -> Value {
    json!({ "apiVersion": "v1", "kind": kind, "metadata": { "name": name, "namespace": "default" }, key: { "word": name } })
}

/// One scenario, since each part needs what the one before it left.
pub fn its_cluster_lock_bundle_and_backup_are_taken_over(site: &Site) {
    let release = Release::install(site);
    release.is_converged();
    vip::comes_and_goes_beside_the_saved_kubeconfig(site, OFFLINE);
    release.is_upgraded();
    release.is_revoked();
    release.refuses_what_today_stored();
    release.is_restored();
}

/// The released program, and what it wrote and said.
struct Release<'a> {
    site: &'a Site,
    program: PathBuf,
    inventory: String,
    lock: String,
    /// The fields of its `up`, which all commands that converge share.
    up: BTreeSet<String>,
    reports: BTreeSet<String>,
}

impl<'a> Release<'a> {
    fn install(site: &'a Site) -> Self {
        let program = PathBuf::from(script(&["released", RELEASE]).text());
        let old = |arguments: &str| site.kpush_at(&program, arguments).exits(0);
        old("bundle --out ../released.bundle");
        fs::remove_file(site.inventory.folder.join("dist")).expect("no sources");
        forget_downloads(site);

        // On bare hosts both plans have every kind of field.
        let plan = format!("plan --json {OFFLINE}");
        assert_kept(&fields::of("plan", &old(&plan).json()), &fields::of("plan", &site.kpush(&plan).exits(0).json()));

        let up = run_fields(&old(&format!("up --json {OFFLINE}")));
        fs::write(site.lab.folder.join("kubeconfig"), old("kubeconfig").stdout).expect("a saved kubeconfig");
        site.kubectl().await_cluster();
        site.kubectl().apply(&object("Secret", "saved", "stringData"));
        let reports = reports(site, &program, "released");
        site.kubectl().apply(&object("Secret", "later", "stringData"));
        forget_downloads(site);
        Self { site, program, inventory: site.inventory.text(), lock: lock(site), up, reports }
    }

    fn is_converged(&self) {
        let site = self.site;
        let before = Snapshot::take(&site.lab);
        site.plan(OFFLINE);
        site.kpush("status").exits(0);
        before.assert_unchanged(&site.lab);

        dns::moves_to_port_53(site, &format!("up --yes {OFFLINE}"));
        site.assert_converged(OFFLINE);
        assert_eq!((site.inventory.text(), lock(site)), (self.inventory.clone(), self.lock.clone()));
        assert_serves(site, OLD_KUBERNETES, &["later", "saved"]);

        // This is all that a script which takes backups has to add.
        site.export("KPUSH_BACKUP_PASSPHRASE", "the lab's passphrase");
        assert_kept(&self.reports, &reports(site, Path::new(KPUSH), "today"));
    }

    fn is_upgraded(&self) {
        let site = self.site;
        // A bundle has one release of each artifact, so this run needs the sources again.
        let programs = program("kubernetes", NEW_KUBERNETES);
        let link = site.inventory.folder.join("dist");
        symlink(programs.parent().expect("the lab's builds"), &link).expect("a link");
        site.kpush(&format!("upgrade kubernetes --to {NEW_KUBERNETES} --from {} --yes", programs.display())).exits(0);
        site.assert_converged("--locked");
        assert_serves(site, NEW_KUBERNETES, &["later", "saved"]);
    }

    fn is_revoked(&self) {
        self.site.kpush("credentials").exits(0).prints(&["shared"]);
        self.site.kpush("credentials revoke --shared --yes").exits(0);
        self.site.assert_converged("--locked");
        self.site.kubectl().attempt("get secrets").exits(1).says(&["Forbidden"]);
    }

    /// A colleague who has not updated kpush yet must be stopped, and not undo what they cannot read.
    fn refuses_what_today_stored(&self) {
        let before = Snapshot::take(&self.site.lab);
        for command in ["up --yes", "restore ../released.backup --yes", "certs renew --yes"] {
            self.site.kpush_at(&self.program, command).exits(1).says(&["use the newer kpush"]);
        }
        before.assert_unchanged(&self.site.lab);
    }

    /// Every host is lost, and all that is left is what the release wrote.
    fn is_restored(&self) {
        let site = self.site;
        site.lab.call("wipe", &["m1", "w1"]);
        site.lab.call("on", &["m1", "w1"]);
        for host in &site.lab.hosts {
            host.sh("systemctl is-system-running --wait");
        }
        fs::remove_file(site.inventory.folder.join("dist")).expect("no sources");
        forget_downloads(site);
        site.inventory.write("kpush.toml", &self.inventory);
        site.inventory.write("kpush.lock", &self.lock);

        let restore = site.kpush(&format!("restore ../released.backup --yes --json {OFFLINE}")).exits(0);
        assert_kept(&self.up, &run_fields(&restore));
        restore.says(&["all administrators lose their bindings"]);
        site.kubectl().attempt("get secrets").exits(1).says(&["Forbidden"]);
        site.save_kubeconfig();
        site.assert_converged(OFFLINE);
        assert_serves(site, OLD_KUBERNETES, &["saved"]);
        assert_pods_reach(site, &["w1"], "m1");
    }
}

fn lock(site: &Site) -> String {
    fs::read_to_string(site.inventory.folder.join("kpush.lock")).expect("a lock")
}

/// Leaves the bundle as the only source.
fn forget_downloads(site: &Site) {
    let cache = site.home.join(".cache");
    if cache.exists() {
        fs::remove_dir_all(cache).expect("no cache");
    }
}

/// The fields of each command that reports on a cluster. The files that they write are called `name`.
fn reports(site: &Site, program: &Path, name: &str) -> BTreeSet<String> {
    let commands = [
        "status",
        "certs",
        "check",
        "unlock",
        "exec -- hostname",
        "kubeconfig --user ann",
        &format!("kubeconfig --user ann --merge ../{name}.kubeconfig"),
        &format!("diagnose --out ../{name}.tar.gz"),
        &format!("backup --out ../{name}.backup"),
    ];
    let report = |line: &&str| {
        let result = site.kpush_at(program, &format!("--json {line}")).exits(0).json();
        fields::of(line.split(' ').next().expect("a command"), &result)
    };
    commands.iter().flat_map(report).collect()
}

/// The fields of a run's result, and of each kind of progress that every first install has.
fn run_fields(run: &Outcome) -> BTreeSet<String> {
    let mut found = fields::of("result", &run.json());
    for line in run.stderr.lines() {
        let event: Value = serde_json::from_str(line).unwrap_or_else(|_| panic!("{line} is not JSON"));
        if text(&event, "/event") != "warning" {
            found.extend(fields::of(text(&event, "/event"), &event));
        }
    }
    found
}

#[track_caller]
fn assert_kept(before: &BTreeSet<String>, now: &BTreeSet<String>) {
    assert_eq!(fields::gone(before, now), [""; 0], "fields of the release's JSON have gone");
}

/// Through the saved kubeconfig, which is the release's until the restore: the nodes, the playbook's file, the add-on, and exactly these Secrets.
fn assert_serves(site: &Site, version: &str, secrets: &[&str]) {
    let kubectl = site.kubectl();
    kubectl.await_cluster();
    assert_eq!(text(&kubectl.attempt("get --raw /version").json(), "/gitVersion"), format!("v{version}"));
    for node in kubectl.list("nodes").expect("the Nodes") {
        assert_eq!(text(&node, "/status/nodeInfo/kubeletVersion"), format!("v{version}"));
    }
    for host in &site.lab.hosts {
        assert_eq!(host.sh(&format!("cat {PLAYBOOK_FILE}")), "hello");
    }
    assert_eq!(text(&kubectl.get("-n default configmap shop").expect("the add-on"), "/data/word"), "shop");
    let words = "get -n default secrets -o go-template={{range.items}}{{.data.word|base64decode}},{{end}}";
    assert_eq!(Vec::from_iter(kubectl.attempt(words).text().split_terminator(',')), secrets);
}

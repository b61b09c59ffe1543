//! What a kubeadm cluster's owner does to hand it over.

use std::fs;

use toml::{Table, Value};

use crate::harness::command::Outcome;
use crate::harness::inventory::Inventory;
use crate::harness::lab::{Host, program};
use crate::harness::site::Site;
use crate::harness::snapshot::Snapshot;

/// Has kubeadm make the cluster. Its `admin.conf` is the kubeconfig of every scenario, from first to last.
pub fn make(site: &Site, version: &str, arguments: &[&str]) {
    let admin = site.lab.call("kubeadm", &[&["--version", version], arguments].concat());
    fs::copy(admin, site.lab.folder.join("kubeconfig")).expect("a kubeconfig");
    site.inventory.set("cluster.kubernetes", &format!("{version:?}"));
    fs::create_dir_all(site.home.join(".ssh")).expect("a folder");
    for file in ["id_ed25519", "known_hosts"] {
        fs::copy(site.lab.folder.join(file), site.home.join(".ssh").join(file)).expect("a copy");
    }
}

/// Runs `kpush adopt` in an empty folder, and returns that too.
pub fn ask(site: &Site) -> (Outcome, Inventory) {
    let folder = tempfile::tempdir_in(&site.lab.folder).expect("a folder").keep();
    let inventory = Inventory { folder };
    let arguments = format!("adopt root@{}", site.lab.host("m1").address);
    (site.kpush_from(&site.home, &inventory, &arguments), inventory)
}

/// Makes what `kpush adopt` writes the site's inventory, and returns its report. The lab adds only where programs and
/// images come from, since it has no route to upstream.
pub fn write_inventory(site: &Site) -> Outcome {
    let check_image = site.inventory.string("images.check");
    let before = Snapshot::take(&site.lab);
    let (report, written) = ask(site);
    let report = report.exits(0);
    before.assert_unchanged(&site.lab);

    let mut lines = String::new();
    flatten("", &written.text().parse().expect("TOML"), &mut lines);
    fs::remove_dir_all(&site.inventory.folder).expect("the lab's own inventory");
    fs::rename(&written.folder, &site.inventory.folder).expect("a moved folder");
    site.inventory.write("kpush.toml", &lines);
    let versions = ["cluster.kubernetes", "artifacts.etcd.version"].map(|key| site.inventory.string(key));
    for (name, version) in ["kubernetes", "etcd"].into_iter().zip(versions) {
        site.inventory.set(&format!("artifacts.{name}.path"), &format!("{:?}", program(name, &version)));
    }
    site.inventory.set("artifacts.crictl", r#""host""#);
    site.inventory.set("images.check", &format!("{check_image:?}"));
    // Each host would otherwise be watched for longer than its turn takes.
    site.inventory.set("rollout.hold", r#""1s""#);
    report
}

/// Writes a table as the harness has inventories: one `dotted.key = value` to a line.
fn flatten(prefix: &str, table: &Table, lines: &mut String) {
    for (key, value) in table {
        let key = format!("{prefix}{}", toml_edit::Key::new(key));
        match value {
            Value::Table(table) if !table.is_empty() => flatten(&format!("{key}."), table, lines),
            Value::String(text) => *lines += &format!("{key} = {}\n", serde_json::Value::from(text.as_str())),
            other => *lines += &format!("{key} = {other}\n"),
        }
    }
}

/// Installs kubeadm's packages again, as an upgrade of the system would. dpkg heeds no hold.
pub fn reinstall_packages(host: &Host) {
    host.sh("dpkg --install /var/cache/apt/archives/{kubelet,kubeadm,kubectl}.deb");
}

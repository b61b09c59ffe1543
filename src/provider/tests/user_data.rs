//! What cloud-init is told, and which keys go into it.

use std::process::Command;

use serde_json::{Value, json};

use super::{KEY, Site, on_path_or_named_by};
use crate::inventory::Provider;
use crate::provider::{public_keys, vsphere};

fn site() -> Site {
    Site::new(
        "provider = 'vsphere'\nimage = 't'\nenv.GOVC_URL = '127.0.0.1'\n\
         cloud_config = { hostname = 'other', users = ['default'], write_files = [{ path = '/a', content = 'é: #' }] }",
    )
}

fn text(site: &Site) -> String {
    vsphere::user_data(&site.group, "a-1", &[KEY.into()])
}

#[test]
fn the_operators_settings_are_added_to_kpushs() {
    let mut site = site();
    let parsed = |site: &Site| serde_json::from_str::<Value>(&text(site)["#cloud-config\n".len()..]).unwrap();
    let config = parsed(&site);
    assert_eq!([&config["hostname"], &config["users"][0]["name"], &config["users"][1]], ["a-1", "kpush", "default"]);
    assert_eq!(config["users"][0]["sudo"], "ALL=(ALL) NOPASSWD:ALL");
    assert_eq!(config["write_files"][1]["path"], "/a");
    assert_eq!([&config["ssh_pwauth"], &config["disable_root"]], [false, true]);

    site.group.ssh.user = Some("root".into());
    let config = parsed(&site);
    assert_eq!(config["users"][0], json!({ "name": "root", "lock_passwd": true, "ssh_authorized_keys": [KEY] }));
    assert_eq!(config["disable_root"], false);
}

#[test]
fn real_cloud_init_accepts_the_user_data() {
    let Some(cloud_init) = on_path_or_named_by("cloud-init", "KPUSH_TEST_CLOUD_INIT") else { return };
    let mut site = site();
    let accepts = |site: &Site| {
        site.write("data", &text(site));
        let mut command = Command::new(&cloud_init);
        command.args(["schema", "--config-file"]).arg(site.path("data")).output().unwrap().status.success()
    };
    assert!(accepts(&site));
    site.group.ssh.user = Some("root".into());
    assert!(accepts(&site));
    site.group.machines.cloud_config.insert("runcmd".into(), json!(7));
    assert!(!accepts(&site));
}

#[test]
fn keys_come_from_public_key_or_from_the_key_that_logs_in() {
    let mut site = site();
    let keys = |site: &Site| public_keys::read(&site.group, site.folder.path());
    site.write("key.pub", &format!("\u{feff}# ours\r\n{KEY}\r\n\r\n{KEY}"));
    assert_eq!(keys(&site).unwrap(), [KEY, KEY]);
    site.write("key.pub", &format!("{KEY}\nmarker"));
    assert_eq!(site.check().unwrap_err().message, "key.pub: line 2 is not a public key");

    let mut keygen = Command::new("ssh-keygen");
    assert!(keygen.args(["-q", "-t", "ed25519", "-N", "", "-f"]).arg(site.path("id")).status().unwrap().success());
    site.group.machines.public_key = Some("id".into());
    let error = site.check().unwrap_err();
    assert_eq!((&*error.message, error.evidence.len()), ("id: this is a private key, which no machine may get", 0));

    (site.group.machines.public_key, site.group.ssh.key) = (None, Some("id".into()));
    let public = site.read("id.pub");
    assert_eq!(keys(&site).unwrap(), [public.trim()]);
    std::fs::remove_file(site.path("id.pub")).unwrap();
    assert_eq!(keys(&site).unwrap(), [public.trim()]);

    site.group.ssh.key = Some("absent".into());
    assert!(site.check().unwrap_err().message.starts_with("there is no public key"));
    site.group.machines.provider = Provider::Command;
    site.check().unwrap();
}

//! The scripts in providers/, against stand-ins for gcloud and vagrant.

use std::fs;
use std::process::Command;

use super::{SOURCE, Site, on_path_or_named_by};

fn site(script: &str, program: &str, image: &str) -> Site {
    let command = format!("['{SOURCE}/providers/{script}']");
    let mut site = Site::new(&format!("provider = 'command'\ncommand = {command}\ndisk = '40GiB'\nimage = '{image}'"));
    site.install(program, &format!("{program}-stand-in.sh"));
    for variable in ["XDG_CACHE_HOME", "KPUSH_VAGRANT_FOLDER"] {
        site.set(variable, site.path("."));
    }
    site.set("CLOUDSDK_CORE_PROJECT", "p");
    site.set("CLOUDSDK_COMPUTE_ZONE", "z");
    site
}

/// Runs the script without kpush, whose own look at the mark would hide a script that takes none.
fn assert_refuses_another_mark(site: &Site) {
    let settings = &site.group.machines;
    for verb in ["create", "delete"] {
        let mut script = Command::new(&settings.command.as_ref().unwrap()[0]);
        let others = ["MARK", "CPUS", "MEMORY_MIB", "DISK_GIB", "PUBLIC_KEYS"];
        script.envs(others.map(|name| (format!("KPUSH_MACHINE_{name}"), "2"))).env("KPUSH_MACHINE_NAME", "a-1");
        let output = script.arg(verb).envs(&settings.env).current_dir(site.folder.path()).output().unwrap();
        assert!(!output.status.success() && String::from_utf8_lossy(&output.stderr).contains("another mark"));
    }
}

#[tokio::test]
async fn gce_makes_finds_and_deletes_an_instance_of_a_stand_in() {
    let site = site("gce", "gcloud", "my project/a family");
    assert_eq!(site.list().await.unwrap(), []);
    tokio::try_join!(site.create("a-1", "m/1"), site.create("a-1", "m/1")).unwrap();
    let flags = site.read("create.flags");
    let safe = ["--no-address", "--no-service-account", "--no-scopes"];
    for flag in safe.iter().chain(&["--image-family=a family", "--custom-memory=4096MB", "--boot-disk-size=40GB"]) {
        assert!(flags.lines().any(|line| line == *flag), "{flag} is not in {flags}");
    }
    assert!(flags.contains("block-project-ssh-keys=TRUE") && site.read("user-data").starts_with("#cloud-config"));

    let starting = site.only().await;
    assert_eq!((starting.mark.as_deref(), starting.address), (Some("m/1"), None));
    site.write("a-1.keys", r#"[{"namespace": "hostkeys", "key": "ssh-ed25519", "value": "AAAAC3"}]"#);
    let up = site.only().await;
    assert_eq!(up.address.as_deref(), Some("192.0.2.5"));
    assert_eq!(up.host_keys.as_deref().unwrap(), ["ssh-ed25519 AAAAC3"]);

    site.write("a-1.instance", &site.read("a-1.instance").replace("RUNNING", "TERMINATED"));
    assert_eq!(site.only().await.address, None);
    site.create("a-1", "m/1").await.unwrap();
    assert_refuses_another_mark(&site);
    assert_eq!(site.only().await, up);

    site.delete("a-1", "m/1").await.unwrap();
    assert_eq!(site.list().await.unwrap(), []);
    site.write("expired", "");
    assert_eq!(site.list().await.unwrap_err().evidence, ["ERROR: Reauthentication failed."]);
}

#[tokio::test]
async fn vagrant_makes_finds_and_deletes_machines_of_a_stand_in() {
    let site = site("vagrant", "vagrant", "a/box");
    tokio::try_join!(site.create("a-1", "m/1"), site.create("a-1", "m/1")).unwrap();
    let first = site.only().await;
    assert_eq!([&first.address, &first.key].map(|it| it.clone().unwrap()), ["vagrant@192.168.56.11", "/a b/key"]);
    assert_eq!(first.host_keys.as_deref().unwrap(), ["ssh-ed25519 AAAAC3"]);

    fs::remove_file(site.path("a-1.running")).unwrap();
    assert_eq!(site.only().await.address, None);
    site.create("a-1", "m/1").await.unwrap();
    assert_refuses_another_mark(&site);
    assert_eq!(site.only().await, first);

    site.create("a-2", "m/2").await.unwrap();
    site.delete("a-1", "m/1").await.unwrap();
    assert!(!site.path("a-1.running").exists());
    assert_eq!(site.only().await.node_ip.unwrap(), "192.168.56.12");
}

#[tokio::test]
async fn real_vagrant_accepts_the_vagrantfile() {
    let Some(vagrant) = on_path_or_named_by("vagrant", "KPUSH_TEST_VAGRANT") else { return };
    let site = site("vagrant", "vagrant", "a \"box\" #{raise}");
    tokio::try_join!(site.create("a-1", "m/1"), site.create("a-2", "m/2")).unwrap();
    let validate = || {
        let mut command = Command::new(&vagrant);
        command.env("VAGRANT_HOME", site.path("home")).env("VAGRANT_CHECKPOINT_DISABLE", "1");
        command.args(["validate", "--ignore-provider"]).current_dir(site.folder.path()).output().unwrap()
    };
    let output = validate();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    // Vagrant objects to a bad hostname, so it does read each machine.
    site.write("a-2.json", &site.read("a-2.json").replace("a-2", "a_2"));
    assert!(String::from_utf8_lossy(&validate().stderr).contains("hostname"));
}

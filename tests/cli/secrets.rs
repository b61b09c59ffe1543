//! Secrets stay out of output, and out of files that others can read.

use std::fs::{File, Permissions};
use std::os::unix::fs::PermissionsExt as _;
use std::process::{Command, Stdio};

use crate::folder::{Folder, INVENTORY};

#[test]
fn a_secret_file_that_others_could_read_is_refused() {
    let own = |keys: &str| format!("files = [{{ path = '/etc/app', content = 'x', secret = true, {keys} }}]");
    let key = "files = [{ path = '/etc/a.key', pki = 'kubelet.key', mode = '0644' }]".to_owned();
    for (name, playbook) in [("own", own("block = true")), ("own", own("mode = '0644'")), ("kubectl", key)] {
        let folder = Folder::with(&[("kpush.toml", INVENTORY), (&format!("playbooks/{name}.toml"), &playbook)]);
        let said = folder.kpush("validate", 2);
        assert!(said.contains(&format!("playbooks/{name}.toml: /etc/a")) && said.contains("holds a secret"), "{said}");
    }
    Folder::with(&[("kpush.toml", INVENTORY), ("playbooks/own.toml", &own("mode = '0640'"))]).kpush("validate", 0);
}

#[test]
fn json_shows_no_urls_password_or_query() {
    let settings = "
        [artifacts]
        runc.url = 'https://files.example/runc?marker'
        etcd.mirror = 'https://files.example/?marker'
        [addons]
        shop.url = 'https://files.example/shop.yaml?token=marker'
        [components.kubelet]
        flags.manifest-url = 'https://me:marker@files.example/pods'
        [vars]
        databases = ['postgres://me:marker@db.example/shop?password=marker']
    ";
    let said = Folder::with(&[("kpush.toml", &format!("{INVENTORY}{settings}"))]).kpush("validate --json", 0);
    assert!(said.contains("https://files.example/runc?[redacted]") && !said.contains("marker"), "{said}");
}

#[test]
fn errors_show_no_urls_password_or_query() {
    let url = "https://me:marker@files.example/a?marker";
    let with = |lines: &str| format!("{INVENTORY}{lines}\n");
    for (name, text) in [
        ("kpush.toml", with("[artifacts]\nrunc = { url = 'https://files.example/a?marker', sha256 = 'no' }")),
        ("kpush.toml", with("[artifacts]\nrunc.url = 'https://me:a marker@files.example")),
        ("kpush.toml", with(&format!("[rollout]\nhold = '{url}'"))),
        ("playbooks/own.toml", format!("gate = '{url}'")),
        ("templates/coredns.yaml.j2", format!("{url} {{{{ nothing }}}}")),
    ] {
        let folder = Folder::with(&[("kpush.toml", INVENTORY), (name, &text)]);
        let said = folder.kpush("validate", 2) + &folder.kpush("validate --json", 2);
        assert!(said.contains("https://") && !said.contains("marker"), "{said}");
    }
}

#[test]
fn kubeconfig_makes_the_file_on_standard_output_private_before_it_has_a_key_to_write() {
    // Bound while nothing listens, the port is closed and stays nobody else's.
    let socket = tokio::net::TcpSocket::new_v4().expect("a socket");
    socket.bind(([127, 0, 0, 1], 0).into()).expect("a port");
    let address = format!("ops@{}", socket.local_addr().expect("its address"));
    let masters = INVENTORY.split("[pools").next().unwrap_or_default().replace("198.51.100.11", &address);
    let folder = Folder::with(&[("kpush.toml", &masters)]);
    for (arguments, mode) in [(&["kubeconfig"][..], 0o600), (&["kubeconfig", "--merge", "other"], 0o644)] {
        let file = File::create(folder.path("out")).expect("a file");
        file.set_permissions(Permissions::from_mode(0o644)).expect("its mode");
        let mut command = Command::new(env!("CARGO_BIN_EXE_kpush"));
        command.args(arguments).current_dir(folder.path("")).env_clear().env("HOME", folder.path(""));
        assert_eq!(command.stdout(file).stderr(Stdio::null()).status().expect("a run").code(), Some(1));
        assert_eq!(folder.path("out").metadata().expect("the file").permissions().mode() & 0o777, mode);
    }
}

//! `fetch`, from paths.

use insta::assert_snapshot;

use crate::folder::{Folder, INVENTORY};

const ARTIFACTS: &str = r#"
[artifacts]
kubernetes = "host"
containerd = "host"
cni-plugins = "host"
etcd = { version = "3.6.5", path = "dist/{arch}" }
runc = { path = "dist/{arch}/runc" }
"#;

fn with_stand_ins() -> Folder {
    let folder = Folder::with(&[("kpush.toml", &format!("{INVENTORY}{ARTIFACTS}"))]);
    for arch in ["amd64", "arm64"] {
        for file in ["etcd", "etcdctl", "etcdutl", "runc"] {
            folder.write(&format!("dist/{arch}/{file}"), &format!("#!/bin/false\n# stand-in for {file} on {arch}\n"));
        }
    }
    folder
}

#[test]
fn files_are_pinned_and_copied_out() {
    let folder = with_stand_ins();
    let output = folder.kpush("fetch --arch amd64,arm64 --out out", 0);
    assert_snapshot!(output + "\n" + &folder.read("kpush.lock"));
    assert_eq!(folder.read("out/arm64/etcd/etcdctl"), folder.read("dist/arm64/etcdctl"));
}

#[test]
fn a_changed_file_is_refused_until_it_is_repinned() {
    let folder = with_stand_ins();
    folder.kpush("fetch", 0);
    let lock = folder.read("kpush.lock");
    folder.write("dist/amd64/etcd", "#!/bin/false\n# another stand-in\n");
    assert_snapshot!(folder.kpush("fetch", 1));
    assert_eq!(folder.read("kpush.lock"), lock);
    folder.kpush("fetch --repin etcd", 0);
    assert_ne!(folder.read("kpush.lock"), lock);
}

//! The functions of recovery.sh through a real `sh`, in a scratch folder, with stand-ins for etcd's tools.

use std::fs;
use std::process::Command;

use tempfile::TempDir;

use super::etcdctl::RECOVERY_SH;
use super::script::WRITE_SH;
use crate::names::Digest;
use crate::observe::READ_SH;

/// Standard output, and then standard error if it failed.
fn sh(script: &str) -> String {
    let folder = TempDir::new().unwrap();
    fs::create_dir_all(folder.path().join("state/store")).unwrap();
    let script = format!("{READ_SH}{WRITE_SH}{RECOVERY_SH}STATE=state ETCD_DATA=etcd\n{script}");
    let output = Command::new("sh").args(["-c", &script]).current_dir(folder.path()).output().unwrap();
    String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
}

#[test]
fn only_the_snapshot_is_kept_of_a_backup_and_only_if_it_is_whole() {
    let receive = |sent: &str| {
        sh(&format!(
            "printf {sent} | receive_snapshot 4 8 {}; echo $?; cat etcd/restore/* 2>&-; ls -A etcd/restore",
            Digest::of("snapshot")
        ))
    };
    assert_eq!(receive("keyssnapshotseal"), "0\nsnapshotsnapshot.db\n");
    assert_eq!(receive("keyssnap"), "1\nthe snapshot did not arrive whole\n");
}

#[test]
fn each_release_gets_the_flags_that_it_has() {
    let unpack = |help: &str| {
        let tool = format!("#!/bin/sh\nif [ $3 = --help ]; then echo {help}; else echo \"$*\"; fi\n");
        let digest = Digest::of(&tool);
        sh(&format!(
            "printf %s '{tool}' >state/store/{digest} && chmod +x state/store/* && unpack_snapshot {digest} m1 URL m1=URL token 9"
        ))
    };
    let call = "snapshot restore etcd/restore/snapshot.db --data-dir etcd/restore/data --name m1 \
                --initial-advertise-peer-urls URL --initial-cluster m1=URL --initial-cluster-token token";
    assert_eq!(unpack("--initial-cluster-token"), format!("{call}\n"));
    assert_eq!(
        unpack("--bump-revision --initial-cluster-token"),
        format!("{call} --bump-revision 9 --mark-compacted\n")
    );
    assert!(unpack("save").starts_with("this etcdctl cannot restore"));
}

#[test]
fn old_data_is_never_deleted_even_without_a_log() {
    let script = "for word in first second third; do
          mkdir -p etcd/restore/data/member && echo $word >etcd/restore/data/member/db && plant_etcd
        done
        cat etcd/member/db; cat etcd/superseded-*/member/db | sort; ls etcd | wc -l";
    assert_eq!(sh(script), "third\nfirst\nsecond\n3\n");
}

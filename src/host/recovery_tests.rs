//! The functions of recovery.sh through a real `sh`, in a scratch folder, with stand-ins for etcd's tools.

use std::fs;
use std::process::Command;

use tempfile::TempDir;

use super::etcdctl::RECOVERY_SH;
use super::script::WRITE_SH;
use crate::names::Digest;
use crate::probe::READ_SH;

/// Runs `script`, and returns its standard output followed by its standard error.
fn sh(script: &str) -> String {
    let folder = TempDir::new().unwrap();
    fs::create_dir_all(folder.path().join("state/store")).unwrap();
    let script = format!("{READ_SH}{WRITE_SH}{RECOVERY_SH}STATE=state ETCD_DATA=etcd KUBERNETES=kubernetes\n{script}");
    let output = Command::new("sh").args(["-c", &script]).current_dir(folder.path()).output().unwrap();
    String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
}

/// A master whose etcd is a stand-in: it answers while the file `up` exists, with that file as its snapshot.
const MASTER: &str = r#"
    mkdir -p etcd/member/snap kubernetes && head -c 512 /dev/zero >etcd/member/snap/db
    echo keys >state/keys.json && printf '{\n  "epoch": 7,\n}\n' >state/record.json && echo key >kubernetes/encryption.yaml
    check_etcd() { [ -e up ]; }
    etcd_client() {
      [ -e up ] || return
      if [ "$1" = snapshot ]; then cp up "$3"; else echo '[{"Status":{"header":{"revision":42,"raft_term":2}}}]'; fi
    }
"#;

#[test]
fn a_snapshot_is_kept_only_if_it_arrives_whole() {
    let receive = |second: &str| {
        sh(&format!(
            "begin_upload && printf snap | receive_piece upload 0 4 && printf {second} | receive_piece upload 4 4 &&
               end_upload {}; echo $?; cat etcd/restore/snapshot.db 2>&-; ls -A etcd",
            Digest::of("snapshot")
        ))
    };
    assert_eq!(receive("shot"), "0\nsnapshotrestore\n");
    assert_eq!(["sh", "SHOT"].map(receive), ["1\nthe snapshot did not arrive whole\n"; 2]);
}

#[test]
fn a_kept_backup_is_private_and_never_replaces_a_different_one() {
    let script = "umask 022; echo first >up && keep_backup b && keep_backup b && echo second >up && keep_backup b
        echo third >up && keep_backup b replace
        cd state/backups; cat b/snapshot.db b_*/snapshot.db b/keys.json b/encryption.yaml b/known_tokens.csv
        cut -d ' ' -f 3,4,6,7 index; stat -c %a . b b/keys.json; ls -A | wc -l; cd ../..
        prune_backup b && cut -c 1-3 state/backups/index";
    let said = "third\nfirst\nkeys\nkey\nquorum 42 7 6\nquorum 42 7 6\n700\n700\n600\n3\nb_2\n";
    assert_eq!(sh(&format!("{MASTER}{script}")), said);
}

#[test]
fn a_member_that_does_not_answer_has_its_file_copied_as_a_snapshot() {
    let snapshot = [&[0; 512][..], &hex::decode(Digest::of([0; 512]).as_str()).unwrap()].concat();
    let script = "keep_backup b; sha256sum <state/backups/b/snapshot.db; cut -d ' ' -f 1,3,4,7,8 state/backups/index";
    assert_eq!(sh(&format!("{MASTER}{script}")), format!("{0}  -\nb alone - 544 {0}\n", Digest::of(snapshot)));
}

#[test]
fn another_masters_backup_is_adopted_with_its_own_line() {
    let script = "echo data >up && keep_backup b && mv state/backups/index sent && mv state/backups/b etcd/restore
        adopt_backup b && cmp sent state/backups/index && cat state/backups/b/snapshot.db && ls etcd";
    assert_eq!(sh(&format!("{MASTER}{script}")), "data\nmember\n");
}

#[test]
fn a_host_without_data_keeps_nothing() {
    let script =
        "rm etcd/member/snap/db; keep_backup b; echo $?; rm -r etcd; keep_backup b; echo $?; ls -A state/backups";
    assert_eq!(sh(&format!("{MASTER}{script}")), "0\n0\n");
}

#[test]
fn a_snapshot_for_a_backup_goes_when_its_shell_ends() {
    let folder = TempDir::new().unwrap();
    let saved = folder.path().join("backup");
    let script = format!("{MASTER}echo data >up; save_snapshot {0}/s && cat {0}/s {0}/s.size", saved.display());
    assert_eq!(sh(&script), "data\n5\n");
    let began = std::time::Instant::now();
    while saved.exists() {
        assert!(began.elapsed().as_secs() < 60, "the snapshot is still there");
        std::thread::sleep(std::time::Duration::from_millis(50));
    }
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

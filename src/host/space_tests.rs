//! The functions of space.sh through a real `sh`, with stand-ins for etcd and the disk.

use std::process::Command;

use super::etcdctl::RECOVERY_SH;
use super::script::{SPACE_SH, WRITE_SH};
use crate::probe::READ_SH;

/// A member whose answers come from variables. It prints each call that would change it.
const MEMBER: &str = r#"
    exec 3>&1 2>&1
    SIZE=1.6384e+07 QUOTA=2.147483648e+09 FREE=900000000 ALARMS='' COMPACTION='' LEADER=1
    measure_disk() { disk_free=$FREE; }
    fetch() {
      case $1 in */health*) echo '{"health":"false"}' && return ;; esac
      printf '%s\n' '# HELP etcd_mvcc_db_total_size_in_bytes Total size.' "etcd_mvcc_db_total_size_in_bytes $SIZE" \
        'etcd_mvcc_db_total_size_in_use_in_bytes 8e+06' "etcd_server_quota_backend_bytes $QUOTA" "etcd_server_has_leader $LEADER"
    }
    etcd_client() {
      shift 2
      case $* in
        'endpoint status'*) echo '[{"Status":{"header":{"revision":42,"raft_term":2}}}]' ;;
        'alarm list') printf "$ALARMS" ;;
        compaction*) echo "$*" >&3 && echo "$COMPACTION" && [ -z "$COMPACTION" ] ;;
        *) echo "$*" >&3 ;;
      esac
    }
"#;

/// All that `script` prints, and then its exit status.
fn sh(script: &str) -> String {
    let script = format!("{READ_SH}{WRITE_SH}{RECOVERY_SH}{SPACE_SH}{MEMBER}{script}; echo $?");
    String::from_utf8(Command::new("sh").args(["-c", &script]).output().unwrap().stdout).unwrap()
}

#[test]
fn a_history_that_is_compacted_already_is_no_failure() {
    assert_eq!(sh("compact_etcd"), "compaction --physical 42\n0\n");
    let done = "COMPACTION='Error: etcdserver: mvcc: required revision has been compacted'";
    assert_eq!(sh(&format!("{done}; compact_etcd")), "compaction --physical 42\n0\n");
    assert_eq!(sh("COMPACTION='no leader'; compact_etcd"), "compaction --physical 42\nno leader\n1\n");
}

#[test]
fn a_member_is_defragmented_after_its_own_compaction_and_only_with_room_for_the_copy() {
    assert_eq!(sh("defragment_etcd"), "compaction --physical 1\ndefrag\n0\n");
    let refusal = "etcd needs 72.0 MB free in /var/lib/etcd to copy its database, and has 70.0 MB";
    assert_eq!(sh("FREE=70000000; defragment_etcd"), format!("compaction --physical 1\n{refusal}\n1\n"));
}

#[test]
fn a_member_at_its_quota_names_the_flag() {
    assert_eq!(["QUOTA=16384001", "QUOTA=-1"].map(|quota| sh(&format!("{quota}; verify_under_quota"))), ["0\n"; 2]);
    let said = sh("QUOTA=1.6384e+07; verify_under_quota");
    assert!(
        said.contains("takes 16.3 MB") && said.contains("quota-backend-bytes") && said.ends_with("\n1\n"),
        "{said}"
    );
    assert!(sh("SIZE=''; verify_under_quota").starts_with("etcd did not report its size"));
}

#[test]
fn only_space_alarms_are_cleared_or_count_as_healthy() {
    let full = r"ALARMS='memberID:1 alarm:NOSPACE \nmemberID:2 alarm:NOSPACE \n'";
    let corrupt = r"ALARMS='memberID:1 alarm:NOSPACE \nmemberID:2 alarm:CORRUPT\n'";
    assert_eq!(sh("clear_space_alarm"), "0\n");
    assert_eq!(sh(&format!("{full}; clear_space_alarm")), "alarm disarm\n0\n");
    let refusal = "etcd has another alarm, which would be cleared with it: memberID:2 alarm:CORRUPT\n1\n";
    assert_eq!(sh(&format!("{corrupt}; clear_space_alarm")), refusal);

    let states = [full, corrupt, &format!("{full} LEADER=0"), "true"];
    assert_eq!(states.map(|state| sh(&format!("{state}; check_etcd >/dev/null"))), ["0\n", "1\n", "1\n", "1\n"]);
}

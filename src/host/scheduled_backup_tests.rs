//! The backup timer's script through a real `sh`, in a scratch folder, with stand-ins for etcd, systemd and the disk.

use std::fs;
use std::process::Command;

use sha2::{Digest as _, Sha256};
use tempfile::TempDir;

use super::etcdctl::RECOVERY_SH;
use super::script::WRITE_SH;
use crate::probe::READ_SH;

/// A healthy master whose snapshot is the file `snapshot`. The file `fault` has shell that makes it less so.
const STAND_INS: &str = r#"
    STATE=state ETCD_DATA=etcd KUBERNETES=kubernetes LEASE=lease WRITE_LOCK=lock RETRIES=2 PAUSE=0 FREE=2000000000
    systemctl() { true; }
    check_etcd() { true; }
    etcd_may_be_starting() { false; }
    measure_disk() { disk_size=100000 disk_free=$FREE; }
    save() { cp snapshot "$1"; }
    etcd_client() {
      if [ "$1" = snapshot ]; then save "$3"; else echo '[{"Status":{"header":{"revision":42},"dbSize":512}}]'; fi
    }
    take_lease() { echo "run $1 $(cut -d . -f 1 /proc/uptime) somebody" >lease; }
    . ./fault
    scheduled_backup "$@"
"#;

/// The backups that a master has at first. Each snapshot takes 544 bytes.
const OLD: [&str; 4] =
    ["before-restore-1", "scheduled-20200101T000000Z", "scheduled-20200102T000000Z", "scheduled-20200103T000000Z"];

struct Master(TempDir);

impl Master {
    fn new() -> Self {
        let master = Self(TempDir::new().unwrap());
        let (library, timer) = (format!("{READ_SH}{WRITE_SH}{RECOVERY_SH}"), include_str!("scheduled_backup.sh"));
        master.write("draft", format!("#!/bin/sh\n{library}{timer}{STAND_INS}"));
        master.write("snapshot", [&[7; 512][..], &Sha256::digest([7; 512])].concat());
        // A child makes the program, since one that this process had open for writing could be busy when it is run.
        master.sh(&format!(
            "install draft timer && mkdir -p state/backups etcd/member/snap && head -c 512 snapshot >etcd/member/snap/db
             printf '{{\\n}}\\n' | tee state/keys.json >state/record.json && cd state/backups
             for name in {}; do mkdir $name && cp ../../snapshot $name/snapshot.db && echo old >$name/about; done",
            OLD.join(" ")
        ));
        master
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.0.path().join(name), content).unwrap();
    }

    fn sh(&self, script: &str) -> String {
        let output = Command::new("sh").args(["-c", script]).current_dir(self.0.path()).output().unwrap();
        String::from_utf8(output.stdout).unwrap().trim().to_owned()
    }

    /// Runs the timer's service with `KEEP MAX-SIZE`, and returns whether it succeeded.
    fn fire(&self, arguments: &str, fault: &str) -> bool {
        self.write("fault", fault);
        self.sh(&format!("./timer {arguments} >said && echo saved")) == "saved"
    }

    /// The folders among the backups, with today's called `new`.
    fn backups(&self) -> Vec<String> {
        let listing = self.sh("find state/backups -mindepth 1 -type d -printf '%f\\n' | sort");
        let is_new = |name: &str| name.starts_with("scheduled-2") && !OLD.contains(&name);
        listing.lines().map(|name| if is_new(name) { "new" } else { name }.to_owned()).collect()
    }

    fn failures(&self) -> String {
        self.sh("cat state/backups/failures")
    }
}

#[test]
fn the_oldest_scheduled_backups_go_by_count_and_by_size_and_no_others() {
    for (arguments, kept) in [("3 10%", 2), ("9 10%", 3), ("1 10%", 0), ("9 1100", 1), ("9 1%", 0), ("9 512", 0)] {
        let master = Master::new();
        assert!(master.fire(arguments, ""), "{}", master.failures());
        assert_eq!(master.backups(), [&OLD[..1], &OLD[4 - kept..], &["new"]].concat(), "{arguments}");
        assert_eq!(master.sh("wc -l <state/backups/index"), (kept + 2).to_string());
        assert_eq!(master.sh("tail -n 1 state/backups/index | cut -d ' ' -f 3,4,7"), "quorum 42 544");
        assert_eq!(master.sh("stat -c %a state/backups/*/keys.json"), "600");
    }
}

#[test]
fn the_new_backup_stays_although_the_clock_was_set_back() {
    let master = Master::new();
    master.sh(&format!("cd state/backups && mv {} scheduled-99990101T000000Z", OLD[3]));
    assert!(master.fire("1 10%", ""));
    assert_eq!(master.backups(), [OLD[0], "new"]);
}

#[test]
fn a_backup_that_is_bad_or_does_not_fit_replaces_nothing_and_says_why() {
    for (fault, why) in [
        ("check_etcd() { false; }", "etcd is down or has no quorum"),
        ("check_etcd() { [ ! -e state/backups/.draft ]; }", "lost its quorum meanwhile"),
        ("save() { false; }", "etcd gave no snapshot"),
        ("save() { head -c 544 /dev/zero >$1; }", "does not match etcd's own digest"),
        ("systemctl() { false; }", "a restore has left out"),
        (r#"printf '{\n  "restoring": {\n  }\n}\n' >state/record.json"#, "a restore has not finished"),
        ("echo '{' >state/keys.json", "state/keys.json is missing or damaged"),
        ("FREE=1000001000", "it needs 1000.0 MB free"),
        ("measure_disk() { disk_size=5000 disk_free=$FREE; }", "backup.max_size allows"),
        ("take_lease 1", "a run of kpush holds this host"),
        ("save() { cp snapshot $1 && take_lease 1; }", "a run of kpush holds this host"),
    ] {
        let master = Master::new();
        assert!(!master.fire("1 10%", fault), "{fault}");
        assert_eq!(master.backups(), OLD, "{fault}");
        assert!(master.failures().starts_with("1 ") && master.failures().contains(why), "{}", master.failures());
    }
}

#[test]
fn failures_are_counted_until_a_backup_succeeds() {
    let master = Master::new();
    assert_eq!([(); 2].map(|()| master.fire("3 10%", "check_etcd() { false; }")), [false; 2]);
    assert_eq!(master.failures(), "2 etcd is down or has no quorum");
    assert!(master.fire("3 10%", ""));
    assert_eq!(master.failures(), "");
}

#[test]
fn the_timer_waits_for_a_run_to_end_and_for_etcd_to_start_after_a_boot() {
    for fault in [
        "[ -e paused ] || take_lease 1; sleep() { touch paused && take_lease 0; }",
        "etcd_may_be_starting() { true; }; check_etcd() { [ -e paused ]; }; sleep() { touch paused; }",
    ] {
        let master = Master::new();
        assert!(master.fire("1 10%", fault), "{}", master.failures());
        assert_eq!((master.sh("ls paused"), master.backups().len()), ("paused".to_owned(), 2));
    }
}

#[test]
fn the_write_lock_is_held_while_a_snapshot_is_saved() {
    let master = Master::new();
    assert!(master.fire("3 10%", "save() { ! flock -n lock true && cp snapshot $1; }"), "{}", master.failures());
}

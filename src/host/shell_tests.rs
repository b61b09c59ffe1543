//! The functions of kpush's scripts, through a real `sh`. They are given only scratch paths.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt as _, PermissionsExt as _, symlink};
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use super::script::{self, LEASE_SH, WIPE_SH, WRITE_SH};
use crate::components::etcd::WIPE_SH as ETCD_SH;
use crate::components::kubelet::WIPE_SH as PODS_SH;
use crate::names::{Digest, quote};
use crate::probe::READ_SH;

const ODD_NAMES: [&str; 6] = ["two words", "it's \"quoted\"", "$HOME;`id`", "*[a]?", "-rf", "back\\slash é"];

pub struct Scratch(TempDir);

impl Scratch {
    pub fn new() -> Self {
        let scratch = Self(TempDir::new().unwrap());
        fs::create_dir_all(scratch.path("state/digests")).unwrap();
        fs::create_dir(scratch.path("etc")).unwrap();
        scratch
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, text: &str, mode: u32) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), text).unwrap();
        fs::set_permissions(self.path(name), Permissions::from_mode(mode)).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    fn mode(&self, name: &str) -> u32 {
        self.path(name).metadata().unwrap().mode() & 0o7777
    }

    pub fn list(&self, folder: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(folder)).unwrap();
        let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    /// Runs `script`. Returns its standard output or, if it fails, its standard error. In the script, `$D` is the
    /// scratch folder `etc`, and `$ME` is the current user and group.
    pub fn sh(&self, script: &str, input: &str) -> Result<String, String> {
        self.write("input", input, 0o600);
        let script = format!(
            "{READ_SH}{LEASE_SH}{WRITE_SH}{WIPE_SH}{PODS_SH}{ETCD_SH}umask 077\nSTATE=$ROOT/state LEASE=$ROOT/run/lease WRITE_LOCK=$ROOT/turn D=$ROOT/etc ME=$(id -u):$(id -g)\n{script}"
        );
        let mut command = Command::new("sh");
        command.args(["-c", &script]).current_dir(self.0.path()).env("ROOT", self.0.path()).env("LC_ALL", "C");
        let output = command.stdin(fs::File::open(self.path("input")).unwrap()).output().unwrap();
        let text = |bytes: Vec<u8>| String::from_utf8(bytes).unwrap().replace(self.0.path().to_str().unwrap(), "");
        if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
    }

    fn put_block(&self, name: &str, lines: &str) {
        let block = if lines.is_empty() { String::new() } else { format!("BEGIN\n{lines}END\n") };
        self.sh(&format!("put_block \"$D\"/{} BEGIN END {}", quote(name), block.len()), &block).unwrap();
    }

    /// Runs `script` where the only programs are stand-ins, each of which notes its arguments and runs `body`.
    pub fn with_stand_ins(&self, names: &[&str], body: &str, script: &str) -> Result<String, String> {
        for name in names {
            let text = format!("#!/bin/sh\necho \"{name} $*\" >>\"$ROOT/calls\"\n{body}\n");
            // A shell writes the file. If this process did, another test's fork could inherit the open descriptor, and
            // the file could not be run.
            self.sh(&format!("mkdir -p bin && cat >bin/{name} && chmod 755 bin/{name}"), &text).unwrap();
        }
        self.sh(&format!("PATH=$ROOT/bin\n{script}"), "meant for a later step")
    }
}

#[test]
fn put_file_takes_only_its_own_bytes_and_makes_readable_folders() {
    let scratch = Scratch::new();
    scratch
        .sh("put_file $D/new/a 640 $ME 3 && put_file $D/b 600 $ME 0 && put_file $D/c 755 $ME 4", "onetwo\n")
        .unwrap();
    assert_eq!(["etc/new/a", "etc/b", "etc/c"].map(|name| scratch.read(name)), ["one", "", "two\n"]);
    assert_eq!(["etc/new", "etc/new/a", "etc/b"].map(|name| scratch.mode(name)), [0o755, 0o640, 0o600]);
}

#[test]
fn short_input_leaves_the_old_file_and_nothing_else() {
    let scratch = Scratch::new();
    scratch.write("etc/a", "old\n", 0o644);
    assert_eq!(scratch.sh("put_file $D/a 644 $ME 10", "short").unwrap_err(), "the content did not arrive whole\n");
    scratch.sh("put_block $D/a BEGIN END 20", "BEGIN\nshort").unwrap_err();
    assert_eq!((scratch.read("etc/a"), scratch.list("etc")), ("old\n".to_owned(), vec!["a".to_owned()]));
}

#[test]
fn put_block_changes_only_its_own_lines() {
    let cases = [
        ("a\n", "1\n", "a\nBEGIN\n1\nEND\n"),
        ("a", "1\n", "a\nBEGIN\n1\nEND\n"),
        ("a\nBEGIN\n1\nEND\n  b\\n %s\n\n", "é\n\n", "a\nBEGIN\né\n\nEND\n  b\\n %s\n\n"),
        ("a\nBEGIN\n1\nEND", "2\n", "a\nBEGIN\n2\nEND\n"),
        ("a\nBEGIN\n1\nEND\nb\n", "", "a\nb\n"),
        ("a\nBEGIN\nb\n", "1\n", "a\nb\nBEGIN\n1\nEND\n"),
        ("BEGIN\na\nBEGIN\n1\nEND\n", "2\n", "a\nBEGIN\n2\nEND\n"),
        ("BEGIN\n1\nEND\na\nBEGIN\n1\nEND\n", "2\n", "BEGIN\n2\nEND\na\n"),
    ];
    let scratch = Scratch::new();
    for (before, lines, after) in cases {
        scratch.write("etc/hosts", before, 0o640);
        scratch.put_block("hosts", lines);
        assert_eq!((scratch.read("etc/hosts").as_str(), scratch.mode("etc/hosts")), (after, 0o640), "from {before:?}");
    }
}

#[test]
fn put_block_follows_a_link_and_makes_a_file_only_for_a_block() {
    let scratch = Scratch::new();
    scratch.put_block("real", "");
    assert!(scratch.list("etc").is_empty());
    scratch.put_block("real", "1\n");
    symlink("real", scratch.path("etc/link")).unwrap();
    scratch.put_block("link", "2\n");
    assert!(scratch.path("etc/link").is_symlink());
    assert_eq!((scratch.read("etc/real").as_str(), scratch.mode("etc/real")), ("BEGIN\n2\nEND\n", 0o644));
}

#[test]
fn restore_brings_back_the_first_generation_that_was_kept() {
    let scratch = Scratch::new();
    scratch.write("etc/changed", "good", 0o640);
    scratch.write("etc/removed", "there", 0o755);
    let change =
        "keep p $D/changed $D/removed $D/added && put_file $D/changed 600 $ME 3 && put_file $D/added 600 $ME 3";
    scratch.sh(&format!("{change} && remove $D/removed"), "badnew").unwrap();
    scratch.sh(change, "BADNEW").unwrap();
    scratch.sh("restore p BEGIN END && restore p BEGIN END", "").unwrap();
    assert_eq!(scratch.list("etc"), ["changed", "removed"]);
    assert_eq!((scratch.read("etc/changed").as_str(), scratch.mode("etc/changed")), ("good", 0o640));
    assert!(scratch.list("state/kept").is_empty());
}

#[test]
fn what_is_forgotten_is_not_restored() {
    let scratch = Scratch::new();
    scratch.write("etc/a", "old", 0o644);
    scratch.sh("keep p $D/a && put_file $D/a 644 $ME 3 && forget p && forget p && restore p BEGIN END", "new").unwrap();
    assert_eq!(scratch.read("etc/a"), "new");
}

#[test]
fn remove_puts_back_what_was_there_before_kpush() {
    let scratch = Scratch::new();
    scratch.write("etc/theirs", "original", 0o640);
    scratch.sh("preserve $D/theirs && put_file $D/theirs 600 $ME 1 && put_file $D/ours 600 $ME 1", "12").unwrap();
    scratch.sh("remove $D/theirs && remove $D/ours && remove $D/never", "").unwrap();
    assert_eq!(scratch.list("etc"), ["theirs"]);
    assert_eq!((scratch.read("etc/theirs").as_str(), scratch.mode("etc/theirs")), ("original", 0o640));
}

#[test]
fn only_what_has_its_digest_is_stored_or_installed() {
    let (scratch, digest) = (Scratch::new(), Digest::of("program"));
    assert!(scratch.sh(&format!("stage {digest} 7 0"), "pogrom!").unwrap_err().contains("does not have the digest"));
    assert!(scratch.list("state/store").is_empty());

    scratch.sh(&format!("stage {digest} 7 0 && install_program $D/a {digest}"), "program").unwrap();
    assert_eq!((scratch.read("etc/a").as_str(), scratch.mode("etc/a")), ("program", 0o755));
    assert!(scratch.sh("show_programs $D/a", "").unwrap().contains(digest.as_str()));

    scratch.write("etc/a", "edited in place", 0o755);
    assert!(scratch.sh("show_programs $D/a", "").unwrap().contains(Digest::of("edited in place").as_str()));
    assert!(scratch.sh(&format!("install_program $D/b {digest}"), "").unwrap_err().contains("damaged"));
    assert!(scratch.list("state/store").is_empty() && !scratch.path("etc/b").exists());
}

#[test]
fn odd_characters_in_paths_mean_nothing() {
    for name in ODD_NAMES {
        let (scratch, digest) = (Scratch::new(), Digest::of("program"));
        let (file, path) = (format!("etc/{name}"), format!("\"$D\"/{}", quote(name)));
        scratch.write(&file, "original\n", 0o644);
        scratch.sh(&format!("preserve {path} && put_file {path} 644 $ME 4 && keep p {path}"), "new\n").unwrap();
        scratch.put_block(name, "1\n");
        let shown = scratch.sh(&format!("show_files 100 {path}"), "").unwrap();
        assert!(shown.ends_with(&format!(" 16 /{file}\n\n@@contents\nnew\nBEGIN\n1\nEND\n")), "{shown}");
        let install = format!("stage {digest} 7 0 && install_program {path} {digest} && show_programs {path}");
        let shown = scratch.sh(&install, "program").unwrap();
        assert!(shown.contains(digest.as_str()) && shown.ends_with(&format!(" /{file}\n")), "{shown}");
        scratch.sh("restore p BEGIN END", "").unwrap();
        assert_eq!(scratch.read(&file), "new\n");
        scratch.sh(&format!("remove {path}"), "").unwrap();
        assert_eq!((scratch.read(&file).as_str(), scratch.list("etc")), ("original\n", vec![name.to_owned()]));
    }
}

#[test]
fn show_files_lists_what_it_does_not_carry() {
    let scratch = Scratch::new();
    scratch.write("etc/large", "123456", 0o644);
    scratch.write("etc/small", "12345", 0o600);
    scratch.write("state/stamps/p.json", "{}", 0o600);
    let shown = scratch.sh("show_files 5 $D $D/large $D/missing $D/small", "").unwrap();
    let (listing, contents) = shown.split_once("\n@@contents\n").unwrap();
    let paths: Vec<&str> = listing.lines().filter_map(|line| line.split(' ').nth(3)).collect();
    assert_eq!((paths, contents), (vec!["/etc", "/etc/large", "/etc/small", "/state/stamps/p.json"], "12345{}"));
}

#[test]
fn a_failed_step_ends_the_script_and_is_named() {
    let scratch = Scratch::new();
    let said = scratch.sh("step 0 echo fine\nstep 1 fail broken\nstep 2 put_file $D/a 644 $ME 0", "").unwrap_err();
    assert_eq!(script::failure(&said), (1, "broken\n"));
    assert!(scratch.list("etc").is_empty());
}

#[test]
fn apt_asks_nothing_reads_nothing_and_outlives_a_failed_update() {
    let scratch = Scratch::new();
    let body = "read -r line; echo \"$DEBIAN_FRONTEND $(umask) [$line]\"; [ \"$2\" != update ]";
    let said = scratch.with_stand_ins(&["apt-get"], body, "install_with_apt curl kmod").unwrap();
    assert_eq!(said, "noninteractive 0022 []\n".repeat(2));
    let calls = scratch.read("calls");
    assert!(
        calls.starts_with("apt-get -q update\napt-get -q -y ") && calls.ends_with(" install curl kmod\n"),
        "{calls}"
    );
    assert_eq!(
        scratch.with_stand_ins(&["apt-get"], "echo no >&2; exit 100", "install_with_apt x"),
        Err("no\nno\n".into())
    );
}

#[test]
fn new_units_cost_a_reload_only_if_systemd_has_not_read_them() {
    let read = "LoadState=loaded\nFragmentPath=/etc/systemd/system/a.service\nNeedDaemonReload=no";
    let cases = [("", "", false), ("=no", "=yes", true), ("/etc/", "/lib/", true), ("loaded", "not-found", true)];
    for (old, new, reloads) in cases {
        let scratch = Scratch::new();
        let answer = format!("echo {}", quote(&read.replacen(old, new, 1)));
        scratch.with_stand_ins(&["systemctl"], &answer, "load_units a.service").unwrap();
        assert_eq!(scratch.read("calls").contains("daemon-reload"), reloads, "with {new}");
    }
}

#[test]
fn dnf_reads_nothing_and_its_failure_counts() {
    let scratch = Scratch::new();
    let said =
        scratch.with_stand_ins(&["dnf"], "read -r line; echo \"$(umask) [$line]\"", "install_with_dnf curl kmod");
    assert_eq!((said.unwrap(), scratch.read("calls")), ("0022 []\n".into(), "dnf -q -y install curl kmod\n".into()));
    assert_eq!(scratch.with_stand_ins(&["dnf"], "echo no >&2; exit 1", "install_with_dnf x"), Err("no\n".into()));
}

#[test]
fn packages_are_looked_up_in_the_hosts_own_database() {
    for (names, asked) in [(&["apt-get", "dpkg-query", "rpm"][..], "dpkg-query -W"), (&["dnf", "rpm"], "rpm -q")] {
        let scratch = Scratch::new();
        let shown = scratch.with_stand_ins(names, "echo installed curl", "show_packages curl kmod").unwrap();
        assert_eq!(shown, "\n@@packages\ninstalled curl\n");
        assert!(scratch.read("calls").starts_with(asked) && scratch.read("calls").ends_with(" curl kmod\n"));
    }
}

#[test]
fn removing_twice_does_not_lose_the_original() {
    let scratch = Scratch::new();
    scratch.write("etc/a", "original", 0o644);
    scratch.sh("preserve $D/a && put_file $D/a 644 $ME 3 && remove $D/a && remove $D/a", "new").unwrap();
    assert_eq!(scratch.read("etc/a"), "original");
}

/// A limit of one block on the size of files stands in for a full disk.
const FULL: &str = "trap '' XFSZ; ulimit -f 1";

#[test]
fn a_full_disk_leaves_every_live_file_as_it_was() {
    let (scratch, large) = (Scratch::new(), "x\n".repeat(2000));
    let digest = Digest::of(&large);
    let old = "BEGIN\nold\nEND\n";
    scratch.write("etc/a", old, 0o644);
    scratch.write("new", &large, 0o644);
    scratch.write(&format!("state/originals{}", scratch.path("etc/a").display()), &large, 0o644);
    let writes = [
        "put_file $D/a 644 $ME 4000",
        "put_block $D/a BEGIN END 4000",
        "put_block $D/a OPEN CLOSE 4000",
        "remove $D/a",
        "new=$ROOT/new && overwrite $D/a",
        &format!("stage {digest} 4000 0 || install_program $D/a {digest}"),
    ];
    for write in writes {
        scratch.sh(&format!("{FULL}; {write}"), &large).expect_err(write);
        assert_eq!((scratch.read("etc/a").as_str(), scratch.list("etc")), (old, vec!["a".to_owned()]), "{write}");
    }
    assert!(scratch.list("state/store").is_empty());
    // With `ln` failing, as it does between two filesystems, the file must be copied.
    scratch.sh(&format!("{FULL}; ln() {{ false; }}; link_or_copy $ROOT/new $D/copy"), "").unwrap_err();
    assert_eq!(scratch.list("etc"), ["a"]);
}

#[test]
fn a_file_that_cannot_be_renamed_over_is_written_in_place() {
    let scratch = Scratch::new();
    scratch.write("etc/hosts", "a\n", 0o644);
    for (block, after) in [("BEGIN\n1\nEND\n", "a\nBEGIN\n1\nEND\n"), ("", "a\n")] {
        scratch.sh(&format!("mv() {{ false; }}; put_block $D/hosts BEGIN END {}", block.len()), block).unwrap();
        assert_eq!((scratch.read("etc/hosts").as_str(), scratch.list("etc").len()), (after, 1));
    }
}

#[test]
fn abandoned_uploads_and_discarded_artifacts_go_and_live_programs_stay() {
    let (scratch, [old, new]) = (Scratch::new(), ["old", "new"].map(Digest::of));
    scratch.sh(&format!("stage {old} 3 0 && install_program $D/a {old}"), "old").unwrap();
    scratch.write("state/store/.upload.AbC123", "half", 0o600);
    scratch.sh(&format!("stage {new} 3 0 && discard {old} && discard {old}"), "new").unwrap();
    assert_eq!((scratch.list("state/store"), scratch.list("state/digests").len()), (vec![new.to_string()], 1));
    assert!(scratch.sh("show_programs $D/a", "").unwrap().contains(old.as_str()));
}

#[cfg(target_os = "linux")]
#[test]
fn a_reboot_does_not_give_a_host_back_to_a_run_that_was_overtaken() {
    let scratch = Scratch::new();
    scratch.sh("take_lease 1 first '' && take_lease 2 second 1 && rm -r run", "").unwrap();
    for stale in ["check_lease 1", "renew_lease 1 first"] {
        assert!(scratch.sh(stale, "").unwrap_err().contains("lost the lock to second"));
    }
    assert!(scratch.sh("check_lease 2 && show_lease", "").unwrap().ends_with("2 ended second\n"));

    // On a bare host, the first write notes the lease.
    scratch.sh("rm -r state && take_lease 3 third '' && [ ! -e state ]", "").unwrap();
    scratch.sh("lock_writes && before_writes 3 && rm -r run", "").unwrap();
    assert!(scratch.sh("check_lease 2", "").is_err());
}

#[test]
fn a_lease_whose_heartbeat_is_late_lives_only_while_its_run_writes() {
    let scratch = Scratch::new();
    let is_live = |meanwhile: &str| {
        let late = "mkdir -p run && echo \"1 $$ -100 ops\" >$LEASE";
        scratch.sh(&format!("{late} && {meanwhile} && show_lease"), "").unwrap().ends_with("1 live ops\n")
    };
    assert!(!is_live("true") && is_live("renew_lease 1 ops"));
    assert!(is_live("lock_writes") && !is_live("true"));
    assert!(is_live("touch $STATE/store/.upload.1") && !is_live("touch -t 200101010000 $STATE/store/.upload.1"));
    assert!(!is_live("lock_writes && release_lease 1 ops"));
}

#[test]
fn only_the_named_chains_and_what_leads_to_them_are_removed() {
    let saved = r#"# Generated by iptables-save
*filter
:FORWARD DROP [5:300]
:KUBE-FORWARD - [0:0]
:MY-KUBE-RULES - [0:0]
:cali-FORWARD - [0:0]
-A FORWARD -m comment --comment "kubernetes forwarding rules" -j KUBE-FORWARD
-A FORWARD -m comment --comment "cali:wUHhoiAYhphO9Mso" -j cali-FORWARD
-A FORWARD -m comment --comment "cali:S93hcgKJrXEqnTfs" -m mark --mark 0x10000/0x10000 -j ACCEPT
-A FORWARD -s 10.244.0.0/16 -m comment --comment kpush -j ACCEPT
-A FORWARD -m comment --comment kpush-admins -j MY-KUBE-RULES
-A KUBE-FORWARD -m comment --comment kpush -j ACCEPT
-A MY-KUBE-RULES -m comment --comment "not KUBE-anything" -j DROP
COMMIT
*nat
:FLANNEL-POSTRTG - [0:0]
-A POSTROUTING -m comment --comment "flanneld masq" -j FLANNEL-POSTRTG
COMMIT
"#;
    let scratch = Scratch::new();
    let removals = ["KUBE- kpush", "cali- '\"cali:*\"'", "FLANNEL- '\"flanneld*\"'"]
        .map(|ours| format!("== {ours}\n{}", scratch.sh(&format!("rule_removals {ours}"), saved).unwrap()));
    insta::assert_snapshot!(removals.concat());
}

#[test]
fn an_undo_puts_back_only_the_block_and_leaves_a_link_a_link() {
    let cases = [
        (Some("a\nBEGIN\ngood\nEND\n"), "theirs\n", Some("a\nBEGIN\ngood\nEND\ntheirs\n")),
        (Some("a\n"), "theirs\n", Some("a\ntheirs\n")),
        (None, "theirs\n", Some("theirs\n")),
        (None, "", None),
    ];
    for ((before, added, after), path) in cases.into_iter().flat_map(|case| [(case, "real"), (case, "link")]) {
        let scratch = Scratch::new();
        before.inspect(|text| scratch.write("etc/real", text, 0o640));
        symlink("real", scratch.path("etc/link")).unwrap();
        // kpush's first release did not keep links, so remove them to get the state that it left.
        scratch.sh(&format!("keep p $D/{path} && rm -rf $STATE/kept/p/links"), "").unwrap();
        scratch.put_block(path, "bad\n");
        scratch.sh(&format!("cat >>$D/real && restore p BEGIN END $D/{path}"), added).unwrap();
        assert_eq!(fs::read_to_string(scratch.path("etc/real")).ok().as_deref(), after, "{before:?} through {path}");
        assert!(scratch.path("etc/link").is_symlink());
    }
}

#[test]
fn a_link_that_a_file_replaced_comes_back_as_a_link() {
    for target in ["real", "nowhere", ".", "/dev/null"] {
        for back in ["restore p BEGIN END", "forget p && remove $D/link && remove $D/link"] {
            let scratch = Scratch::new();
            scratch.write("etc/real", "theirs", 0o644);
            symlink(target, scratch.path("etc/link")).unwrap();
            let change = format!("keep p $D/link && preserve $D/link && put_file $D/link 644 $ME 4 && {back}");
            scratch.sh(&change, "ours").unwrap();
            assert_eq!(fs::read_link(scratch.path("etc/link")).unwrap(), PathBuf::from(target), "after {back}");
            assert_eq!(scratch.read("etc/real"), "theirs");
        }
    }
}

#[test]
fn a_unit_is_given_back_by_its_note_or_by_the_first_releases() {
    let socket = "a.service disabled active\na.socket enabled active\n";
    let cases = [
        ("units/a.service", "a.service enabled inactive\n", "a", "enable a.service, stop a.service"),
        ("units/a.service", socket, "a", "disable a.service, restart a.service, enable a.socket, start a.socket"),
        ("units/other.service", "", "a", "enable a.service, restart a.service"),
        ("enabled/a.service", "", "a", "disable a.service, stop a.service"),
        ("enabled/ssh.service", "", "ssh", "enable ssh.service, restart ssh.service"),
    ];
    for (note, text, unit, expected) in cases {
        let scratch = Scratch::new();
        scratch.write(&format!("state/{note}"), text, 0o600);
        let stand_in =
            "systemctl() { case $* in *LoadState*) echo loaded ;; show* | reset*) ;; *) echo \"$*\" ;; esac; }";
        let calls = scratch.sh(&format!("{stand_in}; give_back {unit}.service restart"), "").unwrap();
        let words = |call: &str| Vec::from_iter(call.split(' ').filter(|word| !word.starts_with('-'))).join(" ");
        assert_eq!(Vec::from_iter(calls.lines().map(words)).join(", "), expected);
    }
}

#[test]
fn wiping_the_keys_leaves_what_the_rest_of_a_wipe_needs() {
    let scratch = Scratch::new();
    for name in "keys.json record.json snapshots/a.db kept/p/paths stamps/p.json originals/a units/a".split(' ') {
        scratch.write(&format!("state/{name}"), "x", 0o600);
    }
    scratch.sh("wipe_keys && wipe_keys", "").unwrap();
    assert_eq!(scratch.list("state"), ["digests", "originals", "record.json", "stamps", "units"]);
}

#[test]
fn wiping_etcd_leaves_another_etcds_data() {
    let scratch = Scratch::new();
    for name in
        ["member/wal/0", "restore/upload", "removed-1/wal/0", "superseded-1/member/wal/0", "default/member/wal/0"]
    {
        scratch.write(&format!("etc/{name}"), "x", 0o600);
    }
    scratch.sh("wipe_etcd $D env && wipe_etcd $D env", "").unwrap();
    assert_eq!(scratch.list("etc"), ["default"]);
}

#[test]
fn under_selinux_a_program_shares_no_label_with_the_store() {
    let (scratch, digest) = (Scratch::new(), Digest::of("program"));
    let links = |name: &str, stand_in: &str| {
        let install = format!("{stand_in}\nstage {digest} 7 0 && install_program $D/{name} {digest}");
        scratch.sh(&format!("{install} && stat -c %h $D/{name}"), "program").unwrap()
    };
    assert_eq!([links("a", "has_selinux() { false; }"), links("b", "has_selinux() { true; }")], ["2\n", "1\n"]);
}

#[test]
fn a_static_pods_log_is_that_of_the_pod_which_began_last() {
    let scratch = Scratch::new();
    let read =
        |script: &str| scratch.sh(&format!("MANIFESTS=$D POD_LOGS=$ROOT/logs\ncd logs && {script}"), "").unwrap();
    scratch.write("etc/etcd.yaml", "", 0o600);
    scratch.write("logs/kube-system_etcd-m1_ended/etcd/0.log", "former\n", 0o600);
    scratch.write("logs/kube-system_etcd-m1_live/etcd/0.log", "live\n", 0o600);
    read("touch -d @1 *_ended/etcd *_ended && touch -d @2 $D/etcd.yaml && touch -d @3 *_live/etcd *_live");
    assert_eq!(read("pod_journal etcd 5"), "live\n");
    assert_eq!(read("rm *_ended/etcd/0.log && pod_journal etcd 5"), "live\n");

    scratch.write("logs/kube-system_etcd-m1_live/etcd/1.log", "again\n", 0o600);
    assert_eq!(read("touch *_ended/etcd && pod_journal etcd 5 && pod_restarts etcd"), "live\nagain\n1\n");
}

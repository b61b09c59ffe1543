//! Waiting for a package manager's lock. The locks are real ones on scratch files; dnf is a stand-in.

use std::fs::File;
use std::process::Command;

use tempfile::TempDir;

use super::script::WRITE_SH;
use crate::probe::READ_SH;

/// Runs `install_with_dnf` and returns its output. Each one-second sleep is replaced by the shell text `meanwhile`.
fn install(folder: &TempDir, meanwhile: &str) -> String {
    let script = format!(
        "{READ_SH}{WRITE_SH}PACKAGE_LOCKS='none lock' PACKAGE_PID_FILES='none pid' PACKAGE_LOCK_TIMEOUT=2
        sleep() {{ echo waiting; {meanwhile}; }}; dnf() {{ echo installed; }}; install_with_dnf curl 2>&1"
    );
    String::from_utf8(Command::new("sh").args(["-c", &script]).current_dir(folder).output().unwrap().stdout).unwrap()
}

#[test]
fn a_lock_is_waited_for_and_its_holder_is_named() {
    let (folder, pid) = (TempDir::new().unwrap(), std::process::id());
    let name = std::fs::read_to_string("/proc/self/comm").unwrap();
    let gave_up = |file: &str| {
        let holder = format!("{} (pid {pid}) holds {file}", name.trim());
        format!("waiting\nwaiting\nafter 2 s, {holder}; let it finish, then run kpush again\n")
    };
    let lock = File::create(folder.path().join("lock")).unwrap();
    assert_eq!(install(&folder, ":"), "installed\n");
    lock.lock().unwrap();
    assert_eq!(install(&folder, ":"), gave_up("lock"));
    lock.unlock().unwrap();

    std::fs::write(folder.path().join("pid"), pid.to_string()).unwrap();
    assert_eq!(install(&folder, ":"), gave_up("pid"));
    // No process has so high an id, as after a crash.
    assert_eq!(install(&folder, "echo 99999999 >pid"), "waiting\ninstalled\n");
}

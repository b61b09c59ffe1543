//! What `backup`, `restore` and `init` do about secrets before any host is dialled.

use crate::folder::{Folder, INVENTORY};

#[test]
fn a_backup_with_nothing_to_encrypt_to_is_refused() {
    let listed = |key: &str| format!("{INVENTORY}[backup]\nrecipients = [\"{key}\"]\n");
    let (slip, private) = (listed("age1slip"), listed("AGE-SECRET-KEY-1MARKER"));
    let folder = Folder::with(&[("kpush.toml", INVENTORY), ("slip.toml", &slip), ("private.toml", &private)]);
    let said = folder.kpush("backup --out b", 2);
    for way in ["--recipient", "backup.recipients", "KPUSH_BACKUP_PASSPHRASE", "--unencrypted"] {
        assert!(said.contains(way), "{said}");
    }
    assert!(folder.kpush("backup --out b -i slip.toml", 2).contains("backup.recipients: "));
    assert!(!folder.kpush("validate -i private.toml", 2).contains("MARKER"));
    assert!(folder.kpush("backup --out - --json", 2).contains("standard output"));
    assert!(!folder.path("b").exists() && !folder.path("-").exists());
}

#[test]
fn init_ignores_backups_and_keeps_the_lines_that_were_there() {
    let folder = Folder::with(&[(".gitignore", "!kubeconfig\ndist")]);
    folder.kpush("init", 0);
    let ignored = folder.read(".gitignore");
    assert!(ignored.starts_with("!kubeconfig\ndist\n") && ignored.contains("\n*.backup\n"), "{ignored}");
    assert!(!ignored.contains("\nkubeconfig\n"));
    folder.kpush("init -i second.toml", 0);
    assert_eq!(folder.read(".gitignore"), ignored);
}

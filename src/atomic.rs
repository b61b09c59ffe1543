//! Replaces a file on this machine whole or not at all, so that neither a reader nor a crash meets half of one.

use std::io;
use std::os::unix::fs::OpenOptionsExt as _;
use std::path::Path;

use atomic_write_file::AtomicWriteFile;
use atomic_write_file::unix::OpenOptionsExt as _;
use rustix::io::Errno;

/// Opens a temporary file that `commit` syncs and renames to `path`. Dropping it leaves `path` as it was.
///
/// The file has `mode`, less the umask, from its first byte. It inherits neither the mode nor the owner of the
/// file that it replaces. A link at `path` is replaced too, so a caller that wants to keep one resolves it first.
pub fn create(path: &Path, mode: u32) -> io::Result<AtomicWriteFile> {
    // The library ignores a trailing slash, and would turn `--out folder/` into a file called `folder`.
    if path.as_os_str().as_encoded_bytes().ends_with(b"/") {
        return Err(Errno::NOTDIR.into());
    }
    AtomicWriteFile::options().mode(mode).preserve_mode(false).preserve_owner(false).open(path)
}

#[cfg(test)]
mod tests {
    use std::fs::{self, Permissions};
    use std::io::Write as _;
    use std::os::unix::fs::{MetadataExt as _, PermissionsExt as _};

    use super::create;

    #[test]
    fn a_secret_is_private_from_its_first_byte_even_in_place_of_a_public_file() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("config");
        fs::write(&path, "old").unwrap();
        fs::set_permissions(&path, Permissions::from_mode(0o644)).unwrap();

        let mut file = create(&path, 0o600).unwrap();
        assert_eq!(file.metadata().unwrap().mode() & 0o777, 0o600);
        file.write_all(b"new").unwrap();
        assert_eq!(fs::read_to_string(&path).unwrap(), "old");
        file.commit().unwrap();
        assert_eq!(fs::read_to_string(&path).unwrap(), "new");
    }

    #[test]
    fn a_write_that_is_dropped_or_names_a_folder_leaves_nothing() {
        let folder = tempfile::tempdir().unwrap();
        drop(create(&folder.path().join("out"), 0o600).unwrap());
        assert!(create(&folder.path().join("out/"), 0o600).is_err());
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
    }
}

//! Where a backup is written. A file has no name until it is whole, so a run that is killed leaves nothing.

use std::fs::{File, Permissions};
use std::io::{self, Seek as _, Write};
use std::os::fd::AsRawFd as _;
use std::os::unix::fs::{OpenOptionsExt as _, PermissionsExt as _};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, linkat};
use sha2::{Digest as _, Sha256};

use super::archive::hash;
use crate::error::{Error, Result};

/// A backup's destination: a file that is still unnamed, or a stream such as standard output.
pub enum BackupOutput {
    File { file: File, out: PathBuf, written: Sha256 },
    Stream(Box<dyn Write>),
}

fn folder_of(out: &Path) -> &Path {
    out.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

impl BackupOutput {
    pub fn create(out: &Path) -> Result<Self> {
        if out.symlink_metadata().is_ok() {
            return Err(
                Error::input(format!("{} exists", out.display())).help("a backup replaces nothing: name a new file")
            );
        }
        let file = tempfile::tempfile_in(folder_of(out))
            .and_then(|file| file.set_permissions(Permissions::from_mode(0o600)).map(|()| file))
            .map_err(|error| Error::input(format!("cannot write {}: {}", out.display(), error.kind())))?;
        Ok(Self::File { file, out: out.to_owned(), written: Sha256::new() })
    }

    pub fn name(&self) -> String {
        match self {
            Self::File { out, .. } => out.display().to_string(),
            Self::Stream(_) => "the backup".to_owned(),
        }
    }

    /// Finishes the output. A file is synced, read back to verify it, and only then given its name.
    pub fn publish(mut self) -> io::Result<()> {
        self.flush()?;
        let Self::File { mut file, out, written } = self else { return Ok(()) };
        file.sync_all()?;
        file.rewind()?;
        if hash(Sha256::new(), &file)?.finalize() != written.finalize() {
            return Err(io::Error::other("it does not read back as it was written"));
        }
        // Only Linux can link an unnamed file, and not on every filesystem. Elsewhere, copy it.
        if linkat(CWD, format!("/proc/self/fd/{}", file.as_raw_fd()), CWD, &out, AtFlags::SYMLINK_FOLLOW).is_err() {
            let mut named = File::options().write(true).create_new(true).mode(0o600).open(&out)?;
            let copied = file.rewind().and_then(|()| io::copy(&mut file, &mut named)).and_then(|_| named.sync_all());
            copied.inspect_err(|_| drop(std::fs::remove_file(&out)))?;
        }
        Ok(())
    }
}

impl Write for BackupOutput {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self {
            Self::File { file, written, .. } => file.write(bytes).inspect(|count| written.update(&bytes[..*count])),
            Self::Stream(stream) => stream.write(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        match self {
            Self::File { file, .. } => file.flush(),
            Self::Stream(stream) => stream.flush(),
        }
    }
}

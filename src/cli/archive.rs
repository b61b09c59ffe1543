//! Guards the `--out` of `bundle` and `diagnose`: it may replace an earlier archive of the same kind, but no other
//! file.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::error::{Error, Result};

/// Refuses `out` if it holds anything but a tar archive whose first entry is, or is under, `first`.
pub fn check_replaceable<R: Read>(out: &Path, what: &str, first: &str, unpacked: fn(File) -> R) -> Result<()> {
    let is_own = || {
        let mut archive = tar::Archive::new(unpacked(File::open(out).ok()?));
        archive.entries().ok()?.next()?.ok()?.path().ok()?.starts_with(first).then_some(())
    };
    if out.metadata().is_ok_and(|found| found.len() > 0) && is_own().is_none() {
        return Err(Error::input(format!("{} exists, and is not {what}", out.display())).help("name another file"));
    }
    Ok(())
}

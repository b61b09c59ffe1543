//! Writes plain tar archives whose bytes depend on nothing but their members' names and content.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

use super::hashes;
use crate::names::{Blob, Digest};

const BLOCK: usize = 512;

pub struct Tarball<W>(pub W);

impl<W: Write> Tarball<W> {
    pub fn bytes(&mut self, name: &str, content: impl AsRef<[u8]>) -> io::Result<()> {
        let content = content.as_ref();
        self.member(name, &Blob { digest: Digest::of(content), size: content.len() as u64 }, content)
    }

    /// Adds the file at `path`, and fails if its digest or size no longer matches `blob`.
    pub fn file(&mut self, name: &str, blob: &Blob, path: &Path) -> io::Result<()> {
        self.member(name, blob, File::open(path)?)
    }

    fn member(&mut self, name: &str, blob: &Blob, content: impl Read) -> io::Result<()> {
        let mut header = tar::Header::new_ustar();
        header.set_path(name)?;
        header.set_entry_type(tar::EntryType::Regular);
        header.set_size(blob.size);
        header.set_mode(0o644);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(0);
        header.set_cksum();
        self.0.write_all(header.as_bytes())?;
        if hashes::copy(content, &mut self.0)? != *blob {
            return Err(io::Error::other(format!("the source of {name} changed while it was being read")));
        }
        let padding = blob.size.next_multiple_of(BLOCK as u64) - blob.size;
        self.0.write_all(&[0; BLOCK][..padding as usize])
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.0.write_all(&[0; 2 * BLOCK])?;
        self.0.flush()
    }
}

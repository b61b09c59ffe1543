//! Fuzzes backups, in the clear and encrypted. One that opens has a sound snapshot, and can be written again with
//! nothing lost.

// age deprecates X25519 keys, but they are what operators have.
#![expect(deprecated)]

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Write};
use std::path::Path;
use std::sync::mpsc;

use futures::executor::block_on;
use secrecy::ExposeSecret as _;

use super::archive::{Backup, Contents, taken_at};
use super::cipher::{Cipher, Keyring, Recipient, Sealing};
use super::output::BackupOutput;
use super::tests::{open, sample, sealed, snapshot};
use crate::fuzz_tests::archive::{self, Member};
use crate::fuzz_tests::{Damage, Verdict, assert_in_proportion, fuzz};
use crate::names::Digest;
use crate::plan::Source;

/// A damaged backup. Its final digest, and the snapshot's own, mostly match the damage.
fn backup(damage: &Damage) -> Vec<u8> {
    let mend = |members: &mut [Member], changed: usize| {
        if let (name, content) = &mut members[changed]
            && name == "snapshot.db"
        {
            *content = snapshot(content.clone());
        }
    };
    match damage.choose(0, 10) {
        0 => damage.apply(sealed(archive::pack(&sample(), |_, _| ()))),
        _ => sealed(archive::damaged(damage, sample(), mend)),
    }
}

/// Reads the snapshot as a restore does, and asserts that it is what was verified.
fn verified_snapshot(backup: &Backup, input: &[u8]) -> Vec<u8> {
    let Source::File(file) = &backup.source else { panic!("{:?}", backup.source) };
    assert!(backup.snapshot.size < input.len() as u64);
    let bytes = file.read(0, backup.snapshot.size).unwrap();
    assert_eq!(Digest::of(&bytes), backup.snapshot.digest);
    assert_eq!(bytes, snapshot(bytes[..bytes.len() - 32].to_vec()));
    bytes
}

/// What a restore takes from a backup, in a form that can be compared.
fn essence(backup: &Backup) -> impl PartialEq + std::fmt::Debug {
    let Backup { manifest, keys, record, backup_secrets, snapshot, .. } = backup;
    let cluster = (&manifest.cluster, taken_at(manifest), &keys.id, &keys.kubernetes.key, &keys.encryption);
    (cluster, record.revision, &record.hosts, &record.components, backup_secrets.to_stored(), snapshot)
}

/// Passes on what is written, since an output takes its stream away for good.
struct Pipe(mpsc::Sender<Vec<u8>>);

impl Write for Pipe {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.send(bytes.to_vec()).map(|()| bytes.len()).map_err(io::Error::other)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn rewritten(backup: &Backup, snapshot: &[u8]) -> Vec<u8> {
    let Backup { manifest, keys, record, .. } = backup;
    // A name of this length needs an entry of its own in front of the file's.
    let others = BTreeMap::from([(format!("inventory/{}/snapshot.db", "long".repeat(30)), b"no snapshot".to_vec())]);
    let contents = Contents { manifest, keys, record, backup_secrets: backup.backup_secrets.clone(), others };
    let ((pipe, written), mut pieces) = (mpsc::channel(), snapshot.chunks(530));
    let next = async || Ok(pieces.next().unwrap_or_default().to_vec());
    block_on(contents.write((BackupOutput::Stream(Box::new(Pipe(pipe))), None), snapshot.len() as u64, next)).unwrap();
    Vec::from_iter(written).concat()
}

#[test]
fn fuzz_backups() {
    fuzz(500, backup, |input| {
        let opened = open(input, &Keyring::default());
        if let Ok(backup) = &opened {
            assert_eq!(input, sealed(input[..input.len() - 65].to_vec()));
            assert_eq!(backup.keys.id, backup.record.id);
            assert_in_proportion(&(&backup.record, essence(backup)), input);
            let again = open(&rewritten(backup, &verified_snapshot(backup, input)), &Keyring::default()).unwrap();
            assert_eq!(essence(&again), essence(backup));
        }
        Verdict::of(&opened)
    });
}

#[test]
fn fuzz_encrypted_backups() {
    let (identity, file) = (age::x25519::Identity::generate(), tempfile::NamedTempFile::new().unwrap());
    fs::write(&file, identity.to_string().expose_secret()).unwrap();
    let recipient = identity.to_public().to_string();
    let encrypted = move |clear: &[u8]| {
        let cipher = Cipher::Recipients(Recipient::read(&recipient, Path::new("/")).unwrap());
        let mut sealing = Sealing::new(cipher.encryptor().unwrap(), Vec::new()).unwrap();
        sealing.writer().write_all(clear).unwrap();
        sealing.finish().unwrap()
    };
    // Encryption is random, so the input is the backup in the clear, and the damage to the age file follows from it.
    fuzz(100, backup, move |input| {
        let keyring = Keyring { identities: vec![file.path().to_owned()], ..Keyring::default() };
        let mut bytes = encrypted(input);
        let (opened, clear) = (open(&bytes, &keyring), open(input, &keyring));
        assert_eq!(opened.as_ref().ok().map(essence), clear.as_ref().ok().map(essence));
        opened.iter().for_each(|backup| drop(verified_snapshot(backup, input)));

        let number = usize::from_str_radix(&Digest::of(input).as_str()[..7], 16).unwrap();
        // Half of the damage goes to the start, where age's header is.
        let at = number / 64 % if number & 32 == 0 { bytes.len() } else { bytes.len().min(200) };
        match number % 3 {
            0 => bytes.truncate(at),
            1 => bytes[at] ^= 1 << (number % 8),
            _ => bytes.extend_from_within(at..),
        }
        assert_eq!(Verdict::of(&open(&bytes, &keyring)), Verdict::Refused, "a damaged age file opened");
        Verdict::of(&opened)
    });
}

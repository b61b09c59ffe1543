//! Backups whose digests match but whose entries are not what kpush writes, and the helpers that make them.

use std::fs;

use sha2::{Digest as _, Sha256};

use super::archive::Backup;
use super::cipher::Keyring;
use crate::error::Result;
use crate::fuzz_tests::archive::{self, Member, make_sparse, pack};
use crate::names::Digest;
use crate::probe::TEXT_LIMIT;

const ENCRYPTION: &str =
    "kind: EncryptionConfiguration\nresources:\n- resources: [secrets]\n  providers:\n  - identity: {}\n";

/// The members of a backup of format 2. The tokens are the last but one, and the snapshot is the last.
pub fn sample() -> Vec<Member> {
    let mut members = archive::members(include_bytes!("../commands/tests/format-1/backup.tar"));
    members[0].1 = br#"{"format":2,"cluster":"prod","taken":"2026-12-01T02:00:00Z","kpush":"0.1.0"}"#.to_vec();
    let secrets = [("encryption.yaml", ENCRYPTION), ("known_tokens.csv", "0123abcd,ci,ci,\"deployers\"\n")];
    members.splice(4..4, secrets.map(|(name, text)| (name.to_owned(), text.into())));
    members
}

/// `database` as etcd saves it: in whole sectors, and followed by its digest.
pub fn snapshot(mut database: Vec<u8>) -> Vec<u8> {
    database.resize(database.len().next_multiple_of(512), 0);
    [&database[..], &Sha256::digest(&database)[..]].concat()
}

pub fn sealed(archive: Vec<u8>) -> Vec<u8> {
    [&archive[..], format!("{}\n", Digest::of(&archive)).as_bytes()].concat()
}

pub fn open(bytes: &[u8], keyring: &Keyring) -> Result<Backup> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    Backup::open(file.path(), keyring)
}

fn refusal(archive: Vec<u8>) -> Option<String> {
    open(&sealed(archive), &Keyring::default()).err().map(|error| error.message)
}

/// With a hole of exabytes, hashing the zeros would never end. With this small one, the digest would match although
/// the bytes at the snapshot's place in the file are others.
#[test]
fn a_sparse_snapshot_is_not_filled_with_zeros() {
    let mut members = sample();
    members[6].1 = snapshot([[0; 512], [7; 512]].concat()).split_off(512);
    let archive = pack(&members, |index, header| {
        if index == 6 {
            make_sparse(header, 512);
        }
    });
    assert!(refusal(archive).unwrap().ends_with("the snapshot does not match etcd's own digest of it"));
}

#[test]
fn an_entry_over_the_limit_is_refused_and_not_cut_short() {
    let with_tokens = |size: usize| {
        let mut members = sample();
        members[5].1 = vec![b't'; size];
        refusal(pack(&members, |_, _| ()))
    };
    assert_eq!(with_tokens(TEXT_LIMIT), None);
    assert!(with_tokens(TEXT_LIMIT + 1).unwrap().ends_with("its entries cannot be read"));
}

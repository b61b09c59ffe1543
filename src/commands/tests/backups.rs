//! Taking a backup, and refusing a file that is not one.

use std::fs;
use std::os::unix::fs::MetadataExt as _;

use insta::assert_snapshot;

use super::fixture::Fixture;
use crate::backup::archive::Backup;
use crate::backup::cipher::{Cipher, Keyring};
use crate::backup::output::BackupOutput;
use crate::commands::backup::{self, Taken};
use crate::error::{Kind, Result};
use crate::event::Events;
use crate::host::etcdctl::PIECE;
use crate::host::simulated::Simulated;
use crate::names::Digest;
use crate::probe::Lease;

pub async fn take(fixture: &mut Fixture, name: &str) -> Result<Taken> {
    let draft = BackupOutput::create(&fixture.path(name))?;
    take_into(fixture, draft, &Cipher::Unencrypted).await
}

pub async fn take_into(fixture: &mut Fixture, draft: BackupOutput, cipher: &Cipher) -> Result<Taken> {
    let project = fixture.project();
    let fleet = Simulated::connect(&mut fixture.world, &project.inventory);
    backup::take(&project, &fleet, (draft, cipher), fixture.today, &Events::discard()).await
}

pub fn open(path: &std::path::Path) -> Result<Backup> {
    Backup::open(path, &Keyring::default())
}

fn files(fixture: &Fixture) -> Vec<String> {
    let names = fs::read_dir(fixture.path("")).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    Vec::from_iter(std::collections::BTreeSet::from_iter(names))
}

#[tokio::test(start_paused = true)]
async fn a_backup_has_the_included_files_wherever_they_are() {
    let mut fixture = Fixture::new(1, 0).installed().await;
    let outside = tempfile::tempdir().unwrap();
    fs::write(outside.path().join("far.toml"), "# far").unwrap();
    fixture.write("shared/near.toml", "# near");
    let own = fs::read_to_string(fixture.path("kpush.toml")).unwrap();
    fixture.write(
        "kpush.toml",
        format!("include = ['./shared/near.toml', '{}/far.toml']\n{own}", outside.path().display()),
    );
    take(&mut fixture, "b.tar").await.unwrap();
    tar::Archive::new(fs::File::open(fixture.path("b.tar")).unwrap()).unpack(fixture.path("out")).unwrap();
    for (name, text) in [("shared/near.toml", "# near"), ("included/2-far.toml", "# far")] {
        assert_eq!(fs::read_to_string(fixture.path(&format!("out/inventory/{name}"))).unwrap(), text);
    }
}

#[tokio::test(start_paused = true)]
async fn a_backup_is_one_private_archive_and_leaves_nothing_behind() {
    let mut fixture = Fixture::new(1, 0).installed().await;
    fixture.write("playbooks/motd.toml", "files = [{ path = \"/etc/motd\", template = \"deep/motd.j2\" }]");
    fixture.write("templates/deep/motd.j2", "hello");
    // Size the snapshot so that its data fills exactly two pieces, and etcd's digest falls into a third.
    fixture.world.etcd.padding = 2 * PIECE as usize - 1;
    let before = fixture.world.host("m1").files.clone();
    let taken = take(&mut fixture, "b.tar").await.unwrap();
    assert!(taken.quorum && taken.snapshot_bytes == 2 * PIECE + 32);
    assert!(open(&fixture.path("b.tar")).unwrap().record == fixture.record());
    assert!(fixture.world.host("m1").files == before);

    assert_eq!(fixture.path("b.tar").metadata().unwrap().mode() & 0o777, 0o600);
    assert!(files(&fixture).iter().all(|name| !name.starts_with('.')), "{:?}", files(&fixture));
    let mut archive = tar::Archive::new(fs::File::open(fixture.path("b.tar")).unwrap());
    archive.unpack(fixture.path("out")).unwrap();
    for name in ["kpush.toml", "kpush.lock", "playbooks/motd.toml", "templates/deep/motd.j2"] {
        assert_eq!(
            fs::read(fixture.path(&format!("out/inventory/{name}"))).unwrap(),
            fs::read(fixture.path(name)).unwrap()
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_backup_comes_from_a_quorum_if_there_is_one_and_else_from_what_is_left() {
    let mut fixture = Fixture::new(3, 0).installed().await;
    fixture.world.host("m1").stop("etcd.service");
    let taken = take(&mut fixture, "a").await.unwrap();
    assert_eq!((&*taken.master, taken.quorum), ("m2", true));
    fixture.world.host("m2").on = false;
    let taken = take(&mut fixture, "b").await.unwrap();
    assert_eq!((&*taken.master, taken.quorum), ("m3", false));
    fixture.world.host("m3").stop("etcd.service");
    assert!(!take(&mut fixture, "c").await.unwrap().quorum);
    assert!(open(&fixture.path("c")).unwrap().record == fixture.record());
}

#[tokio::test(start_paused = true)]
async fn a_backup_that_fails_writes_no_file_and_replaces_none() {
    let mut fixture = Fixture::new(1, 0);
    let refusal = async |fixture: &mut Fixture, name: &str| {
        let before = files(fixture);
        let error = take(fixture, name).await.err().unwrap();
        assert_eq!(files(fixture), before);
        (error.kind, error.to_string().replace(fixture.path("").to_str().unwrap(), ""))
    };
    let mut said = vec![refusal(&mut fixture, "b").await.1];
    fixture.converge().await;
    let inventory = fixture.inventory();
    said.push(refusal(&mut fixture, "kpush.toml").await.1);
    assert_eq!(fixture.inventory(), inventory);
    said.push(refusal(&mut fixture, "no/such/b").await.1);
    fixture.world.host("m1").lease = Some(Lease { id: "1".into(), holder: "ann".into(), live: true });
    assert_eq!(refusal(&mut fixture, "b").await.0, Kind::Locked);
    assert_snapshot!(said.join("\n\n"));
}

#[tokio::test(start_paused = true)]
async fn a_backup_that_is_killed_leaves_no_file() {
    let mut fixture = Fixture::new(1, 0).installed().await;
    let (before, mut draft) = (files(&fixture), BackupOutput::create(&fixture.path("b")).unwrap());
    std::io::Write::write_all(&mut draft, b"the first piece").unwrap();
    // Forgetting the draft imitates a kill, which runs no destructor.
    std::mem::forget(draft);
    assert_eq!(files(&fixture), before);
    take(&mut fixture, "b").await.unwrap();
}

#[test]
fn no_cut_and_no_changed_byte_goes_unnoticed() {
    let (good, folder) = (include_bytes!("format-1/backup.tar"), tempfile::TempDir::new().unwrap());
    let open = |bytes: &[u8]| {
        fs::write(folder.path().join("b"), bytes).unwrap();
        self::open(&folder.path().join("b")).err().map(|error| error.to_string())
    };
    assert_eq!(open(good), None);
    for at in (0..good.len()).step_by(7).chain([good.len() - 65, good.len() - 1]) {
        let mut changed = good.to_vec();
        changed[at] ^= 1;
        assert!(open(&changed).is_some() && open(&good[..at]).is_some(), "at byte {at}");
    }

    // Edits the backup and gives it a correct digest, so that only its content is wrong.
    let resealed = |old: &str, new: &str, skip: usize| {
        let mut bytes = good[..good.len() - 65].to_vec();
        let mut places = bytes.windows(old.len()).enumerate().filter(|(_, window)| *window == old.as_bytes());
        let (at, _) = places.nth(skip).unwrap();
        bytes[at..at + new.len()].copy_from_slice(new.as_bytes());
        [&bytes[..], format!("{}\n", Digest::of(&bytes)).as_bytes()].concat()
    };
    let newer = |skip| resealed("\"format\": 1", "\"format\": 3", skip);
    let cases = [
        ("empty", Vec::new()),
        ("cut short", good[..good.len() - 1].to_vec()),
        ("added to", [&good[..], b"\n"].concat()),
        ("a newer backup, whatever its ending", newer(0)[..2048].to_vec()),
        ("newer keys", newer(1)),
        ("a newer record", newer(2)),
        ("another cluster's keys", resealed("0123456789abcdef", "f", 0)),
        ("keys that are not JSON", resealed("\"the signing key\"", "!", 0)),
        ("a bad snapshot", resealed("a stand-in", "A", 0)),
    ];
    let said = cases.map(|(title, bytes)| format!("# {title}\n{}\n", open(&bytes).unwrap()));
    assert_snapshot!(said.join("\n").replace(folder.path().to_str().unwrap(), ""));
    assert_eq!(self::open(folder.path()).err().unwrap().kind, Kind::Input);
}

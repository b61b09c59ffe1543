//! Encrypted backups, with keys from the real `age-keygen` and `ssh-keygen`, and opened by the real `age` too.

use std::fs;
use std::process::Command;
use std::sync::{Arc, Mutex};

use secrecy::SecretString;

use super::backups::take_into;
use super::fixture::{self, Fixture};
use super::restores::object;
use crate::backup::archive::Backup;
use crate::backup::cipher::{Cipher, Keyring, Passphrases, Recipient};
use crate::backup::output::BackupOutput;
use crate::commands::restore;
use crate::error::Result;
use crate::ssh::Prompter;

/// A prompter that types these passphrases in turn, and then gives no answer.
struct Typist(Mutex<std::vec::IntoIter<&'static str>>);

impl Prompter for Typist {
    fn confirm(&self, _: &str) -> bool {
        false
    }

    fn secret(&self, _: &str) -> Option<SecretString> {
        self.0.lock().unwrap().next().map(SecretString::from)
    }
}

fn typing(words: &[&'static str]) -> Passphrases {
    Passphrases { given: None, prompter: Some(Arc::new(Typist(Mutex::new(Vec::from(words).into_iter())))) }
}

fn sh(fixture: &Fixture, script: &str) -> String {
    let output = Command::new("sh").args(["-ec", script]).current_dir(fixture.path("")).output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn recipients(fixture: &Fixture, given: &[&str]) -> Result<Cipher> {
    let read: Result<Vec<_>> = given.iter().map(|one| Recipient::read(one, &fixture.path(""))).collect();
    Ok(Cipher::Recipients(read?.into_iter().flatten().collect()))
}

fn open(fixture: &Fixture, name: &str, identities: &[&str], passphrases: Passphrases) -> Result<Backup> {
    Backup::open(
        &fixture.path(name),
        &Keyring { identities: identities.iter().map(|name| fixture.path(name)).collect(), passphrases },
    )
}

async fn take(fixture: &mut Fixture, cipher: &Cipher) {
    let draft = BackupOutput::create(&fixture.path("b")).unwrap();
    take_into(fixture, draft, cipher).await.unwrap();
    assert!(!String::from_utf8_lossy(&fs::read(fixture.path("b")).unwrap()).contains("PRIVATE KEY"));
}

#[tokio::test(start_paused = true)]
async fn each_recipient_opens_a_backup_with_kpush_and_with_age_and_nobody_else_does() {
    let mut fixture = Fixture::new(1, 0).installed().await;
    fixture.world.etcd.padding = 200_000;
    fixture.world.api.objects.extend([object("before")]);
    let native = sh(
        &fixture,
        "age-keygen -o native; age-keygen -o stranger; age-keygen -y native
         ssh-keygen -q -t ed25519 -N '' -f ed; ssh-keygen -q -t rsa -b 2048 -N '' -f rsa; ssh-keygen -q -t ed25519 -N word -f locked",
    );
    let cipher = recipients(&fixture, &[&native, &sh(&fixture, "cat ed.pub"), "rsa.pub", "locked.pub"]).unwrap();
    take(&mut fixture, &cipher).await;
    for key in ["native", "ed", "rsa"] {
        assert!(open(&fixture, "b", &["stranger", key], typing(&[])).is_ok(), "{key}");
        assert!(sh(&fixture, &format!("age -d -i {key} -o clear b; tar -xOf clear keys.json")).contains("PRIVATE KEY"));
    }
    let refusal = |name: &str, keys: &[&str]| open(&fixture, name, keys, typing(&[])).err().unwrap().to_string();
    assert!(refusal("b", &[]).contains("--identity"));
    assert!(refusal("b", &["stranger"]).contains("not encrypted to any key"));
    assert!(refusal("b", &["locked"]).contains("needs a passphrase"));
    for key in [sh(&fixture, "tail -n 1 native"), sh(&fixture, "cat ed")] {
        assert!(refusal("b", &[&key]).contains("a private key was given in place of a file's name\n"));
    }
    assert!(refusal("b", &["ed.pub"]).contains("is no private key"));

    // The third cut is where one of age's chunks ends, so only the missing last chunk shows it.
    let good = fs::read(fixture.path("b")).unwrap();
    let last_chunk = fs::metadata(fixture.path("clear")).unwrap().len() as usize % 65536 + 16;
    for at in [
        good.windows(5).position(|bytes| bytes == b"\n--- ").unwrap() + 10,
        2000,
        good.len() - last_chunk,
        good.len() / 2,
        good.len() - 1,
    ] {
        let mut changed = good.clone();
        changed[at] ^= 1;
        fixture.write("cut", &good[..at]);
        fixture.write("changed", changed);
        for said in ["cut", "changed"].map(|name| refusal(name, &["native"])) {
            assert!(said.contains("this backup is damaged"), "at byte {at}: {said}");
        }
    }

    let backup = open(&fixture, "b", &["locked"], typing(&["slip", "word"])).unwrap();
    fixture.world.api.objects.remove(&object("before").0);
    fixture.run(&fixture::Command::Up(Box::new(restore::options(Arc::new(backup))))).await;
    assert!(fixture.world.api.objects.contains_key(&object("before").0));
}

#[tokio::test(start_paused = true)]
async fn a_passphrase_is_typed_twice_and_only_it_opens_the_backup() {
    assert!(typing(&["one", "two"]).choose().is_err() && typing(&["", ""]).choose().is_err());
    let mut fixture = Fixture::new(1, 0).installed().await;
    take(&mut fixture, &Cipher::Passphrase(typing(&["word", "word"]).choose().unwrap())).await;
    let given = |text: &str| Passphrases { given: Some(text.into()), prompter: None };
    assert!(open(&fixture, "b", &[], given("slip")).err().unwrap().message.contains("does not open"));
    assert!(open(&fixture, "b", &[], given("word")).unwrap().record == fixture.record());
}

#[test]
fn recipients_that_could_never_open_a_backup_are_refused() {
    let fixture = Fixture::new(1, 0);
    let native = sh(
        &fixture,
        "ssh-keygen -q -t ecdsa -N '' -f ecdsa; ssh-keygen -q -t ed25519 -N word -f ed; age-keygen -o native; age-keygen -y native",
    );
    let refusal = |given: &str| recipients(&fixture, &[given]).err().unwrap().to_string();
    assert!(refusal("ecdsa.pub").contains("age cannot open a backup with an ecdsa-sha2-nistp256 key"));
    assert!(!refusal("native").contains("AGE-SECRET-KEY"));

    let key = sh(&fixture, "cut -d ' ' -f 1,2 ed.pub").trim().to_owned();
    let check = |given: &[&str], files: &[&str]| {
        let files = Vec::from_iter(files.iter().map(|name| fixture.path(name)));
        recipients(&fixture, given)
            .unwrap()
            .check_openable(std::slice::from_ref(&key), &files)
            .map(|warnings| warnings.len())
    };
    assert!(check(&[&key], &["ed.pub", "ecdsa"]).unwrap_err().to_string().contains("only in an SSH agent"));
    assert_eq!(
        [check(&[&key], &["ed"]), check(&["ed.pub"], &[]), check(&[&key, &native], &[])].map(Result::unwrap),
        [0, 0, 1]
    );
}

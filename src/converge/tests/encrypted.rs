//! Encrypted backups, with keys from the real `age-keygen` and `ssh-keygen`, and opened by the real `age` too.

use std::fs;
use std::process::Command;
use std::sync::{Arc, Mutex};

use secrecy::SecretString;

use super::backups::take_into;
use super::restores::object;
use super::rig::{self, Rig};
use crate::converge::archive::Backup;
use crate::converge::cipher::{Cipher, Keyring, Passphrases, Recipient};
use crate::converge::draft::Draft;
use crate::converge::recovery;
use crate::error::Result;
use crate::ssh::Prompter;

/// An operator who types these, and then nothing.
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

fn sh(rig: &Rig, script: &str) -> String {
    let output = Command::new("sh").args(["-ec", script]).current_dir(rig.path("")).output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn recipients(rig: &Rig, given: &[&str]) -> Result<Cipher> {
    let read: Result<Vec<_>> = given.iter().map(|one| Recipient::read(one, &rig.path(""))).collect();
    Ok(Cipher::Recipients(read?.into_iter().flatten().collect()))
}

fn open(rig: &Rig, name: &str, identities: &[&str], passphrases: Passphrases) -> Result<Backup> {
    Backup::open(
        &rig.path(name),
        &Keyring { identities: identities.iter().map(|name| rig.path(name)).collect(), passphrases },
    )
}

async fn take(rig: &mut Rig, cipher: &Cipher) {
    let draft = Draft::create(&rig.path("b")).unwrap();
    take_into(rig, draft, cipher).await.unwrap();
    assert!(!String::from_utf8_lossy(&fs::read(rig.path("b")).unwrap()).contains("PRIVATE KEY"));
}

#[tokio::test(start_paused = true)]
async fn each_recipient_opens_a_backup_with_kpush_and_with_age_and_nobody_else_does() {
    let mut rig = Rig::new(1, 0).installed().await;
    rig.world.etcd.padding = 200_000;
    rig.world.api.objects.extend([object("before")]);
    let native = sh(
        &rig,
        "age-keygen -o native; age-keygen -o stranger; age-keygen -y native
         ssh-keygen -q -t ed25519 -N '' -f ed; ssh-keygen -q -t rsa -b 2048 -N '' -f rsa; ssh-keygen -q -t ed25519 -N word -f locked",
    );
    let cipher = recipients(&rig, &[&native, &sh(&rig, "cat ed.pub"), "rsa.pub", "locked.pub"]).unwrap();
    take(&mut rig, &cipher).await;
    for key in ["native", "ed", "rsa"] {
        assert!(open(&rig, "b", &["stranger", key], typing(&[])).is_ok(), "{key}");
        assert!(sh(&rig, &format!("age -d -i {key} -o clear b; tar -xOf clear keys.json")).contains("PRIVATE KEY"));
    }
    let refusal = |name: &str, keys: &[&str]| open(&rig, name, keys, typing(&[])).err().unwrap().to_string();
    assert!(refusal("b", &[]).contains("--identity"));
    assert!(refusal("b", &["stranger"]).contains("not encrypted to any key"));
    assert!(refusal("b", &["locked"]).contains("needs a passphrase"));
    for key in [sh(&rig, "tail -n 1 native"), sh(&rig, "cat ed")] {
        assert!(refusal("b", &[&key]).contains("a private key was given in place of a file's name\n"));
    }
    assert!(refusal("b", &["ed.pub"]).contains("is no private key"));

    // The third cut is where one of age's chunks ends, so only the missing last chunk shows it.
    let good = fs::read(rig.path("b")).unwrap();
    let last_chunk = fs::metadata(rig.path("clear")).unwrap().len() as usize % 65536 + 16;
    for at in [
        good.windows(5).position(|bytes| bytes == b"\n--- ").unwrap() + 10,
        2000,
        good.len() - last_chunk,
        good.len() / 2,
        good.len() - 1,
    ] {
        let mut changed = good.clone();
        changed[at] ^= 1;
        rig.write("cut", &good[..at]);
        rig.write("changed", changed);
        for said in ["cut", "changed"].map(|name| refusal(name, &["native"])) {
            assert!(said.contains("this backup is damaged"), "at byte {at}: {said}");
        }
    }

    let backup = open(&rig, "b", &["locked"], typing(&["slip", "word"])).unwrap();
    rig.world.api.objects.remove(&object("before").0);
    rig.run(&rig::Command::Up(Box::new(recovery::options(Arc::new(backup))))).await;
    assert!(rig.world.api.objects.contains_key(&object("before").0));
}

#[tokio::test(start_paused = true)]
async fn a_passphrase_is_typed_twice_and_only_it_opens_the_backup() {
    assert!(typing(&["one", "two"]).choose().is_err() && typing(&["", ""]).choose().is_err());
    let mut rig = Rig::new(1, 0).installed().await;
    take(&mut rig, &Cipher::Passphrase(typing(&["word", "word"]).choose().unwrap())).await;
    let given = |text: &str| Passphrases { given: Some(text.into()), prompter: None };
    assert!(open(&rig, "b", &[], given("slip")).err().unwrap().message.contains("does not open"));
    assert!(open(&rig, "b", &[], given("word")).unwrap().record == rig.record());
}

#[test]
fn recipients_that_could_never_open_a_backup_are_refused() {
    let rig = Rig::new(1, 0);
    let native = sh(
        &rig,
        "ssh-keygen -q -t ecdsa -N '' -f ecdsa; ssh-keygen -q -t ed25519 -N word -f ed; age-keygen -o native; age-keygen -y native",
    );
    let refusal = |given: &str| recipients(&rig, &[given]).err().unwrap().to_string();
    assert!(refusal("ecdsa.pub").contains("age cannot open a backup with an ecdsa-sha2-nistp256 key"));
    assert!(!refusal("native").contains("AGE-SECRET-KEY"));

    let key = sh(&rig, "cut -d ' ' -f 1,2 ed.pub").trim().to_owned();
    let check = |given: &[&str], files: &[&str]| {
        let files = Vec::from_iter(files.iter().map(|name| rig.path(name)));
        recipients(&rig, given)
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

//! Encryption keys that an operator added and static tokens: no run drops one, and a backup has them.

use insta::assert_snapshot;

use super::fixture::Command::Add;
use super::fixture::{Fixture, up};
use super::kept::from_master;
use super::restores::{back_up, replace_masters};
use crate::playbook::TOKENS_PATH;
use crate::state::backup_secrets;
use crate::state::encryption::{PATH, merge};

const SECRET: &str = "c2Vjb25kLWtleS1zZWNvbmQta2V5LXNlY29uZC1rZXk=";

/// The master's `encryption.yaml` with a second key in front, as at the start of a key rotation.
fn with_second_key(fixture: &mut Fixture, master: &str) -> String {
    let key = format!("\"keys\": [{{ \"name\": \"key2\", \"secret\": \"{SECRET}\" }},");
    fixture.world.host(master).files[PATH].text.replacen("\"keys\": [", &key, 1)
}

fn in_use(fixture: &mut Fixture, master: &str, path: &str) -> String {
    fixture.world.host(master).process("kube-apiserver.service").unwrap().inputs[path].clone()
}

#[tokio::test(start_paused = true)]
async fn a_key_that_only_some_masters_have_is_refused_until_all_have_it() {
    let mut fixture = Fixture::new(3, 0).installed().await;
    let (own, edited) = (in_use(&mut fixture, "m1", PATH), with_second_key(&mut fixture, "m2"));
    let cases = [edited.clone(), edited.replace('}', ""), own.replace("\"secrets\"", "\"secrets\", \"configmaps\"")];
    let mut said = Vec::new();
    for text in cases {
        fixture.world.host("m2").write(PATH, text);
        said.push(fixture.refusal(&up()).await);
    }
    assert_snapshot!(said.join("\n\n"));

    // A file without a key of its own is mended like any other.
    fixture.world.host("m2").write(PATH, "garbage");
    fixture.converge().await;
    assert_eq!(fixture.world.host("m2").files[PATH].text, own);

    ["m1", "m2", "m3"].into_iter().for_each(|master| fixture.world.host(master).write(PATH, &edited));
    fixture.converge().await;
    fixture.run(&Add(vec!["m4=198.51.100.14".into()])).await;
    assert!(["m1", "m2", "m3", "m4"].into_iter().all(|master| in_use(&mut fixture, master, PATH) == edited));
}

#[tokio::test(start_paused = true)]
async fn bare_masters_get_the_backups_keys_and_tokens_whichever_run_finishes_the_restore() {
    let fixture = Fixture::new(3, 1);
    fixture.write("token", "0123abcd");
    fixture.append("[tokens]\nci.file = \"token\"");
    let mut fixture = fixture.installed().await;
    let edited = with_second_key(&mut fixture, "m2");
    fixture.world.host("m2").write(PATH, edited);
    let restore = back_up(&mut fixture).await;
    std::fs::remove_file(fixture.path("token")).unwrap();
    replace_masters(&mut fixture, &[("m9", 19)]);

    let (prepared, bare) = (fixture.prepare(&restore).await.unwrap(), fixture.world.clone());
    fixture.execute(&prepared, usize::MAX).await.unwrap().unwrap();
    let log = fixture.world.log.clone();
    let plant = log.iter().position(|line| line.contains(" plant ")).unwrap();
    let founded = plant + log[plant..].iter().position(|line| line.contains(" record ")).unwrap();
    for killed in [false, true] {
        if killed {
            fixture.world = bare.clone();
            assert!(fixture.execute(&prepared, founded + 1).await.is_none());
            assert!(!fixture.world.host("m9").files.contains_key(PATH));
        }
        fixture.converge().await;
        let keys = in_use(&mut fixture, "m9", PATH);
        assert!(keys.contains(SECRET) && keys.contains("key1"));
        assert_eq!(in_use(&mut fixture, "m9", TOKENS_PATH), "0123abcd,ci,ci\n");
        assert!(!fixture.world.host("m9").files.contains_key(backup_secrets::PATH));
    }
}

#[tokio::test(start_paused = true)]
async fn a_restore_after_a_rotation_reads_with_both_keys_and_writes_with_the_new_one() {
    let mut fixture = Fixture::new(1, 0).installed().await;
    let (restore, own) = (back_up(&mut fixture).await, in_use(&mut fixture, "m1", PATH));
    let rotated = format!(
        "apiVersion: apiserver.config.k8s.io/v1\nkind: EncryptionConfiguration\nresources:\n\
         - resources: [secrets]\n  providers:\n  - aesgcm:\n      keys: [{{ name: key2, secret: {SECRET} }}]\n"
    );
    fixture.world.host("m1").write(PATH, &rotated);
    fixture.converge().await;
    fixture.run(&restore).await;
    fixture.assert_converged().await;
    let merged = in_use(&mut fixture, "m1", PATH);
    let places = ["aesgcm", "secretbox", "identity"].map(|provider| merged.find(provider).unwrap());
    assert!(places.is_sorted());
    assert_eq!(merge([merged.as_str(), &own, &rotated].into_iter()), Some(merged));

    fixture.world.host("m1").write(PATH, own);
    let undo = from_master(&mut fixture, "before-restore-1").await;
    fixture.run(&undo).await;
    assert!(in_use(&mut fixture, "m1", PATH).contains(SECRET));
}

//! Encryption keys that an operator added and static tokens: no run drops one, and a backup has them.

use insta::assert_snapshot;

use super::kept::from_master;
use super::restores::{back_up, replace_masters};
use super::rig::Command::Add;
use super::rig::{Rig, up};
use crate::playbook::TOKENS_PATH;
use crate::settle::carried;
use crate::settle::encryption::{PATH, merge};

const SECRET: &str = "c2Vjb25kLWtleS1zZWNvbmQta2V5LXNlY29uZC1rZXk=";

/// The master's file with a second key in front, as a rotation begins.
fn with_second_key(rig: &mut Rig, master: &str) -> String {
    let key = format!("\"keys\": [{{ \"name\": \"key2\", \"secret\": \"{SECRET}\" }},");
    rig.world.host(master).files[PATH].text.replacen("\"keys\": [", &key, 1)
}

fn in_use(rig: &mut Rig, master: &str, path: &str) -> String {
    rig.world.host(master).process("kube-apiserver.service").unwrap().inputs[path].clone()
}

#[tokio::test(start_paused = true)]
async fn a_key_that_only_some_masters_have_is_refused_until_all_have_it() {
    let mut rig = Rig::new(3, 0).installed().await;
    let (own, edited) = (in_use(&mut rig, "m1", PATH), with_second_key(&mut rig, "m2"));
    let cases = [edited.clone(), edited.replace('}', ""), own.replace("\"secrets\"", "\"secrets\", \"configmaps\"")];
    let mut said = Vec::new();
    for text in cases {
        rig.world.host("m2").write(PATH, text);
        said.push(rig.refusal(&up()).await);
    }
    assert_snapshot!(said.join("\n\n"));

    // A file without a key of its own is mended like any other.
    rig.world.host("m2").write(PATH, "garbage");
    rig.converge().await;
    assert_eq!(rig.world.host("m2").files[PATH].text, own);

    ["m1", "m2", "m3"].into_iter().for_each(|master| rig.world.host(master).write(PATH, &edited));
    rig.converge().await;
    rig.run(&Add(vec!["m4=198.51.100.14".into()])).await;
    assert!(["m1", "m2", "m3", "m4"].into_iter().all(|master| in_use(&mut rig, master, PATH) == edited));
}

#[tokio::test(start_paused = true)]
async fn bare_masters_get_the_backups_keys_and_tokens_whichever_run_finishes_the_restore() {
    let rig = Rig::new(3, 1);
    rig.write("token", "0123abcd");
    rig.append("[tokens]\nci.file = \"token\"");
    let mut rig = rig.installed().await;
    let edited = with_second_key(&mut rig, "m2");
    rig.world.host("m2").write(PATH, edited);
    let restore = back_up(&mut rig).await;
    std::fs::remove_file(rig.path("token")).unwrap();
    replace_masters(&mut rig, &[("m9", 19)]);

    let (prepared, bare) = (rig.prepare(&restore).await.unwrap(), rig.world.clone());
    rig.execute(&prepared, usize::MAX).await.unwrap().unwrap();
    let log = rig.world.log.clone();
    let plant = log.iter().position(|line| line.contains(" plant ")).unwrap();
    let founded = plant + log[plant..].iter().position(|line| line.contains(" record ")).unwrap();
    for killed in [false, true] {
        if killed {
            rig.world = bare.clone();
            assert!(rig.execute(&prepared, founded + 1).await.is_none());
            assert!(!rig.world.host("m9").files.contains_key(PATH));
        }
        rig.converge().await;
        let keys = in_use(&mut rig, "m9", PATH);
        assert!(keys.contains(SECRET) && keys.contains("key1"));
        assert_eq!(in_use(&mut rig, "m9", TOKENS_PATH), "0123abcd,ci,ci\n");
        assert!(!rig.world.host("m9").files.contains_key(carried::PATH));
    }
}

#[tokio::test(start_paused = true)]
async fn a_restore_after_a_rotation_reads_with_both_keys_and_writes_with_the_new_one() {
    let mut rig = Rig::new(1, 0).installed().await;
    let (restore, own) = (back_up(&mut rig).await, in_use(&mut rig, "m1", PATH));
    let rotated = format!(
        "apiVersion: apiserver.config.k8s.io/v1\nkind: EncryptionConfiguration\nresources:\n\
         - resources: [secrets]\n  providers:\n  - aesgcm:\n      keys: [{{ name: key2, secret: {SECRET} }}]\n"
    );
    rig.world.host("m1").write(PATH, &rotated);
    rig.converge().await;
    rig.run(&restore).await;
    rig.assert_converged().await;
    let merged = in_use(&mut rig, "m1", PATH);
    let places = ["aesgcm", "secretbox", "identity"].map(|provider| merged.find(provider).unwrap());
    assert!(places.is_sorted());
    assert_eq!(merge([merged.as_str(), &own, &rotated].into_iter()), Some(merged));

    rig.world.host("m1").write(PATH, own);
    let undo = from_master(&mut rig, "before-restore-1").await;
    rig.run(&undo).await;
    assert!(in_use(&mut rig, "m1", PATH).contains(SECRET));
}

//! How often a large artifact leaves the laptop.

use std::collections::BTreeSet;

use super::rig::{Command, Rig, up, up_within};
use crate::execute::simulated::Machine;

const SIZE: usize = 1 << 20;

/// Of all that its hosts need, only runc is large.
fn rig(workers: usize) -> Rig {
    let rig = Rig::new(1, workers);
    rig.publish("runc", "1.5.1", &"x".repeat(SIZE));
    rig
}

async fn uploads(rig: &mut Rig, command: &Command) -> u64 {
    rig.world.uploaded = 0;
    rig.run(command).await;
    assert!(rig.world.machines.values().all(|machine| machine.share.is_none()), "a socket is still open");
    rig.world.uploaded / SIZE as u64
}

#[tokio::test(start_paused = true)]
async fn a_public_artifact_is_uploaded_once_and_a_newcomer_needs_no_upload() {
    let mut rig = rig(7);
    assert_eq!(uploads(&mut rig, &up()).await, 1);
    assert_eq!(uploads(&mut rig, &Command::Add(vec!["w8=198.51.100.28".into()])).await, 0);
    rig.assert_converged().await;
}

#[tokio::test(start_paused = true)]
async fn what_is_not_public_goes_to_each_host_by_ssh() {
    let mut rig = rig(2);
    rig.replace("runc = { ", "runc = { public = false, ");
    assert_eq!(uploads(&mut rig, &up()).await, 3);
}

#[tokio::test(start_paused = true)]
async fn a_users_artifact_and_images_are_private_until_the_inventory_says() {
    for (public, expected) in [("", 6), ("public = true", 2)] {
        let mut rig = Rig::new(1, 2);
        rig.write("tool", format!("#!/bin/false\n{}", "t".repeat(SIZE)));
        rig.write("images.tar", "i".repeat(SIZE));
        rig.write("playbooks/tool.toml", "artifacts = [{ artifact = 'tool', path = '/opt/tool' }]");
        rig.append(&format!("[artifacts.tool]\npath = 'tool'\n{public}\n[images]\npreload = ['images.tar']\n{public}"));
        assert_eq!(uploads(&mut rig, &up()).await, expected);
    }
}

#[test]
fn a_source_that_may_have_taken_a_login_is_private() {
    let is_public = |source: &str| {
        let rig = Rig::new(1, 0);
        rig.replace("path = \"dist/runc-{version}-{arch}\"", source);
        crate::playbook::is_public(&rig.project().inventory, "runc")
    };
    assert!(is_public("url = 'https://files.example/runc'") && is_public("image = 'r.example/runc', public = true"));
    for source in [
        "url = 'https://files.example/runc', user = 'me', password.env = 'PW'",
        "url = 'https://files.example/runc?key=1'",
        "image = 'r.example/runc'",
    ] {
        assert!(!is_public(source), "{source}");
    }
}

#[tokio::test(start_paused = true)]
async fn hosts_that_cannot_fetch_or_be_reached_get_uploads() {
    let handicaps: [fn(&mut Machine); 2] =
        [|machine| machine.commands.retain(|name| name != "curl"), |machine| machine.dropped_ports.extend([11260])];
    for handicap in handicaps {
        // Whether it costs an upload depends on which host happens to get the first.
        let mut counts = BTreeSet::new();
        for name in ["m1", "w1", "w2", "w3"] {
            let mut rig = rig(3);
            handicap(rig.world.host(name));
            counts.insert(uploads(&mut rig, &up()).await);
        }
        assert_eq!(counts, [1, 2].into());

        let mut rig = rig(3);
        rig.world.machines.values_mut().for_each(handicap);
        assert_eq!(uploads(&mut rig, &up()).await, 4);
    }
}

#[tokio::test(start_paused = true)]
async fn a_host_outside_the_limit_is_not_asked() {
    let mut rig = rig(2);
    rig.run(&up_within("m1", "host,containerd")).await;
    assert_eq!(uploads(&mut rig, &up_within("web", "host,containerd")).await, 1);
}

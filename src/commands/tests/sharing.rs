//! How often a large artifact leaves the laptop.

use std::collections::BTreeSet;

use super::fixture::{Command, Fixture, up, up_within};
use crate::host::simulated::Machine;

const SIZE: usize = 1 << 20;

/// A fixture in which runc is the only large artifact.
fn fixture(workers: usize) -> Fixture {
    let fixture = Fixture::new(1, workers);
    fixture.publish("runc", "1.5.1", &"x".repeat(SIZE));
    fixture
}

async fn uploads(fixture: &mut Fixture, command: &Command) -> u64 {
    fixture.world.uploaded = 0;
    fixture.run(command).await;
    assert!(fixture.world.machines.values().all(|machine| machine.share.is_none()), "a socket is still open");
    fixture.world.uploaded / SIZE as u64
}

#[tokio::test(start_paused = true)]
async fn a_public_artifact_is_uploaded_once_and_a_newcomer_needs_no_upload() {
    let mut fixture = fixture(7);
    assert_eq!(uploads(&mut fixture, &up()).await, 1);
    assert_eq!(uploads(&mut fixture, &Command::Add(vec!["w8=198.51.100.28".into()])).await, 0);
    fixture.assert_converged().await;
}

#[tokio::test(start_paused = true)]
async fn what_is_not_public_goes_to_each_host_by_ssh() {
    let mut fixture = fixture(2);
    fixture.replace("runc = { ", "runc = { public = false, ");
    assert_eq!(uploads(&mut fixture, &up()).await, 3);
}

#[tokio::test(start_paused = true)]
async fn a_users_artifact_and_images_are_private_until_the_inventory_says() {
    for (public, expected) in [("", 6), ("public = true", 2)] {
        let mut fixture = Fixture::new(1, 2);
        fixture.write("tool", format!("#!/bin/false\n{}", "t".repeat(SIZE)));
        fixture.write("images.tar", "i".repeat(SIZE));
        fixture.write("playbooks/tool.toml", "artifacts = [{ artifact = 'tool', path = '/opt/tool' }]");
        fixture.append(&format!(
            "[artifacts.tool]\npath = 'tool'\n{public}\n[images]\npreload = ['images.tar']\n{public}"
        ));
        assert_eq!(uploads(&mut fixture, &up()).await, expected);
    }
}

#[test]
fn a_source_that_may_have_taken_a_login_is_private() {
    let is_public = |source: &str| {
        let fixture = Fixture::new(1, 0);
        fixture.replace("path = \"dist/runc-{version}-{arch}\"", source);
        crate::components::versions::is_public(&fixture.project().inventory, "runc")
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
        // Whether a handicapped host costs a second upload depends on which host happens to get the first.
        let mut counts = BTreeSet::new();
        for name in ["m1", "w1", "w2", "w3"] {
            let mut fixture = fixture(3);
            handicap(fixture.world.host(name));
            counts.insert(uploads(&mut fixture, &up()).await);
        }
        assert_eq!(counts, [1, 2].into());

        let mut fixture = fixture(3);
        fixture.world.machines.values_mut().for_each(handicap);
        assert_eq!(uploads(&mut fixture, &up()).await, 4);
    }
}

#[tokio::test(start_paused = true)]
async fn a_host_outside_the_limit_is_not_asked() {
    let mut fixture = fixture(2);
    fixture.run(&up_within("m1", "host,containerd")).await;
    assert_eq!(uploads(&mut fixture, &up_within("web", "host,containerd")).await, 1);
}

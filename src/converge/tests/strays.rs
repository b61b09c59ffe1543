//! Commands that would leave part of a live cluster behind: `restore`, `reset` and `remove-node --dead`.

use insta::assert_snapshot;
use serde_json::json;

use super::restores::back_up;
use super::rig::{Command, Rig, up_with};
use crate::converge::Errand;
use crate::converge::membership::Silence;
use crate::observe::workloads::Volume;
use crate::plan::Flag;

#[tokio::test(start_paused = true)]
async fn a_restore_takes_no_worker_from_masters_that_still_serve() {
    let mut rig = Rig::new(1, 1).installed().await;
    let (restore, saved) = (back_up(&mut rig).await, rig.inventory());
    rig.run(&Command::Add(vec!["m2=198.51.100.12".into(), "m3=198.51.100.13".into()])).await;
    rig.write("kpush.toml", saved.replace("m1=198.51.100.11", "m9=198.51.100.19"));
    assert_snapshot!(rig.refusal(&restore).await);

    // The backup knows nothing of these two.
    rig.world.host("m1").on = false;
    assert!(rig.refusal(&restore).await.contains("still serving: m2, m3"));
    rig.world.host("m2").on = false;
    assert!(rig.refusal(&restore).await.contains("still serving: m3"), "it has no quorum, and could get one back");
    rig.world.host("m3").on = false;
    rig.run(&restore).await;
}

#[tokio::test(start_paused = true)]
async fn a_reset_from_a_copy_with_one_of_productions_addresses_is_refused() {
    let mut rig = Rig::new(3, 1).installed().await;
    let (reset, production) = (up_with(|options| options.errand = Errand::Reset), rig.inventory());
    let staging = |kept: &str| {
        production
            .replace("198.51.100.", "203.0.113.")
            .replace(&format!("203.0.113.{kept}"), &format!("198.51.100.{kept}"))
    };
    let mut said = Vec::new();
    for kept in ["11", "21"] {
        rig.write(
            "kpush.toml",
            staging(kept)
                .replace("\"m2=", "\"s2=")
                .replace("\"m3=", "\"s3=")
                .replace(if kept == "11" { "\"w1=" } else { "\"m1=" }, "\"s1="),
        );
        rig.world.machines.retain(|address, _| address.starts_with("198."));
        said.push(rig.refusal(&reset).await);
    }
    assert_snapshot!(said.join("\n\n"));

    // With the same names, and with no API to ask.
    rig.world.machines.retain(|address, _| address.starts_with("198."));
    ["m1", "m2", "m3"].into_iter().for_each(|master| rig.world.host(master).stop("kube-apiserver.service"));
    rig.write("kpush.toml", staging("11"));
    assert!(rig.refusal(&reset).await.contains("alive: m2, m3, w1"));
    rig.world.machines.retain(|address, _| address.starts_with("198."));
    rig.write("kpush.toml", staging("21"));
    assert!(rig.refusal(&reset).await.contains("still serving: m1, m2, m3"));
}

#[tokio::test(start_paused = true)]
async fn a_host_whose_node_is_ready_is_not_dead() {
    let mut rig = Rig::new(1, 2).installed().await;
    rig.world.host("w2").refusal = Some(crate::error::Error::unreachable("connection refused"));
    let remove = Command::Remove(vec!["w2".into()], Silence::Dead);
    assert_snapshot!(rig.refusal(&remove).await);
    rig.refusal(&remove.clone().with(Flag::Untrusted, "w1")).await;
    rig.run(&remove.with(Flag::Untrusted, "w2")).await;
    assert!(!rig.world.api.nodes.contains_key("w2"));
}

#[tokio::test(start_paused = true)]
async fn a_volume_that_only_the_leaving_node_can_use_needs_its_flag() {
    let mut rig = Rig::new(1, 2).installed().await;
    for (name, nodes) in [("local", json!(["w2"])), ("shared", json!(["w1", "w2"])), ("elsewhere", json!(["w1"]))] {
        let terms = vec![json!({ "matchFields": [{ "key": "metadata.name", "operator": "In", "values": nodes }] })];
        rig.world.workloads.volumes.push(Volume { name: name.into(), claim: "shop/db".into(), terms });
    }
    let remove = Command::Remove(vec!["w2".into()], Silence::Refuse);
    assert_snapshot!(rig.refusal(&remove).await);
    rig.run(&remove.with(Flag::DeleteData, "PersistentVolume/local")).await;
    assert!(!rig.world.api.nodes.contains_key("w2"));
}

#[tokio::test(start_paused = true)]
async fn a_readmission_that_could_not_lift_the_apis_refusal_is_refused() {
    let mut rig = Rig::new(1, 2).installed().await;
    let inventory = rig.inventory();
    rig.run(&Command::Remove(vec!["w2".into()], Silence::Refuse)).await;
    rig.write("kpush.toml", inventory);
    let readmit = |limit: &[&str]| {
        up_with(|options| {
            options.consent.readmitted.insert("w2".parse().unwrap());
            options.scope.limit.extend(limit.iter().map(|word| (*word).to_owned()));
        })
    };
    let refusal = rig.refusal(&readmit(&["w2"])).await;
    assert!(refusal.starts_with("error: the API refuses w2 until"), "{refusal}");
    rig.world.departing.clear();
    rig.run(&readmit(&["w2", "masters"])).await;
}

//! Commands that would leave part of a live cluster behind: `restore`, `reset` and `remove-node --dead`.

use insta::assert_snapshot;
use serde_json::json;

use super::fixture::{Command, Fixture, up_with};
use super::restores::back_up;
use crate::pipeline::Operation;
use crate::pipeline::membership::IfUnreachable;
use crate::plan::Flag;
use crate::probe::workloads::Volume;

#[tokio::test(start_paused = true)]
async fn a_restore_takes_no_worker_from_masters_that_still_serve() {
    let mut fixture = Fixture::new(1, 1).installed().await;
    let (restore, saved) = (back_up(&mut fixture).await, fixture.inventory());
    fixture.run(&Command::Add(vec!["m2=198.51.100.12".into(), "m3=198.51.100.13".into()])).await;
    fixture.write("kpush.toml", saved.replace("m1=198.51.100.11", "m9=198.51.100.19"));
    assert_snapshot!(fixture.refusal(&restore).await);

    // m2 and m3 still block the restore, although the backup does not know them.
    fixture.world.host("m1").on = false;
    assert!(fixture.refusal(&restore).await.contains("still serving: m2, m3"));
    fixture.world.host("m2").on = false;
    assert!(fixture.refusal(&restore).await.contains("still serving: m3"), "it has no quorum, and could get one back");
    fixture.world.host("m3").on = false;
    fixture.run(&restore).await;
}

#[tokio::test(start_paused = true)]
async fn a_reset_from_a_copy_with_one_of_productions_addresses_is_refused() {
    let mut fixture = Fixture::new(3, 1).installed().await;
    let (reset, production) = (up_with(|options| options.operation = Operation::Reset), fixture.inventory());
    let staging = |kept: &str| {
        production
            .replace("198.51.100.", "203.0.113.")
            .replace(&format!("203.0.113.{kept}"), &format!("198.51.100.{kept}"))
    };
    let mut said = Vec::new();
    for kept in ["11", "21"] {
        fixture.write(
            "kpush.toml",
            staging(kept)
                .replace("\"m2=", "\"s2=")
                .replace("\"m3=", "\"s3=")
                .replace(if kept == "11" { "\"w1=" } else { "\"m1=" }, "\"s1="),
        );
        fixture.world.machines.retain(|address, _| address.starts_with("198."));
        said.push(fixture.refusal(&reset).await);
    }
    assert_snapshot!(said.join("\n\n"));

    // The reset is still refused when the copy uses the same host names and no API server answers.
    fixture.world.machines.retain(|address, _| address.starts_with("198."));
    ["m1", "m2", "m3"].into_iter().for_each(|master| fixture.world.host(master).stop("kube-apiserver.service"));
    fixture.write("kpush.toml", staging("11"));
    assert!(fixture.refusal(&reset).await.contains("alive: m2, m3, w1"));
    fixture.world.machines.retain(|address, _| address.starts_with("198."));
    fixture.write("kpush.toml", staging("21"));
    assert!(fixture.refusal(&reset).await.contains("still serving: m1, m2, m3"));
}

#[tokio::test(start_paused = true)]
async fn unlisted_hosts_are_found_by_kubelets_on_the_inventorys_own_port() {
    let mut fixture = Fixture::new(3, 1);
    fixture.append("[components.kubelet.config]\nport = 10350");
    fixture.converge().await;
    assert_eq!(fixture.world.host("m2").kubelet_port(), 10350);
    ["m1", "m2", "m3"].into_iter().for_each(|master| fixture.world.host(master).stop("kube-apiserver.service"));
    let (reset, production) = (up_with(|options| options.operation = Operation::Reset), fixture.inventory());
    for (kept, expected) in [("11", "alive: m2, m3, w1"), ("21", "still serving: m1, m2, m3")] {
        let copy = production.replace("198.51.100.", "203.0.113.");
        fixture.write("kpush.toml", copy.replace(&format!("203.0.113.{kept}"), &format!("198.51.100.{kept}")));
        fixture.world.machines.retain(|address, _| address.starts_with("198."));
        assert!(fixture.refusal(&reset).await.contains(expected));
    }
}

#[tokio::test(start_paused = true)]
async fn a_host_whose_node_is_ready_is_not_dead() {
    let mut fixture = Fixture::new(1, 2).installed().await;
    fixture.world.host("w2").refusal = Some(crate::error::Error::unreachable("connection refused"));
    let remove = Command::Remove(vec!["w2".into()], IfUnreachable::Dead);
    assert_snapshot!(fixture.refusal(&remove).await);
    fixture.refusal(&remove.clone().with(Flag::Untrusted, "w1")).await;
    fixture.run(&remove.with(Flag::Untrusted, "w2")).await;
    assert!(!fixture.world.api.nodes.contains_key("w2"));
}

#[tokio::test(start_paused = true)]
async fn a_volume_that_only_the_leaving_node_can_use_needs_its_flag() {
    let mut fixture = Fixture::new(1, 2).installed().await;
    for (name, nodes) in [("local", json!(["w2"])), ("shared", json!(["w1", "w2"])), ("elsewhere", json!(["w1"]))] {
        let terms = vec![json!({ "matchFields": [{ "key": "metadata.name", "operator": "In", "values": nodes }] })];
        fixture.world.workloads.volumes.push(Volume { name: name.into(), claim: "shop/db".into(), terms });
    }
    let remove = Command::Remove(vec!["w2".into()], IfUnreachable::Refuse);
    assert_snapshot!(fixture.refusal(&remove).await);
    fixture.run(&remove.with(Flag::DeleteData, "PersistentVolume/local")).await;
    assert!(!fixture.world.api.nodes.contains_key("w2"));
}

#[tokio::test(start_paused = true)]
async fn a_readmission_that_could_not_lift_the_apis_refusal_is_refused() {
    let mut fixture = Fixture::new(1, 2).installed().await;
    let inventory = fixture.inventory();
    fixture.run(&Command::Remove(vec!["w2".into()], IfUnreachable::Refuse)).await;
    fixture.write("kpush.toml", inventory);
    let readmit = |limit: &[&str]| {
        up_with(|options| {
            options.overrides.readmitted.insert("w2".parse().unwrap());
            options.scope.limit.extend(limit.iter().map(|word| (*word).to_owned()));
        })
    };
    let refusal = fixture.refusal(&readmit(&["w2"])).await;
    assert!(refusal.starts_with("error: the API refuses w2 until"), "{refusal}");
    fixture.world.departing.clear();
    fixture.run(&readmit(&["w2", "masters"])).await;
}

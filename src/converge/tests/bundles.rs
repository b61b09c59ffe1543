//! Whole runs from a bundle, and under --locked.

use std::collections::BTreeSet;
use std::fs;

use serde_json::json;

use super::rig::Rig;
use crate::artifact::{Locking, Sourcing};
use crate::converge::bundle::bundle;
use crate::converge::{self, Options, Project, offline, supply};
use crate::error::Result;
use crate::event::Events;
use crate::execute::simulated::Simulated;
use crate::names::Arch;
use crate::plan::Scope;
use crate::playbook::release::DEFAULT_CHECK;

/// A stand-in archive that names every image, so that nothing is pulled.
async fn bundled(rig: Rig) -> Rig {
    let project = rig.project();
    let documents = offline::documents(&project, &Events::discard()).await.unwrap();
    let (compiled, record) = offline::compiled(&project, &Scope::default(), &documents, rig.today).unwrap();
    let images = supply::image_needs(&project, Some(&record), &compiled.manifests, []).images;
    assert!(images.contains(&record.images.pause) && images.contains(&record.images.coredns), "{images:?}");
    assert!(!images.contains(&record.images.virtlet), "{images:?}");

    let (mut archive, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_ustar());
    let list = json!([{ "RepoTags": images }]).to_string();
    header.set_size(list.len() as u64);
    archive.append_data(&mut header, "manifest.json", list.as_bytes()).unwrap();
    rig.write("dist/images.tar", archive.into_inner().unwrap());
    rig.append("[images]\npreload = [\"dist/images.tar\"]");
    let arches = BTreeSet::from([Arch::Amd64]);
    bundle(&rig.project(), &arches, &rig.path("a.bundle"), rig.today, &Events::discard()).await.unwrap();
    fs::remove_dir_all(rig.path("dist")).unwrap();
    rig
}

fn from_bundle(rig: &Rig) -> Project {
    let mut project = rig.project();
    project.sourcing = Sourcing { bundle: Some(rig.path("a.bundle")), locking: Locking::Refuse };
    project
}

/// Whether there was anything to do.
async fn up(rig: &mut Rig, project: Project) -> Result<bool> {
    let fleet = Simulated::connect(&mut rig.world, &project.inventory);
    let prepared = converge::prepare(&project, &fleet, &Options::default(), rig.today, &Events::discard()).await?;
    let changes = !prepared.plan.is_empty();
    rig.execute(&(project, prepared), usize::MAX).await.unwrap().map(|()| changes)
}

#[tokio::test(start_paused = true)]
async fn a_cluster_comes_up_with_its_sources_gone() {
    let mut rig = bundled(Rig::new(1, 1)).await;
    for changes in [true, false] {
        let project = from_bundle(&rig);
        assert_eq!(up(&mut rig, project).await, Ok(changes));
    }
    assert_eq!(rig.did("load").len(), 2);

    // What has been loaded stays loaded, so a run that does not know of it has nothing to do.
    rig.replace("preload = [\"dist/images.tar\"]", "");
    assert!(rig.plan(&super::rig::up()).await.is_empty());
}

#[tokio::test(start_paused = true)]
async fn what_a_bundle_lacks_stops_the_run_before_any_change() {
    let mut rig = bundled(Rig::new(1, 1)).await;
    let (inventory, lock) = (rig.inventory(), fs::read(rig.path("kpush.lock")).unwrap());
    for (old, new, locking, expected) in [
        (
            "[images]",
            "[images]\ncoredns = \"registry.example/dns:2\"",
            Locking::Update,
            "the image registry.example/dns:2",
        ),
        (
            "[images]",
            "[images]\npause = \"registry.example/pause:4\"",
            Locking::Update,
            "the image registry.example/pause:4",
        ),
        ("3.5.32", "3.5.33", Locking::Update, "it has: 3.5.32 (amd64)"),
        ("3.5.32", "3.5.33", Locking::Refuse, "--locked forbids"),
    ] {
        rig.write("kpush.toml", inventory.replace(old, new));
        let mut project = from_bundle(&rig);
        project.sourcing.locking = locking;
        let error = up(&mut rig, project).await.unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }

    // An edited project, as `upgrade` and `add-node` make, is bound as the first one is.
    rig.write("kpush.toml", inventory);
    let upgraded = from_bundle(&rig).with_version("etcd", &"3.5.33".parse().unwrap(), None).unwrap();
    assert!(up(&mut rig, upgraded).await.unwrap_err().message.contains("--locked forbids"));
    assert_eq!(rig.world.log, [""; 0]);
    assert_eq!(fs::read(rig.path("kpush.lock")).unwrap(), lock);
}

#[tokio::test(start_paused = true)]
async fn a_fetched_manifest_is_packed_and_images_are_found_in_any_kind() {
    const JOB: &str = "{ apiVersion: batch/v1, kind: CronJob, metadata: { name: tidy }, \
        spec: { jobTemplate: { spec: { template: { spec: { initContainers: [{ image: 'registry.example/tidy:1' }] } } } } } }";
    let rig = Rig::new(1, 1);
    rig.replace("engine = \"routes\"", "engine = \"calico\"");
    rig.write("dist/calico-3.32.1-amd64/calico.yaml", include_str!("calico-fixture.yaml"));
    rig.write("tidy.yaml", JOB);
    rig.append("[addons]\ntidy.path = \"tidy.yaml\"");
    let mut rig = bundled(rig).await;
    let packed = String::from_utf8(fs::read(rig.path("a.bundle")).unwrap()).unwrap();
    for image in ["quay.io/calico/cni:v0", "quay.io/calico/node:v0", "registry.example/tidy:1", DEFAULT_CHECK] {
        assert!(packed.contains(&format!("  \"{image}\"")), "{image} is not in the index");
    }

    rig.write("tidy.yaml", JOB.replace("tidy:1", "tidy:2"));
    let project = from_bundle(&rig);
    assert!(up(&mut rig, project).await.unwrap_err().message.contains("the image registry.example/tidy:2"));
    rig.write("tidy.yaml", JOB);
    let project = from_bundle(&rig);
    assert_eq!(up(&mut rig, project).await, Ok(true));
    assert!(rig.world.api.objects.keys().any(|object| object.name == "calico-node"));
}

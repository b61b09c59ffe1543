//! Whole runs from a bundle, and under --locked.

use std::collections::BTreeSet;
use std::fs;

use serde_json::json;

use super::fixture::Fixture;
use crate::artifact::{Locking, Sourcing};
use crate::commands::bundle::bundle;
use crate::commands::{certs, render};
use crate::components::defaults::DEFAULT_CHECK;
use crate::error::Result;
use crate::event::Events;
use crate::host::simulated::Simulated;
use crate::names::Arch;
use crate::pipeline::{self, Options, artifacts};
use crate::plan::Scope;
use crate::project::Project;

/// Makes a bundle for the fixture, with a stand-in archive that names every image so that nothing is pulled.
async fn bundled(fixture: Fixture) -> Fixture {
    let project = fixture.project();
    let documents = render::documents(&project, &Events::discard()).await.unwrap();
    let (rendered, record) = render::rendered(&project, &Scope::default(), &documents, fixture.today).unwrap();
    let images = artifacts::image_needs(
        &project.inventory,
        Some(&record),
        rendered.manifests.iter().flat_map(|it| &it.objects),
        [],
    )
    .images;
    assert!(images.contains(&record.images.pause) && images.contains(&record.images.coredns), "{images:?}");
    assert!(!images.contains(&record.images.virtlet), "{images:?}");

    let (mut archive, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_ustar());
    let list = json!([{ "RepoTags": images }]).to_string();
    header.set_size(list.len() as u64);
    archive.append_data(&mut header, "manifest.json", list.as_bytes()).unwrap();
    fixture.write("dist/images.tar", archive.into_inner().unwrap());
    fixture.append("[images]\npreload = [\"dist/images.tar\"]");
    let arches = BTreeSet::from([Arch::Amd64]);
    bundle(&fixture.project(), &arches, &fixture.path("a.bundle"), fixture.today, &Events::discard()).await.unwrap();
    fs::remove_dir_all(fixture.path("dist")).unwrap();
    fixture
}

fn from_bundle(fixture: &Fixture) -> Project {
    let mut project = fixture.project();
    project.sourcing = Sourcing { bundle: Some(fixture.path("a.bundle")), locking: Locking::Refuse };
    project
}

/// Runs `up` on `project`, and returns whether there was anything to do.
async fn up(fixture: &mut Fixture, project: Project) -> Result<bool> {
    let fleet = Simulated::connect(&mut fixture.world, &project.inventory);
    let prepared = pipeline::prepare(&project, &fleet, &Options::default(), fixture.today, &Events::discard()).await?;
    let changes = !prepared.plan.is_empty();
    drop(fleet);
    fixture.execute(&(project, prepared), usize::MAX).await.unwrap().map(|()| changes)
}

#[tokio::test(start_paused = true)]
async fn a_cluster_comes_up_with_its_sources_gone() {
    let fixture = Fixture::new(1, 1);
    fixture.set("network", "cni_plugins = [\"macvlan\"]");
    let mut fixture = bundled(fixture).await;
    for changes in [true, false] {
        let project = from_bundle(&fixture);
        assert_eq!(up(&mut fixture, project).await, Ok(changes));
    }
    assert_eq!(fixture.did("load").len(), 2);
    assert!(fixture.world.host("w1").files.contains_key("/opt/cni/bin/macvlan"));

    // Loaded images stay loaded, so dropping the archive from the inventory leaves nothing to do.
    fixture.replace("preload = [\"dist/images.tar\"]", "");
    assert!(fixture.plan(&super::fixture::up()).await.is_empty());
}

#[tokio::test(start_paused = true)]
async fn what_a_bundle_lacks_stops_the_run_before_any_change() {
    let mut fixture = bundled(Fixture::new(1, 1)).await;
    let (inventory, lock) = (fixture.inventory(), fs::read(fixture.path("kpush.lock")).unwrap());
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
        fixture.write("kpush.toml", inventory.replace(old, new));
        let mut project = from_bundle(&fixture);
        project.sourcing.locking = locking;
        let error = up(&mut fixture, project).await.unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }

    // An edited project, as `upgrade` and `add-node` make, still obeys --bundle and --locked.
    fixture.write("kpush.toml", inventory);
    let upgraded =
        from_bundle(&fixture).with_version("etcd", &"3.5.33".parse().unwrap(), None, &Default::default()).unwrap();
    assert!(up(&mut fixture, upgraded).await.unwrap_err().message.contains("--locked forbids"));
    assert_eq!(fixture.world.log, [""; 0]);
    assert_eq!(fs::read(fixture.path("kpush.lock")).unwrap(), lock);
}

#[tokio::test(start_paused = true)]
async fn a_fetched_manifest_is_packed_and_images_are_found_in_any_kind() {
    const JOB: &str = "{ apiVersion: batch/v1, kind: CronJob, metadata: { name: tidy }, \
        spec: { jobTemplate: { spec: { template: { spec: { initContainers: [{ image: 'registry.example/tidy:1' }] } } } } } }";
    let fixture = Fixture::new(1, 1);
    fixture.replace("engine = \"routes\"", "engine = \"calico\"");
    fixture.write("dist/calico-3.32.1-amd64/calico.yaml", include_str!("calico-fixture.yaml"));
    fixture.write("tidy.yaml", JOB);
    fixture.append("[addons]\ntidy.path = \"tidy.yaml\"");
    let mut fixture = bundled(fixture).await;
    let packed = String::from_utf8(fs::read(fixture.path("a.bundle")).unwrap()).unwrap();
    for image in ["quay.io/calico/cni:v0", "quay.io/calico/node:v0", "registry.example/tidy:1", DEFAULT_CHECK] {
        assert!(packed.contains(&format!("  \"{image}\"")), "{image} is not in the index");
    }

    fixture.write("tidy.yaml", JOB.replace("tidy:1", "tidy:2"));
    let project = from_bundle(&fixture);
    assert!(up(&mut fixture, project).await.unwrap_err().message.contains("the image registry.example/tidy:2"));
    fixture.write("tidy.yaml", JOB);
    let project = from_bundle(&fixture);
    assert_eq!(up(&mut fixture, project).await, Ok(true));
    assert!(fixture.world.api.objects.keys().any(|object| object.name == "calico-node"));
}

#[tokio::test(start_paused = true)]
async fn a_stale_or_missing_bundle_does_not_hold_up_a_renewal() {
    let mut fixture = bundled(Fixture::new(1, 0)).await;
    let project = from_bundle(&fixture);
    up(&mut fixture, project).await.unwrap();
    fixture.replace("[images]", "[images]\npause = \"registry.example/pause:4\"");
    for is_missing in [false, true] {
        if is_missing {
            fs::remove_file(fixture.path("a.bundle")).unwrap();
        }
        fixture.world.log.clear();
        fixture.today += time::Duration::DAY;
        let project = from_bundle(&fixture);
        let (fleet, options) =
            (Simulated::connect(&mut fixture.world, &project.inventory), certs::renewal(&project.library));
        let prepared = pipeline::prepare(&project, &fleet, &options, fixture.today, &Events::discard()).await.unwrap();
        drop(fleet);
        fixture.execute(&(project, prepared), usize::MAX).await.unwrap().unwrap();
        assert!(fixture.did("write").contains(&"m1: write /etc/kubernetes/pki/apiserver.crt"));
    }
}

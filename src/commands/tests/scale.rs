//! Plans for many hosts, from recorded probes. `make bench` times the two ignored tests, each in a process of its own.

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::{env, fs};

use time::OffsetDateTime;

use super::fixture::Fixture;
use super::recorded::Recorded;
use crate::commands::render;
use crate::event::Events;
use crate::pipeline::{self, Options};
use crate::plan::Plan;
use crate::project::Project;
use crate::ui::{self, Detail};

/// Each benchmark case: its name, its inventory file and its folder of recorded probes.
const CASES: [(&str, &str, &str); 3] = [
    ("install", "kpush.toml", "bare"),
    ("converged", "kpush.toml", "installed"),
    ("rollout", "changed.toml", "installed"),
];

async fn plan(project: &Project, fleet: &Recorded<'_>) -> Plan {
    let now = OffsetDateTime::from_unix_timestamp(1_800_000_000).unwrap();
    let prepared = pipeline::prepare(project, fleet, &Options::default(), now, &Events::discard()).await;
    prepared.unwrap_or_else(|error| panic!("{error}")).plan
}

/// Records the probes of three masters and one pool, on flannel. The programs are not copied out of the fixture: a
/// replay knows them by their pins.
async fn record_into(folder: &Path, hosts: u32) {
    let fixture = Fixture::new(3, 1);
    let first = Ipv4Addr::new(198, 18, 0, 10).to_bits();
    let workers = (4..=hosts).map(|number| format!("\"worker-{number:04}={}\",\n", Ipv4Addr::from(first + number)));
    fixture.replace("\"w1=198.51.100.21\",\n", &String::from_iter(workers));
    fixture.replace("engine = \"routes\"", "engine = \"flannel\"\npods = \"100.64.0.0/10\"");
    fixture.set("pools.web", "max_unavailable = 10");
    let inventory = fixture.inventory().replace("\"dist/", &format!("\"{}/", fixture.path("dist").display()));
    fs::write(folder.join("changed.toml"), format!("{inventory}[components.kubelet.config]\nmaxPods = 99\n")).unwrap();
    fs::write(folder.join("kpush.toml"), inventory).unwrap();

    let project = Project::load(&folder.join("kpush.toml"), Default::default()).unwrap();
    let after = |name: &str, done| Recorded { folder: folder.join(name), making: Some((&project.inventory, done)) };
    let nothing = Plan::default();
    let install = plan(&project, &after("bare", &nothing)).await;
    plan(&project, &after("installed", &install)).await;
}

/// The plan as `kpush plan` prints it.
async fn replay_from(folder: &Path, case: &str) -> String {
    let (_, inventory, probes) = CASES.into_iter().find(|(name, ..)| *name == case).unwrap();
    let project = Project::load(&folder.join(inventory), Default::default()).unwrap();
    let plan = plan(&project, &Recorded { folder: folder.join(probes), making: None }).await;
    let text = ui::plan::text(&plan, Detail::Normal);
    let restarts = text.matches("restart  kubelet.service").count();
    assert_eq!((plan.is_empty(), plan.disrupts()), (case == "converged", case == "rollout"), "{text}");
    assert_eq!(restarts, if case == "rollout" { project.inventory.hosts.len() } else { 0 });
    text
}

#[tokio::test]
async fn a_large_clusters_list_of_hosts_is_printed_once() {
    let folder = tempfile::tempdir().unwrap();
    record_into(folder.path(), 100).await;
    let install = replay_from(folder.path(), "install").await;
    assert_eq!(install.matches("+198.18.0.110 worker-0100\n").count(), 1);
    let lines = Vec::from_iter(install.lines());
    let refers = |pair: &&[&str]| pair[0].contains("/etc/hosts") && pair[1].ends_with("the same change as on m1");
    assert_eq!(lines.windows(2).filter(refers).count(), 99);
    replay_from(folder.path(), "converged").await;
    replay_from(folder.path(), "rollout").await;
}

#[test]
fn a_hosts_routes_cost_a_template_no_work_for_each_peer() {
    let fixture = Fixture::new(1, 100);
    // A template's work is limited, and a loop over the peers would use that up long before the last of these rounds.
    let rounds =
        "{% for _ in range(5000 if host.name == 'm1' else 0) %}{% set _ %}{% include 'routes.j2' %}{% endset %}";
    fixture.write("templates/routes.conflist.j2", format!("{rounds}{{% endfor %}}{{}}\n"));
    let files = render::files(&fixture.project(), &Default::default(), &Default::default(), fixture.today).unwrap();
    let routes = str::from_utf8(&files["w1/etc/kubernetes/routes"]).unwrap();
    assert!(routes.starts_with("10.244.0.0/24 198.51.100.11 m1\n") && !routes.contains(" w1\n"), "{routes}");
    assert_eq!(routes.lines().count(), 100);
}

fn folder() -> PathBuf {
    env::var_os("KPUSH_BENCH_FOLDER").unwrap().into()
}

#[tokio::test]
#[ignore = "part of `make bench`"]
async fn record() {
    record_into(&folder(), env::var("KPUSH_BENCH_HOSTS").unwrap().parse().unwrap()).await;
}

#[tokio::test]
#[ignore = "part of `make bench`"]
async fn replay() {
    replay_from(&folder(), &env::var("KPUSH_BENCH_CASE").unwrap()).await;
}

//! Machines that kpush makes, on the lab's provider. The lab starts with no hosts.

use super::writer::Writer;
use crate::harness::kubectl::{is_ready, text};
use crate::harness::site::Site;
use crate::harness::wait;

const PREFIX: &str = "lab-ab12-";

fn declare(site: &Site, masters: usize, workers: usize, image: &str) {
    let (inventory, provider) = (&site.inventory, concat!(env!("CARGO_MANIFEST_DIR"), "/tests/lab/provider"));
    let command = format!("provider = 'command', command = ['{provider}', '{}']", site.lab.folder.display());
    inventory.unset("masters.hosts");
    inventory.unset("masters.schedulable");
    inventory.set("cluster.id", r#""ab12""#);
    inventory.set("masters.machines", &format!("{{ {command}, count = {masters} }}"));
    inventory.set("pools.web.machines", &format!("{{ {command}, count = {workers}, image = '{image}' }}"));
}

/// The names of the lab's hosts, without `PREFIX`.
fn machines(site: &Site) -> String {
    let hosts = std::fs::read_dir(site.lab.folder.join("hosts")).expect("the lab's hosts").flatten();
    let mut names = Vec::from_iter(hosts.map(|host| host.file_name().to_string_lossy().replace(PREFIX, "")));
    names.sort();
    names.join(" ")
}

/// Asserts that just these machines exist, that just they are Ready nodes, and that there is nothing left to do.
#[track_caller]
fn assert_is(site: &Site, names: &str) {
    assert_eq!(machines(site), names);
    site.save_kubeconfig();
    wait::until_equal("the machines are the nodes", names, || {
        let name = |node| format!("{}{}", text(node, "/metadata/name"), if is_ready(node) { "" } else { "!" });
        Ok(Vec::from_iter(site.kubectl().list("nodes")?.iter().map(name)).join(" ").replace(PREFIX, ""))
    });
    site.kubectl().await_pods("-n kube-system");
    site.assert_converged("");
}

/// Starts kpush, and kills it once it has said this.
fn kill_at(site: &Site, arguments: &str, words: &str) {
    let mut run = site.kpush_in_background(arguments);
    wait::until(&format!("kpush {arguments} says {words:?}"), || {
        run.assert_running();
        let said = run.errors().replace(PREFIX, "");
        if said.contains(words) { Ok(()) } else { Err(said) }
    });
    run.kill();
}

pub fn a_cluster_is_made_scaled_and_destroyed(site: &Site) {
    declare(site, 1, 1, "old");
    site.lab.call("add", &[&format!("{PREFIX}web-9")]);
    let digest = site.kpush("plan --json").exits(0).json()["digest"].as_str().expect("a digest").to_owned();
    kill_at(site, &format!("up --expect {digest}"), "gate the start of");
    let result = site.kpush(&format!("up --json --expect {digest}")).exits(0).json();
    assert_eq!(result["digest"], digest);
    site.kpush("check").exits(0);

    site.kpush("scale web 0 --yes").exits(0);
    assert_eq!(machines(site), "masters-1 web-9");
    site.kpush("destroy --yes").exits(1).says(&["give it with --name"]);
    site.kpush("destroy --name lab").exits(0);
    assert_eq!(machines(site), "web-9");
}

pub fn five_kills_leave_just_the_machines_asked_for(site: &Site) {
    declare(site, 3, 1, "old");
    kill_at(site, "up", "create the machine masters-2 ...");
    site.kpush("up").exits(0);
    assert_is(site, "masters-1 masters-2 masters-3 web-1");
    site.kpush("check").exits(0);

    kill_at(site, "scale web 3", "gate the start of");
    site.kpush("scale web 3").exits(0);
    assert_is(site, "masters-1 masters-2 masters-3 web-1 web-2 web-3");
    kill_at(site, "scale web 2 --yes", "delete Node web-3");
    site.kpush("scale web 2 --yes").exits(0);
    assert_is(site, "masters-1 masters-2 masters-3 web-1 web-2");

    let master = site.lab.machine(&format!("{PREFIX}masters-3"));
    let writer = Writer::start_with(site, &master, &master);
    declare(site, 3, 2, "new");
    kill_at(site, "replace web --yes", "drain web-1");
    site.kpush("replace web --yes").exits(0);
    assert_is(site, "masters-1 masters-2 masters-3 web-4 web-5");
    writer.await_next();
    kill_at(site, &format!("replace {PREFIX}masters-1 --yes"), "expel etcd member masters-1");
    site.kpush(&format!("replace {PREFIX}masters-1 --yes")).exits(0);
    assert_is(site, "masters-2 masters-3 masters-4 web-4 web-5");
    let masters = [2, 3, 4].map(|index| site.lab.machine(&format!("{PREFIX}masters-{index}")));
    writer.finish_and_check_on(site, masters.iter(), &Default::default());
    site.kpush("check").exits(0);

    site.kpush("destroy --name lab").exits(0);
    assert_eq!(machines(site), "");
}

pub fn watch_replaces_a_worker_that_dies(site: &Site) {
    declare(site, 1, 2, "old");
    site.kpush("up").exits(0);
    assert_is(site, "masters-1 web-1 web-2");
    let watch = site.kpush_in_background("watch --interval 1s --replace web --replace-after 10s");
    site.lab.call("off", &[&format!("{PREFIX}web-1")]);
    wait::until("watch has replaced the worker", || {
        let is_done = machines(site) == "masters-1 web-2 web-3" && watch.output().contains("Done: ");
        if is_done { Ok(()) } else { Err(watch.errors()) }
    });
    wait::until("the cluster is at rest", || site.kpush("plan --exit-code").result());
    drop(watch);
    assert_is(site, "masters-1 web-2 web-3");
}

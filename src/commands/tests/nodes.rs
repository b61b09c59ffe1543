//! What a node gets beside Kubernetes itself: room for the system, crictl, and its runtime handlers' programs.

use super::fixture::{Fixture, up};
use crate::probe::RECORD_PATH;

fn reserves(fixture: &mut Fixture, host: &str) -> bool {
    fixture.world.host(host).files["/etc/kubernetes/kubelet.yaml"].text.contains("kubeReserved")
}

#[tokio::test(start_paused = true)]
async fn room_is_reserved_on_a_new_clusters_hosts_that_have_some_to_spare() {
    let mut fixture = Fixture::new(1, 3);
    fixture.world.host("w2").facts.memory = Some(1024);
    let own = "{ name = 'w3', address = '198.51.100.23', components.kubelet.config.systemReserved.cpu = '1' }";
    fixture.replace("\"w3=198.51.100.23\"", own);
    fixture.converge().await;
    assert_eq!(["m1", "w1", "w2", "w3"].map(|host| reserves(&mut fixture, host)), [true, true, false, false]);

    // A record from an earlier kpush has no `reserves` key.
    let record = &mut fixture.world.host("m1").files.get_mut(RECORD_PATH).unwrap().text;
    *record = record.replace("\"reserves\": true,", "");
    fixture.converge().await;
    assert!(!reserves(&mut fixture, "w1"));
}

fn crictl_comes_from(fixture: &Fixture) -> Vec<String> {
    let playbooks = fixture.project().playbooks.values().next().unwrap().clone();
    let installing = playbooks.into_iter().filter(|it| it.artifacts.iter().any(|program| program.file() == "crictl"));
    installing.map(|playbook| playbook.name.clone()).collect()
}

#[tokio::test(start_paused = true)]
async fn crictl_costs_no_folder_a_download_that_it_did_not_have() {
    let mut fixture = Fixture::new(1, 0);
    fixture.replace("crictl = \"host\"\n", "");
    let is_noted =
        |fixture: &Fixture| fixture.project().notes().iter().any(|note| note.starts_with("crictl is left out"));
    let from_paths = fixture.inventory();
    let from_upstream = from_paths.split("[artifacts]").next().unwrap();
    fixture.write("kpush.toml", from_upstream);
    assert_eq!((crictl_comes_from(&fixture), is_noted(&fixture)), (vec!["runtime.crictl".to_owned()], false));

    fixture.write("kpush.toml", &from_paths);
    assert_eq!((crictl_comes_from(&fixture), is_noted(&fixture)), (vec![], true));
    fixture.converge().await;
    fixture.write("kpush.toml", from_upstream);
    assert_eq!((crictl_comes_from(&fixture), is_noted(&fixture)), (vec![], true), "the lock lacks it");
    fixture.append("[artifacts]\ncrictl = {}");
    assert_eq!((crictl_comes_from(&fixture), is_noted(&fixture)), (vec!["runtime.crictl".to_owned()], false));
}

#[tokio::test(start_paused = true)]
async fn getting_crictl_drains_no_node() {
    let mut fixture = Fixture::new(1, 1).installed().await;
    fixture.write("tools/crictl", "#!/bin/false\n");
    fixture.replace("crictl = \"host\"", "crictl = { path = 'tools' }");
    fixture.append("[components.kubelet.config]\nmaxPods = 99");
    fixture.converge().await;
    assert!(fixture.did("drain").is_empty() && fixture.world.host("w1").files.contains_key("/usr/local/bin/crictl"));
}

#[tokio::test(start_paused = true)]
async fn a_users_own_crictl_and_sysctl_conf_keep_their_meaning() {
    let mut fixture = Fixture::new(1, 0);
    fixture.write("tools/crictl", "#!/bin/false\n");
    fixture.replace("crictl = \"host\"", "crictl = { path = 'tools' }");
    let files = ["/etc/crictl.yaml", "/etc/sysctl.conf"];
    let entries = files.map(|path| format!("{{ path = '{path}', content = 'mine' }}")).join(", ");
    let program = "{ artifact = 'crictl', path = '/usr/bin/crictl' }";
    fixture.write("playbooks/crictl.toml", format!("artifacts = [{program}]\nfiles = [{entries}]"));
    fixture.converge().await;
    assert_eq!(crictl_comes_from(&fixture), ["crictl"]);
    assert_eq!(files.map(|path| fixture.world.host("m1").files[path].text.clone()), ["mine"; 2]);
}

#[tokio::test(start_paused = true)]
async fn a_handler_needs_its_program() {
    let mut fixture = Fixture::new(1, 1).installed().await;
    fixture.set("pools.web", "runtime_handlers.gpu.binary = '/usr/bin/gpu-runtime'");
    let refusal = fixture.refusal(&up()).await;
    assert!(refusal.contains("w1: it has no /usr/bin/gpu-runtime, which the runtime handler gpu runs"), "{refusal}");
    fixture.write("playbooks/gpu.toml", "files = [{ path = '/usr/bin/gpu-runtime', content = '' }]");
    fixture.converge().await;
}

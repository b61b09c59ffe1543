//! What a node gets beside Kubernetes itself: room for the system, crictl, and its runtime handlers' programs.

use super::rig::{Rig, up};
use crate::observe::RECORD_PATH;

fn reserves(rig: &mut Rig, host: &str) -> bool {
    rig.world.host(host).files["/etc/kubernetes/kubelet.yaml"].text.contains("kubeReserved")
}

#[tokio::test(start_paused = true)]
async fn room_is_reserved_on_a_new_clusters_hosts_that_have_some_to_spare() {
    let mut rig = Rig::new(1, 3);
    rig.world.host("w2").facts.memory = Some(1024);
    let own = "{ name = 'w3', address = '198.51.100.23', components.kubelet.config.systemReserved.cpu = '1' }";
    rig.replace("\"w3=198.51.100.23\"", own);
    rig.converge().await;
    assert_eq!(["m1", "w1", "w2", "w3"].map(|host| reserves(&mut rig, host)), [true, true, false, false]);

    // A record that the last release made has no such key.
    let record = &mut rig.world.host("m1").files.get_mut(RECORD_PATH).unwrap().text;
    *record = record.replace("\"reserves\": true,", "");
    rig.converge().await;
    assert!(!reserves(&mut rig, "w1"));
}

fn crictl_comes_from(rig: &Rig) -> Vec<String> {
    let playbooks = rig.project().playbooks.remove(0);
    let installing = playbooks.into_iter().filter(|it| it.artifacts.iter().any(|program| program.file() == "crictl"));
    installing.map(|playbook| playbook.name).collect()
}

#[tokio::test(start_paused = true)]
async fn crictl_costs_no_folder_a_download_that_it_did_not_have() {
    let mut rig = Rig::new(1, 0);
    rig.replace("crictl = \"host\"\n", "");
    let is_noted = |rig: &Rig| rig.project().notes().iter().any(|note| note.starts_with("crictl is left out"));
    let from_paths = rig.inventory();
    let from_upstream = from_paths.split("[artifacts]").next().unwrap();
    rig.write("kpush.toml", from_upstream);
    assert_eq!((crictl_comes_from(&rig), is_noted(&rig)), (vec!["runtime.crictl".to_owned()], false));

    rig.write("kpush.toml", &from_paths);
    assert_eq!((crictl_comes_from(&rig), is_noted(&rig)), (vec![], true));
    rig.converge().await;
    rig.write("kpush.toml", from_upstream);
    assert_eq!((crictl_comes_from(&rig), is_noted(&rig)), (vec![], true), "the lock lacks it");
    rig.append("[artifacts]\ncrictl = {}");
    assert_eq!((crictl_comes_from(&rig), is_noted(&rig)), (vec!["runtime.crictl".to_owned()], false));
}

#[tokio::test(start_paused = true)]
async fn a_users_own_crictl_and_sysctl_conf_keep_their_meaning() {
    let mut rig = Rig::new(1, 0);
    rig.write("tools/crictl", "#!/bin/false\n");
    rig.replace("crictl = \"host\"", "crictl = { path = 'tools' }");
    let files = ["/etc/crictl.yaml", "/etc/sysctl.conf"];
    let entries = files.map(|path| format!("{{ path = '{path}', content = 'mine' }}")).join(", ");
    let program = "{ artifact = 'crictl', path = '/usr/bin/crictl' }";
    rig.write("playbooks/crictl.toml", format!("artifacts = [{program}]\nfiles = [{entries}]"));
    rig.converge().await;
    assert_eq!(crictl_comes_from(&rig), ["crictl"]);
    assert_eq!(files.map(|path| rig.world.host("m1").files[path].text.clone()), ["mine"; 2]);
}

#[tokio::test(start_paused = true)]
async fn a_handler_needs_its_program() {
    let mut rig = Rig::new(1, 1).installed().await;
    rig.set("pools.web", "runtime_handlers.gpu.binary = '/usr/bin/gpu-runtime'");
    let refusal = rig.refusal(&up()).await;
    assert!(refusal.contains("w1: it has no /usr/bin/gpu-runtime, which the runtime handler gpu runs"), "{refusal}");
    rig.write("playbooks/gpu.toml", "files = [{ path = '/usr/bin/gpu-runtime', content = '' }]");
    rig.converge().await;
}

//! Plans as an operator reads them.

use insta::{assert_json_snapshot, assert_snapshot};

use super::fixture::{Command, Fixture, up};
use crate::plan::Plan;
use crate::ui::{self, Detail};

/// The plan's notes and text, with the digest masked because any edit to a template changes it.
fn text(plan: &Plan) -> String {
    let text = ui::plan::text(plan, Detail::Normal).replace(plan.digest().as_str(), "[digest]");
    let notes: String = plan.notes.iter().map(|note| format!("note: {note}\n")).collect();
    notes + &console::strip_ansi_codes(&text)
}

#[tokio::test(start_paused = true)]
async fn a_first_install() {
    let text = text(&Fixture::new(1, 1).plan(&up()).await);
    assert_snapshot!(Vec::from_iter(text.lines().filter(|line| !line.starts_with("    "))).join("\n"));
}

#[tokio::test(start_paused = true)]
async fn drift() {
    let mut fixture = Fixture::new(1, 1).installed().await;
    let worker = fixture.world.host("w1");
    worker.files.get_mut("/etc/kubernetes/kube-proxy.yaml").unwrap().text += "# edited by hand\n";
    worker.files.get_mut("/etc/kubernetes/pki/kubelet.key").unwrap().mode = 0o644;
    worker.files.remove("/opt/cni/bin/bridge");
    worker.sysctls.insert("net.ipv4.ip_forward".to_owned(), "0".to_owned());
    worker.facts.routes.clear();
    fixture.world.host("m1").stop("kube-scheduler.service");
    fixture.world.api.objects.retain(|name, _| name.kind != "Service");
    assert_snapshot!(text(&fixture.plan(&up()).await));
    fixture.converge().await;
}

#[tokio::test(start_paused = true)]
async fn an_api_server_flag() {
    let mut fixture = Fixture::new(3, 1).installed().await;
    fixture.append("[components.kube-apiserver]\nflags = { event-ttl = \"2h\" }");
    assert_snapshot!(text(&fixture.plan(&up()).await));
}

#[tokio::test(start_paused = true)]
async fn an_api_server_flag_with_one_master_as_json() {
    let mut fixture = Fixture::new(1, 0).installed().await;
    fixture.append("[components.kube-apiserver]\nflags = { event-ttl = \"2h\" }");
    let plan = fixture.plan(&up()).await;
    let mut view = serde_json::to_value(plan.view()).unwrap();
    view["digest"] = "[digest]".into();
    assert_json_snapshot!(view);
}

#[tokio::test(start_paused = true)]
async fn a_kubernetes_upgrade_with_drains() {
    let mut fixture = Fixture::new(1, 2).installed().await;
    fixture.publish("kubernetes", "1.34.4", "");
    assert_snapshot!(text(&fixture.plan(&Command::Upgrade("kubernetes", "1.34.4")).await));
}

#[tokio::test(start_paused = true)]
async fn no_plan_shows_a_key() {
    let mut fixture = Fixture::new(1, 0).installed().await;
    let master = fixture.world.host("m1");
    let key = master.files["/etc/kubernetes/pki/ca.key"].text.clone();
    master.write("/etc/kubernetes/kubelet.conf", &key);
    master.files.remove("/etc/kubernetes/pki/ca.key");
    let plan = fixture.plan(&up()).await;
    let shown = format!("{plan:?}{}{}", text(&plan), serde_json::to_string(&plan.view()).unwrap());
    assert!(shown.contains("kubelet.conf") && shown.contains("ca.key"));
    assert!(!shown.contains(key.lines().nth(1).unwrap()));
}

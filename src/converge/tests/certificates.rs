//! Certificates: their list, the warnings, and renewal. The simulated services do not check dates; the lab's do.

use insta::assert_snapshot;
use time::Duration;

use super::rig::{Command, Rig, up};
use crate::converge::certificates::{self, Listing};
use crate::converge::status::{self, Status};
use crate::event::Events;
use crate::execute::simulated::Simulated;
use crate::plan::Scope;
use crate::ui;

async fn look(rig: &mut Rig) -> (Listing, Status) {
    let (project, events) = (rig.project(), Events::discard());
    let fleet = Simulated::connect(&mut rig.world, &project.inventory);
    let listing = certificates::list(&project, &fleet, rig.today, &events).await.unwrap();
    (listing, status::status(&project, &fleet, &Scope::default(), rig.today, &events).await.unwrap())
}

fn renew(rig: &Rig) -> Command {
    Command::Up(Box::new(certificates::renewal(&rig.project())))
}

async fn assert_renewed(rig: &mut Rig) {
    let (listing, _) = look(rig).await;
    assert!(listing.certificates.iter().all(|listed| listed.host.is_none() || listed.days_left == Some(365)));
}

#[tokio::test(start_paused = true)]
async fn every_certificate_is_listed() {
    let mut rig = Rig::new(1, 1).installed().await;
    rig.today += Duration::days(100);
    rig.world.host("w1").write("/etc/kubernetes/pki/kube-proxy.crt", "nonsense");
    assert_snapshot!(ui::status::certificates(&look(&mut rig).await.0));
}

#[tokio::test(start_paused = true)]
async fn status_and_plan_warn_before_the_end() {
    let mut rig = Rig::new(1, 1).installed().await;
    let (began, mut said) = (rig.today, String::new());
    for days in [270, 280, 366, 3300] {
        rig.today = began + Duration::days(days);
        let (listing, status) = look(&mut rig).await;
        assert!(rig.plan(&up()).await.notes.ends_with(&status.warnings) && listing.warnings == status.warnings);
        said += &format!("# day {days}, healthy: {}\n{}\n", status.healthy, status.warnings.join("\n"));
    }
    assert_snapshot!(said);
}

#[tokio::test(start_paused = true)]
async fn a_renewal_rolls_and_changes_nothing_else() {
    let mut rig = Rig::new(3, 2).installed().await;
    rig.today += Duration::days(10);
    let (renew, inventory) = (renew(&rig), rig.inventory());
    // None of this is its business.
    rig.append("[components]\nkube-apiserver.flags = { event-ttl = \"2h\" }");
    rig.replace("1.34.3", "1.34.9");
    rig.replace("\"w2=", "\"w3=198.51.100.23\", \"w2=");
    std::fs::rename(rig.path("dist"), rig.path("gone")).unwrap();
    rig.run(&renew).await;
    let written = rig.did("write install stage drain");
    assert!(written.iter().all(|line| line.ends_with(".crt") || line.ends_with("admin.conf")), "{written:?}");
    assert_eq!(rig.did("restart").len(), 3 * 4 + 5 * 2);
    assert!(rig.world.log.iter().all(|line| !line.starts_with("w3")));

    std::fs::rename(rig.path("gone"), rig.path("dist")).unwrap();
    rig.write("kpush.toml", inventory);
    assert_renewed(&mut rig).await;
    rig.assert_converged().await;
}

#[tokio::test(start_paused = true)]
async fn only_a_renewal_restarts_expired_services_together_and_it_needs_no_api() {
    let mut rig = Rig::new(3, 2).installed().await;
    rig.today += Duration::days(400);
    assert!(rig.plan(&up()).await.turns.iter().any(|turn| turn.batch.is_some()));
    rig.world.etcd.outage = true;
    ["m1", "m2", "m3"].into_iter().for_each(|master| rig.world.host(master).stop("kube-apiserver.service"));
    let renew = renew(&rig);
    let plan = rig.plan(&renew).await;
    assert!(plan.disrupts() && plan.turns.iter().all(|turn| turn.batch.is_none()));

    let (prepared, world) = (rig.prepare(&renew).await.unwrap(), rig.world.clone());
    for count in (1..).step_by(23) {
        rig.world = world.clone();
        let finished = rig.execute(&prepared, count).await.is_some();
        if !finished {
            rig.run(&renew).await;
        }
        assert_renewed(&mut rig).await;
        rig.assert_converged().await;
        if finished {
            break;
        }
    }
}

//! Administrators' credentials are issued, listed and revoked.

use std::fs;

use serde_json::{Value, json};

use crate::harness::command::Outcome;
use crate::harness::kubectl::text;
use crate::harness::site::Site;
use crate::harness::wait;

/// Has the operator `login` merge a credential into a file of that name, and returns kpush's result.
fn issue(site: &Site, login: &str, flags: &str) -> Outcome {
    site.kpush_with(&format!("USER={login}"), &format!("kubeconfig {flags} --json --merge ../{login}.kubeconfig"))
}

fn kubectl(site: &Site, login: &str, arguments: &str) -> Outcome {
    let file = site.lab.folder.join(format!("{login}.kubeconfig"));
    site.kubectl().attempt(&format!("--kubeconfig {} {arguments}", file.display()))
}

fn identity(site: &Site, login: &str) -> Value {
    kubectl(site, login, "auth whoami -o json").exits(0).json()["status"]["userInfo"].clone()
}

pub fn a_revoked_admin_is_refused_and_another_is_not(site: &Site) {
    let ann = issue(site, "ann", "").exits(0).json();
    let id = text(&ann, "/id");
    assert!(text(&ann, "/user").starts_with("ann@"), "{ann}");
    assert_eq!(identity(site, "ann")["username"], ann["user"]);
    kubectl(site, "ann", "get secrets -A").exits(0);
    let bob = issue(site, "bob", "--user bob --group dev --group ops --group kpush:admins").exits(0).json();
    let group = format!("kpush:admin:{}", text(&bob, "/id"));
    assert_eq!(identity(site, "bob")["groups"], json!(["dev", "ops", group, "system:authenticated"]));

    // A credential that cannot be handed over leaves no binding.
    fs::write(site.lab.folder.join("cy.kubeconfig"), "kind: Deployment\n").expect("a written file");
    issue(site, "cy", "").exits(2).prints(&["not a kubeconfig"]);
    let listing = site.kpush("credentials").exits(0).prints(&[id, "bob", "valid"]);
    assert!(!listing.stdout.contains("cy@") && !listing.stdout.contains("shared"), "{listing}");

    let binding = site.kubectl().get(&format!("clusterrolebinding kpush:admin:{id}")).expect("ann's binding");
    site.kpush(&format!("credentials revoke {id}")).exits(1).says(&["for good", "pass --yes"]);
    site.kpush(&format!("credentials revoke {id} --yes")).exits(0);
    let assert_refused = || {
        wait::until_equal("ann is refused", "no", || {
            Ok(kubectl(site, "ann", "auth can-i get secrets").stdout.trim().to_owned())
        });
        kubectl(site, "ann", "get secrets -A").exits(1).says(&["Forbidden"]);
        kubectl(site, "bob", "get secrets -A").exits(0);
    };
    assert_refused();

    // `up` does not make the binding again, and deletes it if something else has.
    let mut copy = binding.clone();
    copy["metadata"] = json!({ "name": binding["metadata"]["name"] });
    site.kubectl().apply(&copy);
    site.kpush("credentials").exits(4).says(&["still has its binding"]);
    site.kpush("up").exits(0);
    assert_refused();
    let listing = site.kpush("credentials --json").exits(0).json();
    let listed = listing["credentials"].as_array().expect("credentials").iter().find(|it| it["id"] == id);
    assert_eq!(listed.expect("ann's credential")["state"], "revoked");
    site.assert_converged("");
}

/// For a scenario whose API is down. Returns a check for when it is back.
pub fn break_glass(site: &Site) -> impl Fn() {
    issue(site, "glass", "").exits(1).prints(&["--break-glass"]);
    issue(site, "glass", "--break-glass").exits(0).says(&["system:masters", "cannot be revoked"]);
    || drop(kubectl(site, "glass", "get secrets -A").exits(0))
}

/// For a scenario that goes on to restore a backup which has every credential so far. Returns a check for afterwards.
pub fn revoke_after_backup(site: &Site) -> impl Fn() {
    site.kpush("credentials revoke leaver --yes").exits(0);
    || drop(kubectl(site, "leaver", "get secrets -A").exits(1).says(&["Forbidden"]))
}

/// Issues the credential that `revoke_after_backup` revokes.
pub fn admit_leaver(site: &Site) {
    issue(site, "leaver", "--user leaver --group kpush:admins").exits(0);
}

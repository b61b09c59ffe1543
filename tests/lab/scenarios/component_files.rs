//! The API server takes its audit policy, its issuers and its authorizers from files that the inventory lists.

use std::time::Duration;

use serde_json::json;

use crate::harness::issuer_stand_in::{IssuerStandIn, URL};
use crate::harness::lab::Host;
use crate::harness::poller::{Poller, longest_silence};
use crate::harness::site::Site;
use crate::harness::wait;

const POLICY_PATH: &str = "/etc/kubernetes/files/kube-apiserver/audit-policy-file";
const POLICY: &str = "apiVersion: audit.k8s.io/v1\nkind: Policy\nrules:\n- { level: Metadata, users: ['lab:ada'] }";
const AUTHORIZERS: &str = "apiVersion: apiserver.config.k8s.io/v1\nkind: AuthorizationConfiguration\n\
    authorizers: [{ type: Node, name: node }, { type: RBAC, name: rbac }]";

/// The status with which the master's own API server answers a request that has only this token.
fn status(master: &Host, token: &str, path: &str) -> Result<String, String> {
    let curl = "curl -s -m 10 -o /dev/null -w '%{http_code}' --cacert /etc/kubernetes/pki/ca.crt";
    master.attempt(&format!("{curl} -H 'Authorization: Bearer {token}' https://127.0.0.1:6443{path}")).result()
}

pub fn files_audit_and_sign_in_and_a_broken_one_is_undone(site: &Site) {
    let (inventory, issuer) = (site.inventory.text(), IssuerStandIn::start(site));
    let issuers = json!({
        "apiVersion": "apiserver.config.k8s.io/v1",
        "kind": "AuthenticationConfiguration",
        "jwt": [{
            "issuer": { "url": URL, "audiences": ["lab"], "certificateAuthority": issuer.certificate },
            "claimMappings": { "username": { "claim": "sub", "prefix": "lab:" } },
        }],
    });
    for (flag, name, text) in [
        ("audit-policy-file", "audit.yaml", POLICY),
        ("authentication-config", "issuers.json", &issuers.to_string()),
        ("authorization-config", "authorizers.yaml", AUTHORIZERS),
    ] {
        site.inventory.write(name, text);
        site.inventory.set(&format!("components.kube-apiserver.files.{flag}"), &format!("{name:?}"));
    }
    site.kpush("up --yes").exits(0);

    let token = issuer.token("ada", "lab");
    for master in site.lab.masters() {
        wait::until_equal("the token signs in", "200", || status(master, &token, "/api"));
        wait::until_equal("RBAC still decides", "403", || status(master, &token, "/api/v1/secrets"));
        wait::until_equal("another's token is refused", "401", || status(master, &issuer.token("ada", "shop"), "/api"));
        let search = "grep /api/v1/secrets /var/log/kubernetes/audit.log | grep lab:ada";
        wait::until("the request is recorded", || master.attempt(search).result());
    }

    let starts = || Vec::from_iter(site.lab.masters().map(|master| master.property("kube-apiserver", "InvocationID")));
    let before = starts();
    let client = Poller::start(site.lab.host("w1"), "https://127.0.0.1:6444/readyz", Duration::from_millis(100));
    site.inventory.write("audit.yaml", &POLICY.replace("Metadata", "Metadatum"));
    site.kpush("up --yes").exits(1).says(&["is back on what it had before"]);
    let silence = longest_silence(&client.stop());
    assert!(silence <= 2.0, "the client had no API for {silence:.1}s");
    assert_eq!(starts().iter().zip(&before).filter(|(now, before)| now != before).count(), 1);
    for master in site.lab.masters() {
        assert_eq!(master.sh(&format!("cat {POLICY_PATH}")), POLICY, "on {}", master.name);
    }

    site.inventory.write("kpush.toml", &inventory);
    site.kpush("up --yes").exits(0);
    assert!(site.lab.masters().all(|master| !master.exists(POLICY_PATH)));
    ["audit.yaml", "issuers.json", "authorizers.yaml"].into_iter().for_each(|name| site.inventory.remove(name));
    site.assert_converged("");
}

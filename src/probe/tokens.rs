//! Finds what holds service account tokens, and judges which of those may still be of the old key.

use std::time::{Duration, SystemTime};

use aws_lc_rs::signature::{RSA_PKCS1_2048_8192_SHA256, UnparsedPublicKey};
use base64::Engine as _;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use serde_json::{Value, json};

use super::cluster::{items, text};
use super::objects::{self, Objects};

const PODS: &str = r#"jsonpath={range .items[*]}Pod{"\t"}{.metadata.namespace}{"\t"}{.metadata.name}{"\t"}{.metadata.creationTimestamp}{"\t"}{.spec.volumes[*].projected.sources[*].serviceAccountToken.expirationSeconds}{"\n"}{end}"#;
const SECRETS: &str = r#"jsonpath={range .items[*]}Secret{"\t"}{.metadata.namespace}{"\t"}{.metadata.name}{"\t"}{.metadata.creationTimestamp}{"\t"}{.data.token}{"\n"}{end}"#;

/// A kubelet renews a token at four fifths of the life that the pod asked for, and after this many seconds at the latest.
const DAY: u64 = 24 * 60 * 60;
/// The seconds allowed for the kubelet to write a renewed token, and for the pod's client to read it.
const SLACK: u64 = 5 * 60;

/// The script that lists the pods which have not ended, and the token Secrets.
pub fn script() -> String {
    let lists = [
        ["pods", "-A", "--field-selector=status.phase!=Succeeded,status.phase!=Failed", "-o", PODS],
        ["secrets", "-A", "--field-selector=type=kubernetes.io/service-account-token", "-o", SECRETS],
    ];
    objects::lists_script(lists.into_iter().map(Vec::from))
}

/// Reads one list of that script into objects that have only the fields which were asked for.
pub fn parse(list: &str) -> Vec<Value> {
    let object = |line: &str| {
        let mut fields = line.split('\t');
        let [kind, namespace, name, created, rest] = [(); 5].map(|()| fields.next().unwrap_or_default());
        let metadata = json!({ "namespace": namespace, "name": name, "creationTimestamp": created });
        let lives = rest.split(' ').filter_map(|life| life.parse::<u64>().ok());
        let sources = Vec::from_iter(lives.map(|life| json!({ "serviceAccountToken": { "expirationSeconds": life } })));
        let (key, value) = match kind {
            "Pod" => ("spec", json!({ "volumes": [{ "projected": { "sources": sources } }] })),
            _ => ("data", json!({ "token": rest })),
        };
        (!name.is_empty()).then(|| json!({ "apiVersion": "v1", "kind": kind, "metadata": metadata, key: value }))
    };
    list.lines().filter_map(object).collect()
}

/// A line for each of `holders` that may have a token of the old key, whose public half is `old`. No master has signed
/// with it since the time `since`. Pods whose names begin with one of `fetchers` also keep a token for a day.
pub fn of_old_key(holders: &Objects, fetchers: &[&str], old: &[u8], since: SystemTime, now: SystemTime) -> Vec<String> {
    let lines = holders.iter().filter_map(|(name, object)| {
        if name.kind == "Secret" {
            return is_signed_by(&object.body, old).map(|()| format!("{name} has an old token, which never renews"));
        }
        let created = humantime::parse_rfc3339(&text(&object.body["metadata"]["creationTimestamp"])).unwrap_or(since);
        let sources = items(&object.body["spec"]["volumes"]).iter().flat_map(|it| items(&it["projected"]["sources"]));
        let life = sources.filter_map(|source| source["serviceAccountToken"]["expirationSeconds"].as_u64()).max()?;
        let fetches = fetchers.iter().any(|start| name.name.starts_with(start));
        let age = if fetches { DAY } else { (life / 5 * 4).min(DAY) };
        let renewed = since + Duration::from_secs(age + SLACK);
        (created <= since && now < renewed)
            .then(|| format!("{name} may have an old token until {}", humantime::format_rfc3339_seconds(renewed)))
    });
    lines.collect()
}

fn is_signed_by(secret: &Value, key: &[u8]) -> Option<()> {
    let token = String::from_utf8(STANDARD.decode(secret["data"]["token"].as_str()?).ok()?).ok()?;
    let (signed, signature) = token.rsplit_once('.')?;
    let signature = URL_SAFE_NO_PAD.decode(signature).ok()?;
    UnparsedPublicKey::new(&RSA_PKCS1_2048_8192_SHA256, key).verify(signed.as_bytes(), &signature).ok()
}

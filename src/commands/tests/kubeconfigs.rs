//! Credentials for people, and merging them into files that have other things in them.

use std::fs;
use std::os::unix::fs::{MetadataExt as _, symlink};
use std::sync::LazyLock;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use serde_json::Value;
use tempfile::TempDir;
use time::{Duration, OffsetDateTime};

use crate::commands::kubeconfig::merge;
use crate::pki::keys::Keys;
use crate::pki::kubeconfig::Holder;
use crate::pki::leaf::is_signed_by;

const NOW: OffsetDateTime = OffsetDateTime::UNIX_EPOCH.saturating_add(Duration::days(20_000));
static KEYS: LazyLock<Keys> = LazyLock::new(|| Keys::generate(NOW).unwrap());

const THEIRS: &str = "\
# Mine.
apiVersion: v1
clusters: # all of them
- cluster:
    server: https://old.example:6443 # the same address
    extensions: [{ name: x, extension: { zip: 012, on: yes } }]
  name: staging
contexts:
  # Indented otherwise.
  - context: { cluster: staging, user: me, namespace: web }
    name: staging
current-context: staging
kind: Config
preferences: {}
users:
- name: me
  user:
    exec: { command: login, args: [\"--a#b\"] }";

fn issue(user: Option<&str>, server: &str) -> String {
    let holder = user.map_or_else(|| Holder::admin("ops@laptop"), |user| Holder::named(user, &["dev".to_owned()]));
    holder.kubeconfig(&KEYS, "prod", server, NOW).unwrap()
}

fn parse(text: &str) -> Value {
    serde_saphyr::from_str(text).unwrap()
}

fn merged(old: &str, new: &str) -> Result<String, String> {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("config");
    fs::write(&path, old).unwrap();
    let outcome = merge::into_file(&path, new).map_err(|error| error.message);
    let text = fs::read_to_string(path).unwrap();
    assert!((outcome.is_ok() || text == old) && fs::read_dir(folder.path()).unwrap().count() == 1);
    outcome.map(|()| text)
}

fn assert_has(text: &str, part: &str) {
    for list in ["clusters", "users", "contexts"] {
        let (whole, part) = (&parse(text)[list], &parse(part)[list]);
        assert!(part.as_array().into_iter().flatten().all(|entry| whole.as_array().unwrap().contains(entry)), "{list}");
    }
}

/// The subject of a kubeconfig's certificate, and its end. The kubeconfig's authority must have signed it.
pub fn certified(kubeconfig: &str) -> (String, OffsetDateTime) {
    let config = parse(kubeconfig);
    let decoded = |data: &Value| STANDARD.decode(data.as_str().unwrap()).unwrap();
    let pem = decoded(&config["users"][0]["user"]["client-certificate-data"]);
    assert!(is_signed_by(&pem, &decoded(&config["clusters"][0]["cluster"]["certificate-authority-data"])));
    let pem = x509_parser::pem::parse_x509_pem(&pem).unwrap().1;
    let certificate = pem.parse_x509().unwrap();
    (certificate.subject().to_string(), certificate.validity().not_after.to_datetime())
}

#[test]
fn each_holder_gets_its_names_its_context_and_its_life() {
    let groups = ["dev", "ops", "dev", "rédaction"].map(String::from);
    let long = format!("CN=system-{}, O=kpush:admins", "é".repeat(57));
    let expected = [
        (Holder::named("ann", &[]), "CN=ann", "ann@prod", Duration::DAY),
        (Holder::named("ann", &groups), "CN=ann, O=dev, O=ops, O=rédaction", "ann@prod", Duration::DAY),
        (Holder::admin(&format!("system:{}@laptop", "é".repeat(80))), &long, "prod", Duration::days(365)),
        (Holder::break_glass("ops@laptop"), "CN=ops@laptop, O=system:masters", "break-glass@prod", Duration::HOUR),
    ];
    for (holder, subject, context, life) in expected {
        let text = holder.kubeconfig(&KEYS, "prod", "https://m1:6443", NOW).unwrap();
        assert_eq!(certified(&text), (subject.to_owned(), NOW + life));
        assert_eq!(parse(&text)["current-context"], context);
    }
}

#[test]
fn a_merge_keeps_every_line() {
    let first = issue(Some("ann"), "https://old.example:6443");
    let text = merged(THEIRS, &first).unwrap();
    assert_has(&text, THEIRS);
    assert_has(&text, &first);
    let mut lines = text.lines();
    assert!(THEIRS.lines().all(|line| lines.any(|kept| kept == line)), "{text}");

    // Merge again, with a new server address, after the user has added to kpush's own entries.
    let text = text.replace("    cluster: prod\n", "    cluster: prod\n      namespace: mine # too\n");
    let second = issue(Some("ann"), "https://new.example:6443");
    let again = merged(&text, &second).unwrap();
    assert_has(&again, THEIRS);
    let changed = text.lines().zip(again.lines()).filter(|(old, new)| old != new);
    assert_eq!((changed.count(), again.lines().count()), (3, text.lines().count()));
    let (again, second) = (parse(&again), parse(&second));
    assert!(again["users"][0] == second["users"][0] && again["clusters"][0] == second["clusters"][0]);
    assert_eq!(again["contexts"][0]["context"]["namespace"], "mine");
    assert_eq!(again["current-context"], "staging");
}

#[test]
fn every_form_of_a_kubeconfig_takes_a_merge() {
    let new = issue(None, "https://m1:6443");
    let json = parse(THEIRS).to_string();
    let forms = [
        "apiVersion: v1\nclusters: null # none\ncontexts: []\ncurrent-context: \"\"\nkind: Config\n",
        "kind: Config\nusers: [{ name: me, user: { token: t } }]\n",
        &json,
        &THEIRS.replace('\n', "\r\n"),
        &issue(Some("ann"), "https://m1:6443"),
    ];
    for old in forms {
        let text = merged(old, &new).unwrap();
        assert_has(&text, old);
        assert_has(&text, &new);
        assert_eq!(text.matches('#').count(), old.matches('#').count());
    }
    assert!(serde_json::from_str::<Value>(&merged(&json, &new).unwrap()).is_ok());
    assert_eq!(parse(&merged(forms[0], &new).unwrap())["current-context"], "prod");
    assert_eq!(merged("# Nothing yet.", &new).unwrap(), format!("# Nothing yet.\n{new}"));
}

#[test]
fn what_a_merge_would_lose_is_refused() {
    let new = issue(None, "https://m1:6443");
    let cases = [
        (THEIRS.replace("\n  name: staging", "\n  name: prod"), "a cluster named \"prod\" that is not"),
        (THEIRS.replace("- name: me", "- name: prod-admin"), "a user named \"prod-admin\" that is not"),
        (THEIRS.replace("    name: staging", "    name: prod"), "a context named \"prod\" that is not"),
        ("kind: Config # mine\nusers: [{ name: me }]\n".to_owned(), "without losing its comments"),
        ("kind: Deployment\n".to_owned(), "not a kubeconfig"),
        ("kind: Config\nusers: 3\n".to_owned(), "not a kubeconfig"),
        ("kind: Config\n---\nkind: Config\n".to_owned(), "not a kubeconfig"),
        ("token: [hunter2".to_owned(), "not a kubeconfig"),
    ];
    for (old, expected) in cases {
        let said = merged(&old, &new).err().unwrap();
        assert!(said.contains(expected) && !said.contains("hunter2"), "{said}");
    }
}

#[test]
fn the_file_is_private_stays_a_link_and_heeds_kubectls_lock() {
    let (folder, new) = (TempDir::new().unwrap(), issue(None, "https://m1:6443"));
    let (real, link) = (folder.path().join("new/config"), folder.path().join("link"));
    merge::into_file(&real, &new).unwrap();
    assert_eq!(real.metadata().unwrap().mode() & 0o777, 0o600);
    symlink(&real, &link).unwrap();
    merge::into_file(&link, &issue(Some("ann"), "https://m1:6443")).unwrap();
    assert!(link.is_symlink() && fs::read_to_string(&real).unwrap().contains("ann@prod"));
    fs::write(folder.path().join("link.lock"), "").unwrap();
    assert!(merge::into_file(&link, &new).unwrap_err().message.contains("another program"));
    assert!(folder.path().join("link.lock").exists());
}

#[test]
fn of_a_list_the_first_file_that_exists_is_taken_or_else_the_last() {
    let folder = TempDir::new().unwrap();
    let [a, b, c] = ["a", "b", "c"].map(|name| folder.path().join(name));
    let chosen = || merge::file_among(format!(":{}:{}:{}:", a.display(), b.display(), c.display()).as_ref());
    assert_eq!(chosen(), c);
    fs::write(&b, "").unwrap();
    assert_eq!((chosen(), merge::file_among(&a)), (b, a.clone()));
}

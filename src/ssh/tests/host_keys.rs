//! Tests which host keys are trusted, when the operator is asked, and that nothing is sent to a refused host.

use std::fs;
use std::os::unix::fs::PermissionsExt as _;
use std::process::Command;
use std::sync::atomic::Ordering::SeqCst;

use proptest::collection::vec;
use proptest::test_runner::TestRunner;

use super::fixture::*;
use crate::error::Kind;
use crate::inventory::{HostKeys, Machine, Mark};
use crate::names::seeded;
use crate::ssh::Target;
use crate::ssh::known_hosts::KnownHosts;

const FILE: &str = ".ssh/known_hosts";

fn target(host: &Host, policy: HostKeys) -> Target {
    let mut target = host.target("root");
    target.ssh.host_keys = policy;
    target
}

fn fingerprint(host: &Host) -> String {
    let mut keygen = Command::new("ssh-keygen");
    let output = keygen.arg("-lf").arg(host.path("key")).output().unwrap();
    let line = String::from_utf8(output.stdout).unwrap();
    line.split(' ').nth(1).unwrap().to_owned()
}

/// The numbers of the lines that OpenSSH finds for `name`.
fn lines_openssh_finds(operator: &Operator, name: &str) -> Vec<usize> {
    let mut keygen = Command::new("ssh-keygen");
    keygen.args(["-F", name, "-f"]).arg(operator.path(FILE));
    let found = String::from_utf8(keygen.output().unwrap().stdout).unwrap();
    let number = |line: &str| line.split_once("found: line ")?.1.split(' ').next()?.parse().ok();
    found.lines().filter_map(number).collect()
}

#[test]
fn any_patterns_match_as_they_do_in_ssh_keygen() {
    if lacks(&[]) {
        return;
    }
    let operator = Operator::new();
    let line = "(@revoked |@cert-authority |#| )?!?[abA.*?]{1,4}(,!?[ab*?]{1,3}){0,2}";
    let outcome = TestRunner::new(seeded(40)).run(&(vec(line, 100), "[ab.]{1,4}"), |(lines, name)| {
        write(operator.path(FILE), String::from_iter(lines.iter().map(|hosts| format!("{hosts} {}", operator.key))));
        let known = KnownHosts::read(&operator.path(FILE)).unwrap();
        assert_eq!(Vec::from_iter(known.find(&name).map(|entry| entry.line)), lines_openssh_finds(&operator, &name));
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn lines_are_found_as_ssh_keygen_finds_them() {
    if lacks(&[]) {
        return;
    }
    let operator = Operator::new();
    let (path, key) = (operator.path(FILE), operator.key.trim());
    write(&path, format!("hidden.example {key}\n[hidden.example]:2222 {key}\n"));
    keygen(&["-H", "-f", text(&path)]);
    let hashed = fs::read_to_string(&path).unwrap();
    write(
        &path,
        format!(
            "{hashed}# a.example {key}\n\na.example,192.0.2.1 {key}\n  B.Example\t{key}\r\n\
             *.example,!b.example {key}\n[a.example]:2222 {key}\n[*.example]:22?? {key}\n\
             192.0.2.? {key}\n!a.example {key}\n*a*a*e {key}\n\
             @cert-authority *.example {key}\n@revoked * {key}\n2001:db8::1 {key}"
        ),
    );
    let known = KnownHosts::read(&path).unwrap();
    for name in [
        "a.example",
        "b.example",
        "example",
        "hidden.example",
        "[hidden.example]:2222",
        "[a.example]:2222",
        "[a.example]:222",
        "192.0.2.1",
        "192.0.2.10",
        "2001:db8::1",
    ] {
        let lines: Vec<_> = known.find(name).map(|entry| entry.line).collect();
        assert!(!lines.is_empty());
        assert_eq!(lines, lines_openssh_finds(&operator, name), "{name}");
    }
}

#[tokio::test]
async fn unknown_keys_are_confirmed_in_one_prompt() {
    if lacks(&[]) {
        return;
    }
    let operator = Operator::new();
    let hosts = [operator.host(), operator.host()];
    let targets = [0, 1, 0].map(|index| target(&hosts[index], HostKeys::Ask));

    let unasked = operator.dialer().connect_all(&targets).await.remove(1);
    let way_out = "host_keys = \"accept-new\"";
    fails(unasked, Kind::Failed, &[&fingerprint(&hosts[1]), way_out]);
    let strict = connect(&operator.on_terminal(), target(&hosts[0], HostKeys::Strict)).await;
    fails(strict, Kind::Failed, &[&fingerprint(&hosts[0]), "strict"]);
    for declined in operator.on_terminal().connect_all(&targets).await {
        fails(declined, Kind::Failed, &["is not known"]);
    }
    assert_eq!(operator.asked().len(), 1);
    assert!(!operator.path(FILE).exists());
    assert!(hosts.iter().all(|host| !host.read("log").contains("root")));

    operator.person.agrees.store(true, SeqCst);
    for _ in 0..2 {
        for session in operator.on_terminal().connect_all(&targets).await {
            session.unwrap();
        }
    }
    let [question] = operator.asked().try_into().unwrap();
    for host in &hosts {
        assert_eq!(question.matches(&fingerprint(host)).count(), 1);
        assert_eq!(lines_openssh_finds(&operator, &host.name()).len(), 1);
        assert!(host.read("log").contains("root"));
    }
}

#[tokio::test]
async fn new_keys_are_appended_safely() {
    if lacks(&[]) {
        return;
    }
    let operator = Operator::new();
    let host = operator.host();
    let mut elsewhere = host.target("root");
    elsewhere.ssh.known_hosts = Some("new/known".into());
    connect(&operator.dialer(), elsewhere).await.unwrap();
    let mode = |name| operator.path(name).metadata().unwrap().permissions().mode() & 0o777;
    assert_eq!((mode("cluster/new"), mode("cluster/new/known")), (0o700, 0o600));

    // The file has hashed names and a line that is not text, and lacks its final newline.
    let path = operator.path(FILE);
    write(&path, format!("other {}", operator.key));
    keygen(&["-H", "-f", text(&path)]);
    let old = [b"#\xff\n", fs::read(&path).unwrap().trim_ascii_end()].concat();
    write(&path, &old);
    connect(&operator.dialer(), host.target("root")).await.unwrap();
    let new = fs::read(&path).unwrap();
    assert!(new.starts_with(&old) && new[old.len()..].starts_with(b"\n|1|"));
    assert_eq!(lines_openssh_finds(&operator, &host.name()), [3]);
}

#[tokio::test]
async fn a_changed_or_revoked_key_is_refused_before_anything_is_sent() {
    if lacks(&[]) {
        return;
    }
    let operator = Operator::new();
    operator.person.agrees.store(true, SeqCst);
    let host = operator.host();
    let (name, key) = (host.name(), &host.key);
    let ecdsa = new_key(&operator.path("ecdsa"), &["-t", "ecdsa"]);
    for (lines, words) in [
        (format!("{name} {}", operator.key), ["has changed", "known_hosts:1"]),
        (format!("{name} {ecdsa}"), ["has changed", "ssh-keygen -R"]),
        (format!("{name} {key}@revoked * {key}"), ["is revoked", "known_hosts:2"]),
    ] {
        write(operator.path(FILE), &lines);
        for policy in [HostKeys::Ask, HostKeys::AcceptNew, HostKeys::Strict] {
            let refused = connect(&operator.on_terminal(), target(&host, policy)).await;
            fails(refused, Kind::Failed, &words);
        }
        assert_eq!(fs::read_to_string(operator.path(FILE)).unwrap(), lines);
    }
    assert!(operator.asked().is_empty());
    assert!(!host.read("log").contains("root"));
}

#[tokio::test]
async fn a_reconnection_verifies_the_key_again() {
    if lacks(&[]) {
        return;
    }
    let operator = Operator::new();
    let host = operator.host();
    let session = connect(&operator.dialer(), host.target("root")).await.unwrap();
    new_key(&host.path("new"), &[]);
    host.configure(&format!("HostKey {}", text(&host.path("new"))));
    // The shell's end and its last answer race each other, and either way the next request needs a new connection.
    session.run("kill $$", b"", LONG).await.ok();
    fails(session.run("true", b"", LONG).await, Kind::Failed, &["has changed"]);
}

#[tokio::test]
async fn the_known_type_is_offered_first_and_the_global_file_counts() {
    if lacks(&[]) {
        return;
    }
    let operator = Operator::new();
    let host = operator.host();
    for (kind, bits) in [("ecdsa", "384"), ("rsa", "2048")] {
        let key = new_key(&host.path(kind), &["-t", kind, "-b", bits]);
        host.configure(&format!("HostKey {}", text(&host.path(kind))));
        write(operator.path("etc/ssh_known_hosts"), format!("{} {key}", host.name()));
        let session = connect(&operator.dialer(), target(&host, HostKeys::Strict)).await;
        assert_eq!(stdout(&session.unwrap(), "echo in").await, "in\n");
    }
}

#[tokio::test]
async fn host_certificates_are_checked_against_their_authority() {
    if lacks(&[]) {
        return;
    }
    let operator = Operator::new();
    let host = operator.host();
    let authority = new_key(&operator.path("ca"), &[]);
    host.configure(&format!("HostCertificate {}", text(&host.path("key-cert.pub"))));
    let trusted = format!("@cert-authority [127.0.0.*]:* {authority}");
    let revoked = format!("{trusted}@revoked * {authority}");
    let another = format!("@cert-authority * {}", operator.key);
    for (lines, principal, validity, refusal) in [
        (&trusted, "127.0.0.1", "-5m:+1h", None),
        (&trusted, "other", "-5m:+1h", Some("not for 127.0.0.1")),
        (&trusted, "127.0.0.1", "-2h:-1h", Some("expired")),
        (&revoked, "127.0.0.1", "-5m:+1h", Some("is revoked")),
        (&another, "127.0.0.1", "-5m:+1h", Some("is not known")),
    ] {
        write(operator.path(FILE), lines);
        let (ca, key) = (operator.path("ca"), host.path("key.pub"));
        keygen(&["-s", text(&ca), "-hI", "host", "-n", principal, "-V", validity, text(&key)]);
        let result = connect(&operator.dialer(), target(&host, HostKeys::Strict)).await;
        match refusal {
            None => drop(result.unwrap()),
            Some(words) => drop(fails(result, Kind::Failed, &[words])),
        }
    }
}

#[tokio::test]
async fn a_key_that_is_known_with_no_port_is_believed_on_another() {
    if lacks(&[]) {
        return;
    }
    let operator = Operator::new();
    let host = operator.host();
    let (own, other) = (host.read("key.pub"), new_key(&operator.path("other"), &["-t", "ed25519"]));
    let strict = async |lines: String| {
        write(operator.path(FILE), lines);
        connect(&operator.dialer(), target(&host, HostKeys::Strict)).await
    };
    assert!(strict(format!("127.0.0.1 {own}")).await.is_ok());
    fails(strict(format!("127.0.0.1 {other}")).await, Kind::Failed, &["is not known"]);
    fails(strict(format!("127.0.0.1 {own}\n@revoked 127.0.0.1 {own}")).await, Kind::Failed, &["is not known"]);
    fails(strict(format!("127.0.0.1 {own}\n{} {other}", host.name())).await, Kind::Failed, &["changed"]);
}

#[tokio::test]
async fn a_machine_is_known_by_its_providers_keys_or_its_name_and_never_by_its_address() {
    if lacks(&[]) {
        return;
    }
    let operator = Operator::new();
    let host = operator.host();
    let machine = |policy, host_keys: &[&str]| {
        let (name, host_keys) = ("web-1".parse().unwrap(), host_keys.iter().map(|key| (*key).to_owned()).collect());
        let (listed_by, known_as) = ("web".to_owned(), "web-1.abc".to_owned());
        let machine = Machine { name, mark: Mark::default(), listed_by, known_as, has_address: true, host_keys };
        Target { machine: Some(machine), ..target(&host, policy) }
    };
    let earlier = format!("{} {}", host.name(), operator.key);
    write(operator.path(FILE), &earlier);

    connect(&operator.dialer(), machine(HostKeys::Strict, &["ssh-new AAAA", &host.key])).await.unwrap();
    let other = connect(&operator.dialer(), machine(HostKeys::AcceptNew, &[&operator.key])).await;
    fails(other, Kind::Failed, &["has changed", "its provider"]);
    fails(
        connect(&operator.dialer(), machine(HostKeys::AcceptNew, &["rubbish"])).await,
        Kind::Failed,
        &["can be read"],
    );
    fails(connect(&operator.dialer(), machine(HostKeys::Strict, &[])).await, Kind::Failed, &["is not known"]);
    assert_eq!(fs::read_to_string(operator.path(FILE)).unwrap(), earlier);

    connect(&operator.dialer(), machine(HostKeys::AcceptNew, &[])).await.unwrap();
    assert_eq!(lines_openssh_finds(&operator, "web-1.abc"), [2]);
    write(operator.path(FILE), format!("@revoked * {}", host.key));
    fails(connect(&operator.dialer(), machine(HostKeys::Strict, &[&host.key])).await, Kind::Failed, &["revoked"]);
}

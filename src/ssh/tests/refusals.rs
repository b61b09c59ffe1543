//! Tests that kpush refuses a host whenever ssh_config makes `ssh` refuse it. Each case is run with both programs.

use std::process::{Command, Stdio};

use super::fixture::*;
use crate::error::Kind;
use crate::inventory::HostKeys;

const KNOWN: &str = ".ssh/known_hosts";

/// Connects with kpush and with `ssh` under `settings`. Both must succeed if `refusal` is `None`. Otherwise both must
/// fail, and kpush's error must contain `refusal`.
async fn compare(operator: &Operator, host: &Host, settings: &str, refusal: Option<&str>) {
    let config = operator.path(".ssh/config");
    write(&config, format!("{settings}\nUserKnownHostsFile {}\n", text(&operator.path(KNOWN))));
    let logins = || host.read("log").matches("for root").count();
    let (before, mut target) = (logins(), host.target("root"));
    target.ssh.host_keys = HostKeys::Strict;
    let result = connect(&operator.dialer(), target).await;
    match refusal {
        None => assert_eq!(result.err(), None, "{settings}"),
        Some(words) => {
            assert!(result.is_err(), "{settings}");
            fails(result, Kind::Failed, &[words]);
            assert_eq!(logins(), before, "{settings}");
        }
    }

    let mut ssh = Command::new("ssh");
    ssh.args(["-F", text(&config), "-i", text(&operator.path(".ssh/id_ed25519")), "-p", &host.port.to_string()]);
    for option in ["BatchMode=yes", "StrictHostKeyChecking=yes", "UpdateHostKeys=no", "IdentityAgent=none"] {
        ssh.args(["-o", option]);
    }
    let output = ssh.args(["root@127.0.0.1", "true"]).stdin(Stdio::null()).output().unwrap();
    assert_eq!(output.status.success(), refusal.is_none(), "{settings}: {output:?}");
}

fn known_host(operator: &Operator) -> Host {
    let host = operator.host();
    write(operator.path(KNOWN), format!("{} {}", host.name(), host.key));
    host
}

/// Gives the host a certificate with the serial number 7, and returns its authority's key.
fn certify(operator: &Operator, host: &Host) -> String {
    let (path, key) = (operator.path("ca"), host.path("key.pub"));
    let authority = new_key(&path, &[]);
    keygen(&["-s", text(&path), "-hI", "host", "-z", "7", "-n", "127.0.0.1", "-V", "-5m:+1h", text(&key)]);
    host.configure(&format!("HostCertificate {}", text(&host.path("key-cert.pub"))));
    authority
}

#[tokio::test]
async fn a_list_of_revoked_keys_counts_and_one_that_cannot_be_read_refuses_all() {
    if lacks(&[]) {
        return;
    }
    let operator = Operator::new();
    let (host, list) = (known_host(&operator), operator.path("revoked keys"));
    let setting = format!("RevokedHostKeys \"{}\"", text(&list));
    compare(&operator, &host, &setting, Some("cannot read the revoked host keys")).await;
    for (lines, refusal) in [
        (String::new(), None),
        (format!("# stolen\n\n{}", operator.key), None),
        (format!("{}  {}", operator.key, host.key.replacen(' ', "\t", 1)), Some("is revoked")),
        (format!("{}no key\n", operator.key), Some("line 2 is not a public key")),
        ("SSHKRL\n\0cut short".to_owned(), Some("cannot read the revoked host keys")),
    ] {
        write(&list, lines);
        compare(&operator, &host, &setting, refusal).await;
    }

    // A revoked key is also refused when the host is new and new keys are accepted.
    write(&list, &host.key);
    write(operator.path(KNOWN), "");
    fails(connect(&operator.dialer(), host.target("root")).await, Kind::Failed, &["is revoked"]);
    assert_eq!(operator.path(KNOWN).metadata().unwrap().len(), 0);

    let without_ssh = operator.dialer_with(|laptop| laptop.ssh_program = operator.path("absent"));
    fails(connect(&without_ssh, host.target("root")).await, Kind::Failed, &["revokedhostkeys", "is not installed"]);
}

#[tokio::test]
async fn keys_certificates_and_authorities_are_revoked_in_either_form() {
    if lacks(&[]) {
        return;
    }
    let operator = Operator::new();
    let host = operator.host();
    let authority = certify(&operator, &host);
    let (list, source, signer) = (operator.path("list"), operator.path("source"), operator.path("ca.pub"));
    let setting = format!("RevokedHostKeys {}", text(&list));
    for known in [format!("@cert-authority * {authority}"), format!("{} {}", host.name(), host.key)] {
        write(operator.path(KNOWN), known);
        for line in [&authority, &host.read("key-cert.pub")] {
            write(&list, line);
            compare(&operator, &host, &setting, Some("is revoked")).await;
        }
        for (line, refusal) in [
            ("serial: 8".to_owned(), None),
            ("serial: 7".to_owned(), Some("is revoked")),
            (format!("sha256: {}", host.key), Some("is revoked")),
            (format!("key: {authority}"), Some("is revoked")),
        ] {
            write(&source, line);
            keygen(&["-k", "-f", text(&list), "-s", text(&signer), text(&source)]);
            compare(&operator, &host, &setting, refusal).await;
        }
    }
}

#[tokio::test]
async fn a_bastion_is_held_to_the_list_too() {
    if lacks(&[]) {
        return;
    }
    let operator = Operator::new();
    let (bastion, host) = (operator.host(), operator.host());
    write(operator.path(".ssh/revoked"), &bastion.key);
    write(operator.path(".ssh/config"), "RevokedHostKeys ~/.ssh/revoked\n");
    let mut target = host.target("root");
    target.ssh.jump = Some(format!("root@127.0.0.1:{}", bastion.port));
    fails(connect(&operator.dialer(), target).await, Kind::Failed, &["bastion", "is revoked"]);
    assert_eq!(host.connections(), 0);
}

#[tokio::test]
async fn limits_on_algorithms_and_sizes_hold() {
    if lacks(&[]) {
        return;
    }
    let operator = Operator::new();
    let host = known_host(&operator);
    let certificates_only = "HostKeyAlgorithms ssh-ed25519-cert-v01@openssh.com";
    compare(&operator, &host, "HostKeyAlgorithms ssh-ed25519", None).await;
    compare(&operator, &host, "HostKeyAlgorithms -ssh-ed25519*", Some("handshake failed")).await;
    compare(&operator, &host, certificates_only, Some("handshake failed")).await;

    write(operator.path(KNOWN), format!("@cert-authority * {}", certify(&operator, &host)));
    compare(&operator, &host, certificates_only, None).await;
    compare(&operator, &host, "CASignatureAlgorithms rsa-sha2-512", Some("signed with ssh-ed25519")).await;

    let key = new_key(&host.path("rsa"), &["-t", "rsa", "-b", "2048"]);
    host.configure(&format!("HostKey {}", text(&host.path("rsa"))));
    write(operator.path(KNOWN), format!("{} {key}", host.name()));
    compare(&operator, &host, "RequiredRSASize 2048", None).await;
    compare(&operator, &host, "RequiredRSASize 3072", Some("it has 2048 bits")).await;
}

#[tokio::test]
async fn a_known_hosts_command_vouches_contradicts_and_revokes() {
    if lacks(&[]) {
        return;
    }
    let operator = Operator::new();
    let host = operator.host();
    let (script, calls) = (operator.path("keys of.sh"), operator.path("calls"));
    let setting = format!(r#"KnownHostsCommand /bin/sh "{}" %H %I %t %K %f %p '%%H b' c\ d"#, text(&script));
    let print = |line: &str| format!("printf '%s|' \"$@\" >>{0}; echo >>{0}; echo \"{1}\"", text(&calls), line.trim());
    write(&script, print(&format!("$1 {}", host.key)));
    compare(&operator, &host, &setting, None).await;
    let calls_made = std::fs::read_to_string(&calls).unwrap();
    let calls_made = Vec::from_iter(calls_made.lines());
    assert_eq!(calls_made.len(), 4);
    assert_eq!(calls_made[1], calls_made[3], "the arguments of kpush and of ssh, once they have the key");

    write(&script, print(&format!("$1 {}", operator.key)));
    compare(&operator, &host, &setting, Some("has changed")).await;

    write(operator.path(KNOWN), format!("{} {}", host.name(), host.key));
    write(&script, print(&format!("@revoked * {}", host.key)));
    compare(&operator, &host, &setting, Some("is revoked")).await;
    write(&script, "echo the directory is down >&2; exit 1");
    compare(&operator, &host, &setting, Some("the directory is down")).await;
}

#[tokio::test]
async fn the_second_global_file_counts_without_a_configuration() {
    if lacks(&[]) {
        return;
    }
    let operator = Operator::new();
    let host = known_host(&operator);
    write(operator.path("etc/ssh_known_hosts2"), format!("@revoked * {}", host.key));
    fails(connect(&operator.dialer(), host.target("root")).await, Kind::Failed, &["is revoked"]);
}

//! Logging in: keys, the agent, certificates and passwords.

use std::fs;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use super::fixture::*;
use crate::error::Kind;
use crate::ssh::Target;

fn with_key(host: &Host, key: &str) -> Target {
    let mut target = host.target("root");
    target.ssh.key = Some(key.into());
    target
}

struct Agent {
    socket: PathBuf,
    _process: tokio::process::Child,
}

impl Agent {
    async fn start(operator: &Operator) -> Self {
        let socket = operator.path("agent");
        let mut agent = tokio::process::Command::new("ssh-agent");
        agent.arg("-Da").arg(&socket).stdout(Stdio::null());
        let _process = agent.kill_on_drop(true).spawn().unwrap();
        until("the agent", || UnixStream::connect(&socket).is_ok()).await;
        Self { socket, _process }
    }

    /// Adds a key to the agent and deletes its file, so that only the agent can sign with it.
    fn take(&self, key: PathBuf) {
        let mut add = Command::new("ssh-add");
        add.arg("-q").arg(&key).env("SSH_AUTH_SOCK", &self.socket);
        assert!(add.status().unwrap().success());
        fs::remove_file(key).unwrap();
    }
}

#[tokio::test]
async fn keys_of_each_type_and_format_log_in() {
    if lacks(&[]) {
        return;
    }
    let operator = Operator::new();
    let host = Host::start("", "");
    for (written, file, options) in [
        ("~/rsa", "rsa", &["-t", "rsa", "-b", "2048"][..]),
        ("~/pem", "pem", &["-t", "rsa", "-b", "2048", "-m", "PEM"]),
        ("keys/a b", "cluster/keys/a b", &["-t", "ecdsa"]),
        ("~/p521", "p521", &["-t", "ecdsa", "-b", "521"]),
    ] {
        write(host.path("authorized"), new_key(&operator.path(file), options));
        let session = connect(&operator.dialer(), with_key(&host, written)).await;
        assert_eq!(stdout(&session.unwrap(), "echo in").await, "in\n");
    }
}

#[tokio::test]
async fn a_failed_login_says_what_was_tried() {
    if lacks(&[]) {
        return;
    }
    let operator = Operator::new();
    let host = Host::start("", "");
    let refused = connect(&operator.dialer(), host.target("root")).await;
    let words = ["as root", "id_ed25519: refused", "accepts: publickey"];
    fails(refused, Kind::Failed, &words);
    assert_eq!(host.connections(), 1);
    let missing = connect(&operator.dialer(), with_key(&host, "~/absent")).await;
    fails(missing, Kind::Failed, &["cannot read the SSH key", "absent"]);

    host.configure("MaxAuthTries 1");
    let thrown_out = connect(&operator.dialer(), host.target("root")).await;
    fails(thrown_out, Kind::Failed, &["Too many authentication failures"]);

    fs::remove_file(operator.path(".ssh/id_ed25519")).unwrap();
    let keyless = connect(&operator.dialer(), host.target("root")).await;
    fails(keyless, Kind::Failed, &["no key was found"]);
}

#[tokio::test]
async fn the_agent_signs_and_a_named_key_goes_first() {
    if lacks(&["ssh-agent", "ssh-add"]) {
        return;
    }
    let operator = Operator::new();
    let agent = Agent::start(&operator).await;
    new_key(&operator.path("unwanted"), &[]);
    agent.take(operator.path("unwanted"));
    let key = new_key(&operator.path("rsa"), &["-t", "rsa", "-b", "2048"]);
    agent.take(operator.path("rsa"));
    let host = Host::start(&key, "");
    let dialer = operator.dialer_with(|laptop| laptop.agent = Some(agent.socket.clone()));
    connect(&dialer, host.target("root")).await.unwrap();
    host.configure("MaxAuthTries 1");
    connect(&dialer, with_key(&host, "~/rsa.pub")).await.unwrap();

    let stale = operator.dialer_with(|laptop| laptop.agent = Some(operator.path("gone")));
    let other = operator.host();
    connect(&stale, other.target("root")).await.unwrap();
}

#[tokio::test]
async fn a_passphrase_is_asked_once_and_only_for_a_key_that_a_host_accepts() {
    if lacks(&[]) {
        return;
    }
    let operator = Operator::new();
    new_key(&operator.path(".ssh/id_rsa"), &["-N", "unwanted"]);
    let key = new_key(&operator.path(".ssh/id_ecdsa"), &["-N", "open sesame"]);
    let host = Host::start(&key, "");
    let unasked = connect(&operator.dialer(), host.target("root")).await;
    fails(unasked, Kind::Failed, &["id_ecdsa: it needs a passphrase"]);

    operator.will_type(&["slip", "open sesame"]);
    let targets = vec![host.target("root"); 3];
    for session in operator.on_terminal().connect_all(&targets).await {
        session.unwrap();
    }
    let [first, second] = operator.asked().try_into().unwrap();
    assert!(first.ends_with("id_ecdsa") && second.starts_with("Wrong passphrase"));
}

#[tokio::test]
async fn user_certificates_log_in_from_a_file_or_the_agent() {
    if lacks(&["ssh-agent", "ssh-add"]) {
        return;
    }
    let operator = Operator::new();
    let (ca, key) = (operator.path("ca"), operator.path(".ssh/id_ed25519"));
    new_key(&ca, &[]);
    let host = Host::start("", &format!("TrustedUserCAKeys {}.pub", text(&ca)));
    keygen(&["-s", text(&ca), "-I", "me", "-n", "root", text(&key)]);
    connect(&operator.dialer(), host.target("root")).await.unwrap();

    let agent = Agent::start(&operator).await;
    agent.take(key);
    let dialer = operator.dialer_with(|laptop| laptop.agent = Some(agent.socket.clone()));
    connect(&dialer, host.target("root")).await.unwrap();
    assert_eq!(host.read("log").matches("Accepted publickey").count(), 2);
}

#[tokio::test]
async fn a_password_is_asked_once_and_a_wrong_one_is_tried_once() {
    if lacks(&[]) {
        return;
    }
    for method in ["PasswordAuthentication", "KbdInteractiveAuthentication"] {
        let operator = Operator::new();
        let host = Host::start("", &format!("{method} yes\nUsePAM yes\nPermitRootLogin yes"));
        let targets = vec![host.target("root"); 2];
        let unasked = connect(&operator.dialer(), host.target("root")).await;
        fails(unasked, Kind::Failed, &["password: none was typed"]);

        operator.will_type(&["wrong", PASSWORD]);
        for refused in operator.on_terminal().connect_all(&targets).await {
            fails(refused, Kind::Failed, &["password: ", "refused"]);
        }
        assert_eq!(host.password_tries(), 1, "{method}");
        for session in operator.on_terminal().connect_all(&targets).await {
            session.unwrap();
        }
        assert_eq!(operator.asked(), ["SSH password for root"; 2]);
    }
}

#[tokio::test]
async fn ssh_config_picks_the_agent_the_identities_and_the_known_hosts() {
    if lacks(&["ssh-agent", "ssh-add"]) {
        return;
    }
    let operator = Operator::new();
    let (ca, key) = (operator.path("ca"), operator.path("held"));
    new_key(&ca, &[]);
    new_key(&key, &[]);
    let agent = Agent::start(&operator).await;
    agent.take(key.clone());
    keygen(&["-s", text(&ca), "-I", "me", "-n", "root", text(&key)]);
    let host = Host::start("", &format!("TrustedUserCAKeys {}.pub", text(&ca)));
    let (socket, known) = (text(&agent.socket), operator.path("my hosts"));
    let config =
        format!("IdentityAgent {socket}\nCertificateFile ~/held-cert.pub\nUserKnownHostsFile \"{}\"\n", text(&known));
    write(operator.path(".ssh/config"), &config);
    connect(&operator.dialer(), host.target("root")).await.unwrap();
    assert!(fs::read_to_string(known).unwrap().starts_with(&host.name()));

    write(operator.path(".ssh/config"), config + "IdentitiesOnly yes\n");
    let refused = connect(&operator.dialer(), host.target("root")).await;
    let error = fails(refused, Kind::Failed, &["id_ed25519: refused"]);
    assert!(!error.evidence.concat().contains("agent"));
}

#[tokio::test]
async fn an_sshd_with_only_fips_algorithms_lets_kpush_in() {
    if lacks(&[]) {
        return;
    }
    let operator = Operator::new();
    for curve in [256, 384, 521] {
        let host = operator.host();
        host.configure(&format!("KexAlgorithms ecdh-sha2-nistp{curve}\nCiphers aes256-ctr\nMACs hmac-sha2-512"));
        let session = connect(&operator.dialer(), host.target("root")).await;
        assert_eq!(stdout(&session.unwrap(), "echo in").await, "in\n");
    }
}

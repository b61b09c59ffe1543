//! Tests that no secret passes through a sudo that logs, and that the sudoers line which kpush suggests stops the
//! logging.

use std::fs;
use std::path::Path;
use std::process::Stdio;

use super::fixture::*;
use crate::error::Kind;
use crate::ssh::Dialer;

const SECRET: &str = "marker-authority-key";

fn dialer(operator: &Operator) -> Dialer {
    operator.dialer_with(|laptop| laptop.sudo_password = Some(PASSWORD.into()))
}

fn add_to_sudoers(host: &Host, lines: &str) {
    write(host.path("etc/sudoers"), format!("{}{lines}\n", host.read("etc/sudoers")));
}

/// Starts a host whose sudo logs into the host's folder, because the fixture's /var/log lasts for only one connection.
fn host_with(operator: &Operator, lines: &str) -> Host {
    let host = operator.host();
    add_to_sudoers(&host, &format!("Defaults iolog_dir={}, !compress_io, iolog_flush", text(&host.path("io"))));
    add_to_sudoers(&host, lines);
    host
}

fn all_text(path: &Path) -> String {
    match fs::read_dir(path) {
        Ok(entries) => entries.map(|entry| all_text(&entry.unwrap().path())).collect(),
        Err(_) => String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned(),
    }
}

/// Sends the secret to the host, and has a script print it on both stdout and stderr.
async fn echo_secret(operator: &Operator, host: &Host, user: &str) {
    let session = connect(&dialer(operator), host.target(user)).await.unwrap();
    let output = session.run("key=$(cat); echo $key; echo $key >&2", SECRET.as_bytes(), LONG).await.unwrap();
    assert_eq!((output.stdout.trim_ascii(), output.stderr.trim()), (SECRET.as_bytes(), SECRET));
}

#[tokio::test]
async fn every_way_to_log_is_refused_and_mended_by_the_line_that_is_named() {
    if lacks(&["sudo"]) {
        return;
    }
    let operator = Operator::new();
    for (user, lines) in [
        ("free", "Defaults log_input"),
        ("asked", "Defaults log_output, log_input, use_pty"),
        ("free", "Defaults:free log_output"),
        ("free", "Defaults@ALL log_input"),
        ("free", "Defaults>root log_output"),
        ("free", "Defaults!/bin/sh log_input"),
        ("free", "Defaults log_stdin"),
        ("free", "Defaults log_stdout"),
        ("free", "Defaults log_stderr"),
        ("free", "free ALL=(ALL) NOPASSWD:LOG_INPUT: ALL"),
        ("asked", "asked ALL=(ALL) LOG_OUTPUT: ALL"),
    ] {
        let host = host_with(&operator, lines);
        let refused = connect(&dialer(&operator), host.target(user)).await;
        assert!(refused.is_err(), "{lines}");
        let help = fails(refused, Kind::Failed, &["sudo logs the input or output"]).help.unwrap();
        let log = all_text(&host.path("io"));
        assert!(log.contains("/bin/sh"), "{lines} made no log");
        assert!(!log.contains("kpush_answer") && !log.contains(PASSWORD), "{lines}: {log}");

        add_to_sudoers(&host, help.split('`').nth(1).unwrap());
        echo_secret(&operator, &host, user).await;
        assert!(!all_text(&host.path("io")).contains(SECRET), "{lines}");
        assert_eq!(host.password_tries(), if user == "asked" { 2 } else { 0 }, "{lines}");
    }
}

#[tokio::test]
async fn a_sudo_that_logs_to_a_server_is_refused() {
    if lacks(&["sudo", "/usr/sbin/sudo_logsrvd"]) {
        return;
    }
    let operator = Operator::new();
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let (settings, logs) = (operator.path("logsrvd.conf"), operator.path("io"));
    write(
        &settings,
        format!(
            "[server]\nlisten_address = 127.0.0.1:{port}\nserver_log = stderr\npid_file =\n\
             [iolog]\niolog_dir = {}\n[eventlog]\nlog_type = none\n",
            text(&logs)
        ),
    );
    let mut server = tokio::process::Command::new("/usr/sbin/sudo_logsrvd");
    let _server = server.args(["-n", "-f", text(&settings)]).stderr(Stdio::null()).kill_on_drop(true).spawn().unwrap();
    until("the log server listen", || std::net::TcpStream::connect(("127.0.0.1", port)).is_ok()).await;

    let host = host_with(&operator, &format!("Defaults log_input, log_servers=127.0.0.1:{port}"));
    let refused = connect(&dialer(&operator), host.target("free")).await;
    let help = fails(refused, Kind::Failed, &["sudo logs"]).help.unwrap();
    until("the server's log", || all_text(&logs).contains("/bin/sh")).await;
    add_to_sudoers(&host, help.split('`').nth(1).unwrap());
    echo_secret(&operator, &host, "free").await;
    assert!(!all_text(&logs).contains(SECRET));
}

#[tokio::test]
async fn logging_that_does_not_reach_kpushs_streams_is_no_obstacle() {
    if lacks(&["sudo"]) {
        return;
    }
    let operator = Operator::new();
    for (user, lines) in [
        ("root", "Defaults log_input, log_output"),
        ("free", "Defaults:asked log_input, log_output"),
        ("free", "Defaults!/usr/bin/id log_input, log_output"),
        ("free", "Defaults use_pty, log_ttyin, log_ttyout"),
    ] {
        let host = host_with(&operator, lines);
        echo_secret(&operator, &host, user).await;
        assert!(!all_text(&host.path("io")).contains(SECRET), "{lines}");
    }
}

#[tokio::test]
async fn logging_that_is_switched_on_meanwhile_is_refused_at_the_next_connection() {
    if lacks(&["sudo"]) {
        return;
    }
    let operator = Operator::new();
    let host = host_with(&operator, "");
    let session = connect(&dialer(&operator), host.target("free")).await.unwrap();
    add_to_sudoers(&host, "Defaults log_input");
    session.run("kill $$", b"", LONG).await.ok();
    fails(session.run("cat", SECRET.as_bytes(), LONG).await, Kind::Failed, &["sudo logs"]);
    assert!(!all_text(&host.path("io")).contains(SECRET));
}

//! Tests the shell that takes a host's transfers beside its other requests.

use std::time::Duration;

use super::fixture::*;
use crate::error::Kind;
use crate::ssh::Session;
use crate::timeline::count_queueing;

async fn session(user: &str, settings: &str) -> (Operator, Host, Session) {
    let operator = Operator::new();
    let host = Host::start(&operator.key, settings);
    operator.will_type(&[PASSWORD]);
    let session = connect(&operator.on_terminal(), host.target(user)).await.unwrap();
    (operator, host, session)
}

/// The process of the shell that takes the next transfer.
async fn transfers_shell(session: &Session) -> String {
    String::from_utf8(session.run_transfer("echo $$", LONG).await.unwrap().stdout).unwrap()
}

#[tokio::test]
async fn a_request_does_not_wait_for_an_upload() {
    if lacks(&["sudo"]) {
        return;
    }
    for user in ["root", "free"] {
        let (operator, host, session) = session(user, "MaxSessions 2").await;
        let (at, file) = (format!("cd {}", text(&host.path(""))), operator.path("upload"));
        write(&file, vec![7; 8 << 20]);
        stdout(&session, &format!("{at}; mkfifo go")).await;
        // The upload reads nothing until the request has run, so it fills its channel's window.
        let held = format!("{at}; echo >>runs; read go <go; echo $(id -u) $(wc -c)");
        let release = async {
            host.started(1).await;
            stdout(&session, &format!("{at}; echo >go")).await
        };
        let (upload, _) = tokio::join!(session.run_with_file(&held, &file, 0, &|_| {}), release);
        assert_eq!(upload.unwrap().stdout, b"0 8388608\n");
        assert_eq!(host.connections(), 1);
    }
}

#[tokio::test]
async fn the_time_behind_another_request_is_counted_as_queueing() {
    if lacks(&["sudo"]) {
        return;
    }
    let (_operator, _host, session) = session("root", "").await;
    let request = async |script| count_queueing(stdout(&session, script)).await.1;
    let (first, second) = tokio::join!(biased; request("sleep 0.2"), request("true"));
    assert!(first < second && second >= Duration::from_millis(200), "{first:?} and {second:?}");
}

#[tokio::test]
async fn there_is_no_second_shell_where_sshd_refuses_it_or_sudo_wants_a_password() {
    if lacks(&["sudo"]) {
        return;
    }
    for (user, settings, tries) in [("root", "MaxSessions 1", 0), ("asked", "MaxSessions 2", 1)] {
        let (_operator, host, session) = session(user, settings).await;
        for _ in 0..2 {
            assert_eq!(transfers_shell(&session).await, stdout(&session, "echo $$").await);
        }
        assert_eq!((host.connections(), host.password_tries()), (1, tries));
        assert!(host.read("log").matches("no more sessions").count() <= 1);
    }
}

#[tokio::test]
async fn the_second_shell_is_replaced_after_a_pause_or_a_cut() {
    if lacks(&[]) {
        return;
    }
    let (_operator, host, session) = session("root", "MaxSessions 10").await;
    let first = transfers_shell(&session).await;
    assert_eq!(transfers_shell(&session).await, first);
    skip(Duration::from_secs(6)).await;
    assert_ne!(transfers_shell(&session).await, first);

    host.cut();
    // The first request may be sent before the cut is noticed.
    let _ = session.run("", b"", LONG).await;
    let main = stdout(&session, "echo $$").await;
    assert_ne!(transfers_shell(&session).await, main);
    assert_eq!(host.connections(), 2);
}

#[tokio::test]
async fn a_shell_that_is_given_up_ends_although_its_connection_stays() {
    if lacks(&[]) {
        return;
    }
    let (_operator, _host, session) = session("root", "MaxSessions 2").await;
    transfers_shell(&session).await;
    let process = format!("/proc/{}", stdout(&session, "echo $$").await.trim());
    fails(session.run("sleep 1", b"", Duration::from_millis(100)).await, Kind::Unreachable, &["did not finish"]);
    until("the shell's end", || !std::path::Path::new(&process).join("fd/0").exists()).await;
}

//! Tests the request protocol: what a script receives, and that nothing it does disturbs the next script.

use std::io::Write as _;
use std::process::{Command, Stdio};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::TryStreamExt as _;
use futures::future::join_all;
use tokio::io::{AsyncReadExt as _, AsyncWriteExt as _};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};

use super::fixture::*;
use crate::error::Kind;
use crate::names::Digest;
use crate::ssh::input::Input;
use crate::ssh::{Dialer, Session};

async fn session(user: &str) -> (Operator, Host, Session) {
    let operator = Operator::new();
    let host = operator.host();
    let session = connect(&operator.dialer(), host.target(user)).await;
    (operator, host, session.unwrap())
}

fn noise(size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    aws_lc_rs::rand::fill(&mut bytes).unwrap();
    bytes
}

#[tokio::test]
async fn scripts_run_as_root_in_a_fresh_known_environment() {
    if lacks(&["sudo"]) {
        return;
    }
    for user in ["root", "free"] {
        let (_operator, _host, session) = session(user).await;
        stdout(&session, "cd /tmp; umask 0; left=over; exec >/dev/null").await;
        assert_eq!(
            stdout(&session, "echo $(id -u) $PWD $(umask) $LC_ALL $PATH $# $left; cat").await,
            "0 / 0077 C /usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin 0\n"
        );
        assert_eq!(session.hostname(), "127.0.0.1");
    }
}

#[tokio::test]
async fn bytes_arrive_intact_both_ways() {
    if lacks(&[]) {
        return;
    }
    let (_operator, _host, session) = session("root").await;
    // The input is larger than the SSH windows of both directions, so this hangs unless reading and writing overlap.
    let input = noise(10 << 20);
    let padding = "# é padding\n".repeat(40_000);
    let script = format!("{padding}head -c 3 >/dev/null; head -c 5; cat; printf é >&2; exit 7");
    let output = session.run(&script, &input, LONG).await.unwrap();
    assert_eq!((output.status, output.stderr.as_str()), (7, "é"));
    assert!(output.stdout == input[3..]);
    fails(session.run("a\0b", b"", LONG).await, Kind::Failed, &["NUL"]);
}

#[tokio::test]
async fn scripts_that_begin_alike_run_whole() {
    if lacks(&["bash"]) {
        return;
    }
    for is_bash in [false, true] {
        let operator = Operator::new();
        let host = operator.host();
        if is_bash {
            write(host.path("sh-is-bash"), "");
        }
        let session = connect(&operator.dialer(), host.target("root")).await.unwrap();
        // The pieces have an odd size, so that a block ends at each of their bytes, also within a character.
        let text = |pieces: usize, end: &str| "%s\\n é\n\u{81}\n\n".repeat(pieces) + end;
        for (pieces, end) in [(9000, "a"), (9000, "b"), (400, "c"), (9000, "a"), (12_000, "d"), (0, "e"), (11_000, "f")]
        {
            let text = text(pieces, end);
            assert!(stdout(&session, &format!("printf %s '{text}'")).await == text, "{pieces} {end} {is_bash}");
        }
    }
}

#[tokio::test]
async fn no_script_upsets_the_next() {
    if lacks(&[]) {
        return;
    }
    let (_operator, host, session) = session("root").await;
    let input = b"echo this is input\n".repeat(20_000);
    for (script, status) in [
        ("", 0),
        ("exit 3", 3),
        ("head -c 10", 0),
        ("set -e; false; exit 0", 1),
        ("if then 'unfinished", 2),
        ("exec <&- >&- 2>&-", 0),
        ("exec true", 0),
        ("set; set -x; trap 'exit 9' EXIT", 9),
        ("sh -c 'kill -9 $$'", 137),
    ] {
        for input in [&input[..], b""] {
            let output = session.run(script, input, LONG).await.unwrap();
            assert_eq!(output.status, status, "{script}");
            assert_eq!(stdout(&session, "echo next").await, "next\n", "{script}");
        }
    }
    assert_eq!(host.connections(), 1);
}

#[tokio::test]
async fn a_daemon_neither_hangs_a_request_nor_writes_into_the_next() {
    if lacks(&[]) {
        return;
    }
    let (_operator, host, session) = session("root").await;
    let at = format!("cd {}", text(&host.path("")));
    let daemon = "timeout 60 sh -c 'read go <go; trap \"\" PIPE; echo late; echo late >&2; : >done'";
    stdout(&session, &format!("{at}; mkfifo go done; {daemon} &")).await;
    let next = format!("{at}; echo >go; cat done; echo next");
    assert_eq!(stdout(&session, &next).await, "next\n");
}

#[test]
fn a_truncated_script_never_runs_in_dash_or_bash() {
    if lacks(&["dash", "bash"]) {
        return;
    }
    for shell in ["dash", "bash"] {
        for (size, runs) in [(10, true), (11, false)] {
            let mut child = Command::new(shell)
                .args(["-c", include_str!("../serve.sh")])
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .stderr(Stdio::null())
                .spawn()
                .unwrap();
            write!(child.stdin.take().unwrap(), "M 0 {size} 0\necho ran\n#").unwrap();
            let output = String::from_utf8(child.wait_with_output().unwrap().stdout).unwrap();
            assert_eq!(output.contains("ran\n\x1eM 0\n"), runs, "{shell}: {output:?}");
            assert_eq!(output.contains("ran"), runs);
        }
    }
}

#[tokio::test]
async fn requests_are_framed_where_sh_is_bash() {
    if lacks(&["bash"]) {
        return;
    }
    let operator = Operator::new();
    let host = operator.host();
    write(host.path("sh-is-bash"), "");
    host.configure("SetEnv TMOUT=900");
    let session = connect(&operator.dialer(), host.target("root")).await.unwrap();
    assert_eq!(stdout(&session, "echo ${TMOUT-no limit}").await, "no limit\n");
    let script = "set -e; echo ${BASH_VERSION:+bash} é; head -c 2; false; echo on";
    for _ in 0..2 {
        let output = session.run(script, b"abcdef", LONG).await.unwrap();
        assert_eq!((output.status, &*output.stdout), (1, "bash é\nab".as_bytes()));
    }
}

#[tokio::test]
async fn neither_script_nor_input_shows_in_a_command_line_or_environment() {
    if lacks(&["sudo"]) {
        return;
    }
    let (_operator, _host, session) = session("free").await;
    let secret = hex::encode(noise(16));
    let look = "cat /proc/[0-9]*/cmdline /proc/self/environ 2>/dev/null";
    let planted = format!("sh -c '{look}; :' {secret}");
    for (script, shows) in [(format!("{look} # {secret}"), false), (planted, true)] {
        let output = session.run(&script, secret.as_bytes(), LONG).await.unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stdout).contains(&secret), shows);
    }
}

#[tokio::test]
async fn output_is_bounded() {
    if lacks(&[]) {
        return;
    }
    let (_operator, _host, session) = session("root").await;
    let most = session.run("head -c 64M /dev/zero", b"", LONG).await;
    assert_eq!(most.unwrap().stdout.len(), 64 << 20);
    fails(session.run("yes", b"", LONG).await, Kind::Failed, &["more than 64 MB"]);
    assert_eq!(stdout(&session, "echo next").await, "next\n");
}

#[tokio::test]
async fn callers_queue_and_each_gets_its_own_answer() {
    if lacks(&[]) {
        return;
    }
    let (_operator, _host, session) = session("root").await;
    let scripts: Vec<_> = (0..50).map(|n| format!("printf {n}")).collect();
    let answers = join_all(scripts.iter().map(|script| stdout(&session, script))).await;
    assert_eq!(answers, (0..50).map(|n| n.to_string()).collect::<Vec<_>>());
}

#[tokio::test]
async fn after_a_timeout_a_drop_or_a_cut_the_next_call_reconnects() {
    if lacks(&[]) {
        return;
    }
    let (_operator, host, session) = session("root").await;
    let stuck = host.endless_script();
    let started = |count| host.started(count);

    let expire = async {
        started(1).await;
        skip(Duration::from_secs(30)).await;
    };
    let (result, queued, ()) = tokio::join!(
        biased;
        session.run(&stuck, b"", Duration::from_secs(30)),
        stdout(&session, "echo 1"),
        expire
    );
    fails(result, Kind::Unreachable, &["within 30s", "still be running"]);
    assert_eq!(queued, "1\n");

    tokio::select! {
        _ = session.run(&stuck, b"", LONG) => panic!("the script ended"),
        () = started(2) => {}
    }
    assert_eq!(stdout(&session, "echo 2").await, "2\n");

    let cut = async {
        started(3).await;
        host.cut();
    };
    let unread = vec![0; 8 << 20];
    let (result, ()) = tokio::join!(session.run(&stuck, &unread, LONG), cut);
    fails(result, Kind::Unreachable, &["connection broke"]);
    assert_eq!(stdout(&session, "echo 3").await, "3\n");
    assert_eq!((host.read("runs").len(), host.connections()), (3, 4));
}

#[tokio::test]
async fn a_file_is_streamed_with_progress() {
    if lacks(&[]) {
        return;
    }
    let (operator, _host, session) = session("root").await;
    let (path, content) = (operator.path("upload"), noise((12 << 20) + 1));
    write(&path, &content);
    let reports = Mutex::new(Vec::new());
    let progress = |sent| reports.lock().unwrap().push(sent);
    let output = session.run_with_file("sha256sum", &path, 0, &progress).await;
    assert!(output.unwrap().stdout.starts_with(Digest::of(&content).as_str().as_bytes()));
    let reports = reports.into_inner().unwrap();
    assert!(reports.len() > 10 && reports.is_sorted());
    assert_eq!(reports.last(), Some(&(content.len() as u64)));

    let early = session.run_with_file("exit 4", &path, 0, &drop).await;
    assert_eq!(early.unwrap().status, 4);
    let shrink = |_| write(&path, "");
    let shrunk = session.run_with_file("cat >/dev/null", &path, 0, &shrink).await;
    fails(shrunk, Kind::Failed, &["cannot read", "upload"]);
    assert_eq!(stdout(&session, "echo next").await, "next\n");
}

/// The port of a relay to `port` that holds up every answer, and how many bytes it has carried to the host.
async fn far_away(port: u16) -> (u16, Arc<AtomicUsize>) {
    let (listener, carried) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), Arc::new(AtomicUsize::new(0)));
    let found = (listener.local_addr().unwrap().port(), Arc::clone(&carried));
    let carry = async |mut from: OwnedReadHalf, mut to: OwnedWriteHalf, delay: u64, count: &AtomicUsize| {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(size @ 1..) = from.read(&mut buffer).await {
            tokio::time::sleep(Duration::from_millis(delay)).await;
            count.fetch_add(size, SeqCst);
            to.write_all(&buffer[..size]).await.ok();
        }
    };
    tokio::spawn(async move {
        let (near, far) = (listener.accept().await.unwrap().0, TcpStream::connect(("127.0.0.1", port)).await.unwrap());
        let ((asks, answered), (answers, asked), back) = (near.into_split(), far.into_split(), AtomicUsize::new(0));
        tokio::join!(carry(asks, asked, 0, &carried), carry(answers, answered, 10, &back));
    });
    found
}

#[tokio::test]
async fn a_file_for_a_far_host_is_compressed_and_arrives_as_it_was() {
    if lacks(&[]) {
        return;
    }
    let operator = Operator::new();
    let host = operator.host();
    let ((port, carried), mut target) = (far_away(host.port).await, host.target("root"));
    target.ssh.port = Some(port);
    let session = connect(&operator.dialer(), target).await.unwrap();
    let (path, content) = (operator.path("upload"), [b"0\n".repeat(6 << 20), noise((1 << 20) + 1)].concat());
    write(&path, &content);
    for offset in [0, 12_345, content.len()] {
        let reached = AtomicUsize::new(offset);
        let progress = |sent| reached.store(sent as usize, SeqCst);
        let output = session.run_with_file("sha256sum", &path, offset as u64, &progress).await;
        assert!(output.unwrap().stdout.starts_with(Digest::of(&content[offset..]).as_str().as_bytes()));
        assert_eq!(reached.into_inner(), content.len());
    }
    assert!(carried.load(SeqCst) < 3 << 20, "{carried:?}");

    assert_eq!(session.run_with_file("exit 4", &path, 0, &drop).await.unwrap().status, 4);
    assert_eq!((stdout(&session, "echo next").await.as_str(), host.connections()), ("next\n", 1));
}

#[tokio::test]
async fn a_file_that_would_hardly_shrink_is_sent_as_it_is() {
    let folder = tempfile::tempdir().unwrap();
    let (path, text, noise) = (folder.path().join("upload"), b"text\n".repeat(200_000), noise(1 << 20));
    for (content, offset, is_packed) in [
        ([&text[..20_000], &noise].concat(), 0, false),
        ([&noise[..], &text].concat(), 0, true),
        ([&text[..], &noise].concat(), text.len(), false),
        (b"a".to_vec(), 0, false),
    ] {
        write(&path, &content);
        let input = Input::of_file(&path, offset as u64, true).await.unwrap();
        assert_eq!(input.size == "packed", is_packed, "{} bytes from {offset}", content.len());
        if !is_packed {
            let sent = input.pieces.map_ok(|piece| piece.bytes.to_vec()).try_concat().await.unwrap();
            assert!(sent == content[offset..]);
        }
    }
}

#[test]
fn what_gzip_cannot_read_is_not_taken_for_a_request() {
    let mut shell = Command::new("sh");
    shell.args(["-c", include_str!("../serve.sh")]).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    let (mut child, stray) = (shell.spawn().unwrap(), "X 0 12 0\necho stray\n#".repeat(20_000));
    let requests = format!("A 0 7 packed\nwc -c\n#{0}\n{stray}{0}\n{stray}0\nB 0 11 0\necho next\n#", stray.len());
    child.stdin.take().unwrap().write_all(requests.as_bytes()).unwrap();
    let output = String::from_utf8(child.wait_with_output().unwrap().stdout).unwrap();
    assert_eq!(output, "0\n\x1eA 0\n\x1eA idle\nnext\n\x1eB 0\n\x1eB idle\n");
}

#[tokio::test]
async fn an_upload_that_stands_still_times_out() {
    if lacks(&[]) {
        return;
    }
    let operator = Operator::new();
    write(operator.path(".ssh/config"), "ServerAliveInterval 1000000\n");
    let host = operator.host();
    let session = connect(&operator.dialer(), host.target("root")).await.unwrap();
    let (path, script) = (operator.path("upload"), host.endless_script());
    write(&path, vec![0; 8 << 20]);
    let age = async {
        host.started(1).await;
        // The clock is advanced repeatedly, because bytes that are still being sent restart the upload's timeout.
        loop {
            skip(Duration::from_secs(121)).await;
        }
    };
    tokio::select! {
        result = session.run_with_file(&script, &path, 0, &drop) => {
            fails(result, Kind::Unreachable, &["no progress for 120s"]);
        }
        () = age => {}
    }
}

/// Fails to compile unless the futures can be spawned.
fn _futures_are_send(dialer: Dialer, session: Session) {
    tokio::spawn(async move {
        dialer.connect_all(&[]).await;
        let _ = session.run("", b"", LONG).await;
        let _ = session.run_with_file("", "".as_ref(), 0, &drop).await;
    });
}

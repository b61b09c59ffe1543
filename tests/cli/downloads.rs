//! Logins and plain HTTP, against a web server of the test's own.
//!
//! The address 0.0.0.0 stands in for another machine: it reaches that server, and is not loopback by name.

use std::io::{BufRead as _, BufReader, Write as _};
use std::net::TcpListener;
use std::sync::mpsc::{Receiver, channel};

use sha2::{Digest as _, Sha256};

use crate::folder::{Folder, INVENTORY};

const PROGRAM: &str = "#!/bin/false\n";
const LOGIN: &str = "user = 'me', password.file = 'password'";
/// `me:marker`
const BASIC: &str = "authorization: Basic bWU6bWFya2Vy";

/// Its port, and the head of each request. `/to/HOST:PORT/PATH` redirects there.
fn serve() -> (u16, Receiver<String>) {
    let listener = TcpListener::bind("127.0.0.1:0").expect("a port");
    let (port, (sender, requests)) = (listener.local_addr().expect("its address").port(), channel());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let head = Vec::from_iter(lines.take_while(|line| !line.is_empty())).join("\n");
            let path = head.split(' ').nth(1).unwrap_or_default();
            let (status, body) = match path.strip_prefix("/to/") {
                Some(place) => (format!("302 Found\r\nlocation: http://{place}"), String::new()),
                None if path.ends_with("sha256sum") => ("200 OK".to_owned(), digest()),
                None => ("200 OK".to_owned(), PROGRAM.to_owned()),
            };
            let _ = sender.send(head);
            let _ = write!(
                stream,
                "HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}",
                body.len()
            );
        }
    });
    (port, requests)
}

fn digest() -> String {
    hex::encode(Sha256::digest(PROGRAM))
}

fn inventory(lines: &str) -> String {
    let others = ["kubernetes", "containerd", "cni-plugins", "etcd"].map(|name| format!("{name} = 'host'\n"));
    format!("{INVENTORY}[artifacts]\n{}{lines}\n", others.concat())
}

/// An artifact's URL, a mirror and an add-on, each with further `keys`.
fn sources(url: &str, keys: &str) -> [String; 3] {
    [
        format!("runc = {{ url = '{url}', {keys} }}"),
        format!("runc = {{ mirror = '{url}', {keys} }}"),
        format!("runc = 'host'\n[addons]\nshop = {{ url = '{url}', {keys} }}"),
    ]
}

fn folder(source: &str) -> Folder {
    Folder::with(&[("kpush.toml", &inventory(source)), ("password", "marker\n")])
}

#[test]
fn plain_http_from_another_machine_needs_a_digest_or_a_pin() {
    let (port, requests) = serve();
    for url in [format!("http://0.0.0.0:{port}/x"), format!("http://127.0.0.1:{port}/to/0.0.0.0:{port}/x")] {
        for (bare, vouched) in sources(&url, "").iter().zip(sources(&url, &format!("sha256 = '{}'", digest()))) {
            let folder = folder(bare);
            let said = folder.kpush("fetch", 2);
            assert!(said.contains("plain HTTP, and has no `sha256` and no pin"), "{said}");
            assert!(
                requests.try_iter().all(|head| head.starts_with("GET /to/")) && !folder.path("kpush.lock").exists()
            );

            folder.write("kpush.toml", &inventory(&vouched));
            folder.kpush("fetch", 0);
            folder.write("kpush.toml", &inventory(bare));
            std::fs::remove_dir_all(folder.path(".cache")).expect("no cache");
            folder.kpush("fetch --locked", 0);
            assert_eq!(requests.try_iter().filter(|head| head.starts_with("GET /x")).count(), 2);
        }
    }
}

#[test]
fn a_login_reaches_its_own_server_and_nothing_else() {
    let ((port, requests), (storage, passed_on)) = (serve(), serve());
    let url = format!("http://127.0.0.1:{port}/to/127.0.0.1:{storage}/to/127.0.0.1:{storage}/x");
    for source in sources(&url, LOGIN) {
        let folder = folder(&source);
        let kept = folder.kpush("fetch", 0) + &folder.kpush("validate --json", 0) + &folder.read("kpush.lock");
        assert!(!kept.contains("marker"), "{kept}");
        let (sent, passed_on) = (Vec::from_iter(requests.try_iter()), Vec::from_iter(passed_on.try_iter()));
        assert!(!sent.is_empty() && sent.iter().all(|head| head.contains(BASIC)), "{sent:?}");
        assert!(passed_on.len() >= 2 && !passed_on.concat().contains("authorization"), "{passed_on:?}");

        // Only a download needs the password.
        std::fs::remove_file(folder.path("password")).expect("no password");
        folder.kpush("fetch", 0);
        std::fs::remove_dir_all(folder.path(".cache")).expect("no cache");
        assert!(folder.kpush("fetch", 2).contains(".password: cannot read"));
    }
}

#[test]
fn a_login_in_a_source_is_refused_and_not_repeated() {
    for login in ["me:marker", "marker", "me:a/marker", "me:a?b#marker"] {
        let url = format!("http://{login}@127.0.0.1:1/x");
        for source in sources(&url, "") {
            let said = folder(&source).kpush("validate", 2);
            assert!(said.contains("may not hold a password") && !said.contains("marker"), "{said}");
        }
    }
    let said = folder("runc.image = 'me:marker@registry.example/runc:1'").kpush("validate", 2);
    assert!(said.contains("[images.registries]") && !said.contains("marker"), "{said}");
    assert!(folder(&format!("runc = {{ path = 'runc', {LOGIN} }}")).kpush("validate", 2).contains("takes no login"));

    let folder = folder("");
    for source in ["http://me:marker@127.0.0.1:1/x", "image:me:marker@localhost:1/runc"] {
        let said = folder.kpush(&format!("upgrade runc --to 1.5.2 --from {source}"), 2);
        assert!(said.contains("--from: ") && !said.contains("marker"), "{said}");
    }
    assert_eq!(folder.read("kpush.toml"), inventory(""));
}

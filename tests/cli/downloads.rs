//! Logins and plain HTTP, against a web server of the test's own.
//!
//! The address 0.0.0.0 stands in for another machine: it reaches that server, and is not loopback by name.

use std::io::{BufRead as _, BufReader, Write as _};
use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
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
                Some(place) => (format!("302 Found\r\nlocation: http://{place}"), Vec::new()),
                None => ("200 OK".to_owned(), content(path.rsplit('/').next().unwrap_or_default())),
            };
            let _ = sender.send(head);
            let _ = write!(stream, "HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n", body.len());
            let _ = stream.write_all(&body);
        }
    });
    (port, requests)
}

fn content(name: &str) -> Vec<u8> {
    match name.strip_suffix(".sha256sum") {
        Some(file) => hex::encode(Sha256::digest(content(file))).into(),
        None if name.starts_with("containerd") => containerd(name),
        None if name.starts_with("stable") => b"v1.36.99\n".into(),
        None => PROGRAM.into(),
    }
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
fn a_passwords_command_runs_once_and_only_for_a_download() {
    let (port, requests) = serve();
    let login = "user = 'me', password.command = ['/bin/sh', '-c', 'echo >>ran; . ./script']";
    for source in sources(&format!("http://127.0.0.1:{port}/to/127.0.0.1:{port}/x"), login) {
        let folder = folder(&source);
        folder.write("script", "echo marker");
        folder.kpush("validate", 0);
        assert!(!folder.path("ran").exists());
        let said = folder.kpush("fetch", 0) + &folder.kpush("fetch", 0);
        let sent = Vec::from_iter(requests.try_iter());
        assert!(sent.len() >= 2 && sent.iter().all(|head| head.contains(BASIC)), "{sent:?}");
        assert!(folder.read("ran") == "\n" && !said.contains("marker"), "{said}");

        folder.write("script", "echo marker; echo marker >&2; exit 3");
        std::fs::remove_dir_all(folder.path(".cache")).expect("no cache");
        let said = folder.kpush("fetch", 2);
        assert!(
            said.contains(".password: /bin/sh: it ended with exit status: 3") && !said.contains("marker"),
            "{said}"
        );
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

/// `openssl s_server` on the folder's files, with the certificate `NAME.crt`.
struct TlsServer(Child, String);

impl TlsServer {
    fn start(folder: &Folder, name: &str) -> Self {
        let mut openssl = Command::new("openssl");
        openssl.args(format!("s_server -WWW -accept 127.0.0.1:0 -cert {name}.crt -key {name}.key").split(' '));
        let mut child =
            openssl.current_dir(folder.path("")).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().expect("openssl");
        let mut lines = BufReader::new(child.stdout.as_mut().expect("its output")).lines().map_while(Result::ok);
        let url = lines.find_map(|line| Some(format!("https://{}", line.strip_prefix("ACCEPT ")?)));
        Self(child, url.expect("its address"))
    }
}

impl Drop for TlsServer {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

#[test]
fn one_mirror_with_its_own_authority_stands_in_for_upstream() {
    let runc = "opencontainers/runc/releases/download/v1.2.3";
    let files =
        Folder::with(&[(&format!("{runc}/runc.amd64"), PROGRAM), (&format!("{runc}/runc.sha256sum"), &digest())]);
    let new =
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -addext subjectAltName=IP:127.0.0.1";
    let script = format!(
        "{new} -subj /CN=ca -keyout ca.key -out ca.crt
         {new} -subj /CN=web -keyout web.key -out web.crt -CA ca.crt -CAkey ca.key -addext basicConstraints=CA:FALSE"
    );
    assert!(
        Command::new("sh").args(["-ec", &script]).current_dir(files.path("")).output().expect("sh").status.success()
    );
    let (server, self_signed) = (TlsServer::start(&files, "web"), TlsServer::start(&files, "ca"));
    let fetch = |top: &str, keys: &str, status| {
        let text = format!("{top}\n{}", inventory(&format!("runc = {{ version = '1.2.3', {keys} }}")));
        let folder = Folder::with(&[("kpush.toml", &text), ("ca.crt", &files.read("ca.crt"))]);
        (folder.kpush("fetch", status), folder)
    };
    assert!(fetch(&format!("mirror = '{}'", server.1), "", 1).0.contains("name the server's authority as `ca`"));
    let with_authority = |url: &str| format!("mirror = {{ url = '{url}', ca = 'ca.crt' }}");
    assert!(fetch(&with_authority(&self_signed.1), "", 1).0.contains("shows an authority's certificate as its own"));

    let lock = fetch(&with_authority(&server.1), "", 0).1.read("kpush.lock");
    assert!(lock.contains(&digest()) && lock.contains("\"upstream\"") && !lock.contains("127.0.0.1"), "{lock}");

    // An artifact's own source outranks the mirror, and does not get its authority.
    let own = format!("url = '{}/{runc}/runc.amd64'", server.1);
    assert!(fetch(&with_authority(&server.1), &own, 1).0.contains("as `ca`"));
    fetch("", &format!("{own}, ca = 'ca.crt'"), 0);
}

#[test]
fn the_mirror_gets_its_login() {
    let (port, requests) = serve();
    let top = format!("mirror = {{ url = 'http://127.0.0.1:{port}/all', {LOGIN} }}\n");
    let folder = Folder::with(&[("kpush.toml", &(top + &inventory(""))), ("password", "marker\n")]);
    folder.kpush("fetch", 0);
    let heads = Vec::from_iter(requests.try_iter());
    let is_right = |head: &String| head.starts_with("GET /all/opencontainers/runc/") && head.contains(BASIC);
    assert!(heads.len() == 2 && heads.iter().all(is_right), "{heads:?}");
}

#[test]
fn a_minor_or_stable_is_looked_up_and_written_down_exactly() {
    let (port, requests) = serve();
    let init = |wish: &str, port: u16, status| {
        let folder = Folder::with(&[]);
        let said = folder.kpush(&format!("init --mirror http://127.0.0.1:{port}/all{wish}"), status);
        (said, if status == 0 { folder.read("kpush.toml") } else { String::new() })
    };
    for (wish, exact) in [("stable", "1.36.99"), ("v1.36", "1.36.99"), ("1.34.3", "1.34.3")] {
        let (said, written) = init(&format!(" --kubernetes {wish}"), port, 0);
        assert!(written.contains(&format!("kubernetes = \"{exact}\"")) && !said.contains("warning"), "{said}");
    }
    assert!(init("", port, 0).1.starts_with("mirror = "));
    let asked = Vec::from_iter(requests.try_iter().filter_map(|head| Some(head.split(' ').nth(1)?.to_owned())));
    assert_eq!(asked, ["/all/release/stable.txt", "/all/release/stable-1.36.txt"]);

    // Nothing listens on port 1, and the server's answer for 1.34 is of another minor.
    for port in [1, port] {
        let (said, written) = init(" --kubernetes 1.34", port, 0);
        assert!(said.contains("taking 1.34.12, the newest that this kpush knows"), "{said}");
        assert!(written.contains("\"1.34.12\""));
    }
    assert!(init(" --kubernetes 1.99", 1, 1).0.contains("name an exact release"));
    assert!(folder("").kpush("upgrade runc --to 1.5", 2).contains("only kubernetes takes a minor"));
}

/// containerd's archive with this in each program.
fn containerd(content: &str) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for name in ["containerd", "containerd-shim-runc-v2", "ctr"] {
        let (text, mut header) = (format!("{PROGRAM}# {content}\n"), tar::Header::new_gnu());
        header.set_size(text.len() as u64);
        archive.append_data(&mut header, format!("bin/{name}"), text.as_bytes()).expect("a member");
    }
    archive.into_inner().expect("an archive")
}

#[test]
fn a_new_folder_gets_todays_static_containerd_and_a_lock_keeps_what_it_has_pinned() {
    let (port, _) = serve();
    let with = |entry: &str| {
        let artifacts = inventory("runc = 'host'").replace("containerd = 'host'", entry);
        format!("mirror = 'http://127.0.0.1:{port}'\n{artifacts}")
    };
    let fetched = |folder: &Folder, flags: &str| {
        let result: serde_json::Value =
            serde_json::from_str(folder.kpush(&format!("fetch --json{flags}"), 0).lines().next().expect("a line"))
                .expect("JSON");
        let file = &result["files"][0];
        (file["version"].to_string(), std::fs::read_to_string(file["path"].as_str().expect("a path")).expect("a file"))
    };
    let (version, program) = fetched(&Folder::with(&[("kpush.toml", &with(""))]), "");
    assert!(version.contains("2.3.4") && program.contains("containerd-static-2.3.4"), "{version} {program}");

    // These make the locks that the first release wrote: of the dynamic archive, for its default and for a named version.
    for (pinned, entry) in [("1.7.34", ""), ("2.1.4", "containerd.version = '2.1.4'")] {
        let dynamic = hex::encode(Sha256::digest(containerd(&format!("containerd-{pinned}-linux-amd64.tar.gz"))));
        let first = with(&format!("containerd = {{ version = '{pinned}', sha256 = '{dynamic}' }}"));
        let folder = Folder::with(&[("kpush.toml", &first)]);
        folder.kpush("fetch", 0);
        folder.write("kpush.toml", &with(entry));
        std::fs::remove_dir_all(folder.path(".cache")).expect("no cache");
        let (version, program) = fetched(&folder, " --locked");
        assert!(version.contains(pinned) && program.contains(&format!("containerd-{pinned}")), "{version} {program}");
    }
}

//! Transfers into the store, and what a share gives out, through a real `sh`.

use super::shell_tests::Scratch;
use super::transfer::SHARE_SH;
use crate::names::Digest;

#[test]
fn a_transfer_goes_on_from_what_has_arrived() {
    let (scratch, digest) = (Scratch::new(), Digest::of("program"));
    let arrived = || scratch.sh(&format!("arrived {digest}"), "").unwrap();
    let stage = |offset: usize, input: &str| scratch.sh(&format!("stage {digest} 7 {offset}"), input);
    assert_eq!(arrived(), "0\n");
    assert!(stage(0, "pro").unwrap_err().contains("broke off"));
    assert!(stage(4, "ram").unwrap_err().contains("has gone"));
    assert!(stage(3, "gr").unwrap_err().contains("broke off"));
    assert_eq!(arrived(), "5\n");
    // Resume from before the end, as when more bytes arrived after kpush had asked.
    stage(4, "ram").unwrap();
    assert_eq!(scratch.list("state/store"), [digest.to_string()]);
    assert_eq!(scratch.read(&format!("state/store/{digest}")), "program");
}

#[test]
fn an_upload_that_cannot_succeed_is_refused_before_it_begins() {
    let (scratch, digest) = (Scratch::new(), Digest::of("program"));
    assert_eq!(scratch.sh(&format!("rm -r $STATE; before_upload {digest} 7"), "").unwrap(), "0\n");
    scratch.write(&format!("state/store/.upload.{digest}.AbC123"), "pro", 0o600);
    assert_eq!(scratch.sh(&format!("before_upload {digest} 7"), "").unwrap(), "3\n");
    assert!(scratch.sh(&format!("PATH=/nowhere; before_upload {digest} 7"), "").unwrap_err().contains("no gzip"));

    let too_large = 1_u64 << 60;
    let refusal = scratch.sh(&format!("before_upload {digest} {too_large}"), "").unwrap_err();
    assert!(refusal.contains("MB free in") && scratch.list("state/store").is_empty(), "{refusal}");
    let pull = format!("curl() {{ :; }}; (pull {digest} {too_large} 127.0.0.1 127.0.0.1:1); echo $?");
    assert_eq!(scratch.sh(&pull, "").unwrap(), "127\n");
}

#[test]
fn a_write_that_fails_is_not_blamed_on_the_digest() {
    let (scratch, digest) = (Scratch::new(), Digest::of("program"));
    let failure = scratch.sh(&format!("tee() {{ cat; false; }}; stage {digest} 7 0"), "program").unwrap_err();
    assert!(failure.contains("could not be written") && !failure.contains("digest"), "{failure}");
    assert!(scratch.list("state/store").is_empty());
}

#[test]
fn a_spoiled_first_part_is_not_kept() {
    let (scratch, digest) = (Scratch::new(), Digest::of("program"));
    scratch.write(&format!("state/store/.upload.{digest}.AbC123"), "\0\0\0", 0o600);
    assert!(scratch.sh(&format!("stage {digest} 7 3"), "gram").unwrap_err().contains("does not have the digest"));
    assert!(scratch.list("state/store").is_empty());
}

#[test]
fn a_writer_that_outlived_its_connection_cannot_touch_the_result() {
    let (scratch, digest) = (Scratch::new(), Digest::of("program"));
    let part = format!("state/store/.upload.{digest}.AbC123");
    scratch.write(&part, "pro", 0o600);
    scratch.sh(&format!("exec 5>>{part} && stage {digest} 7 3 && echo late >&5"), "gram").unwrap();
    assert_eq!(scratch.read(&format!("state/store/{digest}")), "program");
}

#[test]
fn a_host_without_a_working_openssl_hashes_all_the_same() {
    let (scratch, digest) = (Scratch::new(), Digest::of("program"));
    scratch.sh(&format!("openssl() {{ false; }}; stage {digest} 7 0"), "program").unwrap();
}

#[test]
fn a_pull_trusts_no_peer_and_needs_curl() {
    let (scratch, digest) = (Scratch::new(), Digest::of("program"));
    let pull = format!("pull {digest} 7 127.0.0.1 127.0.0.1:1");
    let from_a_stand_in = |answer: &str| scratch.sh(&format!("curl() {{ printf {answer}; }}; {pull}"), "");
    assert!(from_a_stand_in("malware").unwrap_err().contains("does not have the digest"));
    assert!(scratch.list("state/store").is_empty());
    from_a_stand_in("program").unwrap();
    assert_eq!(scratch.sh(&format!("(PATH=/nowhere; {pull}); echo $?"), "").unwrap(), "127\n");
}

#[test]
fn a_share_gives_only_its_artifacts_and_only_to_its_peers() {
    let (scratch, [public, private]) = (Scratch::new(), ["program", "private"].map(Digest::of));
    scratch.write(&format!("state/store/{public}"), "program", 0o755);
    scratch.write(&format!("state/store/{private}"), "private", 0o755);
    scratch.write("state/keys.json", "keys", 0o600);
    scratch.write("share/terms", &format!("lease\n198.51.100.11 198.51.100.12\n{public}\n"), 0o600);
    let get = |from: &str, path: &str| {
        let script = format!("{SHARE_SH}SHARE=$ROOT/share REMOTE_ADDR={from}\nserve_artifact");
        scratch.sh(&script, &format!("GET /{path} HTTP/1.1\r\nHost: peer\r\n\r\n")).unwrap()
    };
    assert_eq!(get("198.51.100.12", &format!("{public}/3")), "HTTP/1.0 200 OK\r\nContent-Length: 4\r\n\r\ngram");
    for stranger in ["198.51.100.1", "198.51.100.120", ""] {
        assert_eq!(get(stranger, &format!("{public}/0")), "");
    }
    let offsets = ["", "8", "-1", "08", "1+1", "99999999999999999999"].map(|offset| format!("{public}/{offset}"));
    for path in offsets.into_iter().chain([format!("{private}/0"), "../keys.json/0".into(), "*/0".into(), "".into()]) {
        assert_eq!(get("198.51.100.11", &path), "HTTP/1.0 404 Not Found\r\n\r\n", "{path}");
    }
}

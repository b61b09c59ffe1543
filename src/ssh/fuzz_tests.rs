//! Fuzzes known_hosts: its lines, the keys in them, and its patterns. A damaged line must never affect another.

use std::fs;
use std::path::Path;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD as BASE64;
use russh::keys::PublicKey;

use super::known_hosts::{KnownHosts, Marker, wildcard};
use crate::fuzz_tests::{Damage, Verdict, fuzz};

const ED25519: &str = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIO7kSdaUqa8sBAWeHfloqInGJaNc0P887TvjmH9HiRdJ";
const ECDSA: &str = "ecdsa-sha2-nistp256 AAAAE2VjZHNhLXNoYTItbmlzdHAyNTYAAAAIbmlzdHAyNTYAAABBBFupTgQMSNYX6D4vvNmkPEuv2MtP\
    3JkQozn6ezR7bOH1WUoYoMHmvxXMMLckyqYmh08nwb5AnONgJh1mL/tjWqs=";
const RSA: &str = "ssh-rsa AAAAB3NzaC1yc2EAAAADAQABAAABAQC51PtksVIxppgt0c+l4GLlVi9sUj6AuYSxl1bPjVhS7JACvjlo3PhmYNY/gu4d\
    ngtEnl5Ptsi7S6WzdTjI1sL+ZIiNTpO1E7920+YNYcBi7YdTqxNK1Fy3plTCxQ2fSht0oREjpxN7vPQbwz+j2z/x+0ofLCx90XGoJQrQUMMQQ98APQvz\
    AYDce+FKV2vADSTuM/5ltOhhYYUi7bc5tzhpz1Hu6IooZcTx72nhsvnG9NrYdMy4ipBVDFj13zEMUipwllWqae/5TGiIbrooOpNIOnydnqaxQCzDbLx9\
    xziMz8oNyHkAJlp+cX+T6UVqcG8dYmRfOP6hEhCmbMQUFRQV";

const HOST: &str = "m1.example";
/// `HOST`, hashed with a salt of twenty sevens.
const HASHED: &str = "|1|BwcHBwcHBwcHBwcHBwcHBwcHBwc=|2Oa5rXLatcNbxsWNxrztxD1Ce2A=";

/// A file in which exactly one line is about `HOST`. Either its text is damaged, or the key under that line's base64.
fn file(damage: &Damage) -> Vec<u8> {
    let hosts = ["M1.example,198.51.100.11", "@cert-authority *.example,!w?.example", "@revoked *", HASHED];
    let hosts = hosts[damage.choose(0, hosts.len())];
    let (kind, key) = [ED25519, ECDSA, RSA][damage.choose(1, 3)].split_once(' ').unwrap();
    let text = |key: &str| format!("# prod\r\n[m1.example]:2222 {ED25519}\n\n{hosts}\t{kind} {key} ops@laptop\n");
    match damage.choose(2, 3) {
        0 => text(&BASE64.encode(damage.apply(BASE64.decode(key).unwrap()))).into_bytes(),
        _ => damage.apply(text(key)),
    }
}

fn found(file: &KnownHosts, name: &str) -> Vec<(usize, Marker, PublicKey)> {
    file.find(name).map(|entry| (entry.line, entry.marker, entry.key.clone())).collect()
}

#[test]
fn fuzz_known_hosts() {
    let (folder, key) = (tempfile::tempdir().unwrap(), PublicKey::from_openssh(ED25519).unwrap());
    fuzz(2000, file, move |input| {
        let parse = |bytes: &[u8]| KnownHosts::parse(Path::new("known_hosts"), bytes);
        let entries = found(&parse(input), HOST);
        let line_by_line = input.split(|byte| *byte == b'\n').zip(1..).flat_map(|(line, number)| {
            found(&parse(line), HOST).into_iter().map(move |(_, marker, key)| (number, marker, key))
        });
        assert_eq!(entries, Vec::from_iter(line_by_line));

        // A key that is added is found by this run and the next, and what was there stays as it was.
        let path = folder.path().join("known_hosts");
        fs::write(&path, input).unwrap();
        let mut file = KnownHosts::read(&path).unwrap();
        file.add(HOST, &key).unwrap();
        let mut again = found(&KnownHosts::read(&path).unwrap(), HOST);
        assert_eq!(again, found(&file, HOST));
        assert!(again.pop().is_some_and(|(_, marker, added)| marker == Marker::Plain && added == key));
        assert_eq!(again, entries);
        let written = fs::read(&path).unwrap();
        assert!(written.starts_with(input) && written.len() < input.len() + 200);
        fs::remove_file(&path).unwrap();
        Verdict::accepted_if(!entries.is_empty())
    });
}

/// Whether `name` matches, worked out without backtracking from the lengths that each part of the pattern can reach.
fn matches_plainly(pattern: &[u8], name: &[u8]) -> bool {
    let mut reached = Vec::from_iter((0..=name.len()).map(|length| length == 0));
    for sign in pattern {
        let mut next = vec![*sign == b'*' && reached[0]];
        for (at, byte) in name.iter().enumerate() {
            next.push(match sign {
                b'*' => next[at] || reached[at + 1],
                _ => reached[at] && (*sign == b'?' || sign == byte),
            });
        }
        reached = next;
    }
    reached[name.len()]
}

#[test]
fn fuzz_known_hosts_patterns() {
    let samples = [
        "*.example m1.prod.example",
        "198.51.100.?? 198.51.100.11",
        "[*]:22* [m1.example]:2222",
        "*a*a*a*a*a*a*a*a*a*a*a*a*b aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaab",
        "** m1",
    ];
    fuzz(
        6000,
        move |damage| damage.one_of(&samples),
        |input| {
            let text = String::from_utf8_lossy(input);
            let (pattern, name) = text.split_once(' ').unwrap_or((&text, ""));
            // A host's name has at most 253 characters, and the plain way is too slow for the longest patterns.
            let (pattern, name) =
                (&pattern[..pattern.floor_char_boundary(1000)], &name[..name.floor_char_boundary(253)]);
            let matches = wildcard(pattern, name);
            assert_eq!(matches, matches_plainly(pattern.as_bytes(), name.as_bytes()));
            Verdict::accepted_if(matches)
        },
    );
}

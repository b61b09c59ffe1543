//! Whatever the bytes, the answer is an inventory or a printable error that names the file.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use semver::Version;

use super::{examples, load, minimal_with};
use crate::inventory::{parse, with_version};

const KEYS: &[&str] = &[
    "cluster.api_endpoint",
    "cluster.cert_sans",
    "cluster.kubernetes",
    "network.pods",
    "ssh.jump",
    "masters.hosts",
    "masters.taints",
    "rollout.hold",
    "artifacts.etcd.url",
    "artifacts.etcd.sha256",
];

fn check(bytes: &[u8]) {
    match parse(bytes, "kpush.toml") {
        Ok(inventory) => {
            assert!(inventory.hosts.iter().all(|host| !host.address.starts_with('-')));
            let version = Version::new(9, 9, 9);
            let edited = load(with_version(bytes, "kpush.toml", "new", &version, None).unwrap());
            assert_eq!(edited.artifacts["new"].version, Some(version));
            assert_eq!(edited.hosts, inventory.hosts);
        }
        Err(error) => {
            assert!(error.message.starts_with("kpush.toml:") && error.help.is_some(), "{error}");
            assert!(!error.to_string().contains(|next: char| next.is_control() && next != '\n'));
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_bytes(bytes in prop::collection::vec(any::<u8>(), 0..200)) {
        check(&bytes);
    }

    #[test]
    fn damaged_examples(
        example in select(examples()),
        damage in prop::collection::vec(
            (any::<Index>(), 0..4usize, "[]\\[{}\"'“”‘#=.,:@\\\\\r\n\u{a0}\u{1b}é0-9a-]{0,3}"),
            1..4,
        ),
    ) {
        let mut text = example;
        for (place, length, insert) in damage {
            let start = text.floor_char_boundary(place.index(text.len()));
            text.replace_range(start..text.floor_char_boundary(start + length), &insert);
        }
        check(text.as_bytes());
    }

    #[test]
    fn any_value(key in select(KEYS), value in "([]\\[:@=./%, é-]|[0-9]{1,3}|9{20}|[a-z]|://){0,10}") {
        check(minimal_with(&format!("{key} = '{value}'")).as_bytes());
    }
}

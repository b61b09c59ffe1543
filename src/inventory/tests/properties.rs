//! Whatever the bytes, the answer is an inventory or a printable error that names the file.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use semver::Version;

use super::{examples, load, minimal_with, with_version};
use crate::inventory::parse;
use crate::names::seeded;

const KEYS: &[&str] = &[
    "cluster.api_endpoint",
    "cluster.cert_sans",
    "cluster.kubernetes",
    "network.pods",
    "ssh.jump",
    "masters.hosts",
    "masters.taints",
    "preflight.memory",
    "rollout.hold",
    "artifacts.etcd.url",
    "artifacts.etcd.sha256",
];

fn check(bytes: &[u8]) {
    match parse(bytes, "kpush.toml") {
        Ok(inventory) => {
            assert!(inventory.hosts.iter().all(|host| !host.address.starts_with('-')));
            let version = Version::new(9, 9, 9);
            let edited = load(with_version(bytes, "kpush.toml", "new", &version, None, &Default::default()).unwrap());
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
    #![proptest_config(seeded(1000))]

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
    fn text_arrives_intact_or_is_refused(text in "([ \t\r\n'\"“”#=\\\\$%`\u{a0}\u{feff}]|.){0,8}") {
        let value = toml::Value::from(text.as_str()).to_string();
        prop_assert_eq!(&load(minimal_with("") + &format!("vars.a = {value}")).hosts[0].vars["a"], &text);
        let flag = minimal_with("") + &format!("components.kubelet.flags.a = {value}");
        match parse(flag.as_bytes(), "kpush.toml") {
            Ok(inventory) => prop_assert_eq!(&inventory.hosts[0].components["kubelet"].flags["a"], &text),
            Err(_) => prop_assert!(text.contains(|c: char| c.is_control() || "\u{2028}\u{2029}".contains(c)), "refused"),
        }
    }

    #[test]
    fn a_range_is_its_hosts_written_out(first in 0..120u32, more in 0..9u32, width in 1..5usize, port in 1..=u16::MAX) {
        let entry = |number: &str| format!("'n{number}=ops@h{number}.example:{port}'");
        let hosts = |list: String| load(minimal_with(&format!("masters.hosts = [{list}]"))).hosts;
        let each = Vec::from_iter((first..=first + more).map(|number| entry(&format!("{number:0width$}"))));
        prop_assert_eq!(hosts(entry(&format!("[{first:0width$}:{:0width$}]", first + more))), hosts(each.join(", ")));
    }

    #[test]
    fn any_value(key in select(KEYS), value in "([]\\[:@=./%, é-]|[0-9]{1,3}|9{20}|[a-z]|://){0,10}") {
        check(minimal_with(&format!("{key} = '{value}'")).as_bytes());
    }
}

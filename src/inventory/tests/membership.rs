//! What adding and removing hosts does to the file.

use std::collections::BTreeSet;

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use super::{MINIMAL, examples, load, utf16, with_hosts, without_hosts};
use crate::inventory::{Group, Newcomers};

const FILE: &str = "kpush.toml";

/// Pairs of the end of an inventory, before and after the host `n` is added to the pool `web`.
const STYLES: &[(&str, &str)] = &[
    ("pools.web.hosts = ['a'] # c\n", "pools.web.hosts = ['a', \"n\"] # c\n"),
    ("pools.web.hosts = [ 'a', ]\n", "pools.web.hosts = [ 'a', \"n\", ]\n"),
    ("pools.Web.hosts = []", "pools.Web.hosts = [\"n\"]"),
    ("pools = { web = { hosts = ['a'] } }\n", "pools = { web = { hosts = ['a', \"n\"] } }\n"),
    ("[pools.web]\nhosts = [\n\t'a', # c\n]\n", "[pools.web]\nhosts = [\n\t'a', # c\n\t\"n\",\n]\n"),
    ("[pools.web]\nhosts = [\n  'a' # c\n]\n", "[pools.web]\nhosts = [\n  'a', # c\n  \"n\"\n]\n"),
    ("[pools.web]\nhosts = [\n  # c\n]\n", "[pools.web]\nhosts = [\n  # c\n  \"n\",\n]\n"),
    (
        "[[pools.Web.hosts]]\naddress = 'a'\n[pools.Web.hosts.labels]\nx = 'y'\n\n# c\n[ssh]\n",
        "[[pools.Web.hosts]]\naddress = 'a'\n[pools.Web.hosts.labels]\nx = 'y'\n\n\
         [[pools.Web.hosts]]\naddress = \"n\"\n\n# c\n[ssh]\n",
    ),
];

/// Words that start with `+` are labels, with `!` taints, and with `%` the node_ip.
fn newcomers(group: Group, words: &str) -> Newcomers {
    let marked = |mark| words.split(' ').filter_map(move |word| word.strip_prefix(mark)).map(str::to_owned);
    Newcomers {
        group,
        hosts: words.split(' ').filter(|word| !word.starts_with(['+', '!', '%'])).map(str::to_owned).collect(),
        node_ips: marked('%').next().map(|ip| ip.parse().unwrap()),
        labels: marked('+').collect(),
        taints: marked('!').collect(),
    }
}

pub fn web() -> Group {
    Group::Pool("web".into())
}

fn tail(bytes: Vec<u8>) -> String {
    String::from_utf8(bytes).unwrap().replacen(MINIMAL, "", 1)
}

#[track_caller]
pub fn add(before: &str, group: Group, words: &str) -> String {
    let newcomers = newcomers(group, words);
    let once = with_hosts(format!("{MINIMAL}{before}").as_bytes(), FILE, &newcomers).expect(before);
    assert_eq!(with_hosts(&once.0, FILE, &newcomers).unwrap(), once);
    tail(once.0)
}

#[track_caller]
pub fn remove(before: &str, places: &[usize]) -> String {
    tail(without_hosts(format!("{MINIMAL}{before}").as_bytes(), FILE, &places.iter().copied().collect()).expect(before))
}

#[test]
fn a_host_comes_and_goes_in_the_style_of_its_list() {
    for (before, after) in STYLES {
        assert_eq!(add(before, web(), "n"), *after);
        assert_eq!(remove(after, &[load(format!("{MINIMAL}{before}")).hosts.len()]), *before);
    }
}

#[test]
fn an_item_says_what_is_not_yet_listed() {
    for (before, words, after) in [
        ("'a' # c", "w=ops@n:23", "['a', \"w=ops@n:23\"] # c"),
        ("[{ address = 'a' }]", "w=n o", "[{ address = 'a' }, { name = \"w\", address = \"n\" }, \"o\"]"),
        ("['a3']", "w[1:4]=a[1:4] a4", "['a3', \"w[1:2]=a[1:2]\", \"w4=a4\"]"),
        ("['a']\npools.web.ssh.port = 23", "a a:23 a:22", "['a', \"a:22\"]\npools.web.ssh.port = 23"),
        (
            "[]",
            "n %198.51.100.9 +a.b/c=d !e:noschedule",
            r#"[{ address = "n", node_ip = "198.51.100.9", labels = { "a.b/c" = "d" }, taints = ["e:NoSchedule"] }]"#,
        ),
    ] {
        assert_eq!(add(&format!("pools.web.hosts = {before}\n"), web(), words), format!("pools.web.hosts = {after}\n"));
    }
}

#[test]
fn a_pool_or_its_list_is_made_if_missing() {
    for (before, after) in [
        ("# end\n", "# end\n\n[pools.db]\nhosts = [\"n\"]\n"),
        ("pools.web.hosts = []\n", "pools.web.hosts = []\npools.db.hosts = [\"n\"]\n"),
        ("pools = { web = { hosts = [] } }\n", "pools = { web = { hosts = [] }, db = { hosts = [\"n\"] } }\n"),
        ("[pools.web]\nhosts = []\n\n[ssh]\n", "[pools.web]\nhosts = []\n\n[pools.db]\nhosts = [\"n\"]\n\n[ssh]\n"),
        ("masters.pool = 'db'\n[pools.db]\n", "masters.pool = 'db'\n[pools.db]\nhosts = [\"n\"]\n"),
        (
            "[pools.db.hosts]\naddress = 'a'\n",
            "[[pools.db.hosts]]\naddress = 'a'\n\n[[pools.db.hosts]]\naddress = \"n\"\n",
        ),
    ] {
        assert_eq!(add(before, Group::NewPool("db".into()), "n"), after);
    }
}

#[test]
fn a_new_pool_gets_the_labels_and_taints() {
    let (labels, taints) = (r#"labels = { a = "b" }"#, r#"taints = ["c:NoSchedule"]"#);
    for (before, after) in [
        ("", format!("\n[pools.db]\nhosts = [\"n\"]\n{labels}\n{taints}\n")),
        (
            "pools.web.hosts = []\n",
            format!("pools.web.hosts = []\npools.db.hosts = [\"n\"]\npools.db.{labels}\npools.db.{taints}\n"),
        ),
        ("pools = {}\n", format!("pools = {{ db = {{ hosts = [\"n\"], {labels}, {taints} }} }}\n")),
    ] {
        assert_eq!(add(before, Group::NewPool("db".into()), "n +a=b !c:NoSchedule"), after);
    }
}

#[test]
fn removal_leaves_the_rest_of_a_list() {
    for (before, places, after) in [
        ("['a', 'b', 'c'] # c", &[1, 3][..], "['b'] # c"),
        ("[\n  # all\n  'a', # a\n  'b', # b\n]", &[1], "[\n  # all\n  'b', # b\n]"),
        ("[\n  'a', 'b', # both\n]", &[2], "[\n  'a', # both\n]"),
        ("[\n  'a', # a\n] # c", &[1], "[] # c"),
        ("'a'", &[1], "[]"),
        ("['w[08:11]=a[1:4]']", &[2], "[\"w08=a1\", \"w[10:11]=a[3:4]\"]"),
        (
            "[\n  { node_ip = '198.51.100.[1:3]', address = 'a[1:3]' },\n]",
            &[2],
            "[\n  { node_ip = \"198.51.100.1\", address = \"a1\" },\n  \
             { node_ip = \"198.51.100.3\", address = \"a3\" },\n]",
        ),
    ] {
        assert_eq!(remove(&format!("pools.web.hosts = {before}\n"), places), format!("pools.web.hosts = {after}\n"));
    }
}

#[test]
fn removal_of_sections_keeps_the_pool() {
    for (before, after) in [
        ("[[pools.web.hosts]]\naddress = 'a'\n", "[pools.web]\nhosts = []\n"),
        ("[pools.web]\nvars.a = 1\n\n[[pools.web.hosts]]\naddress = 'a'\n", "[pools.web]\nvars.a = 1\nhosts = []\n"),
        ("[[pools.web.hosts]]\naddress = 'a[1:3]'\n", "[[pools.web.hosts]]\naddress = \"a[2:3]\"\n"),
    ] {
        assert_eq!(remove(before, &[1]), after);
    }
}

#[test]
fn refusals_quote_what_was_typed() {
    let text = format!("{MINIMAL}pools.web.hosts = ['w=a']\n");
    let error = |group, words| with_hosts(text.as_bytes(), FILE, &newcomers(group, words)).unwrap_err();
    for (words, message) in [
        ("b:0", r#"host "b:0": "0" is not a port"#),
        ("x=a", r#"host "x=a": a is already listed as w"#),
        ("w=b", r#"host "w=b": the name w is already used by a (port 22)"#),
        ("198.51.100.11", r#"host "198.51.100.11": 198.51.100.11 is already listed in [masters]"#),
        ("a +x=y", r#"host "a": a is already listed without the label x=y"#),
        ("a !x:NoExecute", r#"host "a": a is already listed without the taint x:NoExecute"#),
        ("a %198.51.100.9", r#"host "a": a is already listed without the node_ip 198.51.100.9"#),
        ("b[1:2] %198.51.100.9", "`--node-ip 198.51.100.9` is for one host, but 2 were given"),
        ("b +x", r#"label "x": "x" is not a label"#),
        ("b !x", r#"taint "x": "x" is not a taint"#),
        ("masters=b", r#"kpush.toml with "masters=b": pools.web.hosts: `--limit masters` would also mean this host"#),
    ] {
        assert_eq!(error(web(), words).message, message);
    }
    let help = error(Group::Pool("wbe".into()), "b").help.unwrap();
    assert_eq!(help, "did you mean `web`? To start a new pool, use `--new-pool`");
    let last = without_hosts(text.as_bytes(), FILE, &BTreeSet::from([0])).unwrap_err();
    assert_eq!(last.message, "kpush.toml: the last master cannot be removed");
    assert!(without_hosts(text.as_bytes(), FILE, &BTreeSet::from([2])).is_err());
}

#[test]
fn the_encoding_and_line_endings_are_kept() {
    let encode = |tail| utf16(&format!("\u{feff}{MINIMAL}{tail}").replace('\n', "\r\n"), u16::to_le_bytes);
    for (before, after) in STYLES {
        let (added, places) = with_hosts(&encode(before), FILE, &newcomers(web(), "n")).unwrap();
        assert_eq!(added, encode(after));
        assert_eq!(without_hosts(&added, FILE, &places).unwrap(), encode(before));
    }
}

fn files() -> Vec<String> {
    STYLES.iter().map(|(tail, _)| format!("{MINIMAL}{tail}")).chain(examples()).collect()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 200,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn adding_then_removing_gives_the_same_inventory(
        text in select(files()),
        group in any::<prop::sample::Index>(),
        words in r"(new\[1:5\]=)?n\[01:05\]( (y=)?(ops@)?o(:23)?)?( \+k=v)?( !k:NoExecute)?",
        mask in any::<u8>(),
    ) {
        let old = load(&text);
        let groups: Vec<_> = old.pools.keys().cloned().map(Group::Pool).chain([Group::Masters]).collect();
        let (added, places) = with_hosts(text.as_bytes(), FILE, &newcomers(group.get(&groups).clone(), &words)).unwrap();
        // The hosts are removed in two steps, so that the first step has to split ranges.
        let some: BTreeSet<_> = places.iter().copied().filter(|place| mask >> (place % 8) & 1 == 1).collect();
        let rest = places.iter().copied().take(places.len() - some.len()).collect();
        let fewer = without_hosts(&added, FILE, &some).unwrap();
        prop_assert_eq!(load(without_hosts(&fewer, FILE, &rest).unwrap()), old);
    }
}

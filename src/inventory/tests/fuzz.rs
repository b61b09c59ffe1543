//! Fuzzes hosts' entries and their ranges, alone and in an inventory.

use super::{minimal_with, without_hosts};
use crate::fuzz_tests::{Verdict, fuzz};
use crate::inventory::address::{Pattern, target};
use crate::inventory::host_entry::members;
use crate::inventory::hosts::MAX_HOSTS;
use crate::inventory::parse;
use crate::names::is_word;

const ENTRIES: [&str; 7] = [
    "198.51.100.[21:29]",
    "w[08:12]=ops@node[08:12].example:2222",
    "w[1:3]=ssh://ops@corp.example@bastion.example:[2201:2203]",
    "rack-[ 0 : 10 ].example",
    "h[4294967290:4294967295]",
    "w1=root@[2001:db8::1]:22",
    "2001:db8::[1:4]",
];

fn texts(pattern: &Pattern) -> Vec<String> {
    pattern.expand(|text| Ok(text.to_owned())).unwrap()
}

/// A range stays within the limits, and its parts together stand for the same texts as the whole.
fn check_range(text: &str) {
    let Ok(pattern) = Pattern::parse(text) else { return };
    assert!((1..=MAX_HOSTS).contains(&pattern.count()));
    let all = texts(&pattern);
    assert!(all.len() == pattern.count() && all.iter().all(|each| each.len() <= text.len()));
    let middle = text.len() % all.len();
    for places in [0..middle, middle..all.len()].into_iter().filter(|places| !places.is_empty()) {
        let part = pattern.part(&places);
        match Pattern::parse(&part) {
            Ok(part) => assert_eq!(texts(&part), all[places]),
            // Padding both ends with hundreds of zeros can take a part over the limit on length.
            Err(problem) => assert!(problem.cause.starts_with("longer than"), "{part}: {}", problem.cause),
        }
    }
}

#[test]
fn fuzz_host_ranges() {
    fuzz(
        3000,
        |damage| damage.one_of(&ENTRIES),
        |input| {
            let text = String::from_utf8_lossy(input);
            text.splitn(2, '=').for_each(check_range);
            let Ok(members) = members(&text) else { return Verdict::Refused };
            assert!((1..=MAX_HOSTS).contains(&members.len()));
            for member in members.iter().take(20).chain(members.last()) {
                let (user, host) = (&member.target.user, &member.target.host);
                assert!(host.len() <= 253 && is_word(host, "._-:") && user.iter().all(|user| is_word(user, "._-@")));
                let again = target(&member.target.to_string()).expect("an address that kpush wrote is refused");
                assert_eq!((&again.user, &again.host, again.port), (user, host, member.target.port));
            }
            Verdict::Accepted
        },
    );
}

#[test]
fn fuzz_host_ranges_in_an_inventory() {
    fuzz(
        500,
        |damage| damage.one_of(&ENTRIES),
        |input| {
            let entry = toml::Value::from(&*String::from_utf8_lossy(input));
            let file = minimal_with(&format!("pools.web.hosts = [{entry}, 'spare[1:2].example']"));
            let parsed = parse(file.as_bytes(), "kpush.toml");
            if let Ok(inventory) = &parsed {
                assert!(inventory.hosts.len() <= MAX_HOSTS);
                // The inventory also trims invisible characters, which `members` alone refuses.
                if input.is_ascii() {
                    assert_eq!(inventory.hosts.len(), 3 + members(entry.as_str().unwrap()).unwrap().len());
                }
            }
            // Taking a host out of the range leaves exactly the others. The largest inventories are too slow for this.
            if let Some(inventory) =
                parsed.as_ref().ok().filter(|inventory| inventory.hosts.len() < 100 && input.len() < 200)
            {
                let mut hosts = inventory.hosts.clone();
                let place = 1 + input.len() % (hosts.len() - 3);
                hosts.remove(place);
                assert_eq!(
                    super::load(without_hosts(file.as_bytes(), "kpush.toml", &[place].into()).unwrap()).hosts,
                    hosts
                );
            }
            Verdict::of(&parsed)
        },
    );
}

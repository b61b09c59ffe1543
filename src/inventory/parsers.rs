//! Parsers for single values. Each accepts the ways that people type a value and returns one standard spelling, or says
//! what to type instead.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::PathBuf;
use std::time::Duration;

use ipnet::IpNet;
use semver::Version;

use super::model::Taint;
use super::reader::closest_word;
use super::report::Problem;
use super::url;
use crate::family::{InFamily, PerFamily};
use crate::names::{HostName, is_dns_label, is_word};

pub(super) type Checked<T> = Result<T, Problem>;

/// Says that `text` is not `what`.
pub(super) fn not_a(text: &str, what: &str, help: impl Into<String>) -> Problem {
    Problem::new(format!("{text:?} is not {what}"), help)
}

/// Drops repeated items, keeping the first of each.
pub(super) fn distinct(mut items: Vec<String>) -> Vec<String> {
    let mut seen = BTreeSet::new();
    items.retain(|item| seen.insert(item.clone()));
    items
}

fn is_dns_name(text: &str) -> bool {
    text.len() <= 253 && text.split('.').all(is_dns_label)
}

/// Whether `text` can only have been meant as an IPv4 address.
pub(super) fn is_numeric(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.')
}

/// Reads a version of three parts, with or without a leading `v`.
pub fn parse_version(text: &str) -> Result<Version, String> {
    version(text.trim()).map_err(|problem| format!("{}: {}", problem.cause, problem.help))
}

pub(super) fn version(text: &str) -> Checked<Version> {
    let bare = text.strip_prefix(['v', 'V']).unwrap_or(text);
    bare.parse().map_err(|_| {
        let example = format!("{bare}.0").parse().unwrap_or(Version::new(1, 34, 3));
        let help = format!("name the exact release, such as \"{example}\"");
        not_a(text, "a version of three parts", help)
    })
}

pub(super) fn one_of(text: &str, words: &[&str]) -> Checked<String> {
    let words: Vec<_> = words.iter().map(|word| (*word, *word)).collect();
    choice(text, &words).map(str::to_owned)
}

pub(super) fn choice<T: Copy>(text: &str, choices: &[(&str, T)]) -> Checked<T> {
    let typed = text.replace('_', "-");
    if let Some((_, value)) = choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(&typed)) {
        return Ok(*value);
    }
    let words: Vec<&str> = choices.iter().map(|(word, _)| *word).collect();
    let help = match closest_word(text, &words) {
        Some(meant) => format!("did you mean `{meant}`?"),
        None => format!("choose from {}", words.join(", ")),
    };
    Err(not_a(text, "one of the choices", help))
}

pub(super) fn boolean(text: &str) -> Checked<bool> {
    choice(text, &[("true", true), ("false", false)])
}

pub(super) fn host_name(text: &str) -> Checked<HostName> {
    let help = "use at most 63 letters, digits, `-` and `.`, with a letter or digit at each end";
    text.parse().map_err(|_| not_a(text, "a valid name", help))
}

/// The name of a cluster, a pool or an artifact. Each ends up in paths and on command lines.
pub(super) fn name(text: &str) -> Checked<String> {
    if text.len() <= 63 && is_word(text, "-_.") && has_plain_ends(text) {
        return Ok(text.to_ascii_lowercase());
    }
    Err(not_a(text, "a valid name", LABEL_RULE))
}

pub(super) fn dns_label(text: &str) -> Checked<String> {
    let help = "use at most 63 letters, digits and `-`, with a letter or digit at each end";
    Some(text.to_ascii_lowercase()).filter(|label| is_dns_label(label)).ok_or_else(|| not_a(text, "a valid name", help))
}

pub(super) fn dns_name(text: &str) -> Checked<String> {
    let help = "use letters, digits and `-`, with dots between the parts";
    Some(text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase())
        .filter(|name| is_dns_name(name) && !is_numeric(name))
        .ok_or_else(|| not_a(text, "a DNS name", help))
}

pub(super) fn certificate_name(text: &str) -> Checked<String> {
    let name = match (ip(text), text.strip_prefix("*.")) {
        (Ok(address), _) => Ok(address.to_string()),
        (_, Some(parent)) => dns_name(parent).map(|parent| format!("*.{parent}")),
        _ => dns_name(text),
    };
    let help = "write it without a scheme or a port, such as \"k8s.example\"";
    name.map_err(|_| not_a(text, "a DNS name or an IP address", help))
}

pub(super) fn ipv4(text: &str) -> Checked<Ipv4Addr> {
    let help = "write four numbers from 0 to 255, with no leading zeros";
    text.parse().map_err(|_| not_a(text, "an IPv4 address", help))
}

/// An IPv6 address in any of its spellings, with or without brackets.
pub(super) fn ipv6(text: &str) -> Checked<Ipv6Addr> {
    let inner = text.strip_prefix('[').and_then(|text| text.strip_suffix(']'));
    let help = match text {
        _ if text.contains('%') => "use an address that needs no interface's name after it",
        _ if text.contains('/') => "write it without the prefix length",
        _ if text.contains("]:") => "write it without a port",
        _ => "write eight groups of hexadecimal digits, or shorten it with one `::`, as in \"2001:db8::11\"",
    };
    inner.unwrap_or(text).parse().map_err(|_| not_a(text, "an IPv6 address", help))
}

/// Whether `text` can only have been meant as an IPv6 address, with or without a port.
pub(super) fn is_like_ipv6(text: &str) -> bool {
    text.matches(':').count() > 1 && !text.contains("://")
}

/// An address of either family. An IPv4 address that is written as IPv6 is the IPv4 one.
pub(super) fn ip(text: &str) -> Checked<IpAddr> {
    if is_like_ipv6(text) { ipv6(text).map(|address| address.to_canonical()) } else { ipv4(text).map(IpAddr::V4) }
}

/// Whether other hosts can use `address` to reach one host.
pub(super) fn is_of_one_host(address: IpAddr) -> bool {
    let is_special = match address {
        IpAddr::V4(address) => address.is_broadcast(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    };
    !(is_special || address.is_loopback() || address.is_unspecified() || address.is_multicast())
}

pub(super) fn one_of_each_family<T: InFamily>(values: Vec<T>, example: &str) -> Checked<PerFamily<T>> {
    let twice = values.iter().find(|one| values.iter().filter(|other| other.family() == one.family()).count() > 1);
    let cause = twice.map_or("the list is empty".to_owned(), |value| format!("it has {} twice", value.family()));
    let help = format!("give one value, or one of each family, as in {example}");
    PerFamily::new(values).ok_or_else(|| Problem::new(cause, help))
}

pub(super) fn node_ips(addresses: Vec<IpAddr>) -> Checked<PerFamily<IpAddr>> {
    one_of_each_family(addresses, "[\"198.51.100.11\", \"2001:db8::11\"]")
}

/// Reads one address, or one of each family with a comma between them.
pub fn parse_node_ips(text: &str) -> Result<PerFamily<IpAddr>, String> {
    let addresses = text.split(',').map(|part| ip(part.trim())).collect::<Checked<Vec<_>>>();
    let checked = addresses.and_then(|all| one_of_each_family(all, "198.51.100.11,2001:db8::11"));
    checked.map_err(|problem| format!("{}: {}", problem.cause, problem.help))
}

pub(super) fn range(text: &str) -> Checked<IpNet> {
    let (what, example) =
        if text.contains(':') { ("an IPv6 range", "fd00:10:244::/56") } else { ("an IPv4 range", "10.244.0.0/16") };
    let invalid = || not_a(text, what, format!("write an address and a prefix length, such as \"{example}\""));
    let bare = text.replace(' ', "");
    let (start, length) = bare.split_once('/').ok_or_else(invalid)?;
    let range = match ipv6(start) {
        Ok(start) => length.parse().ok().and_then(|length| IpNet::new(start.into(), length).ok()),
        Err(_) => bare.parse().ok(),
    };
    let range = range.ok_or_else(invalid)?;
    if range != range.trunc() {
        let help = format!("did you mean \"{}\"?", range.trunc());
        return Err(Problem::new(format!("{range} has host bits set"), help));
    }
    // Below 2000::/3 lie the forms of IPv4 addresses, and from fe80:: on those of one link and of multicast.
    if matches!(range.addr(), IpAddr::V6(start) if !(0x2000..0xfe00).contains(&start.segments()[0])) {
        return Err(not_a(text, "a range that can be routed", "use a part of your own prefix, or of fd00::/8"));
    }
    Ok(range)
}

pub(super) fn port(text: &str) -> Checked<u16> {
    let port = text.parse().ok().filter(|port| *port > 0);
    port.ok_or_else(|| not_a(text, "a port", "use a number from 1 to 65535"))
}

pub(super) fn path(text: &str) -> Checked<PathBuf> {
    if text.is_empty() {
        return Err(Problem::new("the path is empty", "name a file, or remove the key"));
    }
    Ok(text.into())
}

/// An absolute path on a host. It may not hold `,` or `:`, because it goes into flags that use those as separators.
pub(super) fn host_path(text: &str) -> Checked<String> {
    if text.starts_with('/') && is_word(text, "/._-+@") {
        return Ok(text.to_owned());
    }
    let help = "start it with `/`, and use letters, digits and `/._-+@`";
    Err(not_a(text, "a plain absolute path", help))
}

pub(super) fn url(text: &str) -> Checked<String> {
    let (scheme, rest) = text.split_once("://").unwrap_or_default();
    let scheme = scheme.to_ascii_lowercase();
    let odd = |next: char| next.is_whitespace() || "\"<>\\`".contains(next);
    let has_host = !rest.is_empty() && !rest.starts_with('/');
    if matches!(&*scheme, "http" | "https") && has_host && !rest.contains(odd) {
        return Ok(format!("{scheme}://{rest}"));
    }
    // The text is left out of the cause, as a URL may hold a password.
    let help = "start it with https:// or http://, and percent-encode spaces and quotes";
    Err(Problem::new("not a valid URL", help))
}

/// A URL that paths are appended to.
pub(super) fn origin(text: &str) -> Checked<String> {
    url(text.trim_end_matches('/'))
}

/// Refuses a URL with a user or a password in it, since inventories are shared and committed.
pub(super) fn without_login(url: String, help: &str) -> Checked<String> {
    if url::has_login(&url) {
        return Err(Problem::new("an inventory may not hold a password", help));
    }
    Ok(url)
}

pub(super) fn image_without_login(text: &str) -> Checked<()> {
    if url::image_has_login(text) {
        let help = "give the registry a `user` and a `password` under [images.registries]";
        return Err(Problem::new("an inventory may not hold a password", help));
    }
    Ok(())
}

pub(super) fn image(text: &str) -> Checked<String> {
    image_without_login(text)?;
    if is_word(text, "._-/:@") && !text.contains("://") {
        return Ok(text.to_owned());
    }
    let help = "write REGISTRY/NAME:TAG, such as \"registry.example/pause:3.10\"";
    Err(not_a(text, "an image reference", help))
}

pub(super) fn duration(text: &str) -> Checked<Duration> {
    // In upper case, "5M" would be five months.
    let duration = humantime::parse_duration(&text.to_ascii_lowercase()).ok();
    let help = "write a number and a unit in quotes, such as \"30s\" or \"5m\"";
    duration
        .filter(|duration| *duration <= Duration::from_hours(24))
        .ok_or_else(|| not_a(text, "a duration of at most 24h", help))
}

pub(super) fn timeout(text: &str) -> Checked<Duration> {
    let timeout = duration(text)?;
    if timeout.is_zero() {
        return Err(Problem::new("nothing can finish in no time", "allow at least \"1s\""));
    }
    Ok(timeout)
}

/// Parses `max_unavailable`: a count, or a percentage of `hosts` that is rounded down to at least 1.
pub(super) fn budget(text: &str, hosts: usize) -> Checked<usize> {
    let number = |text: &str| text.trim().parse::<usize>().ok().filter(|number| *number > 0);
    let budget = match text.strip_suffix('%') {
        Some(percent) => {
            number(percent).filter(|percent| *percent <= 100).map(|percent| (hosts * percent / 100).max(1))
        }
        None => number(text),
    };
    let help = "use a count of at least 1, or \"1%\" to \"100%\"";
    budget.ok_or_else(|| not_a(text, "a count or a percentage", help))
}

pub(super) fn flag_name(text: &str) -> Checked<String> {
    let name = text.trim_start_matches('-');
    if is_word(name, "-_.") {
        return Ok(name.to_owned());
    }
    let help = "write the name alone, as in { audit-log-maxage = 30 }";
    Err(not_a(text, "a flag's name", help))
}

const LABEL_RULE: &str = "use at most 63 letters, digits, `-`, `_` and `.`, with a letter or digit at each end";

fn has_plain_ends(text: &str) -> bool {
    let plain = |next: char| next.is_ascii_alphanumeric();
    text.starts_with(plain) && text.ends_with(plain)
}

pub(super) fn label_key(text: &str) -> Checked<String> {
    let (prefix, rest) = text.split_once('/').map_or((None, text), |(a, b)| (Some(a), b));
    if prefix.is_none_or(is_dns_name) && name(rest).is_ok() {
        return Ok(text.to_owned());
    }
    let help = format!("after an optional lower-case DNS name and `/`, {LABEL_RULE}");
    Err(not_a(text, "a valid key", help))
}

pub(super) fn label_value(text: &str) -> Checked<String> {
    if text.is_empty() || name(text).is_ok() {
        return Ok(text.to_owned());
    }
    Err(not_a(text, "a valid value", LABEL_RULE))
}

pub(super) fn taint(text: &str) -> Checked<Taint> {
    let help = "write KEY=VALUE:EFFECT or KEY:EFFECT, such as \"dedicated=web:NoSchedule\"";
    let (pair, effect) = text.rsplit_once(':').ok_or_else(|| not_a(text, "a taint", help))?;
    let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
    Ok(Taint {
        key: label_key(key.trim())?,
        value: label_value(value.trim())?,
        effect: one_of(effect.trim(), &["NoSchedule", "PreferNoSchedule", "NoExecute"])?,
    })
}

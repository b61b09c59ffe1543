//! Addresses as people type them: `user@host:port`, and ranges such as `198.51.100.[21:29]`.
//!
//! No user or host that comes out can be taken for an option or means anything to a shell.

use std::fmt;
use std::net::Ipv6Addr;

use super::hosts::{MAX_HOSTS, too_many_hosts};
use super::model::Endpoint;
use super::parsers::{self, Checked, is_numeric, not_a};
use super::report::Problem;
use crate::family::bracketed;
use crate::names::is_word;

/// The longest pattern. It fits a name, a user, a DNS name and a port, and limits the memory that a range can take.
const MAX_PATTERN: usize = 512;

pub(super) struct Target {
    pub user: Option<String>,
    pub host: String,
    pub port: Option<u16>,
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(user) = &self.user {
            write!(f, "{user}@")?;
        }
        f.write_str(&bracketed(&self.host))?;
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}

pub(super) fn target(text: &str) -> Checked<Target> {
    let text = text.trim();
    let text = text.strip_prefix("ssh://").unwrap_or(text);
    let (name, rest) = text.rsplit_once('@').map_or((None, text), |(a, b)| (Some(a), b));
    let (address, port) = split_port(rest);
    Ok(Target {
        user: name.map(|name| user(name.trim())).transpose()?,
        host: host(address.trim())?,
        port: port.map(|port| parsers::port(port.trim())).transpose()?,
    })
}

/// An SSH user. It may hold `@`, since directory services have users such as `ops@corp.example`.
pub(super) fn user(text: &str) -> Checked<String> {
    if is_word(text, "._-@") {
        return Ok(text.to_owned());
    }
    let help = "use letters, digits and `._-@`, and do not start with `-`";
    Err(not_a(text, "a valid user name", help))
}

/// Splits `HOST[:PORT]`. An IPv6 address can have a port only if it is in brackets.
pub(super) fn split_port(text: &str) -> (&str, Option<&str>) {
    match text.rsplit_once(':') {
        Some((host, port)) if !host.contains(':') && !port.starts_with("//") => (host, Some(port)),
        Some((host, port)) if host.trim_end().ends_with(']') => (host, Some(port)),
        _ => (text, None),
    }
}

fn host(text: &str) -> Checked<String> {
    if parsers::is_like_ipv6(text) {
        parsers::ipv6(text).map(|address| address.to_string())
    } else if text.len() > 253 || !is_word(text, "._-") {
        let help = "write one IP address, DNS name or SSH alias, in letters, digits and `._-`, \
                    not starting with `-`";
        Err(not_a(text, "an address", help))
    } else if is_numeric(text) {
        parsers::ipv4(text).map(|address| address.to_string())
    } else {
        Ok(text.to_ascii_lowercase())
    }
}

/// A chain of bastions, as `ssh -J` takes it.
pub(super) fn jump(text: &str) -> Checked<String> {
    let hops = text.split(',').map(|hop| target(hop).map(|hop| hop.to_string()));
    Ok(hops.collect::<Checked<Vec<_>>>()?.join(","))
}

pub(super) fn endpoint(text: &str) -> Checked<Endpoint> {
    let lower = text.trim_end_matches('/').to_ascii_lowercase();
    let (rest, default_port) = match lower.strip_prefix("https://") {
        Some(rest) => (rest, "443"),
        None => (&*lower, "6443"),
    };
    if let Some((address, port @ ("443" | "6443" | "8443"))) = rest.rsplit_once(':')
        && address.parse::<Ipv6Addr>().is_ok()
    {
        let help = format!("write \"[{address}]:{port}\" if {port} is the port, or else \"[{rest}]\"");
        return Err(Problem::new(format!("{text:?} can be read in two ways"), help));
    }
    let (host, port) = split_port(rest);
    let host = parsers::dns_name(host).or_else(|_| parsers::ip(host).map(|ip| ip.to_string()));
    match (host, parsers::port(port.unwrap_or(default_port))) {
        (Ok(host), Ok(port)) => Ok(Endpoint { host, port }),
        _ => {
            let help = "write a DNS name or an IP address, and a port: \"k8s.example:6443\" or \"[2001:db8::10]:6443\"";
            Err(not_a(text, "an endpoint", help))
        }
    }
}

/// A registry's name, with its port if it has one.
pub(super) fn registry(text: &str) -> Checked<String> {
    let plain = target(text).ok().filter(|target| target.user.is_none());
    let help = "write its name alone, such as \"registry.example\"";
    plain.map(|target| target.to_string()).ok_or_else(|| not_a(text, "a registry", help))
}

/// Text with at most one `[FIRST:LAST]` range in it. It can be counted without being expanded, so limits are checked
/// first.
pub(super) struct Pattern {
    before: String,
    numbers: Option<std::ops::RangeInclusive<u32>>,
    /// The width to pad numbers to, so that `[01:10]` keeps its leading zeros.
    width: usize,
    after: String,
}

impl Pattern {
    pub fn parse(text: &str) -> Checked<Self> {
        if text.len() > MAX_PATTERN {
            let cause = format!("longer than {MAX_PATTERN} characters");
            return Err(Problem::new(cause, "list each host as an item of its own"));
        }
        // The range is the innermost pair of brackets, as in `[2001:db8::[21:29]]:2222`.
        let (before, rest) = text.rsplit_once('[').unwrap_or((text, ""));
        let (inside, after) = rest.split_once(']').unwrap_or_default();
        if before == text || parsers::is_like_ipv6(inside) {
            return Ok(Self { before: text.to_owned(), numbers: None, width: 0, after: String::new() });
        }
        let (first, last) = inside.split_once(':').unwrap_or_default();
        let (first, last) = (first.trim(), last.trim());
        let is_in_ipv6 = |(_, start): (&str, &str)| {
            after.split_once(']').is_some_and(|(end, _)| parsers::ipv6(&[start, last, end].concat()).is_ok())
        };
        let has_another = before.split_once('[').is_some_and(|outer| !is_in_ipv6(outer));
        let (Ok(low), Ok(high), false) = (first.parse::<u32>(), last.parse(), has_another) else {
            let help = "write one [FIRST:LAST], such as \"198.51.100.[21:29]\"";
            return Err(not_a(text, "a valid range", help));
        };
        if low > high {
            let cause = format!("the range [{first}:{last}] runs backwards");
            return Err(Problem::new(cause, format!("did you mean [{last}:{first}]?")));
        }
        if (high - low) as usize >= MAX_HOSTS {
            return Err(too_many_hosts());
        }
        Ok(Self {
            before: before.to_owned(),
            numbers: Some(low..=high),
            width: if first.starts_with('0') { first.len() } else { 0 },
            after: after.to_owned(),
        })
    }

    pub fn count(&self) -> usize {
        self.numbers.clone().map_or(1, Iterator::count)
    }

    /// This pattern with its range narrowed to the indexes in `places`. A range of one becomes a plain number.
    pub fn part(&self, places: &std::ops::Range<usize>) -> String {
        let Self { before, numbers, width, after } = self;
        let mut numbers = numbers.clone().into_iter().flatten().skip(places.start).take(places.len());
        match (numbers.next(), numbers.last()) {
            (Some(first), Some(last)) => format!("{before}[{first:0width$}:{last:0width$}]{after}"),
            (Some(only), None) => format!("{before}{only:0width$}{after}"),
            (None, _) => before.clone(),
        }
    }

    /// Parses each text that the pattern stands for.
    pub fn expand<T>(&self, parser: impl Fn(&str) -> Checked<T>) -> Checked<Vec<T>> {
        let Self { before, numbers, width, after } = self;
        match numbers.clone() {
            Some(numbers) => numbers.map(|n| parser(&format!("{before}{n:0width$}{after}"))).collect(),
            None => Ok(vec![parser(before)?]),
        }
    }
}

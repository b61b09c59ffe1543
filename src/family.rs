//! IPv4 and IPv6, and the values of which a cluster has one for each family that it uses.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

use ipnet::IpNet;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// The kernel takes IPv6 off an interface whose MTU is smaller.
pub const IPV6_LEAST_MTU: u16 = 1280;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Family {
    #[serde(rename = "ipv4")]
    V4,
    #[serde(rename = "ipv6")]
    V6,
}

impl Family {
    pub fn of(value: impl InFamily) -> Self {
        value.family()
    }

    /// The prefix length of the range that each node gets for its pods.
    pub fn node_prefix(self) -> u8 {
        match self {
            Self::V4 => 24,
            Self::V6 => 64,
        }
    }
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::V4 => "IPv4",
            Self::V6 => "IPv6",
        })
    }
}

pub trait InFamily: Copy {
    fn family(self) -> Family;
}

impl InFamily for Family {
    fn family(self) -> Family {
        self
    }
}

impl InFamily for IpAddr {
    fn family(self) -> Family {
        if self.is_ipv4() { Family::V4 } else { Family::V6 }
    }
}

impl InFamily for IpNet {
    fn family(self) -> Family {
        self.addr().family()
    }
}

/// The address that is `offset` after the start of `range`, if the range reaches that far.
pub fn nth_address(range: IpNet, offset: u32) -> Option<IpAddr> {
    let address = match range.network() {
        IpAddr::V4(start) => Ipv4Addr::from_bits(start.to_bits().checked_add(offset)?).into(),
        IpAddr::V6(start) => Ipv6Addr::from_bits(start.to_bits().checked_add(offset.into())?).into(),
    };
    Some(address).filter(|address: &IpAddr| range.contains(address))
}

/// A name or an address as the host of a URL, where an IPv6 address needs brackets.
pub fn bracketed(host: impl fmt::Display) -> String {
    let host = host.to_string();
    if host.contains(':') && !host.starts_with('[') { format!("[{host}]") } else { host }
}

/// An IPv6 address in its one standard spelling, however it was typed. Any other word stays as it is.
pub fn respelled(word: &str) -> String {
    let address = word.trim().trim_start_matches('[').trim_end_matches(']').parse::<Ipv6Addr>();
    address.map_or(word.to_owned(), |address| address.to_string())
}

/// One value, or one of each family. The first is the primary one.
///
/// As text, and so in the record, the values are joined by a comma, which is how Kubernetes' flags take them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PerFamily<T> {
    primary: T,
    secondary: Option<T>,
}

impl<T: InFamily> From<T> for PerFamily<T> {
    fn from(primary: T) -> Self {
        Self { primary, secondary: None }
    }
}

impl<T: InFamily> PerFamily<T> {
    /// None if there is no value, or two of one family.
    pub fn new(values: impl IntoIterator<Item = T>) -> Option<Self> {
        let mut values = values.into_iter();
        let (primary, secondary) = (values.next()?, values.next());
        let is_distinct = secondary.is_none_or(|other| other.family() != primary.family()) && values.next().is_none();
        is_distinct.then_some(Self { primary, secondary })
    }

    pub fn primary(self) -> T {
        self.primary
    }

    pub fn iter(self) -> impl Iterator<Item = T> + Clone {
        std::iter::once(self.primary).chain(self.secondary)
    }

    pub fn to_vec(self) -> Vec<T> {
        self.iter().collect()
    }

    pub fn of(self, family: Family) -> Option<T> {
        self.iter().find(|value| value.family() == family)
    }

    pub fn families(self) -> PerFamily<Family> {
        self.map(InFamily::family)
    }

    /// `change` must keep each value's family.
    pub fn map<U>(self, mut change: impl FnMut(T) -> U) -> PerFamily<U> {
        PerFamily { primary: change(self.primary), secondary: self.secondary.map(change) }
    }

    /// Like `map`, but fails if `change` does.
    pub fn try_map<U, E>(self, mut change: impl FnMut(T) -> Result<U, E>) -> Result<PerFamily<U>, E> {
        Ok(PerFamily { primary: change(self.primary)?, secondary: self.secondary.map(change).transpose()? })
    }

    /// Whether any value is also one of `other`'s.
    pub fn shares_any(self, other: Self) -> bool
    where
        T: PartialEq,
    {
        self.iter().any(|value| other.of(value.family()) == Some(value))
    }
}

impl PerFamily<Family> {
    pub fn has(self, family: Family) -> bool {
        self.of(family).is_some()
    }

    /// The families for a sentence, such as "IPv4 and IPv6".
    pub fn in_words(self) -> String {
        self.secondary.map_or(format!("only {}", self.primary), |other| format!("{} and {other}", self.primary))
    }
}

impl PerFamily<IpNet> {
    /// Whether one of the ranges contains this address or range.
    pub fn contains<T: Copy + Into<IpNet>>(self, inner: &T) -> bool {
        self.iter().any(|range| range.contains(&(*inner).into()))
    }
}

impl<T: fmt::Display> fmt::Display for PerFamily<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.primary.fmt(f)?;
        self.secondary.iter().try_for_each(|secondary| write!(f, ",{secondary}"))
    }
}

impl<T: InFamily + FromStr> FromStr for PerFamily<T> {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let values: Option<Vec<T>> = text.split(',').map(|value| value.parse().ok()).collect();
        values.and_then(Self::new).ok_or("expected an IPv4 value, an IPv6 one, or one of each")
    }
}

impl<T: fmt::Display> Serialize for PerFamily<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de, T: InFamily + FromStr> Deserialize<'de> for PerFamily<T> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        String::deserialize(input)?.parse().map_err(serde::de::Error::custom)
    }
}

/// Writes a flattened field as people's scripts and templates see it: the primary value under one key, and the list of
/// all values under another.
pub fn serialize_as_two_keys<T: InFamily + Serialize, S: Serializer>(
    values: Option<PerFamily<T>>,
    [one, all]: [&str; 2],
    serializer: S,
) -> Result<S::Ok, S::Error> {
    use serde::ser::SerializeMap;
    let mut map = serializer.serialize_map(Some(2))?;
    map.serialize_entry(one, &values.map(PerFamily::primary))?;
    map.serialize_entry(all, &values.map_or_else(Vec::new, PerFamily::to_vec))?;
    map.end()
}

/// A host's addresses as `node_ip` and `node_ips`.
pub fn serialize_node_ips<S: Serializer>(values: &Option<PerFamily<IpAddr>>, to: S) -> Result<S::Ok, S::Error> {
    serialize_as_two_keys(*values, ["node_ip", "node_ips"], to)
}

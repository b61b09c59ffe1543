//! The mark by which kpush finds its machines again. It holds all that kpush knows of a machine, so that the operator's
//! own machine stores nothing.

use std::fmt;

use super::Cluster;
use crate::error::{Error, Result};
use crate::names::HostName;

const FORMAT: &str = "1";

/// Written as `kpush/1/CLUSTER/ID/GROUP/INDEX/GENERATION/SHAPE/REPLACES/APPROVAL`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Mark {
    pub cluster: String,
    pub id: String,
    /// A pool, or `masters`.
    pub group: String,
    /// From 1. No machine gets the index of one that has been a node.
    pub index: u32,
    /// Raised by each replacement of a whole pool, so that one that was stopped can tell the old machines from the new.
    pub generation: u32,
    /// The `Machines::shape` that it was made with.
    pub shape: String,
    /// The index of the machine that it was made to replace, or 0.
    pub replaces: u32,
    /// A digest of the plan that made it, by which a retry with `--expect` knows that plan's machines.
    pub approval: String,
}

/// A machine that has this cluster's mark.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Machine {
    pub name: HostName,
    pub mark: Mark,
    /// The group whose provider lists it. That is its own, unless its pool no longer has `machines`.
    pub listed_by: String,
    /// Its name in known_hosts. A cloud gives one address to many machines in turn, so the address will not do.
    pub known_as: String,
    /// Whether its provider gives it an address. One that is off or half made has none.
    pub has_address: bool,
    /// Its SSH host keys as its provider tells them. If there are any, no other is trusted.
    pub host_keys: Vec<String>,
}

impl fmt::Display for Mark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { cluster, id, group, index, generation, shape, replaces, approval } = self;
        write!(f, "kpush/{FORMAT}/{cluster}/{id}/{group}/{index}/{generation}/{shape}/{replaces}/{approval}")
    }
}

impl Mark {
    /// The mark of the machine `name`, or None if that is not one of this cluster's. A copy that somebody has made of a
    /// machine has its mark under another name, and is not.
    pub fn of(cluster: &Cluster, name: &str, text: &str) -> Result<Option<Self>> {
        let words = Vec::from_iter(text.split('/'));
        let ["kpush", format, owner, id, rest @ ..] = &words[..] else { return Ok(None) };
        if *owner != cluster.name || Some(*id) != cluster.id.as_deref() {
            return Ok(None);
        }
        if *format != FORMAT {
            return Err(Error::failed(format!("{name:?} has a mark that a newer kpush wrote")).help("use that kpush"));
        }
        let read = || {
            let [group, index, generation, shape, replaces, approval] = rest else { return None };
            Some(Self {
                cluster: cluster.name.clone(),
                id: (*id).to_owned(),
                group: (*group).to_owned(),
                index: index.parse().ok()?,
                generation: generation.parse().ok()?,
                shape: (*shape).to_owned(),
                replaces: replaces.parse().ok()?,
                approval: (*approval).to_owned(),
            })
        };
        let is_plain = crate::names::is_word(text, "/._-");
        let mark = read().filter(|mark| is_plain && mark.to_string() == text).ok_or_else(|| {
            Error::failed(format!("the mark of {name:?} is damaged"))
                .evidence(format!("{text:?}"))
                .help("put its mark back as it was or, if it is not kpush's machine, take the mark off")
        })?;
        Ok((cluster.machine_name(&mark.group, mark.index) == name).then_some(mark))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Machines outlive the kpush that made them, so this text must always be read.
    const FORMAT_1: &str = "kpush/1/pro.d/ab12cd/big_web/7/2/0a1b2c3d/4/9f8e7d6c5b4a";

    #[test]
    fn only_this_clusters_mark_under_its_own_name_counts() {
        let text = "cluster = { name = 'pro.d', id = 'ab12cd', kubernetes = '1.34.3' }\nnetwork.engine = 'routes'\n\
                    masters = { schedulable = true, hosts = ['a'] }";
        let cluster = crate::inventory::parse(text.as_bytes(), "").unwrap().cluster;
        let of = |text: &str| Mark::of(&cluster, "pro-d-ab12cd-big-web-7", text);
        let mark = of(FORMAT_1).unwrap().unwrap();
        assert_eq!((mark.index, mark.generation, mark.replaces, mark.to_string().as_str()), (7, 2, 4, FORMAT_1));

        assert_eq!(Mark::of(&cluster, "a copy", FORMAT_1), Ok(None));
        for strangers in ["", "my notes", &FORMAT_1.replace("ab12cd", "ab12ce"), &FORMAT_1.replace("pro.d", "pro-d")] {
            assert_eq!(of(strangers), Ok(None));
        }
        assert!(of(&FORMAT_1.replace("kpush/1", "kpush/2")).unwrap_err().message.contains("newer kpush"));
        assert!(of(&format!("{FORMAT_1}\nAsk before you delete this")).unwrap_err().message.contains("damaged"));
    }
}

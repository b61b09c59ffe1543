//! Decides when `kpush watch --replace` gives up on a worker. It only reads the cluster.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use crate::event::Events;
use crate::host::Fleet;
use crate::names::HostName;
use crate::pipeline::machines::Survey;
use crate::plan::operations::machines::{Census, Seat};
use crate::probe::cluster::Api;
use crate::project::Project;

/// The longest gap between two looks over which a node is taken to have stayed NotReady.
const LONGEST_GAP: Duration = Duration::from_secs(300);

/// How often the Nodes are read, unless a tenth of the patience is less.
const LOOK_EVERY: Duration = Duration::from_secs(30);
/// How long a machine is left after its replacement has failed or was refused.
const PUT_OFF: Duration = Duration::from_secs(600);

/// What `watch --replace` remembers between its looks.
#[derive(Default)]
pub struct Healer {
    failures: Failures,
    put_off: BTreeMap<HostName, Instant>,
    /// The refusals that held at the last look, so that each is said once.
    said: BTreeSet<String>,
}

impl Healer {
    /// Returns the machine to replace now, if any, and the new reasons for not replacing others.
    pub async fn look(
        &mut self,
        project: &Project,
        fleet: &impl Fleet,
        (pools, patience): (&[String], Duration),
        now: Instant,
    ) -> (Option<HostName>, Vec<String>) {
        if pools.is_empty() || self.failures.last_look.is_some_and(|last| now < last + LOOK_EVERY.min(patience / 10)) {
            return (None, Vec::new());
        }
        let survey = Survey::take(project, fleet, &Events::discard()).await;
        let cluster = survey.cluster(fleet).await;
        let is_healthy = survey.check_known().is_ok() && cluster.etcd.is_some() && cluster.alarms.is_empty();
        let api = cluster.api.as_ref().filter(|_| is_healthy);
        self.failures.see(api, now);
        self.put_off.retain(|_, until| now < *until);

        let (mut due, mut refusals) = (None, BTreeSet::new());
        for pool in pools.iter().filter(|pool| project.inventory.machines.contains_key(*pool)) {
            match api.and_then(|api| self.failures.judge(survey.census(), pool, api, patience)) {
                Some(Verdict::Replace(name)) if !self.put_off.contains_key(&name) => due = due.or(Some(name)),
                Some(Verdict::Refuse(why)) => drop(refusals.insert(why)),
                _ => {}
            }
        }
        let new = Vec::from_iter(refusals.difference(&self.said).cloned());
        self.said = refusals;
        self.failures.replacing = due.clone().or(self.failures.replacing.take());
        (due, new)
    }

    pub fn put_off(&mut self, name: HostName, now: Instant) {
        self.put_off.insert(name, now + PUT_OFF);
    }
}

/// Since when each node has been NotReady at every look. No host's clock is trusted for that.
#[derive(Default)]
struct Failures {
    since: BTreeMap<String, Instant>,
    last_look: Option<Instant>,
    /// The machine that this watch last chose to replace.
    replacing: Option<HostName>,
}

enum Verdict {
    Replace(HostName),
    /// A worker is due, and is not replaced for this reason.
    Refuse(String),
}

impl Failures {
    /// Takes in a look at the Nodes. `api` is None unless it and etcd are healthy, since a control plane in trouble calls
    /// sound nodes NotReady.
    fn see(&mut self, api: Option<&Api>, now: Instant) {
        if self.last_look.replace(now).is_some_and(|last| now > last + LONGEST_GAP) {
            self.since.clear();
        }
        let down = api.into_iter().flat_map(|api| &api.nodes).filter(|(_, node)| !node.ready);
        self.since = down.map(|(name, _)| (name.clone(), self.since.get(name).copied().unwrap_or(now))).collect();
    }

    /// What to do about the pool, if one of its workers has been NotReady for as long as `patience`.
    fn judge(&self, census: Census<'_>, pool: &str, api: &Api, patience: Duration) -> Option<Verdict> {
        let (record, now, seats) = (census.record?, self.last_look?, census.seats(pool));
        let is_resting = |name: &str| record.maintenance.iter().any(|it| it.as_str() == name);
        let since =
            |seat: &Seat<'_>| self.since.get(seat.name.as_str()).copied().filter(|_| !is_resting(seat.name.as_str()));
        // A removal that has begun may have deleted the Node, and holds up every other run until it is finished.
        if let Some(seat) = seats.iter().find(|seat| seat.is_going && self.replacing.as_ref() == Some(seat.name)) {
            return Some(Verdict::Replace(seat.name.clone()));
        }
        let (due, fell) =
            seats.iter().find_map(|seat| Some((seat, since(seat).filter(|since| now >= *since + patience)?)))?;

        // In another pool, only a node that failed at about the same time suggests a common cause.
        let is_in_pool = |name: &str| seats.iter().any(|seat| seat.name.as_str() == name);
        let together = self
            .since
            .iter()
            .filter(|(name, since)| !is_resting(name) && (is_in_pool(name) || **since + patience > fell));
        let together = Vec::from_iter(together.map(|(name, _)| name.as_str()));
        if together.len() > 1 {
            return Some(Verdict::Refuse(format!(
                "{} are NotReady together, which points to a common cause, so none is replaced; mend that, or run \
                 `kpush replace HOST`",
                together.join(", ")
            )));
        }
        let members =
            record.hosts.iter().filter(|(name, host)| host.pool.as_deref() == Some(pool) && *name != due.name);
        let is_out = |name: &&str| is_resting(name) || api.nodes.get(*name).is_some_and(|node| node.is_out());
        let out = Vec::from_iter(members.map(|(name, _)| name.as_str()).filter(is_out));
        Some(match out.len() < census.inventory.pools[pool].max_unavailable {
            true => Verdict::Replace(due.name.clone()),
            false => Verdict::Refuse(format!(
                "{} is NotReady, and is not replaced while the budget of {pool} is taken by {}",
                due.name,
                out.join(", ")
            )),
        })
    }
}

//! Waits at a gate that resolves a name. Its pods are those of a network check, and go as those do: when the gate ends,
//! or by a timer on the master if this process is killed. The next gate also removes any that are left.

use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use serde_json::json;
use tokio::time::Instant;

use super::gate::{self, Deadline};
use super::network_check::ask;
use crate::error::{Error, Result};
use crate::host::apply::without_values;
use crate::host::network_check::{self, CheckAnswer, CheckStep, Goal, Probe};
use crate::host::{ClusterReader, Writer};
use crate::interrupt::Interrupt;
use crate::inventory::HostId;
use crate::names::Digest;
use crate::plan::{DnsGate, Log, Resolver};
use crate::probe::objects::ObjectName;

/// The id of the check. Every gate can have the same one, since only the run that has the lock waits at a gate.
const ID: &str = "kpush-check-dns";
/// How long every lookup must succeed. CoreDNS exits soon after its start if it finds a loop, and kube-proxy follows a
/// changed Service a moment late.
const HOLD: Duration = Duration::from_secs(3);
/// The beginnings of a pod's status which show that it has exited, or will not start.
const HOPELESS: [&str; 8] = [
    "Error",
    "Completed",
    "OOMKilled",
    "StartError",
    "ContainerCannotRun",
    "ImagePullBackOff",
    "InvalidImageName",
    "ErrImageNeverPull",
];

struct Run<'a, F> {
    fleet: &'a F,
    masters: &'a [HostId],
    gate: &'a DnsGate,
    interrupt: &'a Interrupt,
    /// The pod that asks.
    client: String,
    /// The pod that answers, in a trial.
    trial: Option<String>,
}

pub async fn pass(
    fleet: &(impl ClusterReader + Writer),
    masters: &[HostId],
    gate: &DnsGate,
    interrupt: &Interrupt,
) -> Result<()> {
    // Events are found by their pod's name, so each gate's pods have new names.
    let unique = Digest::of(format!("{:?} {}", SystemTime::now(), std::process::id()));
    let unique = &unique.short()[..8];
    let trial = matches!(gate.resolver, Resolver::Trial(_)).then(|| format!("coredns-trial-{unique}"));
    let run = Run { fleet, masters, gate, interrupt, client: format!("{ID}-{unique}"), trial };
    run.ask(CheckStep::Clear).await?;
    let outcome = run.resolve().await;
    let cleared = run.ask(CheckStep::Clear).await.map_err(|error| error.at("removing the gate's pods"));
    outcome.and(cleared.map(drop))
}

impl<F: ClusterReader + Writer> Run<'_, F> {
    async fn ask(&self, step: CheckStep<'_>) -> Result<CheckAnswer> {
        ask(self.fleet, self.masters, ID, step).await
    }

    async fn resolve(&self) -> Result<()> {
        let DnsGate { name, address, patience, .. } = self.gate;
        let server = self.start().await?;
        let goal = Goal::ResolveAt { server, name: name.clone(), address: *address };
        let probes = [Probe { pod: self.client.clone(), goal }];
        let deadline = Deadline::new(*patience + HOLD).until(self.interrupt);
        let mut well_since = None;
        loop {
            let CheckAnswer { passed, silent, .. } = self.ask(CheckStep::Probe(&probes)).await?;
            well_since = (!passed.is_empty()).then(|| well_since.unwrap_or_else(Instant::now));
            match well_since {
                Some(since) if since.elapsed() >= HOLD => return self.reach_an_upstream().await,
                Some(_) => {}
                None => drop(self.look().await?),
            }
            if deadline.again().await {
                continue;
            }
            return Err(match silent.into_values().next() {
                Some(why) => Error::failed("the API server cannot run a command in the pod that asks").evidence(why),
                None => self.blame(Error::failed(format!("CoreDNS does not resolve {name} to {address}"))),
            });
        }
    }

    /// Any answer will do, since an upstream in a closed network may know no name that kpush could ask for.
    async fn reach_an_upstream(&self) -> Result<()> {
        let DnsGate { upstreams, patience, .. } = self.gate;
        let probe =
            |server: &String| Probe { pod: self.client.clone(), goal: Goal::Answers { server: server.clone() } };
        let (probes, deadline) =
            (Vec::from_iter(upstreams.iter().map(probe)), Deadline::new(*patience).until(self.interrupt));
        while !probes.is_empty() && self.ask(CheckStep::Probe(&probes)).await?.passed.is_empty() {
            if !deadline.again().await {
                return Err(Error::failed(format!("no upstream answers a pod: {}", upstreams.join(", ")))
                    .help("correct `dns.upstreams`, or let the nodes reach one of them"));
            }
        }
        Ok(())
    }

    /// Makes the gate's objects, and waits for its pods. Returns the address to ask.
    async fn start(&self) -> Result<IpAddr> {
        let DnsGate { resolver, node, image, timeout, .. } = self.gate;
        // The operator's policies know nothing of these pods, and may deny everything else in kube-system.
        let mut objects =
            vec![network_check::allow_all(ID), network_check::pod(ID, &self.client, node.as_str(), image)];
        if let (Resolver::Trial(trial), Some(name)) = (resolver, &self.trial) {
            objects.extend(trial.objects(name, &json!({ network_check::LABEL: ID })));
        }
        if let Err(error) = self.ask(CheckStep::Start(&objects)).await {
            let has_secrets = matches!(resolver, Resolver::Trial(trial) if trial.has_secrets);
            return Err(if has_secrets { without_values(error, []) } else { error }.at("making the gate's pods"));
        }

        let deadline = Deadline::new(*timeout).until(self.interrupt);
        loop {
            let answer = self.look().await?;
            let waiting = self.pods().find(|pod| !answer.ready.contains(*pod));
            match (waiting, resolver, answer.service) {
                (None, Resolver::Service(address), _) => return Ok(*address),
                (None, Resolver::Trial(_), Some(addresses)) => return Ok(addresses.primary()),
                _ if deadline.again().await => {}
                _ => {
                    let pod = waiting.unwrap_or(&self.client);
                    let why = answer.pods.get(pod).map_or("it is gone", |state| match state {
                        Ok(_) => "it runs, and is not ready",
                        Err(why) => why,
                    });
                    return Err(self.unstarted(pod, why).await);
                }
            }
        }
    }

    fn pods(&self) -> impl Iterator<Item = &String> {
        self.trial.iter().chain([&self.client])
    }

    /// The state of the gate's pods, or an error if one of them will never run.
    async fn look(&self) -> Result<CheckAnswer> {
        let answer = self.ask(CheckStep::Look).await?;
        for pod in self.pods() {
            if let Some(Err(why)) = answer.pods.get(pod)
                && HOPELESS.iter().any(|word| why.starts_with(word))
            {
                return Err(self.unstarted(pod, why).await);
            }
        }
        Ok(answer)
    }

    async fn unstarted(&self, pod: &str, why: &str) -> Error {
        let error = match pod == self.client {
            true => Error::failed(format!("the pod that asks, of {}, does not start: {why}", self.gate.image))
                .help(format!("see that {} runs pods, and that images.check is a busybox that it has", self.gate.node)),
            false => self.blame(Error::failed(format!("CoreDNS does not start: {why}"))),
        };
        let name = ObjectName { kind: "Pod".to_owned(), namespace: Some("kube-system".to_owned()), name: pod.into() };
        gate::with_events(self.fleet, self.masters, &name, Log::Shown, error).await
    }

    fn blame(&self, error: Error) -> Error {
        error.help("correct `[dns]`, images.coredns or templates/coredns.yaml.j2, and run the command again")
    }
}

//! Reads long lists from the API with a request for each page, so that no answer grows with the cluster. Each page is
//! reduced to what kpush needs before the next is read.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::error::{Error, Result};
use crate::probe::cluster::{ClusterState, Question};
use crate::probe::pages::List;
use crate::probe::workloads::{Wanted, Workloads};
use crate::probe::{READ_SH, releases};

/// Runs a script on one master, and returns what it printed.
pub trait Ask: AsyncFn(&str) -> Result<Vec<u8>> {}

impl<T: AsyncFn(&str) -> Result<Vec<u8>>> Ask for T {}

/// Hands `take` each page from the one with this token, or from the first, to the last.
async fn read(ask: &impl Ask, list: List, mut token: Option<String>, mut take: impl FnMut(Vec<Value>)) -> Result<()> {
    let mut seen = BTreeSet::new();
    while seen.insert(token.clone()) {
        // If curl fails, its complaint takes the page's place.
        let command = list.command(token.as_deref());
        let answer = ask(&format!("{READ_SH}{{ said=$({command} 2>&1 >&3) || echo \"$said\"; }} 3>&1\n")).await?;
        let complaint = || answer.starts_with(b"curl: ").then(|| String::from_utf8_lossy(&answer).trim().to_owned());
        let page = list.parse(&answer).map_err(|error| complaint().into_iter().fold(error, Error::evidence))?;
        take(page.items);
        token = page.next;
        if token.is_none() {
            return Ok(());
        }
    }
    Err(Error::failed("the API gave the same page of a list twice"))
}

/// The cluster's state. A list whose later pages cannot be read stays unknown.
pub async fn cluster(ask: &impl Ask, question: &Question) -> Result<ClusterState> {
    let (mut state, rest) = ClusterState::parse(question, &ask(&ClusterState::script(question)).await?);
    let Some(mut api) = state.api.take() else { return Ok(state) };
    if rest.nodes.is_some() && read(ask, List::Nodes, rest.nodes, |page| api.add_nodes(&page)).await.is_err() {
        return Ok(state);
    }
    if let Some(mut first) = rest.releases {
        let outcome = read(ask, List::Releases, first.next, |page| first.items.extend(page)).await;
        api.releases = outcome.ok().map(|()| releases::parse(&json!({ "items": first.items })));
    }
    Ok(ClusterState { api: Some(api), ..state })
}

/// Adds to `first`, which is the answer to the script for `wanted`, the lists that the script leaves out.
pub async fn workloads(ask: &impl Ask, wanted: Wanted<'_>, first: &[u8]) -> Result<Workloads> {
    let (budgets, mut all) = (Workloads::items(first)?, Workloads::parse(first)?);
    match wanted {
        Wanted::PodsOn(_) | Wanted::AllPodsOn(_) => {}
        Wanted::PodsOnMany(nodes) => {
            let (nodes, budgets) = (BTreeSet::from_iter(nodes.iter().copied()), Vec::from_iter(&budgets));
            let is_there = |pod: &&Value| pod["spec"]["nodeName"].as_str().is_some_and(|node| nodes.contains(node));
            read(ask, List::UnfinishedPods, None, |page| all.add_pods(page.iter().filter(is_there), &budgets)).await?;
        }
        Wanted::Volumes => read(ask, List::Volumes, None, |page| all.add_volumes(page.iter())).await?,
    }
    Ok(all)
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;
    use std::process::Command;

    use super::*;

    /// A stand-in for curl, kubectl and etcdctl, whose API has three pages of one object each. It answers only a request
    /// for a page, and runs `fault` in place of the last.
    fn master<'a>(fault: &'a str, requests: &'a RefCell<usize>) -> impl Ask + 'a {
        const STAND_INS: &str = r#"
            etcdctl() { return 1; }
            kubectl() { echo '{"items":[{"kind":"PodDisruptionBudget","metadata":{"name":"b"},"spec":{"selector":{}}}]}'; }
            curl() {
              case $* in *PartialObject*) kind=PartialObjectMetadataList ;; *) kind=List ;; esac
              case $* in
                *limit=500) n=1 next=a+b ;;
                *'limit=500&continue=a%2Bb') n=2 next=c ;;
                *'limit=500&continue=c') n=3 next='' && eval "$FAULT" ;;
                *) return 22 ;;
              esac
              printf '{"kind":"%s","metadata":{"continue":"%s"},"items":[{"metadata":{"name":"sh.helm.release.v1.r.v%s",
                "labels":{"name":"r","version":"%s"}},"spec":{"nodeName":"w%s","nodeAffinity":{"required":
                {"nodeSelectorTerms":[]}}},"status":{"phase":"Bound"}}]}' $kind "$next" $n $n $n
            }"#;
        async move |script: &str| {
            *requests.borrow_mut() += 1;
            // Under AppArmor the script would run the real curl.
            let script = format!("{STAND_INS}\n{}", script.replace("/etc/apparmor.d/curl", "/dev/null/none"));
            Ok(Command::new("sh").args(["-c", &script]).env("FAULT", fault).output().unwrap().stdout)
        }
    }

    const FAULTS: [&str; 4] = [
        "echo 'curl: (22) The requested URL returned error: 410' >&2; return 22",
        r#"printf '{"items":[{}'; return 18"#,
        r#"echo '{"kind":"Status"}'; return"#,
        "next=c",
    ];

    #[tokio::test]
    async fn nodes_and_releases_come_a_page_at_a_time_or_not_at_all() {
        let (question, requests) = (Question { releases: true, ..Question::default() }, RefCell::new(0));
        let api = cluster(&master("", &requests), &question).await.unwrap().api.unwrap();
        let revisions =
            Vec::from_iter(api.releases.unwrap().into_values().map(|history| history.last().unwrap().number));
        assert_eq!((api.nodes.len(), revisions, requests.take()), (3, vec![3], 5));
        for fault in FAULTS {
            assert!(cluster(&master(fault, &requests), &question).await.unwrap().api.is_none(), "{fault}");
            let fault = format!("if [ $kind != List ]; then {fault}; fi");
            let api = cluster(&master(&fault, &requests), &question).await.unwrap().api.unwrap();
            assert!(api.nodes.len() == 3 && api.releases.is_none(), "{fault}");
        }
    }

    #[tokio::test]
    async fn pods_and_volumes_come_a_page_at_a_time_or_not_at_all() {
        let requests = RefCell::new(0);
        let list = async |fault: &str, wanted: Wanted<'_>| {
            let ask = master(fault, &requests);
            workloads(&ask, wanted, &ask(&Workloads::script(wanted)).await?).await
        };
        let pods = list("", Wanted::PodsOnMany(&["w1", "w3", "w4"])).await.unwrap().pods;
        assert_eq!(Vec::from_iter(pods.iter().map(|pod| (&*pod.node, pod.budgets.len()))), [("w1", 1), ("w3", 1)]);
        assert_eq!(requests.take(), 4);
        assert_eq!(list("", Wanted::Volumes).await.unwrap().volumes.len(), 3);
        for fault in FAULTS {
            assert!(list(fault, Wanted::PodsOnMany(&["w1"])).await.is_err(), "{fault}");
            assert!(list(fault, Wanted::Volumes).await.is_err(), "{fault}");
        }
        assert!(list(FAULTS[0], Wanted::Volumes).await.unwrap_err().to_string().contains("410"));
    }
}

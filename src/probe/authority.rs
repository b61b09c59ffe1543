//! Finds what the cluster itself has handed its authority to: the objects from which pods get it, and the pods that have
//! read it. Text that a tenant can choose is percent-encoded, so it cannot pass for a line about another object.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use percent_encoding::percent_decode_str;
use serde_json::{Map, Value, json};

use super::cluster::text;
use super::objects::{self, ObjectName, Objects};
use super::search::Search;

const COPIES: &str = r#"go-template={{range .items}}{{.kind}} {{.metadata.namespace}} {{.metadata.name}}
{{- with .data}}{{with index . "ca.crt"}} authority={{urlquery .}}{{end}}{{end}}{{"\n"}}{{end}}"#;

const PODS: &str = r#"go-template={{range .items}}Pod {{.metadata.namespace}} {{.metadata.name}} uid={{.metadata.uid}}
{{- " "}}created={{.metadata.creationTimestamp}}{{if .metadata.deletionTimestamp}} leaving={{end}}
{{- with .spec.nodeName}} node={{urlquery .}}{{end}}
{{- range .metadata.ownerReferences}}{{if .controller}} kind={{urlquery .kind}} owner={{urlquery .uid}}{{end}}{{end}}
{{- range .status.conditions}}{{if and (eq .type "Ready") (eq .status "True")}} ready={{end}}{{end}}
{{- range .status.containerStatuses}}{{with .state.running.startedAt}} started={{.}}{{end}}{{end}}
{{- range .spec.containers}}{{range .volumeMounts}}
{{- if eq .mountPath "/var/run/secrets/kubernetes.io/serviceaccount"}} reads={{end}}{{end}}{{end}}
{{- range .spec.volumes}}{{range $source, $_ := .}}{{if eq $source "emptyDir"}} scratch={{end}}{{end}}
{{- with .configMap.name}}{{if eq . "kube-root-ca.crt"}} reads={{end}}{{end}}
{{- range .projected.sources}}{{with .configMap.name}}{{if eq . "kube-root-ca.crt"}} reads={{end}}{{end}}{{end}}
{{- end}}{{"\n"}}{{end}}"#;

/// How long a kubelet may take to bring the files in a running pod up to date.
const REFRESH: Duration = Duration::from_secs(120);

/// The script that lists the ConfigMaps and token Secrets that hold the authority's certificate, without any token.
pub fn copies_script() -> String {
    let lists = [
        ["configmaps", "-A", "--field-selector=metadata.name=kube-root-ca.crt", "-o", COPIES],
        ["secrets", "-A", "--field-selector=type=kubernetes.io/service-account-token", "-o", COPIES],
    ];
    objects::lists_script(lists.into_iter().map(Vec::from))
}

/// The script that lists the pods which have not ended, in one namespace or in all.
pub fn pods_script(namespace: Option<&str>) -> String {
    let place = namespace.map_or_else(|| "-A".to_owned(), |namespace| format!("--namespace={namespace}"));
    let running = "--field-selector=status.phase!=Succeeded,status.phase!=Failed";
    objects::lists_script([vec!["pods", &place, running, "-o", PODS]].into_iter())
}

/// Reads one list of those scripts into objects whose `facts` are its words. Of a repeated word, the least value counts.
pub fn parse(list: &str) -> Vec<Value> {
    let object = |line: &str| {
        let mut words = line.split(' ');
        let (kind, namespace, name) = (words.next()?, words.next()?, words.next()?);
        let mut words = Vec::from_iter(words.filter_map(|word| word.split_once('=')));
        words.sort();
        let decoded = |value: &str| json!(percent_decode_str(&value.replace('+', " ")).decode_utf8_lossy());
        let facts = Map::from_iter(words.into_iter().rev().map(|(key, value)| (key.to_owned(), decoded(value))));
        let metadata = json!({ "namespace": namespace, "name": name });
        Some(json!({ "apiVersion": "v1", "kind": kind, "metadata": metadata, "facts": facts }))
    };
    list.lines().filter_map(object).collect()
}

/// A pod, as far as its restart is concerned.
pub struct Reader {
    pub name: ObjectName,
    pub uid: String,
    pub node: String,
    /// The kind and the uid of its controller.
    pub owner: Option<(String, String)>,
    pub has_empty_dir: bool,
    /// Whether it is Ready, and is not being deleted.
    pub serves: bool,
    is_leaving: bool,
    created: Option<SystemTime>,
    /// When the oldest of its running containers started, if it is given the authority.
    read: Option<SystemTime>,
}

impl Reader {
    pub fn all(pods: &Objects) -> Vec<Self> {
        let read = |(name, object): (&ObjectName, &objects::Object)| {
            let facts = &object.body["facts"];
            let has = |key: &str| facts[key].is_string();
            let time = |key: &str| humantime::parse_rfc3339(facts[key].as_str()?).ok();
            Self {
                name: name.clone(),
                uid: text(&facts["uid"]),
                node: text(&facts["node"]),
                owner: has("owner").then(|| (text(&facts["kind"]), text(&facts["owner"]))),
                has_empty_dir: has("scratch"),
                serves: has("ready") && !has("leaving"),
                is_leaving: has("leaving"),
                created: time("created"),
                read: time("started").filter(|_| has("reads")),
            }
        };
        pods.iter().map(read).collect()
    }

    /// Whether it may trust only the old authority, given the time since which new pods have been handed both.
    pub fn is_stale(&self, since: SystemTime) -> bool {
        !self.is_leaving && self.created < Some(since) && self.read.is_some_and(|read| read < since + REFRESH)
    }

    /// How many of each owner's pods are to be Ready between two evictions. Those that an earlier run was still replacing
    /// count too, so that a run which resumes cannot take one more down.
    pub fn expected(pods: &[Self], since: SystemTime) -> BTreeMap<&str, usize> {
        let mut counts = BTreeMap::new();
        for (pod, (kind, owner)) in pods.iter().filter_map(|pod| Some((pod, pod.owner.as_ref()?))) {
            let counts_as_one = match pod.is_leaving {
                // These two make the successor only once the pod has gone.
                true => kind == "StatefulSet" || kind == "DaemonSet",
                false => pod.serves || pod.created >= Some(since),
            };
            *counts.entry(owner.as_str()).or_default() += usize::from(counts_as_one);
        }
        counts
    }
}

/// A state of the cluster that the rotation of its authority waits for.
#[derive(Clone, Debug)]
pub enum Awaited {
    /// New pods in every namespace are handed this certificate.
    Published(String),
    /// This many of an owner's pods are Ready. `like` is one that it had when the plan was made.
    Ready { owner: String, count: usize, like: ObjectName },
}

impl Awaited {
    pub fn describe(&self) -> String {
        match self {
            Self::Published(_) => "the new authority in every namespace".to_owned(),
            Self::Ready { count, like, .. } => format!("{count} Ready in the workload of {like}"),
        }
    }

    pub fn search(&self) -> Search {
        match self {
            Self::Published(_) => Search::AuthorityCopies,
            Self::Ready { like, .. } => Search::AuthorityReaders(like.namespace.clone()),
        }
    }

    /// What is still lacking, given what its search has found.
    pub fn lack(&self, found: &Objects) -> Option<String> {
        match self {
            Self::Published(certificate) => found.iter().find_map(|(name, object)| {
                let value = text(&object.body["facts"]["authority"]);
                let value = match name.kind.as_str() {
                    "ConfigMap" => value,
                    // Legacy pods get it from such Secrets. Others of that type may be ones that nothing keeps up to date.
                    _ if name.name.starts_with("default-token-") => {
                        String::from_utf8(STANDARD.decode(value).ok()?).ok()?
                    }
                    _ => return None,
                };
                (!value.contains(certificate.trim())).then(|| format!("the controller manager has not updated {name}"))
            }),
            Self::Ready { owner, count, .. } => {
                let mut own = Reader::all(found);
                own.retain(|pod| pod.owner.as_ref().is_some_and(|it| it.1 == *owner) && !pod.is_leaving);
                let ready = own.iter().filter(|pod| pod.serves).count();
                let unready = own.iter().find(|pod| !pod.serves).map(|pod| format!("; {} is not", pod.name));
                (ready < *count).then(|| format!("{ready} of {count} pods are Ready{}", unready.unwrap_or_default()))
            }
        }
    }
}

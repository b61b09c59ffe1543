//! The tests that controls make of the API's objects.

use std::collections::BTreeSet;

use serde_json::Value;

use super::rules::{Want, as_started, flags, items, words};
use super::{Verdict, some_of};
use crate::probe::security::{Policies, Process, Running};

const NO_ANSWER: &str = "the API did not answer";

/// The subjects that stand for anybody, or for any pod.
const EVERYONE: [&str; 4] =
    ["system:anonymous", "system:unauthenticated", "system:authenticated", "system:serviceaccounts"];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    Privileged,
    Baseline,
    Restricted,
}

impl Level {
    fn of(name: &str) -> Self {
        match name {
            "restricted" => Self::Restricted,
            "baseline" => Self::Baseline,
            _ => Self::Privileged,
        }
    }
}

fn metadata<'a>(object: &'a Value, key: &str) -> &'a str {
    object["metadata"][key].as_str().unwrap_or_default()
}

/// Met if there are no `names`, which are otherwise listed after `some`.
fn none_of<T: ToString>(names: impl IntoIterator<Item = T>, none: &str, some: &str) -> Verdict {
    let listed = some_of(names);
    Ok(if listed.is_empty() { (true, none.to_owned()) } else { (false, format!("{some} {listed}")) })
}

/// Whether Pod Security is pinned to a release before 1.22, from which on its levels have every rule that the controls name.
fn is_outdated(version: &str) -> bool {
    version.strip_prefix("v1.").and_then(|minor| minor.parse::<u32>().ok()).is_some_and(|minor| minor < 22)
}

/// Whether this API server holds new namespaces to the level, and every present one but kube-system.
pub fn admits(running: &Running, process: &Process, api: &Policies, level: Level) -> Verdict {
    if let (false, seen) = flags(process, &["disable-admission-plugins"], &Want::Lacks("PodSecurity"))? {
        return Ok((false, seen));
    }
    process.flag("admission-control-config-file").map(|path| as_started(running, process, path)).transpose()?;
    let configuration = match running.pod_security_path() {
        Some(path) => as_started(running, process, &path)?,
        None => running.pod_security().map_or(&Value::Null, |entry| &entry["configuration"]),
    };
    let default = configuration["defaults"]["enforce"].as_str().unwrap_or("privileged");
    if Level::of(default) < level {
        return Ok((false, format!("Pod Security's default level is {default}")));
    }
    if let Some(version) = configuration["defaults"]["enforce-version"].as_str().filter(|it| is_outdated(it)) {
        return Ok((false, format!("Pod Security's default has the rules of {version}")));
    }
    let exempt = |kind: &str| words(&configuration["exemptions"][kind]);
    let is_lax = |namespace: &&Value| {
        let label = |key: &str| namespace["metadata"]["labels"][format!("pod-security.kubernetes.io/{key}")].as_str();
        label("enforce").is_some_and(|name| Level::of(name) < level)
            || label("enforce-version").is_some_and(is_outdated)
    };
    let labelled = api.list("namespaces").ok_or(NO_ANSWER)?.iter().filter(is_lax);
    let mut lax = BTreeSet::from_iter(labelled.map(|it| metadata(it, "name").to_owned()).chain(exempt("namespaces")));
    lax.remove("kube-system");
    lax.extend(exempt("usernames").iter().map(|name| format!("the user {name}")));
    lax.extend(exempt("runtimeClasses").iter().map(|name| format!("the runtime class {name}")));
    let enforced = format!("Pod Security enforces {default} outside kube-system");
    none_of(lax, &enforced, &format!("{enforced}, except for"))
}

/// The subjects to which a ClusterRoleBinding gives cluster-admin.
fn administrators(api: &Policies) -> Result<BTreeSet<String>, String> {
    let bindings = api.list("bindings").ok_or(NO_ANSWER)?.iter().filter(|it| it["roleRef"]["name"] == "cluster-admin");
    let name = |subject: &Value| [words(&subject["namespace"]), words(&subject["name"])].concat().join("/");
    Ok(bindings.flat_map(|binding| items(&binding["subjects"])).map(name).collect())
}

pub fn few_administrators(api: &Policies) -> Verdict {
    let mut names = Vec::from_iter(administrators(api)?.into_iter().filter(|name| name != "system:masters"));
    // The worst come first, so that a long list cannot hide them.
    names.sort_by_key(|name| !EVERYONE.contains(&name.as_str()));
    none_of(names, "only system:masters has cluster-admin", "cluster-admin is bound to")
}

pub fn not_for_anyone(api: &Policies, actions: &[&str]) -> Verdict {
    let mut allowed = Vec::new();
    for action in actions {
        if api.anyone_may(action).ok_or(NO_ANSWER)? {
            allowed.push(action);
        }
    }
    none_of(
        allowed,
        "not everyone has that right in kube-system",
        "in kube-system, every user, every pod or anonymous clients may",
    )
}

pub fn default_accounts_are_idle(api: &Policies) -> Verdict {
    let mounted =
        api.list("accounts").ok_or(NO_ANSWER)?.iter().filter(|it| it["automountServiceAccountToken"] != false);
    none_of(mounted.map(|it| metadata(it, "namespace")), "none mounts its token", "its token is mounted in")
}

pub fn namespaces_have_policies(api: &Policies) -> Verdict {
    let policies = api.list("network-policies").ok_or(NO_ANSWER)?;
    let covered = BTreeSet::from_iter(policies.iter().map(|it| metadata(it, "namespace")));
    let names = api.list("namespaces").ok_or(NO_ANSWER)?.iter().map(|it| metadata(it, "name"));
    none_of(names.filter(|name| !covered.contains(name)), "each has one", "there is none in")
}

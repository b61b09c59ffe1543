//! Asks the inventory's sources for their hosts. A source that fails is an error, and is never taken for an empty list.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::path::Path;

use futures::future::join_all;
use serde_json::{Value, json};

use super::folder;
use crate::error::{Error, Result};
use crate::inventory::{self, HostSource, Inventory, Sourced};
use crate::passwords::Passwords;
use crate::probe::cluster::items;
use crate::program;
use crate::ssh::output_tail;

pub async fn read(inventory: &Inventory, folder: &Path) -> Result<Sourced> {
    let asked = inventory
        .sources
        .iter()
        .map(async |(key, source)| Ok((key, hosts(source, folder).await.map_err(|error| error.at(key))?)));
    let mut sourced = Sourced::default();
    for (key, hosts) in Error::gather(join_all(asked).await)? {
        sourced.add(key, hosts).map_err(|error| error.at(key))?;
    }
    Ok(sourced)
}

async fn hosts(source: &HostSource, folder: &Path) -> Result<Value> {
    // Programs run in `folder`, so a path that is joined to its flag must not be relative to anything else.
    let flag = |name: &str, path: &Path| {
        OsString::from_iter([name.as_ref(), folder::locate(Path::new("."), path).as_os_str()])
    };
    match source {
        HostSource::Command { command } => printed_by(command, &[], folder).await,
        HostSource::File { file } => {
            json(&folder::text(&folder::locate(folder, file))?).map_err(|error| error.at(file.display()))
        }
        HostSource::Tofu { tofu, output } => {
            let is_installed = |name: &&str| {
                std::env::var_os("PATH")
                    .is_some_and(|all| std::env::split_paths(&all).any(|it| it.join(name).is_file()))
            };
            let program = ["tofu", "terraform"].into_iter().find(is_installed).unwrap_or("tofu");
            let mut words = vec![program.into(), flag("-chdir=", tofu)];
            words.extend(["output", "-json", "-no-color", output].map(OsString::from));
            printed_by(&words, &[], folder).await
        }
        HostSource::Ansible { ansible, group } => {
            // Ansible only warns of an inventory that it cannot read, and then lists no hosts.
            let strict = [("ANSIBLE_INVENTORY_ANY_UNPARSED_IS_FAILED", "true")];
            let words = ["ansible-inventory".into(), "--list".into(), flag("--inventory=", ansible)];
            of_ansible(&printed_by(&words, &strict, folder).await?, group)
        }
    }
}

async fn printed_by(words: &[impl AsRef<OsStr>], variables: &[(&str, &str)], folder: &Path) -> Result<Value> {
    let read = async {
        let output = program::run(words, variables, folder).await?;
        if !output.status.success() {
            return Err(Error::input(format!("it ended with {}", output.status))
                .evidence(output_tail(&Passwords::hidden_in(&output.stderr))));
        }
        json(&inventory::decode(&output.stdout, "its output")?)
    };
    read.await.map_err(|error| error.at(words[0].as_ref().display()))
}

fn json(text: &str) -> Result<Value> {
    serde_json::from_str(text).map_err(|error| {
        Error::input(format!("what it gives is not JSON: {error}"))
            .help("give a list, such as [\"w1=198.51.100.21\"], or []")
    })
}

/// The hosts of a group and of the groups within it, from the output of `ansible-inventory --list`.
fn of_ansible(listed: &Value, group: &str) -> Result<Value> {
    let names = |group: &str, key: &str| Vec::from_iter(items(&listed[group][key]).iter().filter_map(Value::as_str));
    let entries = listed.as_object().into_iter().flatten().filter(|(name, _)| *name != "_meta");
    // An empty group has no entry of its own, and is only among another's children.
    let known =
        BTreeSet::from_iter(entries.flat_map(|(name, _)| names(name, "children").into_iter().chain([name.as_str()])));
    if !known.contains(group) {
        return Err(Error::unknown("group", group, known));
    }
    let (mut open, mut seen, mut aliases) = (vec![group], BTreeSet::new(), BTreeSet::new());
    while let Some(group) = open.pop() {
        aliases.extend(names(group, "hosts"));
        open.extend(names(group, "children").into_iter().filter(|child| seen.insert(*child)));
    }
    let host = |alias: &str| {
        let vars = &listed["_meta"]["hostvars"][alias];
        let var = |name: &str| {
            let spellings = [&vars[format!("ansible_{name}")], &vars[format!("ansible_ssh_{name}")]];
            spellings.into_iter().find(|value| !value.is_null())
        };
        let ssh = json!({ "user": var("user"), "port": var("port"), "key": var("private_key_file") });
        json!({ "name": var("host").map(|_| alias), "address": var("host").unwrap_or(&json!(alias)), "ssh": ssh })
    };
    Ok(aliases.into_iter().map(host).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_source_that_hangs_is_named() {
        let text = "cluster = { name = 'a', kubernetes = '1.34.3' }\nnetwork.engine = 'routes'\n\
                    masters.source.command = ['sleep', '1000']";
        let error = read(&inventory::parse(text.as_bytes(), "").unwrap(), Path::new(".")).await.unwrap_err();
        assert_eq!(error.message, "masters.source: sleep: it did not end within 2m");
    }
}

//! Learns each host's block of /etc/hosts, which lists every host, without each of them sending it. In a large cluster
//! the workers hash theirs as it is in the file, and the masters send its text. A block with any other digest is read
//! afterwards, from one of the hosts that have it.

use std::collections::BTreeMap;

use futures::future::join_all;

use crate::error::Result;
use crate::host::HostReader;
use crate::inventory::{Host, HostId, Role};
use crate::names::Digest;
use crate::plan::Scope;
use crate::probe::{HostState, Request, block_digest};
use crate::project::Project;
use crate::text::Text;

const PATH: &str = "/etc/hosts";
const PLAYBOOK: &str = "host";
/// The operator's files that could give each host a block of its own.
const SOURCES: [&str; 2] = ["playbooks/host.toml", "templates/hosts.j2"];
/// With no more hosts than this, the block is too short to be worth a second request when it has drifted.
const FEW_HOSTS: usize = 16;

fn key() -> (String, String) {
    (PATH.to_owned(), PLAYBOOK.to_owned())
}

/// Makes a worker's probe ask for the block's digest, and a master's for its text even if `--limit` leaves it out.
pub fn narrow(project: &Project, scope: &Scope, host: &Host, request: &mut Request) {
    let is_replaced = project.library.replacements.iter().any(|name| SOURCES.contains(&name.as_str()));
    let is_in_scope = project.library.get(PLAYBOOK).is_some_and(|playbook| scope.has_playbook(playbook));
    if project.inventory.hosts.len() <= FEW_HOSTS || is_replaced || !is_in_scope {
        return;
    }
    // Another playbook may need the rest of the file.
    let is_sent = request.files.contains(PATH) || request.blocks.iter().any(|it| it.0 == PATH && it.1 != PLAYBOOK);
    if host.role == Role::Master {
        request.blocks.insert(key());
    } else if !is_sent {
        request.digested = request.blocks.take(&key());
    }
}

/// Puts its block's text into each answer that has only the digest. A host that must send the text and fails to counts
/// as having failed the probe.
pub async fn complete(fleet: &impl HostReader, mut answers: Vec<(&Host, &mut Result<HostState>)>) {
    let texts = answers.iter().filter_map(|(_, answer)| answer.as_ref().ok()?.blocks.get(&key()).cloned());
    let mut known: BTreeMap<Digest, Text> = texts.map(|text| (block_digest(&text, PLAYBOOK), text)).collect();
    let request = &Request { blocks: [key()].into(), ..Request::default() };
    // One host for each digest is asked first. If its text does not have that digest, all the others are asked.
    for asks_all in [false, true] {
        let mut asked: BTreeMap<(Digest, Option<HostId>), usize> = BTreeMap::new();
        for (place, (host, answer)) in answers.iter_mut().enumerate() {
            let Ok(state) = answer else { continue };
            let Some(digest) = state.block_digest.clone() else { continue };
            match known.get(&digest) {
                Some(text) => settle(state, Some(text.clone())),
                None => drop(asked.entry((digest, asks_all.then(|| host.id()))).or_insert(place)),
            }
        }
        let reads = join_all(asked.values().map(|place| fleet.probe(answers[*place].0.id(), request))).await;
        for (place, read) in asked.into_values().zip(reads) {
            let (host, answer) = &mut answers[place];
            match (read, &mut **answer) {
                (Ok(mut read), Ok(state)) => {
                    let text = read.blocks.remove(&key());
                    known.extend(text.clone().map(|text| (block_digest(&text, PLAYBOOK), text)));
                    settle(state, text);
                }
                (Err(error), answer) => *answer = Err(error.at(host.label())),
                (Ok(_), Err(_)) => {}
            }
        }
    }
}

fn settle(state: &mut HostState, text: Option<Text>) {
    state.block_digest = None;
    state.blocks.extend(text.map(|text| (key(), text)));
}

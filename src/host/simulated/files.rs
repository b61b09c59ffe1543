//! A simulated host's files, changed as write.sh and wipe.sh change them. A folder exists only by the files in it.

use super::actions::require;
use super::{File, Machine};
use crate::error::Result;
use crate::inventory::Engine;
use crate::names::Digest;
use crate::plan::Remains;
use crate::probe::{ETCD_BOOTSTRAP_PATH, KUBELET_JOINING_PATH, block_in, markers};

const STATE: &str = "/var/lib/kpush/";
/// What a wipe of the keys leaves in `STATE`, beside the store and the originals.
const OUTLAST_KEYS: [&str; 3] = ["stamps/", "cluster.json", "record.json"];
const CALICO_FILES: [&str; 4] = [
    "/etc/cni/net.d/10-calico.conflist",
    "/etc/cni/net.d/calico-kubeconfig",
    "/opt/cni/bin/calico",
    "/opt/cni/bin/calico-ipam",
];

/// Puts `block` in the place of the playbook's first block in `text`, or appends it. Later blocks go, and so does an
/// opening line that is never closed, though what follows that line stays.
fn splice(text: &str, playbook: &str, mut block: String) -> String {
    let [begin, end] = markers(playbook);
    let (mut spliced, mut held) = (String::new(), None::<String>);
    for line in text.split_terminator('\n') {
        if line == begin {
            spliced.extend(held.replace(String::new()));
        } else if line == end && held.take().is_some() {
            spliced += &std::mem::take(&mut block);
        } else {
            held.as_mut().unwrap_or(&mut spliced).extend([line, "\n"]);
        }
    }
    spliced + &held.unwrap_or_default() + &block
}

impl Machine {
    /// Whether any file's path starts with `start`.
    pub(super) fn has_any(&self, start: &str) -> bool {
        self.files.range(start.to_owned()..).next().is_some_and(|(path, _)| path.starts_with(start))
    }

    pub(super) fn remove_all(&mut self, starts: &[&str]) {
        self.files.retain(|path, _| !starts.iter().any(|start| path.starts_with(start)));
    }

    /// The file at `path`, if there is one. It is an error if `path` is a folder.
    pub(super) fn get(&self, path: &str) -> Result<Option<File>> {
        require(!self.has_any(&format!("{path}/")), "Is a directory")?;
        Ok(self.files.get(path).cloned())
    }

    /// Replaces the file at `path`, or deletes it.
    pub(super) fn put(&mut self, path: &str, file: Option<File>) -> Result<()> {
        require(!self.has_any(&format!("{path}/")), "Is a directory")?;
        let Some(file) = file else {
            self.files.remove(path);
            return Ok(());
        };
        require(path.match_indices('/').all(|(at, _)| !self.files.contains_key(&path[..at])), "Not a directory")?;
        require(file.owner.split(':').all(|name| self.accounts.contains(name)), "chown: invalid user or group")?;
        self.files.insert(path.to_owned(), file);
        Ok(())
    }

    /// Puts back the file that was there before kpush, or deletes `path` if there was none.
    pub(super) fn give_up(&mut self, path: &str) -> Result<()> {
        self.put(path, self.originals.get(path).cloned())
    }

    pub(super) fn put_block(&mut self, path: &str, playbook: &str, content: Option<&str>) -> Result<()> {
        let [begin, end] = markers(playbook);
        let Some(old) = self.get(path)?.or(content.map(|_| File::new("", 0o644))) else { return Ok(()) };
        let block = content.map(|text| format!("{begin}\n{text}{end}\n")).unwrap_or_default();
        self.put(path, Some(File { text: splice(&old.text, playbook, block), ..old }))
    }

    /// Puts back the playbook's block as it is in `kept`, and deletes a file that was made only for the block.
    pub(super) fn restore_block(&mut self, path: &str, playbook: &str, kept: Option<&File>) -> Result<()> {
        let block = kept.and_then(|file| block_in(file.text.as_bytes(), playbook));
        self.put_block(path, playbook, block.as_deref())?;
        if kept.is_none() && self.files.get(path).is_some_and(|file| file.text.is_empty()) {
            self.files.remove(path);
        }
        Ok(())
    }

    pub(super) fn wipe(&mut self, remains: Remains) -> Result<()> {
        match remains {
            Remains::Keys => {
                let outlasts = |name: &str| OUTLAST_KEYS.iter().any(|start| name.starts_with(start));
                self.files.retain(|path, _| path.strip_prefix(STATE).is_none_or(outlasts));
                self.kept.clear();
                self.runs.clear();
            }
            Remains::Pods => {
                self.remove_all(&["/var/lib/kubelet/", "/var/log/pods/", "/var/log/containers/", KUBELET_JOINING_PATH]);
            }
            Remains::Network { engine: Engine::None, .. } => {}
            Remains::Network { engine, pods } => {
                self.wipe_engine(engine)?;
                self.facts.routes.retain(|route| !pods.contains(&route.to));
            }
            Remains::Etcd => {
                let made =
                    ["member/", "restore/", "removed-", "superseded-"].map(|name| format!("/var/lib/etcd/{name}"));
                self.remove_all(&made.each_ref().map(String::as_str));
                self.files.remove(ETCD_BOOTSTRAP_PATH);
            }
            Remains::State => {
                (self.store, self.kept, self.originals, self.noted, self.has_served) = Default::default();
                self.remove_all(&[STATE]);
                self.runs.clear();
            }
        }
        Ok(())
    }

    fn wipe_engine(&mut self, engine: Engine) -> Result<()> {
        let network = if engine == Engine::Calico { "k8s-pod-network" } else { "kpush" };
        self.remove_all(&[&format!("/var/lib/cni/networks/{network}/"), &format!("/var/lib/cni/results/{network}-")]);
        match engine {
            Engine::Flannel => self.remove_all(&["/run/flannel/", "/var/lib/cni/flannel/"]),
            Engine::Calico => {
                self.remove_all(&[
                    "/run/calico/",
                    "/var/lib/calico/",
                    "/var/log/calico/",
                    "/etc/cni/net.d/calico-tls/",
                ]);
                CALICO_FILES.into_iter().try_for_each(|path| self.give_up(path))?;
            }
            Engine::Routes | Engine::None => {}
        }
        Ok(())
    }
}

/// What `show_block_digest` says of a file, or None if no line opens the playbook's block.
pub(super) fn digest_of_block(text: &str, playbook: &str) -> Option<Digest> {
    let ([begin, end], mut is_open) = (markers(playbook), false);
    let lines = String::from_iter(text.split_inclusive('\n').filter(|line| {
        let (line, was_open) = (line.trim_end_matches('\n'), is_open);
        is_open = if was_open { line != end } else { line == begin };
        was_open || is_open
    }));
    (!lines.is_empty()).then(|| Digest::of(lines))
}

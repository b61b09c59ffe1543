//! Reads how kubeadm has set up one host, from the files that the probe found there.

use std::collections::BTreeMap;

use semver::Version;
use serde_json::Value;

use super::{COMPONENTS, KUBELET_CONFIG_PATH, KUBELET_EXTRA_PATHS, KUBELET_FLAGS_PATH, manifest_path};
use crate::error::{Error, Result};
use crate::probe::HostState;
use crate::probe::cluster::{items, text};

/// A command line's flags by their names, each with its values in order.
pub type Flags = BTreeMap<String, Vec<String>>;

/// A host that kubeadm has joined to a cluster.
pub struct Host<'a> {
    pub state: &'a HostState,
    /// The control plane's static pods, by component. A worker has none.
    pub pods: BTreeMap<&'static str, Pod>,
    pub kubelet_config: Value,
    /// The flags that kubeadm gave the kubelet, and then the operator's.
    pub kubelet_flags: Flags,
}

/// The static pod of one component.
pub struct Pod {
    pub image: String,
    pub flags: Flags,
    pub manifest: Value,
}

impl<'a> Host<'a> {
    /// Returns None for a host that is not kubeadm's.
    pub fn read(state: &'a HostState) -> Result<Option<Self>> {
        if !state.files.contains_key(KUBELET_FLAGS_PATH) {
            return Ok(None);
        }
        let mut pods = BTreeMap::new();
        for component in COMPONENTS {
            let path = manifest_path(component);
            if let Some(manifest) = state.lossy_text(&path) {
                pods.insert(component, Pod::parse(&manifest).ok_or_else(|| unreadable(&path))?);
            }
        }
        let config = state.lossy_text(KUBELET_CONFIG_PATH).and_then(|config| serde_saphyr::from_str(&config).ok());
        let settings = [KUBELET_FLAGS_PATH].into_iter().chain(KUBELET_EXTRA_PATHS).flat_map(|path| state.lines(path));
        let values = settings.filter_map(|line| {
            let (name, value) = line.split_once('=')?;
            ["KUBELET_KUBEADM_ARGS", "KUBELET_EXTRA_ARGS"].contains(&name.trim()).then_some(value)
        });
        let words = values.flat_map(str::split_whitespace).map(|word| word.replace(['"', '\''], ""));
        Ok(Some(Self {
            state,
            pods,
            kubelet_config: config.filter(Value::is_object).ok_or_else(|| unreadable(KUBELET_CONFIG_PATH))?,
            kubelet_flags: flags(words),
        }))
    }

    /// The value that the kubelet goes by for a setting that has both a flag and a key in its configuration.
    pub fn kubelet_setting(&self, flag: &str, key: &str) -> Option<&str> {
        let flagged = self.kubelet_flags.get(flag).and_then(|values| values.last());
        flagged.map(String::as_str).or(self.kubelet_config[key].as_str())
    }
}

impl Pod {
    /// Reads the first container of a manifest, or returns None if the text is no pod.
    pub fn parse(manifest: &str) -> Option<Self> {
        let manifest: Value = serde_saphyr::from_str(manifest).ok()?;
        let container = &manifest["spec"]["containers"][0];
        let words = items(&container["command"]).iter().chain(items(&container["args"])).map(text);
        Some(Self { image: container["image"].as_str()?.to_owned(), flags: flags(words), manifest })
    }

    /// The flag's last value, which is the one that counts for all but lists.
    pub fn flag(&self, name: &str) -> Option<&str> {
        self.flags.get(name)?.last().map(String::as_str)
    }

    /// The release that the image's tag names, without a suffix such as the `-0` of etcd's images.
    pub fn version(&self) -> Option<Version> {
        let name = self.image.split('@').next()?.rsplit('/').next()?;
        release(name.split_once(':')?.1)
    }

    /// The path on the host of a path in the container, or None if no volume of the host's holds it.
    pub fn on_host(&self, path: &str) -> Option<String> {
        let spec = &self.manifest["spec"];
        let mounts = items(&spec["containers"][0]["volumeMounts"]).iter().filter_map(|mount| {
            let rest = path.strip_prefix(mount["mountPath"].as_str()?.trim_end_matches('/'))?;
            (rest.is_empty() || rest.starts_with('/')).then_some((mount, rest))
        });
        let (mount, rest) = mounts.min_by_key(|(_, rest)| rest.len())?;
        let volume = items(&spec["volumes"]).iter().find(|volume| volume["name"] == mount["name"])?;
        let within = mount["subPath"].as_str().map(|part| format!("/{part}")).unwrap_or_default();
        Some(format!("{}{within}{rest}", volume["hostPath"]["path"].as_str()?.trim_end_matches('/')))
    }
}

/// The release in a tag or in a kubelet's version, such as `v1.34.3` or `3.5.16-0`.
pub fn release(text: &str) -> Option<Version> {
    text.trim_start_matches('v').split(['-', '+', '_']).next()?.parse().ok()
}

/// Reads `--name=value`, `--name value` and a bare `--name`, which means true.
fn flags(words: impl Iterator<Item = String>) -> Flags {
    let (mut flags, mut words) = (Flags::new(), words.peekable());
    while let Some(word) = words.next() {
        let Some(flag) = word.strip_prefix('-').map(|flag| flag.trim_start_matches('-')) else { continue };
        let (name, value) = match flag.split_once('=') {
            Some((name, value)) => (name, value.to_owned()),
            None => (flag, words.next_if(|next| !next.starts_with('-')).unwrap_or_else(|| "true".to_owned())),
        };
        flags.entry(name.to_owned()).or_default().push(value);
    }
    flags
}

fn unreadable(path: &str) -> Error {
    Error::failed(format!("{path} is missing or is not as kubeadm writes it")).help("mend the host with kubeadm first")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_gives_its_flags_its_release_and_where_its_files_are() {
        let pod = Pod::parse(
            "spec:
  containers:
    - image: mirror.example:5000/etcd:3.5.16-0@sha256:00
      command: [etcd, --a=1, --a=x=2, --b, two, --c, -d=4]
      volumeMounts: [{ name: all, mountPath: /etc/ }, { name: own, mountPath: /etc/own }]
  volumes: [{ name: all, hostPath: { path: /etc } }, { name: own, hostPath: { path: /srv/own/ } }]",
        )
        .unwrap();
        assert_eq!(["a", "b", "c", "d"].map(|name| pod.flag(name).unwrap()), ["x=2", "two", "true", "4"]);
        assert_eq!(pod.version(), Some(Version::new(3, 5, 16)));
        assert_eq!(pod.on_host("/etc/own/key").unwrap(), "/srv/own/key");
        assert_eq!(pod.on_host("/etc/owner").unwrap(), "/etc/owner");
        assert_eq!(pod.on_host("/var/key"), None);
    }
}

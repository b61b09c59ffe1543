//! The names and paths of static pods. The component NAME is the unit `NAME.pod`, of which systemd knows nothing. Its
//! manifest is an ordinary file of its playbook, the *source*, and each start publishes that in the kubelet's folder.

use semver::Version;

use super::Playbook;

/// The components that can be static pods, in the order in which they are stopped.
pub const COMPONENTS: [&str; 4] = ["kube-controller-manager", "kube-scheduler", "kube-apiserver", "etcd"];

/// The kubelet's folder of manifests.
pub const LIVE_FOLDER: &str = "/etc/kubernetes/manifests";

/// The component that this unit is the pod of, or None for a unit of systemd's.
pub fn component_of(unit: &str) -> Option<&str> {
    unit.strip_suffix(".pod").filter(|name| COMPONENTS.contains(name))
}

pub fn is_pod(unit: &str) -> bool {
    component_of(unit).is_some()
}

pub fn unit(component: &str) -> String {
    format!("{component}.pod")
}

pub fn source_path(component: &str) -> String {
    format!("/etc/kubernetes/pods/{component}.yaml")
}

/// The files that may have a component's command line: its unit as a service, and its source as a pod.
pub fn definitions(component: &str) -> [String; 2] {
    [format!("/etc/systemd/system/{component}.service"), source_path(component)]
}

/// The artifact whose version the component's image has, and the program of that artifact which masters still get.
pub fn artifact_of(component: &str) -> (&'static str, &'static str) {
    if component == "etcd" { ("etcd", "etcdctl") } else { ("kubernetes", "kubectl") }
}

/// The first image that a manifest names.
pub fn image_in(manifest: &str) -> Option<&str> {
    let image = manifest.lines().find_map(|line| line.trim_start_matches([' ', '-']).strip_prefix("image: "))?;
    Some(image.trim().trim_matches(['"', '\'']))
}

/// The release that an image's tag names. Of etcd's `3.5.16-0`, the last number only counts builds of the image.
pub fn version_of(image: &str) -> Option<Version> {
    let (_, tag) = image.split('@').next()?.rsplit_once(':')?;
    let is_count = |(_, count): &(&str, &str)| count.parse::<u32>().is_ok();
    let release = tag.rsplit_once('-').filter(is_count).map_or(tag, |(release, _)| release);
    release.trim_start_matches('v').replace('_', "+").parse().ok()
}

impl Playbook {
    /// The component that this playbook, narrowed to a host, runs as a static pod.
    pub fn pod(&self) -> Option<&str> {
        self.units.iter().find_map(|unit| component_of(&unit.name))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tag_names_its_release() {
        let release = |image| version_of(image).map(|version| version.to_string());
        assert_eq!(release("registry.example:5000/etcd:3.5.16-0@sha256:12").as_deref(), Some("3.5.16"));
        assert_eq!(release("k8s/kube-scheduler:v1.35.0-rc.1").as_deref(), Some("1.35.0-rc.1"));
        assert_eq!(release("registry.example:5000/etcd"), None);
    }
}

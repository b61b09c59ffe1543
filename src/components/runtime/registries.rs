//! The files through which a runtime learns of mirrors, authorities, logins and the proxy.
//!
//! Only their paths and plain content are decided here. `render::registries` fills in what is read from the operator's
//! files or is secret.

use crate::inventory::{Host, Images, Runtime};
use crate::playbook::{File, OnChange, Playbook, RegistryFile};

pub fn add_files(playbook: &mut Playbook, images: &Images, host: &Host) {
    let daemon = host.runtime.image_store();
    let authority = |registry: &str| {
        images.registries.get(registry)?.ca.as_ref().map(|_| format!("/etc/{daemon}/certs.d/{registry}/ca.crt"))
    };
    // The runtime reads these files at each pull, so a change to one needs no restart.
    let live = |path: String| File { path, change: OnChange::None, ..File::default() };
    let files = &mut playbook.files;

    for name in images.registries.keys() {
        let registry = Some(RegistryFile::Authority(name.clone()));
        files.extend(authority(name).map(|path| File { registry, ..live(path) }));
    }
    let has_logins = images.registries.values().any(|registry| registry.login.is_some());
    if host.runtime == Runtime::Containerd {
        for (registry, mirror) in &images.mirrors {
            let content = Some(hosts_toml(registry, mirror, authority));
            files.push(File { content, ..live(format!("/etc/containerd/certs.d/{registry}/hosts.toml")) });
        }
        // Unlike the kubelet's, containerd's own logins also serve mirrors and the pause image.
        for file in files.iter_mut().filter(|file| has_logins && file.config.as_deref() == Some("containerd")) {
            (file.secret, file.registry) = (true, Some(RegistryFile::ContainerdLogins));
        }
    } else if has_logins {
        let registry = Some(RegistryFile::KubeletLogins);
        files.push(File { secret: true, registry, ..live("/var/lib/kubelet/config.json".to_owned()) });
    }
    if let Some(proxy) = &images.proxy {
        // The proxy goes in a file, since its URL may hold a password and systemd shows `Environment=` to every user.
        let path = format!("/etc/{daemon}/kpush-proxy.env");
        files.push(File {
            path: format!("/etc/systemd/system/{daemon}.service.d/kpush-proxy.conf"),
            content: Some(format!("[Service]\nEnvironmentFile={path}\n")),
            ..File::default()
        });
        files.push(File {
            path,
            secret: proxy.login.is_some(),
            registry: Some(RegistryFile::Proxy),
            ..File::default()
        });
    }
}

/// containerd's hosts.toml for a mirrored registry. It names the authorities' files, because containerd no longer finds
/// `ca.crt` by itself in a folder that has a hosts.toml.
fn hosts_toml(registry: &str, mirror: &str, authority: impl Fn(&str) -> Option<String>) -> String {
    let ca = |registry: &str| authority(registry).map(|path| format!("ca = {}\n", toml::Value::from(path)));
    let mut parts = mirror.splitn(4, '/').skip(2);
    let (host, path) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
    let lines = [
        ca(registry),
        Some(format!("[host.{}]\ncapabilities = [\"pull\", \"resolve\"]\n", toml::Value::from(mirror))),
        ca(&host.to_ascii_lowercase()),
        // containerd would append a second /v2.
        path.starts_with("v2/").then(|| "override_path = true\n".to_owned()),
    ];
    lines.into_iter().flatten().collect()
}

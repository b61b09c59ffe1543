//! The programs, units and archives that the cases put on hosts. Each means the same to the simulator as to a host.

use std::net::{IpAddr, Ipv4Addr};

use ipnet::IpNet;

use crate::names::Digest;

pub const PODS: IpNet = IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(10, 244, 0, 0)), 16);

pub const DAEMON: &str = "/srv/contract/daemon";
/// The file that the daemon reads when it starts or reloads.
pub const SETTINGS: &str = "/srv/contract/settings";

/// The daemon's program, which reports this version.
pub fn daemon(version: &str) -> String {
    include_str!("daemon.sh").replace("1.2.3", version)
}

/// A unit that runs the daemon. It would restart only after an hour, so that a crash leaves it in one state.
pub fn service() -> String {
    format!(
        "[Service]\nExecStart={DAEMON} {SETTINGS}\nExecReload={DAEMON} {SETTINGS} check\nRestart=always\n\
         RestartSec=1h\n[Install]\nWantedBy=multi-user.target\n"
    )
}

/// The same unit without the lines that start with any of these.
pub fn service_without(starts: &[&str]) -> String {
    let text = service();
    text.split_inclusive('\n').filter(|line| !starts.iter().any(|start| line.starts_with(start))).collect()
}

/// The same unit with one more setting.
pub fn service_with(setting: &str) -> String {
    service().replace("[Service]\n", &format!("[Service]\n{setting}\n"))
}

/// An archive of an image with one empty layer. It is valid UTF-8, as the simulator's store needs.
pub fn image() -> String {
    let layer = "\0".repeat(1024);
    let config = format!(
        r#"{{"architecture":"{}","os":"linux","rootfs":{{"type":"layers","diff_ids":["sha256:{}"]}}}}"#,
        if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" },
        Digest::of(&layer)
    );
    let manifest = r#"[{"Config":"config.json","RepoTags":["kpush.test/empty:lab"],"Layers":["layer.tar"]}]"#;
    let mut archive = tar::Builder::new(Vec::new());
    for (name, text) in [("layer.tar", &*layer), ("config.json", &config), ("manifest.json", manifest)] {
        let mut header = tar::Header::new_ustar();
        header.set_size(text.len() as u64);
        header.set_mode(0o644);
        archive.append_data(&mut header, name, text.as_bytes()).unwrap();
    }
    String::from_utf8(archive.into_inner().unwrap()).unwrap()
}

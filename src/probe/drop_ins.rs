//! Finds systemd's drop-ins, by which anyone can change a unit without touching the file that kpush wrote. Only the
//! names of their settings leave the host, never the values.

use super::sections::Sections;

pub const DROP_INS_SH: &str = include_str!("drop_ins.sh");

/// The prefixes of the settings that decide which program a unit runs, and with what.
const STARTING: &[&str] = &[
    "Assert",
    "Bind",
    "Capability",
    "Condition",
    "Delegate",
    "Environment",
    "Exec",
    "Group",
    "KillMode",
    "Root",
    "TemporaryFileSystem",
    "Type",
    "User",
    "WorkingDirectory",
];

/// The settings that put a program in a sandbox, where a kubelet or a runtime starts and then cannot run pods.
/// They count only when turned on: in a container, every service gets a drop-in that turns them off.
const CONFINING: &[&str] = &[
    "Device",
    "DynamicUser",
    "IPAddress",
    "Inaccessible",
    "Mount",
    "NetworkNamespace",
    "NoExec",
    "NoNewPrivileges",
    "Private",
    "ProcSubset",
    "Protect",
    "ReadOnly",
    "Restrict",
    "SystemCall",
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DropIn {
    pub unit: String,
    pub path: String,
    /// Whether the drop-in changes how the program starts, and not only its limits or its order.
    pub changes_start: bool,
}

pub fn parse(sections: &Sections<'_>) -> Vec<DropIn> {
    let mut found: Vec<DropIn> = Vec::new();
    for line in sections.lines("drop-ins") {
        if let Some((unit, path)) = line.strip_prefix("file ").and_then(|rest| rest.split_once(' ')) {
            found.push(DropIn { unit: unit.to_owned(), path: path.to_owned(), changes_start: false });
        } else if let (Some((how, key)), Some(last)) = (line.split_once(' '), found.last_mut()) {
            let is_among = |starts: &[&str]| starts.iter().any(|start| key.trim().starts_with(start));
            last.changes_start |= is_among(STARTING) || (how == "sets" && is_among(CONFINING));
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::process::Command;

    use super::*;
    use crate::probe::READ_SH;

    #[test]
    fn drop_ins_are_found_wherever_systemd_looks_and_their_values_stay_on_the_host() {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in [
            ("etc/systemd/system/kube-proxy.service.d/a b.conf", "[Service]\n  ExecStart = /bin/other --token=secret"),
            ("run/systemd/system/kube-.service.d/limits.conf", "[Service]\n# ExecStart=\nLimitNOFILE=9\n"),
            ("run/systemd/system/service.d/open.conf", "[Service]\nProtectHome = no\r\nProcSubset=all\nReadOnlyPaths="),
            ("run/systemd/system/service.d/sandbox.conf", "[Service]\nProtectSystem=strict\n"),
            ("usr/lib/systemd/system/service.d/all.conf", "[Service]\nEnvironment=A=secret\n"),
            ("etc/systemd/system/kube-proxy.service.d/ignored.conf.bak", "[Service]\nUser=x\n"),
            ("etc/systemd/system/kubelet.service.d/other.conf", "[Service]\nUser=x\n"),
        ] {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let script = format!("{READ_SH}{DROP_INS_SH}show_drop_ins {} kube-proxy.service", root.path().display());
        let output = Command::new("sh").args(["-c", &script]).output().unwrap().stdout;
        assert!(!String::from_utf8_lossy(&output).contains("secret"));
        let found = parse(&Sections::new(&output));
        let names = Vec::from_iter(found.iter().map(|it| (it.path.rsplit('/').next().unwrap(), it.changes_start)));
        assert_eq!(
            names,
            [
                ("a b.conf", true),
                ("open.conf", false),
                ("sandbox.conf", true),
                ("limits.conf", false),
                ("all.conf", true)
            ]
        );
    }
}

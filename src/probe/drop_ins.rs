//! Finds systemd's drop-ins, by which anyone can change a unit without touching the file that kpush wrote. Only the
//! names of their settings leave the host, never the values.

use super::sections::Sections;

pub const DROP_INS_SH: &str = include_str!("drop_ins.sh");

/// The prefixes of the settings that decide which program a unit runs, and with what.
const STARTING: [&str; 8] =
    ["Exec", "Environment", "User", "Group", "Root", "WorkingDirectory", "Bind", "TemporaryFileSystem"];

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
        } else if let (Some(key), Some(last)) = (line.strip_prefix("sets "), found.last_mut()) {
            last.changes_start |= STARTING.iter().any(|start| key.trim().starts_with(start));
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
        assert_eq!(names, [("a b.conf", true), ("limits.conf", false), ("all.conf", true)]);
    }
}

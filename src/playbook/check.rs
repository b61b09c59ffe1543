//! Checks what parsing a playbook cannot: its names and paths, its references, and that each file has one owner. Names
//! that pass are safe in scripts and units.

use std::collections::{BTreeMap, BTreeSet};

use super::{File, Library, Origin, Phase, Playbook, pods};
use crate::error::{Error, Result};
use crate::inventory::Inventory;
use crate::names::{is_dns_label, is_word};

const UNIT_KINDS: [&str; 6] = ["service", "socket", "timer", "path", "mount", "target"];

fn is_path(path: &str) -> bool {
    let sound = |part: &str| !matches!(part, "" | "." | "..") && part.trim() == part;
    path.strip_prefix('/').is_some_and(|rest| rest.split('/').all(sound)) && !path.contains(char::is_control)
}

fn shape(playbook: &Playbook) -> Vec<String> {
    let mut faults = Vec::new();
    let mut require = |holds: bool, fault: String| {
        if !holds {
            faults.push(fault);
        }
    };
    let users = playbook.origin == Origin::User;
    require(
        // Only built-in playbooks may have a dot in their names, so a new one can avoid every user's name.
        matches!(playbook.origin, Origin::BuiltIn | Origin::Replacement)
            || is_dns_label(&playbook.name.replace('_', "-")),
        "a playbook's name is lower-case letters, digits, `-` and `_`".into(),
    );
    require(
        !users || !Phase::NAMES.contains(&playbook.name.as_str()),
        "a playbook cannot be named after a phase".into(),
    );
    require(
        !users || (playbook.ensure.is_empty() && !playbook.is_of_cluster() && !playbook.gives_way && playbook.proof.is_none()),
        "`ensure`, `gives_way`, `manifests`, `fetched` and `proof` are only for built-in playbooks and their replacements"
            .into(),
    );
    let paths = playbook.files.iter().map(|file| &file.path);
    let paths = paths.chain(playbook.directories.iter().map(|directory| &directory.path));
    for path in paths.chain(playbook.artifacts.iter().map(|program| &program.path)) {
        require(is_path(path), format!("{path:?} is not a plain absolute path"));
        require(!users || !path.starts_with("/var/lib/kpush/"), format!("{path} is in kpush's own folder"));
    }
    for file in &playbook.files {
        let path = &file.path;
        let sources =
            [&file.template, &file.content, &file.source, &file.link, &file.pki].into_iter().flatten().count();
        require(
            sources + usize::from(file.absent) == 1,
            format!("{path} needs exactly one of `template`, `content`, `source`, `link` and `absent`"),
        );
        require(
            (file.link.is_none() && !file.absent)
                || !(file.block || file.secret || file.mode.is_some() || file.owner.is_some()),
            format!("{path}: a link or an absent file takes no `mode`, `owner`, `block` or `secret`"),
        );
        require(
            file.link
                .as_ref()
                .is_none_or(|target| !target.is_empty() && !target.contains(char::is_control) && target != path),
            format!("{path}: `link` takes the path of another file"),
        );
        require(
            !users || file.pki.as_deref().is_none_or(|name| name == "ca.crt"),
            format!("{path}: the only `pki` file that a user's playbook can have is ca.crt"),
        );
        require(
            !file.block || (file.mode.is_none() && file.owner.is_none()),
            format!("{path}: a block leaves its file's `mode` and `owner` as they are"),
        );
    }
    let owners = playbook.files.iter().map(|file| (&file.path, &file.owner));
    for (path, owner) in owners.chain(playbook.directories.iter().map(|it| (&it.path, &it.owner))) {
        let owner = owner.as_deref().unwrap_or("root:root").split_once(':');
        require(
            owner.is_some_and(|(user, group)| is_word(user, "._-") && is_word(group, "._-")),
            format!("{path}: write `owner` as \"user:group\""),
        );
    }
    for user in &playbook.users {
        for name in user.groups.iter().chain([&user.name]) {
            let is_name = is_word(name, "._-") && name.len() <= 32 && name.parse::<u64>().is_err();
            require(is_name, format!("{name:?} is not a user's or a group's name"));
        }
        for path in user.home.iter().chain(&user.shell) {
            require(is_path(path) && !path.contains(':'), format!("{path:?} is not a plain absolute path"));
        }
    }
    for (number, command) in (1..).zip(&playbook.commands) {
        require(
            command.check.is_some() || !command.on_change.is_empty(),
            format!("command {number} needs `check` or `on_change`, or it would never be due"),
        );
        require(
            command.timeout.is_none_or(|it| it.as_secs() > 0),
            format!("command {number} has a `timeout` under 1s"),
        );
        for path in &command.on_change {
            let is_anothers =
                |file: &File| file.path == *path && file.units.iter().flatten().any(|it| !playbook.runs(it));
            require(
                playbook.has(path) && !playbook.files.iter().any(is_anothers),
                format!("command {number}: `on_change` has {path}, which is no file that this playbook writes itself"),
            );
        }
    }
    for unit in &playbook.units {
        let kind = unit.name.rsplit_once('.').map_or("", |(_, kind)| kind);
        require(
            (is_word(&unit.name, ":._@\\-") && UNIT_KINDS.contains(&kind)) || (!users && pods::is_pod(&unit.name)),
            format!("{:?} is not a unit's whole name, such as \"app.service\"", unit.name),
        );
        require(
            !unit.masked || !matches!(unit.name.as_str(), "ssh.service" | "sshd.service"),
            format!("masking {} would lock kpush out", unit.name),
        );
        if let Some(path) = &unit.program {
            require(
                playbook.artifacts.iter().any(|own| own.path == *path),
                format!("{}: {path} is not one of this playbook's artifacts", unit.name),
            );
        }
    }
    for package in &playbook.packages {
        require(package.apt.is_some() || package.dnf.is_some(), "a package needs an `apt` or a `dnf` name".into());
        if let Some(version) = &package.version {
            require(
                is_word(version.strip_suffix('*').unwrap_or(version), "+.:~^_-") && package.program.is_none(),
                format!(
                    "{version:?}: a `version` is as the package manager prints it, may end in `*`, and takes no `program`"
                ),
            );
        }
        // dnf also takes the path of a file that the package has.
        let dnf = package.dnf.as_deref().map(|name| name.strip_prefix("/usr/bin/").unwrap_or(name));
        for name in [package.program.as_deref(), package.apt.as_deref(), dnf].into_iter().flatten() {
            require(is_word(name, "+._-"), format!("{name:?} is not a package's or a program's name"));
        }
    }
    for module in &playbook.modules {
        require(is_word(module, "_-"), format!("{module:?} is not a module's name"));
    }
    for (key, value) in &playbook.sysctls {
        require(
            is_word(key, "._-") && !value.contains(char::is_control),
            format!("sysctl {key:?} has an odd name or value"),
        );
    }
    faults
}

/// An error for each playbook, template, unit, pool or host that the playbook names and that does not exist.
fn references(playbook: &Playbook, library: &Library, inventory: &Inventory) -> Vec<Error> {
    let mut errors = Vec::new();
    for name in playbook.after.iter().chain(&playbook.after_masters).chain(&playbook.before) {
        match library.get(name) {
            None => errors.push(Error::unknown("playbook", name, library.names())),
            Some(other) if other.is_of_cluster() && playbook.before.contains(name) => {
                errors.push(Error::input(format!("`before` takes playbooks of hosts, and {name} is of the cluster")));
            }
            Some(_) => {}
        }
    }
    for name in playbook.templates().filter(|name| !library.templates.contains_key(*name)) {
        errors.push(Error::unknown("template", name, library.templates.keys().map(String::as_str)));
    }
    for (path, units) in playbook.files.iter().filter_map(|file| Some((&file.path, file.units.as_ref()?))) {
        let known = || library.playbooks.iter().flat_map(|owner| &owner.units).map(|unit| unit.name.as_str());
        if let Some(unit) = units.iter().find(|unit| known().all(|name| name != *unit)) {
            errors.push(Error::unknown("unit", unit, known()).at(path));
        } else if library.playbooks.iter().all(|owner| !units.iter().all(|unit| owner.runs(unit))) {
            let error = Error::input(format!("{path}: no one playbook has all of {}", units.join(", ")));
            errors.push(error.help("name units of this playbook, or of one other, each as in \"app.service\""));
        }
    }
    let selectors = std::iter::once(&playbook.on)
        .chain(playbook.files.iter().map(|entry| &entry.on))
        .chain(playbook.units.iter().map(|entry| &entry.on))
        .chain(playbook.packages.iter().map(|entry| &entry.on))
        .chain(playbook.users.iter().map(|entry| &entry.on))
        .chain(playbook.directories.iter().map(|entry| &entry.on))
        .chain(playbook.commands.iter().map(|entry| &entry.on))
        .chain(playbook.artifacts.iter().map(|entry| &entry.on));
    for selector in selectors {
        for pool in selector.pool.iter().flat_map(|pools| &pools.0).filter(|pool| !inventory.pools.contains_key(*pool))
        {
            errors.push(Error::unknown("pool", pool, inventory.pools.keys().map(String::as_str)));
        }
        let named = || inventory.hosts.iter().filter_map(|host| host.name.as_ref());
        for host in selector.host.iter().flat_map(|hosts| &hosts.0).filter(|host| named().all(|name| name != *host)) {
            let error = Error::unknown("host", host.as_str(), named().map(|name| name.as_str()));
            errors.push(error.evidence("`on.host` takes a `name` that the inventory gives"));
        }
    }
    errors
}

/// A message for each path, unit or user that has more than one owner on some host.
fn ownership(library: &Library, inventory: &Inventory) -> BTreeSet<String> {
    let mut clashes = BTreeSet::new();
    for host in &inventory.hosts {
        let playbooks = library.on_host(inventory, host);
        // Blocks may share a file with each other, though not with a playbook that owns all of it.
        let mut owners: BTreeMap<&str, (&str, bool)> = BTreeMap::new();
        for playbook in &playbooks {
            let files = playbook.files.iter().map(|file| (&file.path, file.block));
            let programs = playbook.artifacts.iter().map(|program| (&program.path, false));
            let units = playbook.units.iter().map(|unit| &unit.name).chain(&playbook.masked);
            let others = playbook.users.iter().map(|it| &it.name).chain(playbook.directories.iter().map(|it| &it.path));
            for (thing, block) in files.chain(programs).chain(units.chain(others).map(|name| (name, false))) {
                match owners.insert(thing, (&playbook.name, block)) {
                    Some((other, _)) if other == playbook.name => {
                        clashes.insert(format!("playbook {other} lists {thing} twice"));
                    }
                    Some((other, other_block)) if !(block && other_block) => {
                        clashes.insert(format!("playbooks {other} and {} both own {thing}", playbook.name));
                    }
                    _ => {}
                }
            }
        }
    }
    clashes
}

pub fn library(library: &Library, inventory: &Inventory) -> Result<()> {
    let mut errors = Vec::new();
    for playbook in library.playbooks.iter().filter(|playbook| playbook.origin != Origin::Addon) {
        let faults = shape(playbook).into_iter().map(Error::input);
        let place = format!("playbooks/{}.toml", playbook.name);
        errors.extend(faults.chain(references(playbook, library, inventory)).map(|error| error.at(&place)));
    }
    errors.extend(ownership(library, inventory).into_iter().map(Error::input));
    Error::all(errors)
}

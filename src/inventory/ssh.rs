//! `[ssh]`: how kpush connects to a host.

use std::path::PathBuf;

use serde::Serialize;

use super::keys::{Keys, Section, section};
use super::rules::{Rule, choice, integer, text};
use super::{HostKeys, address, parsers, schema};

const HOST_KEYS: &[(&str, HostKeys)] =
    &[("ask", HostKeys::Ask), ("accept-new", HostKeys::AcceptNew), ("strict", HostKeys::Strict)];

section! {
    /// Whatever is unset here comes from the operator's SSH configuration. Paths may start with `~`.
    #[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
    pub struct Ssh {
        user: Option<String> = text("Root, or a user with sudo", address::user).optional(),
        port: Option<u16> = integer("SSH's port", parsers::port).optional(),
        key: Option<PathBuf> = text("A private key's path", parsers::path).optional(),
        known_hosts: Option<PathBuf> = text("A path", parsers::path).optional(),
        host_keys: HostKeys = choice("For a key that is not yet known", HOST_KEYS).or(HostKeys::Ask),
        jump: Option<String> = text("Bastions, as `ssh -J` takes them", address::jump).optional(),
    }
}

/// The `ssh` table of one level of the file.
#[derive(Clone, Default)]
pub(super) struct SshLayer {
    pub values: Ssh,
    /// `host_keys` always has a value, but only one that is written may replace the inherited one.
    sets_host_keys: bool,
}

impl SshLayer {
    pub fn rule() -> Rule<Self> {
        let rule = Rule::new(schema::table::<Ssh>("What is unset is left to the SSH configuration"), |node| {
            let table = Ssh::open(node);
            Some(Self { values: Ssh::read(&table)?, sets_host_keys: Ssh::host_keys().node(&table).is_some() })
        });
        rule.or(Self::default())
    }

    pub fn overridden_by(self, narrower: Self) -> Self {
        let (wide, narrow) = (self.values, narrower.values);
        let values = Ssh {
            user: narrow.user.or(wide.user),
            port: narrow.port.or(wide.port),
            key: narrow.key.or(wide.key),
            known_hosts: narrow.known_hosts.or(wide.known_hosts),
            host_keys: if narrower.sets_host_keys { narrow.host_keys } else { wide.host_keys },
            jump: narrow.jump.or(wide.jump),
        };
        Self { values, sets_host_keys: self.sets_host_keys || narrower.sets_host_keys }
    }
}

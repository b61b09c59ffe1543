//! Works out how to reach one sshd: the inventory first, then ssh_config, then ssh's defaults.

use std::path::{Path, PathBuf};
use std::time::Duration;

use futures::future::BoxFuture;

use super::Target;
use super::config::{Config, Destination, Options};
use super::key_rules::KeyRules;
use super::known_hosts_command::KnownHostsCommand;
use super::laptop::Laptop;
use crate::error::{Error, Result};
use crate::inventory::{HostKeys, Ssh};
use crate::names::quote;

const MAX_JUMPS: usize = 8;
const DEFAULT_IDENTITIES: [&str; 3] = ["~/.ssh/id_rsa", "~/.ssh/id_ecdsa", "~/.ssh/id_ed25519"];

pub struct Endpoint {
    pub hostname: String,
    pub port: u16,
    pub user: String,
    pub via: Via,
    pub connect_timeout: Duration,
    pub keepalive_interval: Duration,
    pub keepalive_count: usize,
    /// The private key that the inventory names. Unlike one of `identity_files`, it is an error if it is missing.
    pub key: Option<PathBuf>,
    pub identity_files: Vec<PathBuf>,
    pub certificate_files: Vec<PathBuf>,
    pub identities_only: bool,
    pub agent: Option<PathBuf>,
    /// The host's name in known_hosts.
    pub known_as: String,
    /// For a machine that kpush made: the host keys that its provider gives. Any take the place of those in known_hosts.
    pub provided_keys: Option<Vec<String>>,
    /// The name that the host's certificate must list.
    pub principal: String,
    /// The user's known_hosts files. A newly accepted key is written to the first of them.
    pub known_hosts: Vec<PathBuf>,
    pub global_known_hosts: Vec<PathBuf>,
    pub known_hosts_command: Option<KnownHostsCommand>,
    /// The files that list revoked host keys. The host is refused if one cannot be read.
    pub revoked: Vec<PathBuf>,
    pub key_rules: KeyRules,
    pub host_keys: HostKeys,
}

pub enum Via {
    Direct,
    Command(String),
    Jump(Box<Endpoint>),
}

impl Endpoint {
    pub async fn resolve(target: &Target, laptop: &Laptop, config: &Config) -> Result<Self> {
        let ssh = &target.ssh;
        let destination = Destination { host: target.address.clone(), user: ssh.user.clone(), port: ssh.port };
        let resolver = Resolver { laptop, config, ssh };
        let mut endpoint = resolver.route(destination, ssh.jump.clone(), 0).await?;
        if let Some(machine) = &target.machine {
            endpoint.known_as.clone_from(&machine.known_as);
            endpoint.provided_keys = Some(machine.host_keys.clone());
        }
        Ok(endpoint)
    }

    /// `host:port`, for messages.
    pub fn address(&self) -> String {
        if self.hostname.contains(':') {
            format!("[{}]:{}", self.hostname, self.port)
        } else {
            format!("{}:{}", self.hostname, self.port)
        }
    }

    /// Describes the whole way to this endpoint. Endpoints with the same route can share a connection.
    pub fn route(&self) -> String {
        let before = match &self.via {
            Via::Direct => String::new(),
            Via::Command(command) => command.clone(),
            Via::Jump(bastion) => bastion.route(),
        };
        format!("{before},{}@{}", self.user, self.address())
    }
}

struct Resolver<'a> {
    laptop: &'a Laptop,
    config: &'a Config,
    /// The inventory's SSH settings for the host. The key, known hosts and host key policy apply to its bastions too,
    /// but the user and port do not.
    ssh: &'a Ssh,
}

impl Resolver<'_> {
    fn route(&self, destination: Destination, jump: Option<String>, depth: usize) -> BoxFuture<'_, Result<Endpoint>> {
        Box::pin(async move {
            if depth > MAX_JUMPS {
                return Err(Error::failed(format!("the way to the host has more than {MAX_JUMPS} bastions")).help(
                    format!("if {} jumps through itself, give it `ProxyJump none` in ~/.ssh/config", destination.host),
                ));
            }
            let options = self.config.options(&destination).await?;
            let mut endpoint = self.endpoint(&destination, &options);
            match jump.as_deref().or(options.get("proxyjump")) {
                None => {}
                Some("none") => endpoint.via = Via::Direct,
                Some(chain) => {
                    let chain = expand(chain, &endpoint, &destination, self.laptop, str::to_owned);
                    let (earlier, last) = match chain.rsplit_once(',') {
                        Some((earlier, last)) => (Some(earlier.to_owned()), last),
                        None => (None, chain.as_str()),
                    };
                    let bastion = self.route(parse_hop(last)?, earlier, depth + 1).await?;
                    endpoint.via = Via::Jump(Box::new(bastion));
                }
            }
            Ok(endpoint)
        })
    }

    fn endpoint(&self, destination: &Destination, options: &Options) -> Endpoint {
        let Self { laptop, ssh, .. } = self;
        let hostname = options.get("hostname").unwrap_or(&destination.host);
        let configured_port = options.get("port").and_then(|port| port.parse().ok());
        let port = destination.port.or(configured_port).unwrap_or(22);
        let user = destination.user.as_deref().or(options.get("user"));
        let alias = options.get("hostkeyalias");
        let principal = alias.unwrap_or(hostname).to_lowercase();
        let seconds = |keyword, default| Duration::from_secs(options.count(keyword).unwrap_or(default));
        let mut endpoint = Endpoint {
            hostname: hostname.to_owned(),
            port,
            user: user.unwrap_or(&laptop.user).to_owned(),
            via: Via::Direct,
            connect_timeout: seconds("connecttimeout", 10),
            keepalive_interval: seconds("serveraliveinterval", 15),
            keepalive_count: options.count("serveralivecountmax").unwrap_or(3) as usize,
            key: ssh.key.as_ref().map(|key| laptop.path(key)),
            identity_files: Vec::new(),
            certificate_files: Vec::new(),
            identities_only: options.get("identitiesonly") == Some("yes"),
            agent: match options.get("identityagent") {
                None | Some("SSH_AUTH_SOCK" | "$SSH_AUTH_SOCK") => laptop.agent.clone(),
                Some("none") => None,
                Some(socket) => match socket.strip_prefix('$') {
                    Some(variable) => std::env::var_os(variable).map(PathBuf::from),
                    None => Some(self.local_path(socket, options)),
                },
            },
            known_as: match (alias, port) {
                (Some(_), _) | (None, 22) => principal.clone(),
                (None, port) => format!("[{principal}]:{port}"),
            },
            principal,
            provided_keys: None,
            known_hosts: match (&ssh.known_hosts, options.get("userknownhostsfile")) {
                (Some(file), _) => vec![laptop.path(file)],
                (None, Some(files)) => self.paths(files, options),
                (None, None) => self.paths("~/.ssh/known_hosts ~/.ssh/known_hosts2", options),
            },
            global_known_hosts: match options.get("globalknownhostsfile") {
                Some(files) => self.paths(files, options),
                None => ["ssh_known_hosts", "ssh_known_hosts2"].map(|name| laptop.system.join(name)).into(),
            },
            known_hosts_command: None,
            revoked: Vec::new(),
            key_rules: KeyRules::new(options),
            host_keys: match (ssh.host_keys, options.get("stricthostkeychecking")) {
                (HostKeys::Ask, Some("true")) => HostKeys::Strict,
                (HostKeys::Ask, Some("false" | "accept-new")) => HostKeys::AcceptNew,
                (policy, _) => policy,
            },
        };
        let file = |text| laptop.path(expand(text, &endpoint, destination, laptop, str::to_owned));
        let mut identity_files: Vec<_> = options.all("identityfile").map(file).collect();
        if identity_files.is_empty() {
            identity_files = DEFAULT_IDENTITIES.map(file).into();
        }
        let revoked = options.all("revokedhostkeys");
        let revoked = revoked.map(|files| expand(files, &endpoint, destination, laptop, str::to_owned));
        let revoked = revoked.flat_map(|files| self.paths(&files, options)).collect();
        endpoint.certificate_files = options.all("certificatefile").map(file).collect();
        endpoint.identity_files = identity_files;
        endpoint.revoked = revoked;
        if let Some(command) = options.get("knownhostscommand").filter(|text| *text != "none") {
            // Tokens that describe the host's key are expanded in a second pass, once the key is seen, so every literal
            // `%` has to stay doubled until then.
            let double = |text: &str| text.replace('%', "%%");
            let fill = |word: &str| expand(&word.replace("%%", "%%%%"), &endpoint, destination, laptop, double);
            endpoint.known_hosts_command = Some(KnownHostsCommand::new(command, &endpoint.known_as, fill));
        }
        if let Some(command) = options.get("proxycommand").filter(|text| *text != "none") {
            endpoint.via = Via::Command(tokens(command, &endpoint, destination, laptop, quote));
        }
        endpoint
    }

    /// Splits a list of paths from `ssh -G`, which joins them with spaces and does not quote them. A word that starts
    /// with neither `/` nor `~` is taken to continue the path before it.
    fn paths(&self, list: &str, options: &Options) -> Vec<PathBuf> {
        let mut paths: Vec<String> = Vec::new();
        for word in list.split(' ').filter(|word| *word != "none") {
            match paths.last_mut() {
                Some(path) if !word.starts_with(['/', '~']) => *path += &format!(" {word}"),
                _ => paths.push(word.to_owned()),
            }
        }
        let local_path = |path: &String| self.local_path(path, options);
        paths.iter().map(local_path).collect()
    }

    /// Resolves a path from `ssh -G`. `ssh` expands `~` from passwd but kpush follows `$HOME`, so a path in the `.ssh`
    /// folder of the first is moved to that of the second.
    fn local_path(&self, path: &str, options: &Options) -> PathBuf {
        let within = |home: &Path| Path::new(path).strip_prefix(home.join(".ssh")).ok();
        match options.passwd_home().and_then(within) {
            Some(rest) => self.laptop.home.join(".ssh").join(rest),
            None => self.laptop.path(path),
        }
    }
}

/// Fills in `${VARIABLE}` and then the `%` tokens.
fn expand(
    text: &str,
    endpoint: &Endpoint,
    destination: &Destination,
    laptop: &Laptop,
    escape: fn(&str) -> String,
) -> String {
    let mut filled = String::new();
    let mut rest = text;
    while let Some((before, after)) = rest.split_once("${")
        && let Some((name, after)) = after.split_once('}')
    {
        filled += before;
        filled += &std::env::var(name).unwrap_or_default().replace('%', "%%");
        rest = after;
    }
    tokens(&(filled + rest), endpoint, destination, laptop, escape)
}

/// Fills in ssh_config's `%` tokens, and leaves alone those that it does not know.
fn tokens(
    text: &str,
    endpoint: &Endpoint,
    destination: &Destination,
    laptop: &Laptop,
    escape: fn(&str) -> String,
) -> String {
    let mut filled = String::new();
    let mut chars = text.chars();
    while let Some(char) = chars.next() {
        if char != '%' {
            filled.push(char);
            continue;
        }
        filled += &match chars.next() {
            Some('%') | None => "%".to_owned(),
            Some('d') => escape(&laptop.home.to_string_lossy()),
            Some('h') => escape(&endpoint.hostname),
            Some('k') => escape(&endpoint.principal),
            Some('n') => escape(&destination.host),
            Some('p') => endpoint.port.to_string(),
            Some('r') => escape(&endpoint.user),
            Some('u') => escape(&laptop.user),
            Some(other) => format!("%{other}"),
        };
    }
    filled
}

/// Reads `[ssh://][user@]host[:port]`, where an IPv6 address with a port is in brackets.
fn parse_hop(text: &str) -> Result<Destination> {
    let bad = || {
        Error::failed(format!("{text:?} cannot name a bastion"))
            .help("write `[user@]host[:port]`, with commas between several")
    };
    let hop = text.trim().trim_start_matches("ssh://");
    let (user, address) = match hop.rsplit_once('@') {
        Some((user, address)) => (Some(user.to_owned()), address),
        None => (None, hop),
    };
    let (host, port) = match address.rsplit_once(':') {
        Some((host, port)) if host.ends_with(']') || !host.contains(':') => {
            (host, Some(port.parse().map_err(|_| bad())?))
        }
        _ => (address, None),
    };
    let host = host.trim_matches(['[', ']']).to_owned();
    if host.is_empty() || host.contains(char::is_whitespace) {
        return Err(bad());
    }
    Ok(Destination { host, user, port })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hops_are_read_as_ssh_reads_them() {
        for (text, user, host, port) in [
            ("gate", None, "gate", None),
            ("me@corp@gate:2222", Some("me@corp"), "gate", Some(2222)),
            ("ssh://me@gate:23", Some("me"), "gate", Some(23)),
            ("[2001:db8::1]:23", None, "2001:db8::1", Some(23)),
            ("[2001:db8::1]", None, "2001:db8::1", None),
            ("2001:db8::1", None, "2001:db8::1", None),
        ] {
            let hop = parse_hop(text).unwrap();
            assert_eq!((hop.user.as_deref(), &*hop.host, hop.port), (user, host, port));
        }
        for text in ["", "me@", "gate:ssh", "gate:70000", "a b"] {
            assert!(parse_hop(text).is_err(), "{text:?}");
        }
    }
}

//! Where keys are, and where they must never be. They are read off the hosts, not asked of kpush.

use std::collections::BTreeMap;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;

use super::airgap::{self, PROXY_PASSWORD, SUDO_PASSWORD};
use super::everyday::diagnose;
use crate::harness::background::Background;
use crate::harness::command::{Outcome, input, limited};
use crate::harness::lab::Host;
use crate::harness::registry;
use crate::harness::site::Site;
use crate::harness::wait;

const AUTHORITY_KEYS: [&str; 4] = ["ca.key", "etcd/ca.key", "front-proxy-ca.key", "sa.key"];

struct File {
    mode: String,
    path: String,
    content: String,
}

/// The small files in the places where kpush and the kubelet keep things.
fn files(host: &Host) -> Vec<File> {
    let listing = host
        .sh(r"find /etc/kubernetes /etc/systemd/system /var/lib/kpush /var/lib/kubelet -name pods -prune \
          -o -type f -size -256k -printf '\0\0file\0%m %p\n' -exec cat {} \;");
    let parse = |entry: &str| {
        let (heading, content) = entry.split_once('\n').unwrap_or((entry, ""));
        let (mode, path) = heading.split_once(' ')?;
        Some(File { mode: mode.into(), path: path.into(), content: content.into() })
    };
    listing.split("\0\0file\0").filter_map(parse).collect()
}

/// Pieces of text that give a secret away: the full lines of a private key's PEM body, a key
/// inside a kubeconfig, and the key that encrypts Secrets.
fn giveaways(content: &str) -> Vec<&str> {
    let bodies = content.split("-----BEGIN ").filter_map(|block| {
        let (label, rest) = block.split_once("-----")?;
        label.ends_with("PRIVATE KEY").then(|| rest.split("-----").next())?
    });
    let lines = bodies.flat_map(base64_runs).filter(|run| run.len() >= 64);
    let values = ["client-key-data", "secret"]
        .into_iter()
        .flat_map(|key| content.split(key).skip(1))
        .filter_map(|rest| base64_runs(rest.trim_start_matches('"').strip_prefix(':')?).next())
        .filter(|run| run.len() >= 22);
    lines.chain(values).collect()
}

fn base64_runs(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && !"+/".contains(c)).filter(|run| !run.is_empty())
}

/// Every giveaway on the hosts, with the file that it is from.
fn harvest(site: &Site) -> BTreeMap<String, String> {
    let mut found = BTreeMap::new();
    for host in site.lab.hosts.iter().filter(|host| site.inventory.lists(host)) {
        for file in files(host) {
            let origin = format!("{}:{}", host.name, file.path);
            found.extend(giveaways(&file.content).into_iter().map(|piece| (piece.to_owned(), origin.clone())));
        }
    }
    found
}

/// The files whose secrets are in this text.
fn leaks<'a>(secrets: &'a BTreeMap<String, String>, text: &str) -> Vec<&'a str> {
    let mut origins: Vec<_> =
        secrets.iter().filter(|(piece, _)| text.contains(*piece)).map(|(_, origin)| origin.as_str()).collect();
    origins.sort_unstable();
    origins.dedup();
    origins
}

pub fn keys_are_private_and_authorities_stay_on_masters(site: &Site) {
    let m1 = site.lab.host("m1");
    let keys = AUTHORITY_KEYS.map(|name| m1.sh(&format!("cat /etc/kubernetes/pki/{name}")));
    for (index, key) in keys.iter().enumerate() {
        assert!(!giveaways(key).is_empty(), "{} is not a PEM key", AUTHORITY_KEYS[index]);
        assert!(!keys[..index].contains(key), "{} is used twice", AUTHORITY_KEYS[index]);
    }
    let pieces: Vec<_> = keys.iter().flat_map(|key| giveaways(key)).collect();

    for host in &site.lab.hosts {
        let mut holders = files(host);
        holders.retain(|file| !giveaways(&file.content).is_empty());
        assert!(!holders.is_empty(), "{} has no key at all", host.name);
        for file in &holders {
            assert_eq!(file.mode, "600", "{}:{}", host.name, file.path);
        }
        let has_authority = holders.iter().any(|file| pieces.iter().any(|piece| file.content.contains(piece)));
        assert_eq!(has_authority, host.is_master(), "authority keys on {}", host.name);
    }

    let mut search = limited(120, "grep");
    search.args(["-rlF", "-f", "-"]).args([&site.home, &site.inventory.folder]).stdin(input(&pieces.join("\n")));
    Outcome::of("a search of the laptop for authority keys", &mut search).exits(1);
}

pub fn no_secret_is_printed_or_logged(site: &Site) {
    the_search_finds_a_planted_key(site);

    // Secrets are most at risk in a diff, so every file on one master that holds one is edited,
    // but for the authorities' and kpush's own, which are the cluster's state.
    let m3 = site.lab.host("m3");
    let mut secrets = harvest(site);
    let mut edited = files(m3);
    edited.retain(|file| file.path.starts_with("/etc/kubernetes/") && !giveaways(&file.content).is_empty());
    edited.retain(|file| !AUTHORITY_KEYS.iter().any(|name| file.path.ends_with(&format!("/{name}"))));
    assert!(edited.iter().any(|file| file.content.contains("EncryptionConfiguration")), "no encryption key found");
    for file in &edited {
        m3.sh(&format!("cp {0} /run/unedited-$(systemd-escape {0}); sed -i '1i # edited by hand' {0}", file.path));
    }
    site.kpush("plan -v --exit-code").exits(3);
    site.kpush("plan -v --json").exits(0);
    for file in &edited {
        m3.sh(&format!(
            "cat /run/unedited-$(systemd-escape {0}) >{0}; rm /run/unedited-$(systemd-escape {0})",
            file.path
        ));
    }

    // And once through a real write.
    m3.sh("rm /etc/kubernetes/admin.conf");
    for arguments in ["up -v --yes", "status -v", "status --json", "validate --json"] {
        site.kpush(arguments).exits(0);
    }
    assert!(m3.exists("/etc/kubernetes/admin.conf"));
    secrets.extend(harvest(site));

    // The transcript goes back to the run that made the keys.
    for run in site.transcript() {
        let leaked = leaks(&secrets, &run.to_string());
        assert!(leaked.is_empty(), "`{}` printed {leaked:?}", run.label);
    }
    for host in &site.lab.hosts {
        let leaked = leaks(&secrets, &host.sh("journalctl --all --output cat; ps -eww -o args"));
        assert!(leaked.is_empty(), "the journal or a command line on {} holds {leaked:?}", host.name);
    }
    site.assert_converged("");
}

/// Puts a key where the harvest looks, and gets kpush to print it as an ordinary file's content.
fn the_search_finds_a_planted_key(site: &Site) {
    const KEY: &str = "/etc/kubernetes/planted.key";
    let w1 = site.lab.host("w1");
    let body = w1.sh(&format!("ssh-keygen -q -t ecdsa -m PKCS8 -N '' -f {KEY}; grep -v ^- {KEY}"));
    w1.write("/etc/planted", "harmless\n");
    site.inventory.write(
        "playbooks/planted.toml",
        &format!(
            "phase = 'custom'\non = {{ host = 'w1' }}\n\
             [[files]]\npath = '/etc/planted'\nmode = '0644'\ncontent = '''\n{body}\n'''\n"
        ),
    );
    let printed = site.kpush("plan --only planted").exits(0);
    assert_eq!(leaks(&harvest(site), &printed.to_string()), [format!("w1:{KEY}")], "in {printed}");
    site.inventory.remove("playbooks/planted.toml");
    w1.sh(&format!("rm /etc/planted {KEY} {KEY}.pub"));
}

/// Starts noting each command line, on every host and at the operator's seat.
pub fn watch_processes(site: &Site) {
    const SCRIPT: &str = include_str!("processes.sh");
    let mut services = site.services.borrow_mut();
    for host in &site.lab.hosts {
        services.insert(format!("processes on {}", host.name), Background::start(&mut host.command(3600, SCRIPT)));
    }
    let mut command = site.lab.operator(3600, &site.home, "bash");
    services
        .insert("processes on the laptop".to_owned(), Background::start(command.args(["-c", SCRIPT, "script", "net"])));
}

/// Each place that should have no secret, with the secrets that it has.
fn search(site: &Site, secrets: &BTreeMap<String, String>) -> BTreeMap<String, String> {
    let archive = diagnose(site, "", 0).into_values().collect::<String>();
    let output = site.transcript().iter().map(|run| format!("{}{}", run.stdout, run.stderr)).collect();
    let mut places = vec![("the archive".to_owned(), archive), ("kpush's output".to_owned(), output)];
    let logs = "journalctl --all --output export; find /var/log -name journal -prune -o -type f -exec cat {} +";
    places.extend(site.lab.hosts.iter().map(|host| (format!("logs on {}", host.name), host.sh(logs))));
    let services = site.services.borrow();
    let watchers = services.iter().filter(|(name, _)| name.starts_with("processes"));
    places.extend(watchers.map(|(name, watcher)| (name.clone(), watcher.output())));
    let found = places.into_iter().map(|(place, text)| (place, leaks(secrets, &text).join(", ")));
    found.filter(|(_, leaked)| !leaked.is_empty()).collect()
}

/// It leaves secrets in the logs, so it comes last on its cluster.
pub fn no_marker_is_in_any_output_log_archive_or_process_list(site: &Site) {
    let (m1, w1) = (site.lab.host("m1"), site.lab.host("w1"));
    let mut secrets = harvest(site);
    for (name, user, password) in [
        ("sudo", "ops", SUDO_PASSWORD),
        ("registry", registry::USER, registry::PASSWORD),
        ("proxy", "me", PROXY_PASSWORD),
    ] {
        // The first word is plain, and so outlasts any quoting.
        let word = password.split(' ').next().unwrap_or(password).to_owned();
        secrets.extend([word, STANDARD.encode(format!("{user}:{password}"))].map(|piece| (piece, name.to_owned())));
    }
    let login_key = std::fs::read_to_string(site.lab.folder.join("id_ed25519")).expect("the operator's key");
    secrets.extend(giveaways(&login_key).into_iter().map(|piece| (piece.to_owned(), "ssh".to_owned())));

    // A diff is where a file's secret would show, and an error is where a password would.
    let files = "/etc/containerd/config.toml /etc/containerd/kpush-proxy.env";
    w1.sh(&format!("cp {files} /run; sed -i '1i # edited by hand' {files}"));
    assert!(site.kpush("plan -v --exit-code").exits(3).stdout.contains("kpush-proxy.env"));
    site.kpush("plan -v --json").exits(0);
    w1.sh(&format!("for file in {files}; do cat /run/${{file##*/}} >$file; done"));
    site.export("KPUSH_SUDO_PASSWORD", &format!("{SUDO_PASSWORD} and more"));
    site.kpush_exec("--limit w1", "true").exits(1);
    site.export("KPUSH_SUDO_PASSWORD", SUDO_PASSWORD);
    site.kpush("validate --json").exits(0);
    assert_eq!(search(site, &secrets), BTreeMap::new());

    // A service that logs secrets: they are in its journal, and not in the archive.
    let key = m1.sh("cat /etc/kubernetes/pki/ca.key");
    let said = format!("planted {SUDO_PASSWORD}\nplanted {}\nplanted {PROXY_PASSWORD}\n{key}\n", registry::PASSWORD);
    w1.write("/run/said", &said);
    w1.sh(r#"while read -r line; do printf 'OBJECT_SYSTEMD_UNIT=kubelet.service\nMESSAGE=%s\n' "$line" | logger --journald; done </run/said
        journalctl --sync"#);
    let journal = diagnose(site, "--limit w1", 0).remove("hosts/w1/journal/kubelet.service.txt").expect("a journal");
    assert_eq!((journal.matches("planted [redacted]").count(), leaks(&secrets, &journal)), (3, vec![]));

    // And one in each other place. A password that kpush is not given, it cannot know in a journal.
    site.kpush_exec("--limit w1", "cat /etc/containerd/config.toml").exits(0);
    site.inventory.remove(airgap::PROXY_PASSWORD_FILE);
    let holder = format!("exec -a '{SUDO_PASSWORD}' sleep 600");
    let _holders = [
        Background::start(&mut w1.command(600, &holder)),
        Background::start(site.lab.operator(600, &site.home, "bash").args(["-c", &holder])),
    ];
    for place in ["processes on w1", "processes on the laptop"] {
        wait::until(&format!("the marker is among the {place}"), || {
            let seen = site.services.borrow()[place].output();
            if leaks(&secrets, &seen).is_empty() { Err(seen) } else { Ok(()) }
        });
    }
    let mut found = search(site, &secrets);
    site.inventory.write(airgap::PROXY_PASSWORD_FILE, PROXY_PASSWORD);
    let logged = found.remove("logs on w1").unwrap_or_default();
    assert!(logged.starts_with("m1:") && logged.ends_with("proxy, registry, sudo"), "{logged}");
    let expected = [
        ("kpush's output", "registry"),
        ("processes on the laptop", "sudo"),
        ("processes on w1", "sudo"),
        ("the archive", "proxy"),
    ];
    assert_eq!(found, expected.map(|(place, secret)| (place.to_owned(), secret.to_owned())).into());
}

//! Carries over one host's containerd file, in the version that it has, so that the file which kpush writes in its place
//! means the same. Registries' passwords go into files of their own.

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};

use super::values::{self, entries};
use super::{CopiedFile, Draft, Found, Member, kubelet};
use crate::components::runtime::containerd::config::{CRI, IMAGES, RUNTIME};
use crate::error::{Error, Result};
use crate::names::is_word;
use crate::probe::cluster::{items, text};

pub const PATH: &str = "/etc/containerd/config.toml";
const NAME: &str = "containerd";
/// The lists whose default is not empty. Any other blank is only there because `containerd config default` prints it.
const BLANK_COUNTS: [&str; 2] = ["cdi_spec_dirs", "imports"];

/// A host's file, with the plugins that hold the CRI's settings in its version.
struct Config {
    file: Value,
    version: u64,
    images: &'static str,
    runtime: &'static str,
}

impl Config {
    fn of(member: &Member<'_>) -> Result<Self> {
        // The parser's own message would quote the line, which may have a password.
        let mut file: Value = toml::from_str(&member.host.state.lossy_text(PATH).unwrap_or_default())
            .map_err(|_| Error::failed(format!("{}: {PATH} is no valid TOML", member.name)).help("mend it first"))?;
        let version = values::take(&mut file, &["version"]).and_then(|version| version.as_u64()).unwrap_or(1);
        if version == 1 {
            // Version 1 has short names for plugins, and ignores the long ones.
            let cri = values::take(&mut file, &["plugins"]).map(|mut plugins| plugins.get_mut("cri").map(Value::take));
            file["plugins"] = json!({ CRI: cri.flatten() });
            for list in ["disabled_plugins", "required_plugins"] {
                values::take(&mut file, &[list]);
            }
        }
        let (images, runtime) = if version < 3 { (CRI, CRI) } else { (IMAGES, RUNTIME) };
        Ok(Self { file, version, images, runtime })
    }

    fn sandbox_path(&self) -> Vec<&'static str> {
        let key: &[&str] = if self.version < 3 { &["sandbox_image"] } else { &["pinned_images", "sandbox"] };
        [&["plugins", self.images], key].concat()
    }

    fn get(&self, path: &[&str]) -> &Value {
        path.iter().fold(&self.file, |table, key| &table[key])
    }

    fn set(&mut self, path: &[&str], value: Value) {
        crate::inventory::overlay(&mut self.file, nested(path, value));
    }
}

fn nested(path: &[&str], value: Value) -> Value {
    path.iter().rev().fold(value, |inner, key| json!({ *key: inner }))
}

/// The image of pods' sandboxes: the one that the master's file names, or else the one that its Node has pulled.
pub fn pause_image(found: &Found<'_>, draft: &mut Draft) -> Option<String> {
    let first = found.first();
    let named = Config::of(first).ok().map(|config| text(config.get(&config.sandbox_path())));
    let pulled = items(&first.node["status"]["images"]).iter().flat_map(|image| items(&image["names"])).map(text);
    let flagged = first.host.kubelet_setting("pod-infra-container-image", "").map(str::to_owned);
    let mut candidates = named.into_iter().chain(pulled.filter(|name| name.contains("/pause:"))).chain(flagged);
    let image = candidates.find(|image| !image.is_empty())?;
    draft.inventory["images"]["pause"] = json!(image);
    draft.report.keeps.add(format!("the sandbox image {image}"));
    Some(image)
}

/// The host's `[components.containerd]`.
pub fn read(member: &Member<'_>, pause: Option<&str>, draft: &mut Draft) -> Result<Value> {
    let mut config = Config::of(member)?;
    if config.version == 1 && member.host.state.lines(PATH).any(|line| line.trim_start().starts_with("[plugins")) {
        let text = "containerd's file goes from version 1 to 2, in which only its `plugins.cri` is kept";
        draft.report.changes.add_on(member.name, text);
    }
    let (registry, cni) = (["plugins", config.images, "registry"], ["plugins", config.runtime, "cni"]);
    let runc = ["plugins", config.runtime, "containerd", "runtimes", "runc"];
    let under = |table: &[&'static str], keys: &[&'static str]| [table, keys].concat();
    for (name, _) in entries(&config.get(&under(&registry, &["configs"])).clone()) {
        let login = values::take(&mut config.file, &[&registry[..], &["configs", name, "auth"]].concat());
        login.into_iter().for_each(|login| add_login(member, name, &login, draft));
    }
    let is_blank = |value: &Value| values::is_empty(value) || *value == "" || *value == json!([]);
    values::prune(&mut config.file, &mut |key, value| is_blank(value) && !BLANK_COUNTS.contains(&key));

    // containerd refuses a folder of registries beside the older tables, and a folder of plugins beside a list of them.
    let folder = under(&registry, &["config_path"]);
    let has_tls = entries(config.get(&under(&registry, &["configs"]))).any(|(_, own)| !own["tls"].is_null());
    if has_tls || !config.get(&under(&registry, &["mirrors"])).is_null() {
        config.set(&folder, json!(""));
    }
    let (one, list) = (under(&cni, &["bin_dir"]), under(&cni, &["bin_dirs"]));
    if !items(config.get(&list)).is_empty() {
        config.set(&one, json!(""));
    } else if config.version > 3 && !text(config.get(&one)).is_empty() {
        config.set(&list, json!([]));
    }
    let systemd = under(&runc, &["options", "SystemdCgroup"]);
    config.set(&systemd, json!(*config.get(&systemd) == true));

    let mut kpushs = Config { file: json!({ "imports": ["/etc/containerd/conf.d/*.toml"] }), ..config };
    kpushs.set(&kpushs.sandbox_path(), json!(pause));
    kpushs.set(&folder, json!("/etc/containerd/certs.d"));
    kpushs
        .set(&cni, json!({ "bin_dir": (kpushs.version < 4).then_some("/opt/cni/bin"), "conf_dir": "/etc/cni/net.d" }));
    kpushs.set(&under(&runc, &["runtime_type"]), json!("io.containerd.runc.v2"));
    kpushs.set(&systemd, json!(kubelet::cgroup_driver(member) == "systemd"));
    let mut own = values::beyond(&config.file, &kpushs.file);
    values::drop_secrets(&mut own, (member.name, NAME), &mut draft.report);
    if !values::is_empty(&own) {
        let text = format!("the settings in {PATH}; the files and programs that they name stay on the host");
        draft.report.keeps.add_on(member.name, text);
    }
    Ok(values::without_empty(
        json!({ "config": own, "config_version": (kpushs.version > 2).then_some(kpushs.version) }),
    ))
}

/// Lists a registry's login for all hosts, with its password in a file.
fn add_login(member: &Member<'_>, registry: &str, login: &Value, draft: &mut Draft) {
    if entries(login).all(|(_, value)| *value == "") {
        return;
    }
    let decoded = STANDARD.decode(text(&login["auth"])).ok().and_then(|bytes| String::from_utf8(bytes).ok());
    let written = Some((text(&login["username"]), text(&login["password"]))).filter(|(user, _)| !user.is_empty());
    let pair = written.or_else(|| decoded?.split_once(':').map(|(user, password)| (user.into(), password.into())));
    let name = if registry == "registry-1.docker.io" { "docker.io".to_owned() } else { registry.to_lowercase() };
    let local = format!("registries/{}.password", name.replace(':', "_"));
    let is_name = is_word(&name, "._-:") && !name.starts_with('.');
    let fits = |(user, password): &(String, String)| {
        let same_user = &draft.inventory["images"]["registries"][&name]["user"] == user;
        is_name && !password.is_empty() && draft.files.get(&local).is_none_or(|it| it.text == *password && same_user)
    };
    let Some((user, password)) = pair.filter(fits) else {
        let text = format!("containerd's login for {registry}, which is a token, or not the one that other hosts have");
        return draft.report.cannot_carry_over.add_on(member.name, text);
    };
    let file = draft.add_file(local, CopiedFile { text: password, secret: true });
    draft.report.changes.add(format!("every host gets the login for {name}, whose password is in {file}"));
    draft.inventory["images"]["registries"][&name] = json!({ "user": user, "password": { "file": file } });
}

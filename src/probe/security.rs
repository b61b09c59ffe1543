//! Reads what really runs, for the security check: processes' flags, the files that those name, and the API's answers.
//! A command line or a file may hold a secret, so nothing here can be printed whole, and no error quotes it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use serde_json::Value;

use super::READ_SH;
use super::sections::{Sections, call_with_any};

const SECURITY_SH: &str = include_str!("security.sh");

pub const ADMIN_KUBECONFIG: &str = "/etc/kubernetes/admin.conf";
pub const KUBELET_KEYS: &str = "/var/lib/kubelet/pki";
/// The files outside the folders of keys that hold keys or tokens.
pub const OTHER_KEYS: [&str; 3] =
    ["/etc/kubernetes/encryption.yaml", "/etc/kubernetes/known_tokens.csv", super::KEYS_PATH];

/// The flags whose files are parsed, and not only listed.
const DOCUMENT_FLAGS: [(Program, &str); 6] = [
    (Program::ApiServer, "audit-policy-file"),
    (Program::ApiServer, "authorization-config"),
    (Program::ApiServer, "admission-control-config-file"),
    (Program::ApiServer, "encryption-provider-config"),
    (Program::Scheduler, "config"),
    (Program::Proxy, "config"),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Program {
    ApiServer,
    ControllerManager,
    Scheduler,
    Etcd,
    Kubelet,
    Proxy,
}

impl Program {
    pub const ALL: [Self; 6] =
        [Self::ApiServer, Self::ControllerManager, Self::Scheduler, Self::Etcd, Self::Kubelet, Self::Proxy];

    pub fn name(self) -> &'static str {
        match self {
            Self::ApiServer => "kube-apiserver",
            Self::ControllerManager => "kube-controller-manager",
            Self::Scheduler => "kube-scheduler",
            Self::Etcd => "etcd",
            Self::Kubelet => "kubelet",
            Self::Proxy => "kube-proxy",
        }
    }
}

#[derive(Clone, Default)]
pub struct Process {
    /// Each flag's values, in the order in which they were given.
    pub flags: BTreeMap<String, Vec<String>>,
    /// The unit's file, and the drop-ins that are for this unit alone.
    pub unit_files: Vec<String>,
    /// When it started, in seconds by the host's clock.
    pub started: i64,
}

impl Process {
    /// The flags among a command line's words. One with no value is a switch that is on.
    pub fn with_words<'a>(words: impl IntoIterator<Item = &'a str>) -> Self {
        let (mut process, mut words) = (Self::default(), words.into_iter().peekable());
        while let Some(word) = words.next() {
            let Some(flag) = word.strip_prefix("--").or(word.strip_prefix('-')) else { continue };
            let (name, value) = flag
                .split_once('=')
                .unwrap_or_else(|| (flag, words.next_if(|next| !next.starts_with('-')).unwrap_or("true")));
            process.flags.entry(name.replace('_', "-")).or_default().push(value.to_owned());
        }
        process
    }

    /// The value that counts for a flag that takes only one.
    pub fn flag(&self, name: &str) -> Option<&str> {
        self.flags.get(name)?.last().map(String::as_str).filter(|value| !value.is_empty())
    }

    /// The process in a section of `show_process`, or else why nothing can be said of it.
    fn parse(program: Program, text: &str) -> Result<Self, String> {
        let name = program.name();
        let field = |key: &str| text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix('='));
        let words = field("Words").and_then(decoded).filter(|words| !words.is_empty());
        let words = words.ok_or_else(|| format!("{name} is not running"))?;
        let started_as = words.split('\0').next().and_then(|path| path.rsplit('/').next()).unwrap_or_default();
        // A wrapper's command line would read as that of a program with no flags, which passes many controls.
        if !started_as.starts_with(name) && started_as != "hyperkube" {
            return Err(format!("{name}.service runs another program than {name}"));
        }
        let mut process = Self::with_words(words.split('\0'));
        if program == Program::Etcd {
            let variables = field("Variables").and_then(decoded).unwrap_or_default();
            for (key, value) in variables.lines().filter_map(|line| line.strip_prefix("ETCD_")?.split_once('=')) {
                process.flags.entry(key.to_lowercase().replace('_', "-")).or_insert(vec![value.to_owned()]);
            }
            if process.flag("config-file").is_some() {
                return Err("etcd has a --config-file, which overrides its flags and is not read here".to_owned());
            }
        }
        let own_folder = format!("/{name}.service.d/");
        let drop_ins = field("DropInPaths").unwrap_or_default().split(' ').filter(|path| path.contains(&own_folder));
        process.unit_files = field("FragmentPath").into_iter().chain(drop_ins).map(str::to_owned).collect();
        process.started = field("Started").and_then(|time| time.parse().ok()).unwrap_or_default();
        Ok(process)
    }
}

#[derive(Clone)]
pub struct Document {
    pub content: Value,
    pub modified: i64,
}

#[derive(Clone)]
pub struct Permissions {
    pub mode: u32,
    pub owner: String,
    pub is_folder: bool,
}

/// What was read of one host. It is filled in rounds, since processes name files, and those files name others.
#[derive(Clone, Default)]
pub struct Running {
    pub processes: BTreeMap<Program, Result<Process, String>>,
    /// Each file that was asked for, with None if it could not be read or parsed.
    pub documents: BTreeMap<String, Option<Document>>,
    pub permissions: BTreeMap<String, Permissions>,
    /// The configuration that the kubelet itself reports.
    pub kubelet: Option<Value>,
}

impl Running {
    pub fn processes_script() -> String {
        script(&String::from_iter(Program::ALL.map(|program| format!("show_process {}\n", program.name()))))
    }

    pub fn parse_processes(output: &[u8]) -> Self {
        let sections = Sections::new(output);
        let parse = |it: Program| (it, Process::parse(it, sections.text(&format!("process {}", it.name()))));
        Self { processes: Program::ALL.map(parse).into(), ..Self::default() }
    }

    pub fn process(&self, program: Program) -> Option<&Process> {
        self.processes.get(&program)?.as_ref().ok()
    }

    fn named_by(&self, program: Program, flag: &str) -> Option<&Value> {
        Some(&self.documents.get(self.process(program)?.flag(flag)?)?.as_ref()?.content)
    }

    /// The kubeconfig that a program uses. Its configuration file's comes before its flag's.
    pub fn kubeconfig(&self, program: Program) -> Option<&str> {
        let configured = self.named_by(program, "config").and_then(|it| it["clientConnection"]["kubeconfig"].as_str());
        configured.or(self.process(program)?.flag("kubeconfig"))
    }

    /// The file of the authority by which the kubelet verifies its clients.
    pub fn kubelet_authority(&self) -> Option<&str> {
        self.kubelet.as_ref()?.pointer("/authentication/x509/clientCAFile")?.as_str()
    }

    /// PodSecurity's entry in the API server's admission file.
    pub fn pod_security(&self) -> Option<&Value> {
        let plugins = self.named_by(Program::ApiServer, "admission-control-config-file")?["plugins"].as_array()?;
        plugins.iter().find(|plugin| plugin["name"] == "PodSecurity")
    }

    /// The file to which that entry refers, if it does not hold its configuration itself.
    pub fn pod_security_path(&self) -> Option<String> {
        let path = self.pod_security().filter(|entry| entry["configuration"].is_null())?["path"].as_str()?;
        let admission = Path::new(self.process(Program::ApiServer)?.flag("admission-control-config-file")?);
        Some(admission.parent()?.join(path).to_str()?.to_owned())
    }

    /// The files that are named by what has been read, and have not been asked for yet.
    pub fn unread(&self) -> BTreeSet<String> {
        let named = DOCUMENT_FLAGS.iter().filter_map(|(program, flag)| self.process(*program)?.flag(flag));
        let named = named.map(str::to_owned).chain(self.pod_security_path());
        named.filter(|path| !self.documents.contains_key(path)).collect()
    }

    pub fn documents_script(paths: &BTreeSet<String>) -> String {
        script(&call_with_any("show_documents", paths))
    }

    pub fn add_documents(&mut self, asked: BTreeSet<String>, output: &[u8]) {
        let sections = Sections::new(output);
        for path in asked {
            let document = sections.lines("documents").find_map(|line| {
                let (modified, content) = line.strip_suffix(&path)?.strip_suffix(' ')?.split_once(' ')?;
                let content = serde_saphyr::from_str::<Value>(&decoded(content)?).ok().filter(Value::is_object)?;
                Some(Document { content, modified: modified.parse().ok()? })
            });
            self.documents.insert(path, document);
        }
    }

    pub fn permissions_script(&self) -> String {
        let mut paths = BTreeSet::from([ADMIN_KUBECONFIG]);
        paths.extend(OTHER_KEYS.into_iter().chain(self.kubelet_authority()));
        for program in Program::ALL {
            let Some(process) = self.process(program) else { continue };
            paths.extend(process.unit_files.iter().map(String::as_str).chain(self.kubeconfig(program)));
            paths.extend(["config", "data-dir"].into_iter().filter_map(|flag| process.flag(flag)));
        }
        script(&call_with_any("show_permissions", paths))
    }

    pub fn add_permissions(&mut self, output: &[u8]) {
        let parse = |line: &str| {
            let (mode, rest) = line.split_once(' ')?;
            let (mode, (owner, path)) = (u32::from_str_radix(mode, 16).ok()?, rest.split_once(' ')?);
            let is_folder = mode & 0o170_000 == 0o040_000;
            Some((path.to_owned(), Permissions { mode: mode & 0o777, owner: owner.to_owned(), is_folder }))
        };
        self.permissions.extend(Sections::new(output).lines("permissions").filter_map(parse));
    }
}

pub fn kubelets_script(nodes: &[&str]) -> String {
    script(&call_with_any("show_kubelets", nodes))
}

/// The configuration of each of these nodes' kubelets that answered.
pub fn parse_kubelets(nodes: &[&str], output: &[u8]) -> BTreeMap<String, Value> {
    let sections = Sections::new(output);
    let parse = |node: &&str| {
        let mut answer: Value = serde_json::from_str(sections.text(&format!("kubelet {node}"))).ok()?;
        Some(((*node).to_owned(), answer.get_mut("kubeletconfig").filter(|it| it.is_object())?.take()))
    };
    nodes.iter().filter_map(parse).collect()
}

/// What the API answered, by the names in `show_policies`. A question that it did not answer is missing.
#[derive(Default)]
pub struct Policies(pub BTreeMap<&'static str, Value>);

impl Policies {
    pub fn script() -> String {
        script("show_policies\n")
    }

    pub fn parse(output: &[u8]) -> Self {
        let sections = Sections::new(output);
        let lists = ["namespaces", "network-policies", "accounts", "bindings"];
        let names = lists.into_iter().chain(["get secrets", "list secrets", "watch secrets", "create pods"]);
        Self(names.filter_map(|name| Some((name, serde_json::from_str(sections.text(name)).ok()?))).collect())
    }

    pub fn list(&self, name: &str) -> Option<&[Value]> {
        // A list of metadata that is empty has null for its items.
        Some(self.0.get(name)?.get("items")?.as_array().map_or(&[], Vec::as_slice))
    }

    /// Whether every user, every pod or anonymous clients may do this in kube-system, where it gives them the cluster.
    pub fn anyone_may(&self, action: &str) -> Option<bool> {
        self.0.get(action)?["status"]["allowed"].as_bool()
    }
}

/// A whole script. What could not be read is missing from its output, so its own status says nothing.
fn script(calls: &str) -> String {
    format!("{READ_SH}{SECURITY_SH}{calls}true\n")
}

fn decoded(text: &str) -> Option<String> {
    Some(String::from_utf8_lossy(&STANDARD.decode(text).ok()?).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(program: Program, words: &str, variables: &str) -> Result<Process, String> {
        let [words, variables] = [words.replace(' ', "\0"), variables.to_owned()].map(|text| STANDARD.encode(text));
        let drop_ins = "/run/systemd/system/service.d/all.conf /etc/systemd/system/etcd.service.d/own.conf";
        let text = format!("FragmentPath=/unit\nDropInPaths={drop_ins}\nWords={words}\nVariables={variables}\n");
        Process::parse(program, &text)
    }

    #[test]
    fn flags_are_read_in_every_form_that_their_programs_take() {
        let variables = "ETCD_AUTO_TLS=true\nETCD_NAME=other\n";
        let etcd =
            parsed(Program::Etcd, "/bin/etcd --name a -on --b_c=1 --b-c=x=2 --empty= --last", variables).unwrap();
        let flags = ["name", "on", "b-c", "empty", "last", "auto-tls", "absent"].map(|name| etcd.flag(name));
        assert_eq!(flags, [Some("a"), Some("true"), Some("x=2"), None, Some("true"), Some("true"), None]);
        assert_eq!(etcd.unit_files, ["/unit", "/etc/systemd/system/etcd.service.d/own.conf"]);
    }

    #[test]
    fn a_process_whose_flags_cannot_be_seen_is_not_one_without_flags() {
        for (words, why) in
            [("", "is not running"), ("/bin/sh /wrap", "another program"), ("etcd --config-file=/x", "--config-file")]
        {
            assert!(parsed(Program::Etcd, words, "").err().unwrap().contains(why), "{words}");
        }
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn files_are_followed_from_flag_to_file_whatever_their_names() {
        let folder = tempfile::tempdir().unwrap();
        let path = |name: &str| folder.path().join(name).to_str().unwrap().to_owned();
        let (admission, inner, broken) = (path("it's $(a).yaml"), path("in ner.json"), path("broken"));
        std::fs::write(&admission, "plugins:\n- {name: PodSecurity, path: in ner.json}\n").unwrap();
        std::fs::write(&inner, r#"{"defaults": {"enforce": "baseline"}}"#).unwrap();
        std::fs::write(&broken, "a: [").unwrap();
        let words = ["--admission-control-config-file", &admission, "--authorization-config", &broken];
        let mut running = Running::default();
        running.processes.insert(Program::ApiServer, Ok(Process::with_words(words)));
        while !running.unread().is_empty() {
            let script = Running::documents_script(&running.unread());
            let output = std::process::Command::new("sh").args(["-c", &script]).output().unwrap();
            running.add_documents(running.unread(), &output.stdout);
        }
        assert_eq!(running.documents[&inner].as_ref().unwrap().content["defaults"]["enforce"], "baseline");
        assert!(running.documents[&broken].is_none());
    }
}

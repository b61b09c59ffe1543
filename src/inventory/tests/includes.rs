//! How an inventory and its includes merge, and which of the files an edit changes.

use std::collections::BTreeSet;
use std::fs;

use semver::Version;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{MINIMAL, utf16};
use crate::error::Result;
use crate::inventory::{Group, Holds, MASTERS, MAX_BYTES, Newcomers, Source, schema};
use crate::project::Project;

const HEAD: &str = "include = ['common.toml']\n";
const SUM: &str = "0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef";

struct Pair(TempDir);

impl Pair {
    /// A `common.toml` that adds to the minimal inventory, and an inventory that includes it.
    fn new(common: &str, own: &str) -> Self {
        let pair = Self(TempDir::new().unwrap());
        pair.write("common.toml", format!("{MINIMAL}{common}"));
        pair.write("kpush.toml", format!("{HEAD}{own}"));
        pair
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.0.path().join(name), bytes).unwrap();
    }

    fn open(&self) -> Result<Project> {
        Project::load(&self.0.path().join("kpush.toml"), Default::default())
    }

    fn json(&self) -> Value {
        json!(self.open().unwrap().inventory)
    }

    /// Saves an edit, and returns both files without the lines that `new` gives every pair.
    fn saved(&self, edit: impl FnOnce(&Project) -> Result<Project>) -> (String, String) {
        edit(&self.open().unwrap()).unwrap().save().unwrap();
        let read = |name, head| fs::read_to_string(self.0.path().join(name)).unwrap().replacen(head, "", 1);
        (read("common.toml", MINIMAL), read("kpush.toml", HEAD))
    }

    fn upgraded(&self, name: &str, version: &str, source: Option<Source>) -> (String, String) {
        self.saved(|it| it.with_version(name, &version.parse().unwrap(), source.as_ref(), &Holds::new()))
    }
}

fn newcomer(group: Group, host: &str) -> Newcomers {
    Newcomers { group, hosts: vec![host.to_owned()], node_ips: None, labels: Vec::new(), taints: Vec::new() }
}

#[test]
fn files_merge_as_inherited_settings_do() {
    let pair = Pair::new(
        "cluster.namespaces = ['a', 'b']\nvars = { deep = { a = 1, b = 1 }, list = [1, 2] }\n\
         components.Kubelet.flags = { '--v' = 1, max-pods = 5 }\n\
         [pools.Web]\nhosts = { address = 'old', name = 'old' }\nlabels = { a = '1', b = '1' }\n\
         taints = ['a=1:NoSchedule', 'a=1:NoExecute']\nssh = { user = 'ops', port = 1 }\n",
        "",
    );
    pair.write(
        "later.toml",
        utf16("\u{feff}vars.deep = { b = 2, c = 2 }\r\npools.web.ssh.port = 2\r\n", u16::to_be_bytes),
    );
    pair.write(
        "kpush.toml",
        "include = ['common.toml', 'later.toml']\ncluster.namespaces = 'c'\nvars = { deep.c = 3, list = [3] }\n\
         components.kubelet.flags.v = 3\n\
         [pools.web]\nhosts = { address = 'new' }\nlabels.b = '3'\ntaints = ['a=3:NoSchedule']\n",
    );
    let inventory = pair.open().unwrap().inventory;
    let [_, host] = &inventory.hosts[..] else { panic!("{:?}", inventory.hosts) };
    assert_eq!(inventory.cluster.namespaces, ["c"]);
    assert_eq!((host.address.as_str(), &host.name), ("new", &None));
    assert_eq!((host.ssh.user.as_deref(), host.ssh.port), (Some("ops"), Some(2)));
    assert_eq!(json!(host.vars), json!({ "deep": { "a": 1, "b": 2, "c": 3 }, "list": [3] }));
    assert_eq!(json!(host.labels), json!({ "a": "1", "b": "3" }));
    assert_eq!(json!(host.components["kubelet"].flags), json!({ "v": "3", "max-pods": "5" }));
    let taints = Vec::from_iter(host.taints.iter().map(|taint| (&*taint.value, &*taint.effect)));
    assert_eq!(taints, [("1", "NoExecute"), ("3", "NoSchedule")]);
}

#[test]
fn another_kind_of_source_replaces_the_included_one() {
    let merged = Pair::new(
        "pools.a.source = { tofu = 'infra', output = 'a' }\npools.b.source = { tofu = 'infra', output = 'b' }\n\
         secrets.key.env = 'KEY'\ntokens.ci = { env = 'CI', user = 'robot' }\n",
        "pools.a.source.tofu = 'mine'\npools.b.source.file = 'b.json'\nsecrets.key.command = ['pass']\ntokens.ci.file = 'ci'\n",
    )
    .json();
    let sources =
        json!({ "pools.a.source": { "tofu": "mine", "output": "a" }, "pools.b.source": { "file": "b.json" } });
    assert_eq!(merged["sources"], sources);
    assert_eq!(merged["secrets"]["key"], json!({ "command": ["pass"] }));
    assert_eq!(merged["tokens"]["ci"], json!({ "user": "robot", "groups": [], "source": { "file": "ci" } }));
}

#[test]
fn a_digest_and_a_login_last_while_their_build_and_their_server_do() {
    let common = format!(
        "artifacts.etcd = {{ version = '3.5.1', url = 'https://a.example/x', sha256 = '{SUM}', user = 'u', password.env = 'P' }}\n"
    );
    for (own, has_digest, has_login) in [
        ("version = 'v3.5.1', public = true", true, true),
        ("version = '3.5.2'", false, true),
        ("url = 'https://a.example/y'", false, true),
        ("mirror = 'https://b.example'", false, false),
        ("path = 'etcd.tgz'", false, false),
    ] {
        let project = Pair::new(&common, &format!("artifacts.etcd = {{ {own} }}")).open().unwrap();
        let etcd = &project.inventory.artifacts["etcd"];
        assert_eq!((!etcd.sha256.is_empty(), etcd.login.is_some()), (has_digest, has_login), "{own}");
    }
}

#[test]
fn an_upgrade_is_written_over_the_shared_file_and_never_into_it() {
    let common =
        format!("[artifacts]\netcd = {{ version = '3.5.1', mirror = 'https://a.example', sha256 = '{SUM}' }}\n");
    let pair = Pair::new(&common, "# mine\n");
    assert_eq!(pair.upgraded("etcd", "3.5.1", None), (common.clone(), "# mine\n".to_owned()));
    let mirror = Source::Mirror("https://a.example".to_owned());
    let own = "# mine\n\n[artifacts]\netcd = { version = \"3.5.2\" }\n";
    assert_eq!(pair.upgraded("etcd", "3.5.2", Some(mirror)), (common.clone(), own.to_owned()));
    let own = format!("{own}\n[cluster]\nkubernetes = \"1.34.4\"\n");
    assert_eq!(pair.upgraded("kubernetes", "1.34.4", None), (common, own));

    let project = pair.open().unwrap();
    assert!(project.inventory.artifacts["etcd"].sha256.is_empty());
    let error =
        project.with_version("etcd", &Version::new(3, 5, 3), Some(&Source::Upstream), &Holds::new()).err().unwrap();
    assert!(error.message.contains("common.toml:6: artifacts.etcd.mirror: this upgrade must remove"), "{error}");
}

#[test]
fn an_upgrade_of_kubernetes_keeps_a_shared_source_and_drops_a_shared_digest() {
    let cluster = "\n[cluster]\nkubernetes = \"1.34.4\"\n";
    assert_eq!(Pair::new("artifacts.kubernetes = 'host'\n", "").upgraded("kubernetes", "1.34.4", None).1, cluster);
    let pair = Pair::new(&format!("artifacts.kubernetes = {{ path = 'k', sha256 = '{SUM}' }}\n"), "");
    pair.upgraded("kubernetes", "1.34.4", None);
    let artifact = &pair.open().unwrap().inventory.artifacts["kubernetes"];
    assert_eq!((&artifact.source, artifact.sha256.len()), (&Source::Path("k".into()), 0));
}

#[test]
fn a_hold_is_the_inventorys_own() {
    let (old, new) = (Version::new(1, 34, 3), Version::new(1, 34, 4));
    let hold = |it: &Project, held| it.with_version("kubernetes", &new, None, &[("web".to_owned(), held)].into());
    let pair = Pair::new("pools.web.hosts = ['a']\n", "");
    let own = "\n[cluster]\nkubernetes = \"1.34.4\"\n\n[pools.web]\n";
    assert_eq!(pair.saved(|it| hold(it, Some(old))).1, format!("{own}kubernetes = \"1.34.3\"\n"));
    assert_eq!(pair.saved(|it| hold(it, None)).1, own);

    let shared = Pair::new("pools.web = { hosts = ['a'], kubernetes = '1.34.3' }\n", "");
    let error = hold(&shared.open().unwrap(), None).err().unwrap();
    assert!(error.message.contains("common.toml:5: pools.web.kubernetes: this upgrade must remove"), "{error}");
}

#[test]
fn a_count_is_written_over_the_shared_one() {
    let machines = "machines = { provider = 'vsphere', image = 'a', count = 1 }";
    let common = format!("masters.{machines}\npools.web.{machines}\n");
    for (group, before, after) in [
        (MASTERS, "", "\n[masters]\nmachines = { count = 3 }\n"),
        ("web", "[ssh]\n# end\n", "[ssh]\n# end\n\n[pools.web]\nmachines = { count = 3 }\n"),
        ("web", "pools.db.hosts = []\n", "pools.db.hosts = []\n\n[pools.web]\nmachines = { count = 3 }\n"),
        (
            "web",
            "pools = { db = { hosts = [] } }\n",
            "pools = { db = { hosts = [] }, web = { machines = { count = 3 } } }\n",
        ),
        ("web", "[pools.Web]\nmachines.cpus = 8 # big\n", "[pools.Web]\nmachines.cpus = 8 # big\nmachines.count = 3\n"),
        ("web", "pools.web.machines = { cpus = 8 }\n", "pools.web.machines = { cpus = 8, count = 3 }\n"),
    ] {
        let own = |rest| format!("cluster.id = 'abc123'\n{rest}");
        let saved = Pair::new(&common, &own(before)).saved(|it| it.with_counts(&[(group.to_owned(), 3)].into()));
        assert_eq!(saved, (common.clone(), own(after)));
    }
}

#[test]
fn hosts_are_added_and_removed_in_the_file_that_has_their_list() {
    let common =
        "ssh.port = 2222\npools.web.hosts = ['a'] # shared\npools.db.hosts = ['unused']\npools.new.source.file = 'n'\n";
    let own = "pools.db.hosts = ['b']\n";
    let pair = Pair::new(common, own);
    let add = |pool: &str, host| pair.saved(|it| Ok(it.with_hosts(&newcomer(Group::Pool(pool.to_owned()), host))?.0));
    let (grown, longer) = (common.replace("'a'", "'a', \"c\""), "pools.db.hosts = ['b', \"d\"]\n");
    assert_eq!(add("web", "a"), (common.to_owned(), own.to_owned()));
    assert_eq!(add("web", "c"), (grown.clone(), own.to_owned()));
    assert_eq!(add("db", "d"), (grown.clone(), longer.to_owned()));
    assert_eq!(add("new", "e"), (grown, format!("{longer}pools.new.hosts = [\"e\"]\n")));

    let removed = pair.saved(|it| {
        let leaving = it.inventory.hosts.iter().filter(|host| ["b", "c", "d"].contains(&&*host.address));
        let edited = it.without_hosts(&BTreeSet::from_iter(leaving.map(|host| host.id())))?;
        assert!(edited.notes().concat().contains("common.toml lists these hosts"));
        Ok(edited)
    });
    assert_eq!(removed, (common.to_owned(), "pools.db.hosts = []\npools.new.hosts = [\"e\"]\n".to_owned()));
}

#[test]
fn a_change_to_an_included_file_changes_the_digest_and_stops_a_save() {
    let (pair, elsewhere) = (Pair::new("", ""), Pair::new("", ""));
    let project = pair.open().unwrap();
    assert_eq!(project.digest, elsewhere.open().unwrap().digest);
    let edited = project.with_version("etcd", &Version::new(3, 5, 2), None, &Holds::new()).unwrap();
    pair.write("common.toml", format!("{MINIMAL}# a word\n"));
    assert_ne!(pair.open().unwrap().digest, project.digest);
    assert!(edited.save().unwrap_err().message.contains("common.toml was changed during the run"));
    assert_eq!(fs::read_to_string(&project.file).unwrap(), HEAD);
}

#[test]
fn the_limit_on_size_is_for_all_files_together() {
    let half = format!("#{}\n", "a".repeat(MAX_BYTES / 2));
    let error = Pair::new(&half, &half).open().err().unwrap();
    assert!(error.message.ends_with("common.toml: the inventory is over the limit of 16 MB"), "{error}");
}

#[test]
fn the_schema_requires_keys_only_of_a_file_without_include() {
    let schema = schema();
    assert_eq!(schema["if"], json!({ "required": ["include"] }));
    assert_eq!((schema.get("required"), schema["properties"]["cluster"].get("required")), (None, None));
    assert_eq!(schema["else"]["required"], json!(["cluster", "network", "masters"]));
    assert_eq!(schema["else"]["properties"]["cluster"], json!({ "required": ["name", "kubernetes"] }));
}

//! The inventory as a JSON Schema, for editors. It describes the clean spelling of each value;
//! the parser takes more, and checks what a schema cannot. A test holds the two to the same keys.

use serde_json::{Value, json};

use super::Concern;
use super::settings::COMPONENTS;

type Keys = Vec<(&'static str, Value)>;

fn typed(kind: &str, description: &str) -> Value {
    json!({ "type": kind, "description": description })
}

fn text(description: &str) -> Value {
    typed("string", description)
}

fn switch(description: &str) -> Value {
    typed("boolean", description)
}

fn choice(description: &str, words: &[&str]) -> Value {
    json!({ "description": description, "enum": words })
}

fn texts(description: &str) -> Value {
    json!({ "type": "array", "description": description, "items": { "type": "string" } })
}

fn table(description: &str, required: &[&str], keys: Keys) -> Value {
    let properties: Value = keys.into_iter().collect();
    json!({ "type": "object", "description": description, "required": required, "properties": properties, "additionalProperties": false })
}

/// A table whose keys the user chooses.
fn named(description: &str, each: Value) -> Value {
    json!({ "type": "object", "description": description, "additionalProperties": each })
}

fn either(description: &str, forms: [Value; 2]) -> Value {
    json!({ "description": description, "anyOf": forms })
}

pub fn schema() -> Value {
    let masters = vec![
        ("schedulable", switch("Whether masters run ordinary pods too")),
        ("pool", text("A pool that the masters also belong to")),
    ];
    let budget = json!({ "type": ["integer", "string"], "description": "How many hosts may be out at once: a count, or \"25%\"" });
    let pool = table("A pool of workers", &[], [group(), vec![("max_unavailable", budget)]].concat());
    let rollout = vec![
        ("gate_timeout", text("Replaces the time limit of every built-in gate")),
        ("hold", text("How long a restarted node must stay healthy; \"10s\" by default")),
        ("drain_timeout", text("How long a drain may take; \"5m\" by default")),
    ];
    let token = vec![
        ("env", text("The variable that holds the token")),
        ("file", text("The file that holds the token")),
        ("user", text("By default the table's name")),
        ("groups", texts("The user's groups")),
    ];
    let sections = vec![
        ("cluster", cluster()),
        ("network", network()),
        ("masters", table("The control plane's hosts", &["hosts"], [group(), masters].concat())),
        ("pools", named("Pools of workers, by name", pool)),
        ("artifacts", named("Where each artifact comes from, if not from upstream", artifact())),
        ("mirror", mirror()),
        ("images", images()),
        ("addons", addons()),
        ("rollout", table("Time limits", &[], rollout)),
        (
            "backup",
            table(
                "Backups",
                &[],
                vec![("recipients", texts("age or SSH public keys to encrypt to, or files of them"))],
            ),
        ),
        ("tokens", named("Identities with a static token", table("One of env and file", &[], token))),
    ];
    let mut schema = table("A kpush inventory", &["cluster", "network", "masters"], [sections, inherited()].concat());
    schema["$schema"] = json!("http://json-schema.org/draft-07/schema#");
    schema
}

fn cluster() -> Value {
    let keys = vec![
        ("name", text("The cluster's name")),
        ("kubernetes", text("An exact release, such as \"1.34.3\"")),
        ("domain", text("The DNS domain; \"cluster.local\" by default")),
        ("cloud_provider", text("Such as \"external\"")),
        ("api_endpoint", text("Your own load balancer, as HOST[:PORT]")),
        ("cert_sans", texts("More names and addresses for the API certificate")),
        ("namespaces", texts("Namespaces to create")),
    ];
    table("The cluster as a whole", &["name", "kubernetes"], keys)
}

fn network() -> Value {
    let backend = choice("How packets cross between nodes", &["vxlan", "host-gw", "wireguard"]);
    let wrappers = ["vxlan", "vxlan-cross-subnet", "ipip", "ipip-cross-subnet", "none"];
    let calico = vec![
        ("datastore", choice("Where Calico keeps its state", &["kubernetes", "etcd"])),
        ("etcd_endpoints", texts("Each as https://HOST:PORT; never the cluster's own etcd")),
        ("etcd_ca", text("A PEM file")),
        ("etcd_cert", text("A PEM file")),
        ("etcd_key", text("A PEM file")),
        ("encapsulation", choice("How packets cross between nodes", &wrappers)),
    ];
    let keys = vec![
        ("engine", choice("How pods reach each other", &["flannel", "calico", "routes", "none"])),
        ("pods", text("The pods' range; \"10.244.0.0/16\" by default")),
        ("services", text("The Services' range; \"10.96.0.0/12\" by default")),
        ("nodes", text("The range that picks each host's node_ip")),
        ("mtu", typed("integer", "Of pods' interfaces")),
        ("kube_proxy", switch("False only with the engine none")),
        ("policy", switch("With flannel or routes: enforce NetworkPolicy; a new cluster does by default")),
        ("flannel", table("With the engine flannel", &[], vec![("backend", backend)])),
        ("calico", table("With the engine calico", &[], calico)),
    ];
    table("The pod network", &["engine"], keys)
}

/// What every level takes, down to a host.
fn inherited() -> Keys {
    let ssh = vec![
        ("user", text("Root, or a user with sudo")),
        ("port", typed("integer", "SSH's port")),
        ("key", text("A private key's path")),
        ("known_hosts", text("A path")),
        ("host_keys", choice("For a key that is not yet known", &["ask", "accept-new", "strict"])),
        ("jump", text("Bastions, as `ssh -J` takes them")),
    ];
    let component = vec![
        ("flags", typed("object", "Flags, which win over kpush's")),
        ("config", typed("object", "Merged into its configuration file")),
    ];
    let concerns = Concern::ALL.map(|concern| (concern.key(), switch("False lets a host in despite this finding")));
    let components = COMPONENTS.iter().map(|name| (*name, table(name, &[], component.clone())));
    let mut components = table("Each component's flags and configuration", &[], components.collect());
    components["$comment"] = json!("The control plane's are only for the top level and [masters]");
    vec![
        ("ssh", table("What is unset is left to the SSH configuration", &[], ssh)),
        ("components", components),
        ("preflight", table("Findings to switch off", &[], concerns.into())),
        ("vars", typed("object", "Any values, for your own templates")),
    ]
}

fn node() -> Keys {
    let own = vec![("labels", named("The Node's labels", text("A value"))), ("taints", texts("KEY[=VALUE]:EFFECT"))];
    [own, inherited()].concat()
}

fn group() -> Keys {
    let place = vec![
        ("address", text("Where SSH goes: [USER@]ADDRESS[:PORT]")),
        ("name", text("The Node's name; by default the hostname")),
        ("node_ip", text("The address for cluster traffic")),
    ];
    let host = either(
        "A host",
        [text("[NAME=][USER@]ADDRESS[:PORT]"), table("A host", &["address"], [place, node()].concat())],
    );
    let handler = table("A handler", &["binary"], vec![("binary", text("A program that behaves as runc does"))]);
    let own = vec![
        (
            "hosts",
            json!({ "type": "array", "description": "One [FIRST:LAST] in an address lists a range", "items": host }),
        ),
        ("runtime", choice("What runs the containers", &["containerd", "docker", "criproxy"])),
        ("runtime_handlers", named("With containerd: each gets a RuntimeClass", handler)),
        ("criproxy_backends", named("With criproxy: further backends", text("A socket's path"))),
    ];
    [own, node()].concat()
}

fn login() -> Keys {
    let places = vec![("env", text("The variable that holds it")), ("file", text("The file that holds it"))];
    vec![("user", text("The name to log in as")), ("password", table("One of env and file", &[], places))]
}

fn artifact() -> Value {
    let keys = vec![
        ("version", text("An exact release")),
        ("path", text("A file, a folder or an archive")),
        ("url", text("A file or an archive")),
        ("image", text("An image's reference or archive")),
        ("public", switch("Whether hosts may pass it on to each other, unencrypted")),
        ("mirror", text("Upstream's layout under another origin")),
        ("ca", text("A file of PEM certificates, for the url or the mirror")),
        (
            "sha256",
            json!({ "type": ["string", "object"], "description": "One digest, or one for each of amd64 and arm64" }),
        ),
    ];
    either(
        "An artifact",
        [choice("Keep what the hosts have", &["host"]), table("At most one source", &[], [keys, login()].concat())],
    )
}

fn mirror() -> Value {
    let keys = [vec![("url", text("Its URL")), ("ca", text("A file of PEM certificates"))], login()].concat();
    either("Where every download from upstream goes instead", [text("Its URL"), table("A mirror", &["url"], keys)])
}

fn images() -> Value {
    let references = ["pause", "coredns", "flannel", "calico", "virtlet", "policy", "check"];
    let mut keys = Vec::from(references.map(|name| (name, text("An image reference"))));
    let registry = [vec![("ca", text("A file of PEM certificates"))], login()].concat();
    let proxy = vec![("url", text("SCHEME://HOST[:PORT]")), ("no_proxy", texts("Names and ranges to reach directly"))];
    keys.extend([
        ("registries", named("By registry", table("Its authority and login", &[], registry))),
        ("proxy", table("For the runtimes' pulls", &["url"], [proxy, login()].concat())),
        ("preload", texts("Image archives for every node's runtime")),
        ("public", switch("Whether hosts may pass those archives on to each other, unencrypted")),
        ("mirrors", named("By registry", text("The mirror's URL"))),
    ]);
    table("Container images", &[], keys)
}

fn addons() -> Value {
    let own = vec![
        ("path", text("A manifest, or a folder of them")),
        ("url", text("One manifest")),
        ("sha256", text("The URL's digest")),
        ("timeout", text("How long its pods may take; \"5m\" by default")),
    ];
    let mut addons =
        named("Built-in add-ons, and your own by name", table("One of path and url", &[], [own, login()].concat()));
    addons["properties"] = json!({ "coredns": switch("Cluster DNS"), "virtlet": switch("Virtual machines as pods") });
    addons
}

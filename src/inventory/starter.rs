//! The commented inventory that `kpush init` writes. Whatever it is given stays inside a string,
//! so a bad name or address is an ordinary error when the file is parsed.

use semver::Version;

use super::Profile;

/// Each entry is `[NAME=]ADDRESS`. Masters with no workers beside them are schedulable.
pub fn starter(
    name: &str,
    id: &str,
    (kubernetes, profile): (&Version, Profile),
    masters: &[String],
    workers: &[String],
) -> String {
    let (masters, workers, note) = if masters.is_empty() {
        let note = "# The 198.51.100.x addresses are placeholders: replace them with your hosts'.\n";
        let examples = ["w1=198.51.100.21".to_owned(), "w2=198.51.100.22".to_owned()];
        let workers = if workers.is_empty() { &examples } else { workers };
        (list(&["m1=198.51.100.11".to_owned()]), list(workers), note)
    } else {
        (list(masters), list(workers), "")
    };
    let schedulable = workers.is_empty();
    let pool = if schedulable {
        "# [pools.workers]\n# hosts = [\"198.51.100.[21:23]\"]\n".to_owned()
    } else {
        format!(
            "[pools.workers]\n\
             # max_unavailable = \"25%\"   # how many may be out at once; the default is 1\n\
             # labels = {{ tier = \"web\" }}\n\
             # machines = {{ provider = \"vsphere\", image = \"debian-13-template\", count = 3 }}   # kpush makes these\n\
             hosts = [\n{workers}]\n"
        )
    };
    let profile = if profile == Profile::Hardened { "" } else { "# " };
    let (name, id) = (quoted(name), quoted(id));
    format!(
        r#"# Check this file with `kpush validate`, preview with `kpush plan`, then run `kpush up`.
{note}
[cluster]
name = {name}
id = {id}   # marks the machines that kpush makes; a copy of this file for another cluster needs another
kubernetes = "{kubernetes}"
{profile}profile = "hardened"   # the CIS Benchmark: an audit log, restricted pods, and more
# api_vip = "192.0.2.10"              # a free address that floats between the masters
# api_endpoint = "k8s.example:6443"   # your own load balancer; none is needed

[network]
engine = "flannel"   # or calico, routes (one layer-2 segment only), or none to bring your own
# pods = "10.244.0.0/16"   # or ["10.244.0.0/16", "fd00:10:244::/56"] for dual stack, which cannot be added later
# services = "10.96.0.0/12"
# nodes = "198.51.100.0/24"   # the network for cluster traffic, if SSH uses another

[addons]
# metrics-server = true   # for `kubectl top` and autoscaling
# storage = true          # a default StorageClass, on the nodes' own disks

# ~/.ssh/config fills in whatever is not set here.
[ssh]
# user = "ops"   # root, or a user with sudo
# key = "~/.ssh/id_ed25519"
# jump = "ops@bastion.example"
# host_keys = "accept-new"   # ask (the default), accept-new or strict

# Three masters survive the loss of one. A host without a name is named after its hostname.
[masters]
schedulable = {schedulable}   # whether masters run ordinary pods too
hosts = [
{masters}]

{pool}"#
    )
}

fn list(entries: &[String]) -> String {
    let line = |entry: &String| match entry.split_once('=') {
        Some((name, address)) => {
            format!("  {{ name = {}, address = {} }},\n", quoted(name), quoted(address))
        }
        None => format!("  {},\n", quoted(entry)),
    };
    entries.iter().map(line).collect()
}

fn quoted(text: &str) -> String {
    toml_edit::Value::from(text.trim()).to_string()
}

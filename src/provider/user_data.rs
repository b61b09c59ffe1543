//! What cloud-init is told: the hostname, and who may log in. A machine makes its own host keys, so none are here.

use serde_json::{Value, json};

use crate::inventory::MachineGroup;
use crate::inventory::machines::DEFAULT_USER;

pub fn user(group: &MachineGroup) -> &str {
    group.ssh.user.as_deref().unwrap_or(DEFAULT_USER)
}

/// The user data of one machine. `extra` holds the provider's own settings.
pub fn render(group: &MachineGroup, name: &str, keys: &[String], extra: Value) -> String {
    let mut login = json!({ "name": user(group), "lock_passwd": true });
    if !keys.is_empty() {
        login["ssh_authorized_keys"] = json!(keys);
    }
    let is_root = user(group) == "root";
    if !is_root {
        join(&mut login, json!({ "sudo": "ALL=(ALL) NOPASSWD:ALL", "shell": "/bin/bash" }));
    }
    let mut config = json!({
        "users": [login],
        "disable_root": !is_root,
        "ssh_pwauth": false,
        "preserve_hostname": false,
        "prefer_fqdn_over_hostname": false,
        // Some images write all of /etc/hosts at each boot, which would take kpush's lines out of it.
        "manage_etc_hosts": "localhost",
    });
    join(&mut config, extra);
    join(&mut config, Value::Object(group.machines.cloud_config.clone()));
    config["hostname"] = json!(name);
    // JSON is YAML.
    format!("#cloud-config\n{config:#}\n")
}

/// Merges tables at every depth and adds to lists, so that the operator's users and files never displace kpush's.
fn join(ours: &mut Value, theirs: Value) {
    match (ours, theirs) {
        (Value::Object(ours), Value::Object(theirs)) => {
            theirs.into_iter().for_each(|(key, value)| join(ours.entry(key).or_insert(Value::Null), value));
        }
        (Value::Array(ours), Value::Array(theirs)) => ours.extend(theirs),
        (Value::Array(ours), one) => ours.push(one),
        (ours, theirs) => *ours = theirs,
    }
}

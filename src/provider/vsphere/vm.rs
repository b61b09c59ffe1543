//! What kpush reads from a virtual machine's properties: its mark, address, host keys and disks.

use std::net::IpAddr;

use serde_json::Value;

use super::govc::{Object, Objects, items};
use super::staging;
use crate::error::{Error, Result};
use crate::names::is_word;
use crate::provider::Listed;

/// What a list needs.
pub const LISTED: &[&str] =
    &["config.annotation", "config.instanceUuid", "config.extraConfig", "runtime.powerState", "guest.net"];

/// What a change needs besides.
pub const DETAILS: &[&str] = &["config.hardware.device", "disabledMethod"];

/// The setting that holds the keys of the disks that came with the clone. A guest can write only `guestinfo.*`.
pub const OWN_DISKS: &str = "kpush.disks";

/// Where a guest publishes its host keys. The name is in it, so that what a template carries never counts.
pub fn host_keys_variable(machine: &str) -> String {
    format!("guestinfo.kpush.host-keys.{machine}")
}

pub struct Vm {
    pub reference: String,
    pub name: String,
    pub path: String,
    pub mark: Option<String>,
    /// While it is in its [staging] folders: the path of the folder that it belongs in.
    pub bound_for: Option<String>,
    properties: Object,
}

pub struct Disk {
    pub key: i64,
    /// What govc calls it.
    pub name: String,
    pub kib: u64,
    /// Whether it is a first-class disk, as CSI's volumes are.
    is_volume: bool,
}

impl Vm {
    /// The machines among `objects`. Fails if one cannot be read, since it might be the cluster's.
    pub fn all(objects: &Objects) -> Result<Vec<Self>> {
        let machines = objects.0.iter().filter(|(reference, _)| reference.starts_with("VirtualMachine:"));
        machines.map(|(reference, object)| Self::new(reference, objects.path(reference), object)).collect()
    }

    fn new(reference: &str, path: String, properties: &Object) -> Result<Self> {
        let text = |name| properties.get(name).and_then(Value::as_str).unwrap_or_default();
        let (bound_for, mark) = match staging::read(&path) {
            Some((home, mark)) => (Some(home.to_owned()), Some(mark)),
            None if text("config.instanceUuid").is_empty() => {
                return Err(Error::failed(format!("vCenter does not give the settings of {path}"))
                    .help("bring its datastore back, or remove the machine from vCenter's inventory"));
            }
            // People may add notes below the mark.
            None => (None, text("config.annotation").lines().next().map(|line| line.trim().to_owned())),
        };
        let (reference, name, mark) =
            (reference.into(), text("name").into(), mark.filter(|mark| is_word(mark, "/._-")));
        Ok(Self { reference, name, path, mark, bound_for, properties: properties.clone() })
    }

    fn get(&self, property: &str) -> &Value {
        self.properties.get(property).unwrap_or(&Value::Null)
    }

    pub fn setting(&self, key: &str) -> Option<&str> {
        let is_it = |entry: &&Value| entry["key"].as_str().is_some_and(|other| other.eq_ignore_ascii_case(key));
        items(self.get("config.extraConfig")).iter().rfind(is_it)?["value"].as_str().filter(|value| !value.is_empty())
    }

    pub fn is_on(&self) -> bool {
        self.get("runtime.powerState") == "poweredOn"
    }

    /// Whether vCenter is still copying it, perhaps for a run that was killed.
    pub fn is_being_cloned(&self) -> bool {
        let is_locked = items(self.get("disabledMethod")).iter().any(|method| method == "ReconfigVM_Task");
        self.bound_for.is_some() && (is_locked || self.get("config.instanceUuid").is_null())
    }

    /// Its disks, with the one that it boots from first.
    pub fn disks(&self) -> Vec<Disk> {
        let disk = |device: &Value| {
            Some(Disk {
                key: device["key"].as_i64()?,
                name: format!("disk-{}-{}", device["controllerkey"], device["unitnumber"].as_i64().unwrap_or(0)),
                kib: device["capacityinkb"].as_u64()?,
                is_volume: !device["vdiskid"].is_null(),
            })
        };
        items(self.get("config.hardware.device")).iter().filter_map(disk).collect()
    }

    /// The disks that did not come with the clone. Where nothing says which did, only the first is taken to have.
    pub fn others_disks(&self) -> Vec<Disk> {
        let mut disks = self.disks();
        let first = disks.first().map(|disk| disk.key);
        let is_own = |key: i64| match self.setting(OWN_DISKS) {
            _ if self.bound_for.is_some() => true,
            Some(keys) => keys.split(',').any(|own| own.parse() == Ok(key)),
            None => Some(key) == first,
        };
        disks.retain(|disk| disk.is_volume || !is_own(disk.key));
        disks
    }

    /// The first IPv4 address of the first virtual card. The guest also reports the interfaces of pods' networks, which
    /// belong to no card, and addresses that move between hosts, which usually stand alone in a /32.
    fn address(&self) -> Option<IpAddr> {
        let mut candidates = Vec::new();
        for card in items(self.get("guest.net")) {
            let Some(device) = card["deviceconfigid"].as_i64().filter(|device| *device > 0) else { continue };
            let described = items(&card["ipconfig"]["ipaddress"]);
            for text in items(&card["ipaddress"]) {
                let is_alone = described.iter().any(|one| one["ipaddress"] == *text && one["prefixlength"] == 32);
                let address = text.as_str().and_then(|text| text.parse().ok()).filter(|address| match address {
                    IpAddr::V4(address) => !address.is_link_local(),
                    IpAddr::V6(_) => false,
                });
                candidates.extend(address.map(|address| ((device, is_alone), address)));
            }
        }
        candidates.into_iter().min_by_key(|(rank, _)| *rank).map(|(_, address)| address)
    }

    pub fn listed(&self) -> Listed {
        let published = self.setting(&host_keys_variable(&self.name)).unwrap_or_default().split(',');
        let keys = Vec::from_iter(published.map(str::trim).filter(|key| !key.is_empty()).map(str::to_owned));
        let is_up = self.is_on() && self.bound_for.is_none() && !keys.is_empty();
        Listed {
            name: self.name.clone(),
            mark: self.mark.clone(),
            id: self.get("config.instanceUuid").as_str().map(str::to_owned),
            address: self.address().filter(|_| is_up).map(|address| address.to_string()),
            host_keys: is_up.then_some(keys),
            ..Listed::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn vm(path: &str, properties: Value) -> Result<Vm> {
        Vm::new("VirtualMachine:vm-1", path.into(), &serde_json::from_value(properties).unwrap())
    }

    #[test]
    fn the_address_is_the_first_cards_own() {
        let alone = json!({ "ipaddress": [{ "ipaddress": "192.0.2.100", "prefixlength": 32 }] });
        let addresses = ["fe80::1", "169.254.3.4", "192.0.2.100", "192.0.2.7", "192.0.2.8"];
        let cards = json!([
            { "deviceconfigid": -1, "ipaddress": ["10.244.0.1"] },
            { "deviceconfigid": 4001, "ipaddress": ["198.51.100.7"] },
            { "deviceconfigid": 4000, "ipaddress": addresses, "ipconfig": alone },
        ]);
        let address = |cards| vm("/a", json!({ "config.instanceUuid": "1", "guest.net": cards })).unwrap().address();
        assert_eq!(address(cards.clone()), Some([192, 0, 2, 7].into()));
        assert_eq!(address(json!([cards[0]])), None);
    }

    #[test]
    fn a_machine_without_settings_is_a_clone_under_way_or_fails_the_list() {
        let mark = format!("{}/..", "m".repeat(78));
        let clone = vm(&format!("/dc/vm/{}/a", staging::folders("a", &mark).join("/")), json!({})).unwrap();
        assert!(clone.is_being_cloned());
        assert_eq!((clone.mark, clone.bound_for), (Some(mark), Some("/dc/vm".into())));
        let error = vm("/dc/vm/a", json!({})).err().unwrap();
        assert_eq!(error.message, "vCenter does not give the settings of /dc/vm/a");
    }

    #[test]
    fn a_volume_in_the_place_of_an_own_disk_is_still_anothers() {
        let disk = |key: i64, id: Value| json!({ "key": key, "capacityinkb": 1, "vdiskid": id });
        let properties = json!({
            "config.instanceUuid": "1",
            "config.extraConfig": [{ "key": OWN_DISKS, "value": "2000,2001" }],
            "config.hardware.device": [disk(2000, json!(null)), disk(2001, json!({ "id": "x" })), disk(2002, json!(null))],
        });
        let others = vm("/a", properties).unwrap().others_disks();
        assert_eq!(Vec::from_iter(others.iter().map(|disk| disk.key)), [2001, 2002]);
    }
}

//! An inventory as `lab inventory` prints it: one `dotted.key = value` to a line.

use std::fs;
use std::path::PathBuf;

use super::lab::Host;

/// Edits go straight to the file, which is the only copy.
pub struct Inventory {
    pub folder: PathBuf,
}

impl Inventory {
    pub fn create(folder: PathBuf, text: &str) -> Self {
        let inventory = Self { folder };
        inventory.write("kpush.toml", &format!("{text}\n"));
        inventory
    }

    /// Writes a file beside the inventory, such as `playbooks/demo.toml`.
    pub fn write(&self, path: &str, content: &str) {
        let path = self.folder.join(path);
        fs::create_dir_all(path.parent().expect("a folder")).expect("a new folder");
        fs::write(path, content).expect("a written file");
    }

    pub fn remove(&self, path: &str) {
        fs::remove_file(self.folder.join(path)).expect("a file to remove");
    }

    /// The value of a key that is a plain string.
    pub fn string(&self, key: &str) -> String {
        let (text, prefix) = (self.text(), format!("{key} = "));
        let value = text.lines().find_map(|line| line.strip_prefix(&prefix));
        value.unwrap_or_else(|| panic!("no {key} in the inventory")).trim_matches('"').to_owned()
    }

    /// Adds or replaces a key. The value is TOML.
    pub fn set(&self, key: &str, value: &str) {
        self.write("kpush.toml", &format!("{}{key} = {value}\n", self.without(key)));
    }

    pub fn unset(&self, key: &str) {
        self.write("kpush.toml", &self.without(key));
    }

    fn without(&self, key: &str) -> String {
        let prefix = format!("{key} = ");
        self.text().lines().filter(|line| !line.starts_with(&prefix)).flat_map(|line| [line, "\n"]).collect()
    }

    /// Shortens a node's turn, which waits for the kubelet's next report and then for the hold.
    pub fn hasten_rollouts(&self) {
        // Longer than the criproxy stand-in that dies soon lives.
        self.set("rollout.hold", r#""4s""#);
        self.set("rollout.gate_timeout", r#""3m""#);
        self.set("components.kubelet.config.nodeStatusUpdateFrequency", r#""3s""#);
        // It would otherwise follow the line above, and the Node would never stop changing.
        self.set("components.kubelet.config.nodeStatusReportFrequency", r#""1m""#);
        self.set("components.kubelet.config.nodeLeaseDurationSeconds", "12");
    }

    pub fn lists(&self, host: &Host) -> bool {
        self.text().contains(&format!("{}\"", host.address))
    }

    pub fn text(&self) -> String {
        fs::read_to_string(self.folder.join("kpush.toml")).expect("an inventory")
    }
}

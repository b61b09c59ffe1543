//! A scratch folder to run kpush in, which is also its home and holds its cache.

use std::fs;
use std::path::PathBuf;

use assert_cmd::cargo::cargo_bin_cmd;
use tempfile::TempDir;

pub const INVENTORY: &str = r#"[cluster]
name = "test"
kubernetes = "1.34.3"

[network]
engine = "routes"

[masters]
hosts = ["m1=198.51.100.11"]

[pools.web]
hosts = ["w1=198.51.100.21"]
"#;

pub struct Folder(TempDir);

impl Folder {
    pub fn with(files: &[(&str, &str)]) -> Self {
        let folder = Self(TempDir::new().expect("a scratch folder"));
        files.iter().for_each(|(name, text)| folder.write(name, text));
        folder
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, text: &str) {
        let path = self.path(name);
        fs::create_dir_all(path.parent().expect("a parent")).and_then(|()| fs::write(&path, text)).expect(name);
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).expect(name)
    }

    /// Standard output and then standard error, of a run that must end with `status`.
    pub fn kpush(&self, arguments: &str, status: i32) -> String {
        let mut command = cargo_bin_cmd!("kpush");
        command.args(arguments.split(' ')).current_dir(self.0.path()).env_clear().env("HOME", self.0.path());
        let assert = command.assert().code(status);
        let output = assert.get_output();
        let (stdout, stderr) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
        if stderr.is_empty() { stdout.into_owned() } else { format!("{stdout}--- stderr\n{stderr}") }
    }
}

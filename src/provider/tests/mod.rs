//! Providers as kpush calls them, on programs in a temporary folder.

mod command;
mod scripts;
mod user_data;
mod vsphere;

use std::fs;
use std::io::Write as _;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use super::Listed;
use crate::error::Result;
use crate::inventory::{self, MASTERS, MachineGroup};

const KEY: &str = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAINiA/P74mp/YdiaoHcgxyf2ckTxMIwu3o8+0b4GdEOG9 me";
const SOURCE: &str = env!("CARGO_MANIFEST_DIR");

/// An inventory's folder, and its one group of machines.
struct Site {
    folder: TempDir,
    group: MachineGroup,
}

impl Site {
    /// `settings` are the lines of `[masters.machines]`.
    fn new(settings: &str) -> Self {
        let text = format!(
            "cluster = {{ name = 'a', id = 'abcd', kubernetes = '1.34.3' }}\nnetwork.engine = 'routes'\n\
             [masters.machines]\ncount = 1\npublic_key = 'key.pub'\n{settings}"
        );
        let group = inventory::parse(text.as_bytes(), "").unwrap().machines[MASTERS].clone();
        let site = Self { folder: TempDir::with_prefix("it's a folder").unwrap(), group };
        site.write("key.pub", KEY);
        site
    }

    /// Puts one of this folder's scripts first on the provider's PATH, as `name`.
    fn install(&mut self, name: &str, script: &str) {
        std::os::unix::fs::symlink(format!("{SOURCE}/src/provider/tests/{script}"), self.path(name)).unwrap();
        self.set("PATH", format!("{}:{}", self.folder.path().display(), std::env::var("PATH").unwrap()));
    }

    fn set(&mut self, variable: &str, value: impl AsRef<Path>) {
        self.group.machines.env.insert(variable.into(), value.as_ref().display().to_string());
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.path(name), text).unwrap();
    }

    fn check(&self) -> Result<()> {
        super::check(&self.group, self.folder.path())
    }

    async fn list(&self) -> Result<Vec<Listed>> {
        super::list(&self.group, self.folder.path(), "a-").await
    }

    /// The only machine that there must be.
    async fn only(&self) -> Listed {
        let [listed] = self.list().await.unwrap().try_into().unwrap();
        listed
    }

    async fn create(&self, name: &str, mark: &str) -> Result<()> {
        super::create(&self.group, self.folder.path(), name, mark).await
    }

    async fn delete(&self, name: &str, mark: &str) -> Result<()> {
        super::delete(&self.group, self.folder.path(), name, mark).await
    }
}

/// The program that a variable names. Without it, says that the test is skipped.
fn named_by(variable: &str) -> Option<PathBuf> {
    let program = std::env::var_os(variable).map(PathBuf::from);
    if program.is_none() {
        // This writes to stderr directly, because the test harness hides what a passing test prints with `eprintln!`.
        let thread = std::thread::current();
        writeln!(std::io::stderr(), "skipped {}: it needs {variable}", thread.name().unwrap()).unwrap();
    }
    program
}

/// The same, but a program of this name on PATH will do.
fn on_path_or_named_by(name: &str, variable: &str) -> Option<PathBuf> {
    let found = std::env::split_paths(&std::env::var_os("PATH")?).map(|it| it.join(name)).find(|it| it.is_file());
    found.filter(|_| std::env::var_os(variable).is_none()).or_else(|| named_by(variable))
}

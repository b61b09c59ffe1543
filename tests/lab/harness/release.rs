//! Releases to upgrade to. Each is a program with a label appended, which changes its digest and
//! not what it does.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};
use std::{env, fs};

use super::command::{Outcome, limited};
use super::lab::Host;
use super::site::Site;

pub const REAL_CRIPROXY: &str = "KPUSH_TEST_CRIPROXY";
pub const REAL_CRI_DOCKERD: &str = "KPUSH_TEST_CRI_DOCKERD";

pub struct Release {
    pub component: &'static str,
    pub version: String,
    /// Holds the program, under the component's name.
    pub folder: PathBuf,
    pub digest: String,
}

impl Release {
    /// A release that is newer than all made before it. Its version is `series` and a number: `0.14.`, or
    /// `1.6.20+` for a program that says its own.
    pub fn of(site: &Site, component: &'static str, series: &str, program: &Path) -> Self {
        Self::labelled(site, component, series, program, "")
    }

    fn labelled(site: &Site, component: &'static str, series: &str, program: &Path, label: &str) -> Self {
        static PATCH: AtomicU32 = AtomicU32::new(100);
        let version = format!("{series}{}", PATCH.fetch_add(1, Ordering::Relaxed));
        let folder = folder(site, component, &version);
        let path = folder.join(component);
        fs::create_dir_all(&folder).expect("a new folder");
        fs::copy(program, &path).unwrap_or_else(|error| panic!("cannot copy {}: {error}", program.display()));
        let mut file = fs::File::options().append(true).open(&path).expect("the copy");
        write!(file, "{version} {label}").expect("room for the label");
        let digest = Outcome::of("sha256sum", limited(60, "sha256sum").arg(&path)).text()[..64].to_owned();
        Self { component, version, folder, digest }
    }

    /// A good criproxy: the real one if there is one, or else the stand-in.
    pub fn criproxy(site: &Site) -> Self {
        Self::of(site, "criproxy", "0.14.", &real(REAL_CRIPROXY).unwrap_or_else(|| stand_in(site)))
    }

    /// The stand-in with one of its faults.
    pub fn bad_criproxy(site: &Site, fault: &str) -> Self {
        Self::labelled(site, "criproxy", "0.14.", &stand_in(site), fault)
    }

    /// Makes this the inventory's release.
    pub fn list(&self, site: &Site) {
        let entry = format!("{{ version = {:?}, path = {:?} }}", self.version, self.folder);
        site.inventory.set(&format!("artifacts.{}", self.component), &entry);
    }

    /// The arguments with which kpush upgrades to it.
    pub fn upgrade(&self) -> String {
        format!("upgrade {} --to {} --from {} --yes", self.component, self.version, self.folder.display())
    }

    pub fn runs_on(&self, host: &Host) -> bool {
        running_digest(host, self.component).is_ok_and(|digest| digest == self.digest)
    }

    /// The hosts, the inventory and the record all have this release, and nothing is left to do.
    #[track_caller]
    pub fn assert_rolled_out<'a>(&self, site: &Site, hosts: impl IntoIterator<Item = &'a Host>) {
        for host in hosts {
            assert_eq!(running_digest(host, self.component), Ok(self.digest.clone()), "on {}", host.name);
        }
        let entry = site.inventory.string(&format!("artifacts.{}", self.component));
        assert!(entry.contains(&format!("version = {:?}", self.version)), "the inventory has {entry}");
        assert_eq!(recorded_version(site, self.component), self.version);
        site.assert_converged("");
    }
}

/// Where a release is kept.
pub fn folder(site: &Site, component: &str, version: &str) -> PathBuf {
    site.lab.folder.join(format!("releases/{component}-{version}"))
}

/// The program that an environment variable names.
pub fn real(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).filter(|path| !path.is_empty()).map(PathBuf::from)
}

/// The three numbers that a program prints for `--version`.
pub fn version_of(program: &Path) -> String {
    let said = Outcome::of("--version", limited(60, program).arg("--version")).text();
    let mut words = said.split(|c: char| !c.is_ascii_digit() && c != '.');
    words.find(|word| word.parse::<semver::Version>().is_ok()).expect("a version").to_owned()
}

/// The version that a healthy cluster has, by `kpush status`.
#[track_caller]
pub fn recorded_version(site: &Site, component: &str) -> String {
    let status = site.kpush("status --json").exits(0).json();
    status["versions"][component].as_str().unwrap_or_else(|| panic!("no {component} in {status}")).to_owned()
}

/// The digest of the program that a unit's process runs.
pub fn running_digest(host: &Host, unit: &str) -> Result<String, String> {
    let script = format!("sha256sum </proc/$(systemctl show --value --property MainPID {unit})/exe | cut -c-64");
    host.attempt(&script).result()
}

fn stand_in(site: &Site) -> PathBuf {
    let program = site.lab.folder.join("criproxy-stand-in");
    if !program.exists() {
        // Root may have no toolchain, so this is the one that built the tests.
        let mut rustc = limited(600, Path::new(env!("CARGO")).with_file_name("rustc"));
        rustc.args(["--edition=2024", "-Cstrip=symbols", "-o"]).arg(&program);
        rustc.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/lab/harness/criproxy_stand_in.rs"));
        Outcome::of("rustc", &mut rustc).exits(0);
    }
    program
}

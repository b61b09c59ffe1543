//! A lab with an operator at it: hosts, an inventory, a home folder, and all that kpush has said.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write as _;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::background::Background;
use super::command::Outcome;
use super::inventory::Inventory;
use super::kubectl::Kubectl;
use super::lab::{KPUSH, Lab, Networks};
use super::plan::Plan;

/// Shell text in the lab's folder. On a command line, a password would be in the process list.
const ENVIRONMENT: &str = "environment";

/// The hosts of a site. Those named `m…` are masters, and the rest are the pool `web`.
pub struct Shape {
    pub name: &'static str,
    pub hosts: &'static [&'static str],
    pub networks: Networks,
    /// Adjusts the booted hosts or the inventory before kpush first runs.
    pub prepare: fn(&Site),
}

pub struct Site {
    /// What runs for as long as the site does, by name. It ends before the lab.
    pub services: RefCell<BTreeMap<String, Background>>,
    pub lab: Lab,
    pub inventory: Inventory,
    pub home: PathBuf,
    transcript: RefCell<Vec<Outcome>>,
}

impl Site {
    pub fn boot(shape: &Shape) -> Self {
        let mut lab = Lab::create(shape.name);
        if !shape.hosts.is_empty() {
            lab.add(shape.networks, shape.hosts);
            lab.call("on", shape.hosts);
        }
        let inventory = Inventory::create(lab.folder.join("inventory"), &lab.call("inventory", &[]));
        for host in &lab.hosts {
            host.sh("systemctl is-system-running --wait");
        }
        let home = lab.folder.join("home");
        fs::write(lab.folder.join(ENVIRONMENT), "").expect("an empty environment");
        let site = Self { services: RefCell::default(), lab, inventory, home, transcript: RefCell::default() };
        (shape.prepare)(&site);
        site
    }

    /// Builds the cluster, saves the kubeconfig that kpush prints, and waits until all is at rest.
    pub fn install(&self) {
        self.kpush("up").exits(0);
        self.save_kubeconfig();
        self.kubectl().await_cluster();
    }

    pub fn save_kubeconfig(&self) {
        // Not for the transcript: this output is meant to hold a key.
        let kubeconfig = self.invoke(&self.home, &self.inventory, "kubeconfig").exits(0);
        fs::write(self.lab.folder.join("kubeconfig"), kubeconfig.stdout).expect("a saved kubeconfig");
    }

    /// Sets a variable for every later run of kpush.
    pub fn export(&self, name: &str, value: &str) {
        let mut file = File::options().append(true).open(self.lab.folder.join(ENVIRONMENT)).expect("the environment");
        writeln!(file, "export {name}='{}'", value.replace('\'', r"'\''")).expect("a written variable");
    }

    /// Runs kpush in the inventory's folder. The arguments are split at spaces.
    pub fn kpush(&self, arguments: &str) -> Outcome {
        self.kpush_from(&self.home, &self.inventory, arguments)
    }

    /// The same for another operator.
    pub fn kpush_from(&self, home: &Path, inventory: &Inventory, arguments: &str) -> Outcome {
        let outcome = self.invoke(home, inventory, arguments);
        self.transcript.borrow_mut().push(outcome.clone());
        outcome
    }

    /// The same with one `NAME=VALUE` in its environment.
    pub fn kpush_with(&self, variable: &str, arguments: &str) -> Outcome {
        let mut command = self.lab.operator(600, &self.home, "env");
        command.current_dir(&self.inventory.folder).args([variable, KPUSH]).args(arguments.split_whitespace());
        let outcome = Outcome::of(format!("kpush {arguments}"), &mut command);
        self.transcript.borrow_mut().push(outcome.clone());
        outcome
    }

    /// The same with another build of kpush.
    pub fn kpush_at(&self, program: &Path, arguments: &str) -> Outcome {
        let mut command = self.command_of(program, &self.home, &self.inventory, arguments);
        let outcome = Outcome::of(format!("{} {arguments}", program.display()), &mut command);
        self.transcript.borrow_mut().push(outcome.clone());
        outcome
    }

    /// `kpush exec FLAGS -- TEXT`, of which only the flags are split.
    pub fn kpush_exec(&self, flags: &str, text: &str) -> Outcome {
        let mut command = self.command(&self.home, &self.inventory, &format!("exec {flags} --"));
        let outcome = Outcome::of(format!("kpush exec {flags} -- {text}"), command.arg(text));
        self.transcript.borrow_mut().push(outcome.clone());
        outcome
    }

    /// Starts kpush and does not wait for it.
    pub fn kpush_in_background(&self, arguments: &str) -> Background {
        Background::start(&mut self.command(&self.home, &self.inventory, arguments))
    }

    fn invoke(&self, home: &Path, inventory: &Inventory, arguments: &str) -> Outcome {
        Outcome::of(format!("kpush {arguments}"), &mut self.command(home, inventory, arguments))
    }

    fn command(&self, home: &Path, inventory: &Inventory, arguments: &str) -> Command {
        self.command_of(Path::new(KPUSH), home, inventory, arguments)
    }

    fn command_of(&self, program: &Path, home: &Path, inventory: &Inventory, arguments: &str) -> Command {
        let mut command = self.lab.operator(600, home, "sh");
        command.args(["-c", r#". "$0" && exec "$@""#]).arg(self.lab.folder.join(ENVIRONMENT)).arg(program);
        command.current_dir(&inventory.folder).args(arguments.split_whitespace());
        command
    }

    #[track_caller]
    pub fn plan(&self, arguments: &str) -> Plan {
        Plan::new(&self.kpush(&format!("plan --json {arguments}")).exits(0).json())
    }

    #[track_caller]
    pub fn assert_converged(&self, arguments: &str) {
        let outcome = self.kpush(&format!("plan --json --exit-code {arguments}")).exits(0);
        assert!(Plan::new(&outcome.json()).steps.is_empty(), "expected no steps from {outcome}");
    }

    pub fn kubectl(&self) -> Kubectl<'_> {
        Kubectl::new(self)
    }

    /// Every run of kpush so far.
    pub fn transcript(&self) -> Vec<Outcome> {
        self.transcript.borrow().clone()
    }

    /// Prints what helps to explain a failure, with the runs of kpush from this one on.
    pub fn dump(&self, first_run: usize) {
        for outcome in self.transcript().iter().skip(first_run) {
            eprintln!("---- {outcome}");
        }
        for host in &self.lab.hosts {
            let report = host.attempt(include_str!("report.sh"));
            eprintln!("---- {}\n{}{}", host.name, report.stdout, report.stderr);
        }
        if self.lab.folder.join("kubeconfig").exists() {
            let kubectl = self.kubectl();
            eprintln!("---- {}", kubectl.attempt("get nodes,pods -A -o wide"));
            eprintln!("---- {}", kubectl.attempt("get events -A --field-selector type=Warning"));
        }
    }
}

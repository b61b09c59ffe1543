//! An agentless Kubernetes installer. The command line is the interface; the library offers only [`main`].
//!
//! A module imports only from those listed after it, and a test in `layers` fails when one does not.

mod cli;

mod ui;

mod commands;

mod pipeline;

mod execute;

mod host;

mod backup;

mod project;

mod provider;

mod passwords;
mod program;

mod artifact;
mod ssh;

// From here down, nothing does I/O or reads a clock.
mod plan;

mod benchmark;
mod decide;
mod kubeadm;
mod render;

mod components;

mod state;

mod pki;

mod probe;

mod playbook;

mod inventory;

mod atomic;
mod error;
mod event;
mod family;
mod interrupt;
mod text;
mod timeline;

mod mutex;
mod names;

#[cfg(test)]
mod fuzz_tests;
#[cfg(test)]
mod layers;

pub use crate::cli::main;

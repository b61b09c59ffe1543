//! An agentless Kubernetes installer. The command line is the interface; the library offers only [`main`].
//!
//! A module imports only from those listed after it. From `plan` on, none does I/O or reads a clock.

mod cli;

mod ui;

mod converge;

mod execute;

mod artifact;
mod ssh;

mod plan;

mod compile;

mod settle;

mod observe;

mod playbook;

mod inventory;

mod atomic;
mod error;
mod event;
mod interrupt;
mod mutex;
mod names;
mod text;

pub use cli::main;

//! Turns a plan's steps, and requests to read a host, into shell that runs there. The executor reaches hosts only
//! through the traits in `fleet`, so tests can put `simulated` in the place of SSH.

pub mod apply;
pub mod bounded;
#[cfg(test)]
mod contract_tests;
pub mod etcdctl;
pub mod fleet;
#[cfg(test)]
mod fuzz_tests;
pub mod helm;
pub mod hook;
pub mod kubectl;
mod lists;
pub mod network_check;
#[cfg(test)]
mod package_tests;
mod pod_security;
pub mod proof;
#[cfg(test)]
mod recovery_tests;
pub mod remote;
pub mod request;
mod rewrite;
#[cfg(test)]
mod scheduled_backup_tests;
pub mod script;
#[cfg(test)]
mod shell_tests;
#[cfg(test)]
pub mod simulated;
#[cfg(test)]
mod space_tests;
#[cfg(test)]
mod store_tests;
pub mod transfer;

pub use fleet::{ClusterReader, Fleet, HostReader, Provision, Transfers, Writer};
pub use remote::Remote;

//! How a step or a question becomes shell on a host. `simulated` is the stand-in that tests use in its place.

pub mod bounded;
pub mod etcdctl;
pub mod fleet;
pub mod kubectl;
pub mod network_check;
#[cfg(test)]
mod package_tests;
#[cfg(test)]
mod recovery_tests;
pub mod remote;
pub mod request;
pub mod script;
#[cfg(test)]
mod shell_tests;
#[cfg(test)]
pub mod simulated;
#[cfg(test)]
mod store_tests;
pub mod transfer;

pub use fleet::{ClusterReader, Fleet, HostReader, Transfers, Writer};
pub use remote::Remote;

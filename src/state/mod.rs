//! What the masters store about the cluster, in which formats, and which of their copies counts.

pub mod approval;
pub mod backup_secrets;
pub mod credentials;
pub mod encryption;
#[cfg(test)]
mod fuzz_tests;
pub mod history;
pub mod members;
mod node_ips;
pub mod other_installers;
pub mod record;
pub mod rotation;
pub mod runs;
pub mod secret_history;
pub mod stored;
pub mod tokens;

pub use members::{Member, identify, identify_each};

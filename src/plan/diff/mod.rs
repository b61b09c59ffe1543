//! The differences between what hosts and the cluster have and what they should have, as steps.

pub mod change;
pub mod files;
pub mod manifests;
pub mod nodes;
pub mod overwrite;
pub mod prune;
pub mod store;
pub mod system;
pub mod units;
pub mod verify;

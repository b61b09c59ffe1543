//! The operator's description of the cluster.

mod model;

pub use model::*;

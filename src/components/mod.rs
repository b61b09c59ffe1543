//! What kpush knows about each part of a cluster.

pub mod versions;

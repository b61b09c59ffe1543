//! The cluster's certificate authorities and keys, and the certificates that they sign.

pub mod expiry;
pub mod keys;
pub mod kubeconfig;
pub mod leaf;
pub mod rotation;

//! What each command does, apart from its arguments (`cli`) and its output (`ui`). Commands that converge hosts make
//! their plans with `pipeline`.

pub mod adopt;
pub mod backup;
pub mod bundle;
pub mod certs;
pub mod check;
pub mod credentials;
pub mod diagnose;
pub mod exec;
pub mod fetch;
pub mod history;
pub mod kubeconfig;
pub mod lock_wait;
pub mod machines;
mod proofs;
pub mod render;
pub mod restore;
pub mod security;
pub mod status;
#[cfg(test)]
mod tests;
pub mod upgrade;
pub mod watch;

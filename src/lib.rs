//! An agentless Kubernetes installer.

mod artifact;
mod error;
mod event;
mod inventory;
mod names;
mod ssh;

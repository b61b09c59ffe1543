//! Tests against real OpenSSH and sudo.

mod requests;
mod rig;

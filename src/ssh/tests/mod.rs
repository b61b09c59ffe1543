//! Tests against real OpenSSH and sudo.

mod host_keys;
mod logins;
mod refusals;
mod requests;
mod rig;
mod routes;
mod sudo;
mod sudo_logs;

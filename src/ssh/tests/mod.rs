//! Tests against real OpenSSH and sudo.

mod fixture;
mod host_keys;
mod logins;
mod refusals;
mod requests;
mod routes;
mod second_shell;
mod sudo;
mod sudo_logs;

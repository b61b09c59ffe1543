//! What scenarios are written with. Anything that goes wrong is a panic, which fails the scenario.

pub mod arrivals;
pub mod background;
pub mod command;
#[expect(dead_code, reason = "a program of its own, listed for its labels and for the linters")]
pub mod criproxy_stand_in;
pub mod inventory;
pub mod issuer_stand_in;
pub mod kubectl;
pub mod lab;
pub mod plan;
pub mod poller;
pub mod registry;
pub mod release;
pub mod runner;
pub mod site;
pub mod snapshot;
pub mod wait;
pub mod watch;

//! What scenarios are written with. Anything that goes wrong is a panic, which fails the scenario.

pub mod command;
pub mod inventory;
pub mod kubectl;
pub mod lab;
pub mod plan;
pub mod poller;
pub mod runner;
pub mod site;
pub mod snapshot;
pub mod wait;

//! Whole runs, through `prepare` and `execute`, against the simulated fleet.

mod addons;
mod changes;
mod formats;
mod installs;
mod kills;
mod membership;
mod networks;
mod plans;
mod playbooks;
mod preflight;
mod refusals;
mod rig;
mod rollouts;
mod upgrades;

//! Whole runs, through `prepare` and `execute`, against the simulated fleet.

mod addons;
mod backups;
mod bundles;
mod certificates;
mod changes;
mod formats;
mod installs;
mod interrupts;
mod kills;
mod kubeconfigs;
mod membership;
mod networks;
mod plans;
mod playbooks;
mod preflight;
mod reboots;
mod recorded;
mod refusals;
mod registries;
mod resets;
mod restores;
mod rig;
mod rollouts;
mod scale;
mod sharing;
mod upgrades;

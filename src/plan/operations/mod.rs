//! The steps of everything that is not plain convergence: reboot, reset, restore, removal, and the backups that masters keep.

pub mod backups;
pub mod reboot;
pub mod removal;
pub mod reset;
pub mod restore;

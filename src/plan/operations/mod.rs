//! Plans the operations other than plain convergence: maintenance, reboot, reset, restore, removal, defragmenting, and the backups
//! that masters keep. An operation that stops halfway can be run again.

pub mod adoption;
pub mod backups;
pub mod credentials;
pub mod defrag;
pub mod machines;
pub mod maintenance;
pub mod reboot;
pub mod removal;
pub mod reset;
pub mod restore;
pub mod rotation;

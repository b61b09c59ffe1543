//! The built program, through the commands that need no host. Nothing here connects anywhere.

mod airgap;
mod backups;
mod errors;
mod fetch;
mod folder;
mod reference;
mod render;
mod validate;

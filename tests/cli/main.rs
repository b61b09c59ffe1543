//! The built program, through the commands that need no host. Nothing here connects anywhere.

mod airgap;
mod errors;
mod fetch;
mod fields;
mod folder;
mod promises;
mod reference;
mod render;
mod validate;

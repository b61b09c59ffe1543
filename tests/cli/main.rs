//! The built program, through the commands that need no host. Nothing here connects anywhere.

mod airgap;
mod backups;
mod component_files;
mod downloads;
mod errors;
mod fetch;
mod fields;
mod folder;
mod includes;
mod limits;
mod machines;
mod promises;
mod reference;
mod render;
mod secrets;
mod sources;
mod validate;

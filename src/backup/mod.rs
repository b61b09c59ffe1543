//! A backup as a file: its format, its encryption, and how it is written safely.

pub mod archive;
pub mod cipher;
pub mod output;

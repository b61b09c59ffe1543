//! A backup as a file: its format, its encryption, and how it is written safely.

pub mod archive;
pub mod cipher;
#[cfg(test)]
mod fuzz_tests;
pub mod output;
#[cfg(test)]
mod tests;

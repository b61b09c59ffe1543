//! `kpush completions`, `kpush schema` and the manual pages. None of them needs an inventory.

use std::fs;
use std::path::Path;

use clap::CommandFactory as _;
use clap_complete::Shell;
use serde_json::json;

use super::{Cli, Outcome, unwritable};
use crate::error::Result;
use crate::inventory;
use crate::ui::Ui;

pub fn completions(shell: Shell, ui: &Ui) -> Result<Outcome> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "kpush", &mut script);
    let script = String::from_utf8_lossy(&script).into_owned();
    ui.result(&json!({ "script": script }), || script.clone())?;
    Ok(Outcome::Done)
}

pub fn schema(ui: &Ui) -> Result<Outcome> {
    let schema = inventory::schema();
    ui.result(&json!({ "schema": schema }), || format!("{schema:#}\n"))?;
    Ok(Outcome::Done)
}

pub fn manual(folder: &Path) -> Result<Outcome> {
    fs::create_dir_all(folder)
        .and_then(|()| clap_mangen::generate_to(Cli::command(), folder))
        .map_err(|error| unwritable(folder, &error))?;
    Ok(Outcome::Done)
}

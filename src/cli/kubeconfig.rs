//! `kpush kubeconfig`

use clap::Args;
use serde_json::json;
use time::OffsetDateTime;

use super::{Outcome, connect};
use crate::converge::{Project, credentials};
use crate::error::Result;
use crate::ui::Ui;

#[derive(Args)]
pub struct Kubeconfig {
    /// The API's URL; by default api_endpoint, or else a healthy master's SSH address
    #[arg(long, value_name = "URL", value_parser = https)]
    server: Option<String>,
}

fn https(text: &str) -> Result<String, String> {
    match text.strip_prefix("https://") {
        Some(rest) if !rest.is_empty() => Ok(text.to_owned()),
        _ => Err("write it as https://HOST:PORT".to_owned()),
    }
}

impl Kubeconfig {
    pub async fn run(self, project: &Project, ui: &Ui) -> Result<Outcome> {
        let fleet = connect(project, ui).await;
        let text = credentials::kubeconfig(project, &fleet, self.server, OffsetDateTime::now_utc(), &ui.events).await?;
        ui.result(&json!({ "kubeconfig": text }), || text.clone())?;
        Ok(Outcome::Done)
    }
}

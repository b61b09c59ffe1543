//! `kpush diagnose`: writes a compressed archive of diagnostics that only its owner may read.

use std::path::PathBuf;

use clap::Args;
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use serde_json::json;
use time::OffsetDateTime;

use super::flags::Limit;
use super::{Outcome, archive, connect, unwritable};
use crate::commands::diagnose::{Collected, diagnose};
use crate::error::Result;
use crate::project::Project;
use crate::ui::{self, Ui};

#[derive(Args)]
pub struct Diagnose {
    /// The archive to write
    #[arg(long, default_value = "kpush-diagnose.tar.gz", value_name = "FILE")]
    out: PathBuf,
    #[command(flatten)]
    limit: Limit,
}

impl Diagnose {
    pub async fn run(self, project: &Project, ui: &Ui) -> Result<Outcome> {
        archive::check_replaceable(&self.out, "an archive of `kpush diagnose`", "kpush-diagnose", GzDecoder::new)?;
        let failed = |error| unwritable(&self.out, &error);
        let mut gzip = GzEncoder::new(crate::atomic::create(&self.out, 0o600).map_err(failed)?, Compression::fast());
        let (fleet, now) = (connect(project, ui).await, OffsetDateTime::now_utc());
        let Collected { hosts, incomplete } =
            diagnose(project, &fleet, &self.limit.scope(), &mut gzip, now, &ui.events).await?;
        gzip.finish().and_then(|file| file.commit()).map_err(failed)?;

        incomplete.iter().for_each(|(host, why)| ui.events.warn(format!("{host}: {why}")));
        let out = self.out.display().to_string();
        ui.result(&json!({ "out": out, "hosts": hosts, "incomplete": incomplete }), || {
            let (whole, all) = (hosts.len() - incomplete.len(), ui::count(hosts.len(), "host"));
            format!("Wrote {out}, from {whole} of {all}. Read it before you pass it on.\n")
        })?;
        Ok(if incomplete.is_empty() { Outcome::Done } else { Outcome::Degraded })
    }
}

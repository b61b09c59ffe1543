//! Prepares upgrades and rollbacks. Both are ordinary runs, from an inventory that has been edited in memory.

use crate::components::versions;
use crate::decide::{Downgrade, Overrides};
use crate::error::{Error, Result};
use crate::event::Events;
use crate::host::HostReader;
use crate::pipeline::{Commands, Options, ProbeResults};
use crate::plan::{Intent, Scope, WithoutFlag};
use crate::project::Project;

/// The options for changing `artifact`'s version: run only its playbooks, and leave out changes that need a flag of
/// `up`.
pub fn options(project: &Project, artifact: &str) -> Result<Options> {
    let only = project.playbooks_with(artifact);
    if !only.is_empty() {
        Ok(Options {
            scope: Scope { only, ..Scope::default() },
            without_flag: WithoutFlag::LeftOut,
            ..Options::default()
        })
    } else if project.library.artifacts().any(|known| known == artifact) {
        Err(Error::input(format!("no host in this inventory runs {artifact}")))
    } else {
        Err(Error::unknown("component", artifact, project.library.artifacts()))
    }
}

/// The edited project and the options for a rollback. A repeated rollback picks the same build, so that it finishes a
/// stopped one and does not go further back.
pub async fn rollback(
    project: &Project,
    fleet: &impl HostReader,
    artifact: &str,
    events: &Events,
) -> Result<(Project, Options)> {
    let moving = options(project, artifact)?;
    let probed = ProbeResults::take(project, fleet, &Scope::none(), Commands::Skip, events).await?;
    let component = probed.existing()?.1.components.get(artifact);
    let build = component.and_then(|component| {
        // Stay on the current build after a failed canary, which never became current, or after an earlier rollback.
        if component.attempt.is_some() || component.rolled_back {
            Some(&component.current)
        } else {
            component.previous.as_ref()
        }
    });
    let build = build
        .ok_or_else(|| Error::failed(format!("the cluster has had no earlier version of {artifact} from kpush")))?;
    let version = build.version.as_ref().ok_or_else(|| {
        Error::failed(format!("the earlier {artifact} had no version to write into the inventory"))
            .help("put its source back in the inventory, then run `kpush up`")
    })?;
    let listed = versions::artifact(&project.inventory, None, artifact);
    let edited = if listed.version.as_ref() == Some(version) && listed.source == build.source {
        project.unedited()?
    } else {
        project.with_version(artifact, version, Some(&build.source))?
    };
    let options = Options {
        intent: Intent::Rollback,
        rollback: Some((artifact.to_owned(), build.clone())),
        overrides: Overrides { downgrade: Downgrade::Rollback, ..Overrides::default() },
        ..moving
    };
    Ok((edited, options))
}

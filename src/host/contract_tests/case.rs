//! What a case is made of: steps, each with the way in which it must end.

use crate::error::Kind;
use crate::plan::HostAction;

pub struct Case {
    pub name: &'static str,
    pub steps: Vec<(Step, Outcome)>,
}

/// One request to the host. A run is named by the id of its lease.
#[derive(Debug)]
pub enum Step {
    Change(Vec<HostAction>),
    /// Uploads an artifact with this content.
    Stage(String),
    /// Sends `HostAction::Reboot`, and waits until the host is back.
    Reboot,
    Take {
        run: &'static str,
        seen: Option<&'static str>,
    },
    Renew(&'static str),
    Release(&'static str),
    Break,
}

/// How a step ended. An error has its kind, and the index of the action that failed, or 0 if the step has no actions.
pub type Outcome = Result<(), (usize, Kind)>;

/// A case on a bare host, whose lease the run `first` takes.
pub fn case(name: &'static str) -> Case {
    Case { name, steps: Vec::new() }.then(Step::Take { run: "first", seen: None })
}

impl Case {
    fn with(mut self, step: Step, outcome: Outcome) -> Self {
        self.steps.push((step, outcome));
        self
    }

    pub fn then(self, step: Step) -> Self {
        self.with(step, Ok(()))
    }

    pub fn stage(self, content: impl Into<String>) -> Self {
        self.then(Step::Stage(content.into()))
    }

    /// Adds a batch of actions that must succeed.
    pub fn does(self, actions: impl Into<Vec<HostAction>>) -> Self {
        self.then(Step::Change(actions.into()))
    }

    /// Adds the batch twice, as a run does that follows a killed one.
    pub fn twice<const N: usize>(self, actions: [HostAction; N]) -> Self {
        self.does(actions.clone()).does(actions)
    }

    pub fn fails(self, action: HostAction) -> Self {
        self.fails_at(0, [action])
    }

    pub fn fails_at(self, index: usize, actions: impl Into<Vec<HostAction>>) -> Self {
        self.with(Step::Change(actions.into()), Err((index, Kind::Failed)))
    }

    /// Adds a step that the lease must refuse.
    pub fn locked(self, step: Step) -> Self {
        self.with(step, Err((0, Kind::Locked)))
    }
}

impl Step {
    pub fn actions(&self) -> &[HostAction] {
        match self {
            Self::Change(actions) => actions,
            Self::Reboot => &[HostAction::Reboot],
            _ => &[],
        }
    }
}

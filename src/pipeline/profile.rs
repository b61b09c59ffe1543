//! Keeps a stale checkout from taking the hardened profile off a cluster, or from adding a host that lacks it.

use super::Options;
use crate::components::profile;
use crate::error::{Code, Error};
use crate::inventory::{Inventory, Profile, Role};
use crate::plan::{Action, Loss, Plan, Restarts};
use crate::state::Member;

/// Makes a plan that changes the profile's daemons need `--revert`, if the masters are hardened and the inventory is not.
pub fn guard(inventory: &Inventory, members: &[Member<'_>], options: &Options, plan: &mut Plan) {
    let masters = members.iter().filter(|member| member.host.role == Role::Master).filter_map(|member| member.state);
    let mut owned = masters.flat_map(|state| state.stamps.values()).flat_map(|stamp| &stamp.owns.files);
    if inventory.cluster.profile == Profile::Hardened || !owned.any(|path| profile::is_its_own(path)) {
        return;
    }
    let mut steps = plan.turns.iter_mut().flat_map(|turn| &mut turn.parts).flat_map(|part| &mut part.steps);
    let Some(step) = steps.find(|step| {
        profile::DAEMONS.contains(&step.playbook.as_str())
            && matches!(step.action, Action::Host(_))
            && !step.action.is_bookkeeping()
    }) else {
        return;
    };
    if options.restarts == Restarts::Deferred || options.backup.is_some() {
        let error =
            Error::failed("the cluster has the hardened profile, and the inventory does not").code(Code::NeedsFlag);
        plan.blockers.push(error.help(
            "check that your checkout is current, and set `cluster.profile`; `kpush up --revert` takes the profile off",
        ));
    } else {
        step.losses.push(Loss::revert("the hardened profile, with its Pod Security and its audit log".to_owned()));
    }
}

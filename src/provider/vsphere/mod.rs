//! The provider `vsphere`. Making and deleting a machine each look at vCenter, take the one step that comes next, and
//! look again. So they go on from wherever a killed run stopped, and keep pace with a run that does the same.

mod govc;
mod staging;
mod vm;

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde_json::json;

pub use self::govc::Govc;
use self::govc::literal;
use self::vm::Vm;
use super::{Listed, Marked, user_data};
use crate::error::{Error, Result};
use crate::inventory::MachineGroup;

/// How often the same step is tried. It may fail only because another run is taking it, which the next look shows.
const TRIES: usize = 3;

const PAUSE: Duration = Duration::from_secs(1);

pub async fn list(govc: &Govc<'_>, prefix: &str) -> Result<Vec<Listed>> {
    let machines = Vm::all(&govc.search(prefix, vm::LISTED).await?)?;
    if machines.is_empty() {
        // With no machine to show for them, the settings may be those of another vCenter.
        govc.home().await?;
    }
    // The loser of a race leaves a second clone, which the next `create` or `delete` clears away.
    let is_spare = |vm: &Vm| {
        let is_finished = |other: &Vm| other.bound_for.is_none() && (&other.name, &other.mark) == (&vm.name, &vm.mark);
        vm.bound_for.is_some() && machines.iter().any(is_finished)
    };
    Ok(machines.iter().filter(|vm| !is_spare(vm)).map(Vm::listed).collect())
}

pub async fn create(govc: &Govc<'_>, machine: Marked<'_>, keys: &[String]) -> Result<()> {
    let user_data = user_data(govc.0.group, machine.name, keys);
    pursue(govc, machine, |vm, staging| match (vm, staging) {
        (None, _) => Some(Step::Clone),
        (Some(vm), _) if vm.bound_for.is_some() => Some(Step::Configure(vm, &user_data)),
        (Some(_), Some(folder)) => Some(Step::Destroy(folder)),
        (Some(vm), None) if vm.is_on() => None,
        (Some(vm), None) if vm.setting("guestinfo.userdata").is_none() => Some(Step::Configure(vm, &user_data)),
        (Some(vm), None) => Some(Step::Power(vm, "-on")),
    })
    .await
}

pub async fn delete(govc: &Govc<'_>, machine: Marked<'_>) -> Result<()> {
    pursue(govc, machine, |vm, staging| match vm {
        Some(vm) if vm.is_on() => Some(Step::Power(vm, "-off")),
        // vSphere deletes every disk that is attached.
        Some(vm) if !vm.others_disks().is_empty() => Some(Step::Detach(vm)),
        Some(vm) => Some(Step::Destroy(vm.reference)),
        None => staging.map(Step::Destroy),
    })
    .await
}

/// The user data, with the script by which the guest publishes its host keys at each boot.
pub fn user_data(group: &MachineGroup, name: &str, keys: &[String]) -> String {
    let script = include_str!("publish-host-keys.sh").replace("@VARIABLE@", &vm::host_keys_variable(name));
    let file =
        json!({ "path": "/var/lib/cloud/scripts/per-boot/kpush-host-keys", "permissions": "0755", "content": script });
    user_data::render(group, name, keys, json!({ "write_files": [file] }))
}

enum Step<'a> {
    Wait,
    Clone,
    /// Gives it its size, its mark and this user data, and moves it out of its staging folders.
    Configure(Vm, &'a str),
    Power(Vm, &'static str),
    Detach(Vm),
    Destroy(String),
}

/// Takes the steps that `next` chooses for the machine and its staging folder, until it has none. Before it is asked,
/// a clone that is under way has ended, and one that lost a race has been deleted.
async fn pursue<'a>(
    govc: &Govc<'_>,
    machine: Marked<'_>,
    next: impl Fn(Option<Vm>, Option<String>) -> Option<Step<'a>>,
) -> Result<()> {
    let (mut last, mut tries, mut failure) = (None, 0, None);
    loop {
        let (mut ours, staging) = look(govc, machine).await?;
        let step = match &ours[..] {
            all if all.iter().any(Vm::is_being_cloned) => Some(Step::Wait),
            [_, .., spare] => Some(Step::Destroy(spare.reference.clone())),
            _ => next(ours.pop(), staging),
        };
        let Some(step) = step else { return Ok(()) };
        let destroyed = if let Step::Destroy(reference) = &step { Some(reference.clone()) } else { None };
        let kind = Some((std::mem::discriminant(&step), destroyed));
        tries = if kind == last && !matches!(step, Step::Wait) { tries + 1 } else { 0 };
        if tries == TRIES {
            return Err(failure.unwrap_or_else(|| Error::failed("govc succeeds, and vCenter shows no change")));
        }
        (last, failure) = (kind, take(govc, machine, step).await.err());
        if failure.is_some() {
            tokio::time::sleep(PAUSE).await;
        }
    }
}

/// The machines with this name and mark, a finished one first, and the reference of their outermost [staging] folder,
/// unless something else has been put in there. Fails if the name is a stranger's.
async fn look(govc: &Govc<'_>, machine: Marked<'_>) -> Result<(Vec<Vm>, Option<String>)> {
    let objects = govc.search(machine.name, &[vm::LISTED, vm::DETAILS].concat()).await?;
    let namesakes = Vm::all(&objects)?.into_iter().filter(|vm| vm.name == machine.name);
    let (mut ours, strangers): (Vec<_>, Vec<_>) = namesakes.partition(|vm| machine.claim(vm.mark.as_deref()).is_ok());
    if let (None, Some(stranger)) = (ours.first(), strangers.first()) {
        machine.claim(stranger.mark.as_deref())?;
    }
    ours.sort_by_key(|vm| vm.bound_for.is_some());
    if let [one, Vm { bound_for: None, path, .. }, ..] = &ours[..] {
        return Err(Error::failed(format!("both {} and {path} have its name and its mark", one.path))
            .help("rename the one that is a copy"));
    }

    let outermost = staging::outermost(machine.name);
    let is_staging = |reference: &&String| {
        reference.starts_with("Folder:") && objects.0[*reference].get("name").is_some_and(|name| *name == outermost)
    };
    let mut staging = objects.0.keys().find(is_staging).cloned();
    if let Some(folder) = &staging {
        // A folder is deleted with all that is in it. If the folder itself has gone, another run has done that.
        let is_ours = |reference: &String| ours.iter().any(|vm| vm.reference == *reference);
        let is_clear = govc.machines_in(&objects.path(folder)).await.is_ok_and(|inside| inside.iter().all(is_ours));
        staging.take_if(|_| !is_clear);
    }
    Ok((ours, staging))
}

async fn take(govc: &Govc<'_>, machine: Marked<'_>, step: Step<'_>) -> Result<()> {
    match step {
        Step::Wait => {
            tokio::time::sleep(5 * PAUSE).await;
            Ok(())
        }
        Step::Clone => clone(govc, machine).await,
        Step::Configure(vm, user_data) => configure(govc, machine, &vm, user_data).await,
        Step::Power(vm, state) => govc.tell(&["vm.power", state, &selecting(&vm)]).await,
        Step::Detach(vm) => {
            let (flag, disks) = (selecting(&vm), vm.others_disks());
            let names = disks.iter().map(|disk| disk.name.as_str());
            govc.tell(&Vec::from_iter(["device.remove", "-keep", &flag].into_iter().chain(names))).await
        }
        Step::Destroy(reference) => govc.tell(&["object.destroy", &reference]).await,
    }
}

async fn clone(govc: &Govc<'_>, machine: Marked<'_>) -> Result<()> {
    let template = format!("-vm={}", literal(govc.0.group.machines.image.as_deref().unwrap_or_default()));
    // This comes first so that a misspelt `image` leaves no folders behind.
    govc.tell(&["device.ls", &template]).await.map_err(|error| error.help("check `image` under `machines`"))?;
    let (mut folder, mut refusal) = (literal(&govc.home().await?), None);
    for name in staging::folders(machine.name, machine.mark) {
        folder = format!("{folder}/{name}");
        // The folder may be there already, so a failure matters only if the clone fails too.
        refusal = refusal.or(govc.tell(&["folder.create", &folder]).await.err());
    }
    let cloned = govc.tell(&["vm.clone", &template, "-on=false", &format!("-folder={folder}"), machine.name]).await;
    cloned.map_err(|error| error.evidence(refusal.map(|refusal| refusal.evidence.join("\n")).unwrap_or_default()))
}

async fn configure(govc: &Govc<'_>, machine: Marked<'_>, vm: &Vm, user_data: &str) -> Result<()> {
    let (settings, selected, disks) = (&govc.0.group.machines, selecting(vm), vm.disks());
    if let Some((disk, gib)) = disks.first().zip(settings.disk).filter(|(disk, gib)| disk.kib < gib << 20) {
        govc.tell(&["vm.disk.change", &selected, &format!("-disk.key={}", disk.key), &format!("-size={gib}G")]).await?;
    }
    let others = Vec::from_iter(vm.others_disks().iter().map(|disk| disk.key));
    let own = disks.iter().filter(|disk| !others.contains(&disk.key)).map(|disk| disk.key.to_string());
    let metadata = json!({ "instance-id": vm.listed().id, "local-hostname": machine.name });
    let flags = [
        selected,
        format!("-annotation={}", machine.mark),
        format!("-c={}", settings.cpus),
        format!("-m={}", settings.memory),
        format!("-e={}={}", vm::OWN_DISKS, Vec::from_iter(own).join(",")),
        // vSphere's CSI driver finds its volumes in the guest by their ids.
        "-e=disk.EnableUUID=TRUE".to_owned(),
        format!("-e=guestinfo.metadata={}", BASE64_STANDARD.encode(metadata.to_string())),
        "-e=guestinfo.metadata.encoding=base64".to_owned(),
        "-e=guestinfo.userdata.encoding=base64".to_owned(),
    ];
    govc.change(&flags.each_ref().map(String::as_str), &BASE64_STANDARD.encode(user_data)).await?;
    match &vm.bound_for {
        Some(home) => govc.tell(&["object.mv", &vm.reference, &literal(home)]).await,
        None => Ok(()),
    }
}

/// The flag that selects a machine by its exact path.
fn selecting(vm: &Vm) -> String {
    format!("-vm.ipath={}", vm.path)
}

//! Cases for systemd's units: their life, their failures, their files, and their return to how kpush found them.

use super::actions::*;
use crate::host::contract_tests::case::{Case, case};
use crate::host::contract_tests::stand_ins::{DAEMON, SETTINGS, service, service_with, service_without};
use crate::host::simulated::CRASHES;
use crate::plan::HostAction::{self, DaemonReload, LoadUnits};
use crate::plan::Verb::{Enable, Reload, Restart, Start, Stop};

/// A case whose host has the daemon, and `one.service` with this text.
fn with_unit(name: &'static str, text: &str) -> Case {
    case(name).does([write_daemon(), define(ONE, text), LoadUnits(set(&[ONE]))])
}

/// A case in which both units belong to the distribution.
fn with_packaged(name: &'static str) -> Case {
    let packaged = |name: &str| write(&format!("/lib/systemd/system/{name}"), &service());
    case(name).does([write_daemon(), packaged(ONE), packaged(TWO)])
}

fn enable_and_start(name: &str) -> [HostAction; 2] {
    [unit(Enable, name), unit(Start, name)]
}

/// Rewrites a unit's file so that the daemon crashes, which shows whether systemd has read it.
fn spoil(name: &str) -> [HostAction; 2] {
    [write(B, CRASHES), define(name, &service().replace(SETTINGS, B))]
}

pub fn all() -> Vec<Case> {
    [lives(), failures(), unit_files(), handovers()].into_iter().flatten().collect()
}

fn lives() -> Vec<Case> {
    let oneshot = |more: &str| format!("[Service]\nType=oneshot\n{more}ExecStart={DAEMON} {SETTINGS} check\n");
    vec![
        with_unit("a unit is enabled, started, reloaded, restarted and stopped", &service())
            .twice([unit(Enable, ONE)])
            .twice([unit(Start, ONE)])
            .twice([unit(Reload, ONE)])
            .does([unit(Restart, ONE)])
            .twice([unit(Stop, ONE)])
            .fails(unit(Reload, ONE)),
        case("a unit that does not exist can only be stopped or given back")
            .fails(unit(Enable, ONE))
            .fails(unit(Start, ONE))
            .fails(unit(Reload, ONE))
            .fails(run("systemctl stop one.service"))
            .does([unit(Stop, ONE), give_back(Restart, ONE)]),
        with_unit("a unit with no command for it cannot reload", &service_without(&["ExecReload"]))
            .does([unit(Start, ONE)])
            .fails(unit(Reload, ONE)),
        with_unit("a unit that nothing wants does not count as disabled", &service_without(&["[Install]", "Wanted"]))
            .does(enable_and_start(ONE))
            .does([unit(Stop, ONE)]),
        with_unit("a oneshot is active only if it remains", &oneshot("RemainAfterExit=yes\n"))
            .does([define(TWO, &oneshot("")), unit(Start, ONE), unit(Start, TWO)])
            .fails_at(1, [write(SETTINGS, CRASHES), unit(Restart, ONE)]),
        with_packaged("a masked unit does not start, and stays masked")
            .does([run("systemctl mask one.service")])
            .fails(unit(Enable, ONE))
            .fails(unit(Start, ONE))
            .does([unit(Stop, ONE), give_back(Restart, ONE)]),
    ]
}

fn failures() -> Vec<Case> {
    vec![
        with_unit("the start of a unit that crashes succeeds", &service())
            .does([write(SETTINGS, CRASHES), unit(Start, ONE)])
            .fails(unit(Reload, ONE))
            .does([write(SETTINGS, "mended"), unit(Restart, ONE)])
            .fails_at(1, [write(SETTINGS, CRASHES), unit(Reload, ONE)])
            .does([unit(Restart, ONE)])
            .does([unit(Stop, ONE)]),
        with_unit("a unit that crashes and is not restarted has failed", &service_without(&["Restart"]))
            .does([write(SETTINGS, CRASHES), unit(Start, ONE)])
            .does([unit(Stop, ONE)]),
        with_unit("the start of a unit that crashes before it notifies fails", &service_with("Type=notify"))
            .fails_at(1, [write(SETTINGS, CRASHES), unit(Start, ONE)]),
        with_unit("a unit crashes if its program is missing or cannot be run", &service())
            .does([define(TWO, &service().replace(DAEMON, A)), unit(Start, TWO)])
            .does([chmod(DAEMON, 0o644, "root:root"), unit(Start, ONE)]),
    ]
}

fn unit_files() -> Vec<Case> {
    vec![
        with_unit("a running unit's new file counts only after a reload of systemd", &service())
            .does([unit(Start, ONE)])
            .does([&spoil(ONE)[..], &[unit(Restart, ONE)]].concat())
            .does([DaemonReload, DaemonReload])
            .does([unit(Restart, ONE)]),
        with_unit("loading units reloads systemd only if one of those has changed", &service())
            .does([unit(Start, ONE)])
            .does([&spoil(ONE)[..], &[define(TWO, &service()), LoadUnits(set(&[TWO])), unit(Restart, ONE)]].concat())
            .does([LoadUnits(set(&[ONE])), unit(Restart, ONE)]),
        with_unit("systemd forgets the file of a unit that is neither enabled nor running", &service())
            .does([unit(Start, ONE), run("systemctl stop one.service")])
            .does([&spoil(ONE)[..], &[unit(Start, ONE)]].concat()),
        with_unit("stopping one unit reloads systemd for all", &service())
            .does([define(TWO, &service()), unit(Start, ONE)])
            .does([&spoil(ONE)[..], &[unit(Stop, TWO), unit(Restart, ONE)]].concat()),
        with_unit("a unit runs on without its file, and can still be stopped", &service())
            .does(enable_and_start(ONE))
            .does([remove(&unit_path(ONE)), DaemonReload])
            .fails(unit(Enable, ONE))
            .does([give_back(Restart, ONE)])
            .twice([unit(Stop, ONE)])
            .does([define(ONE, &service()), DaemonReload]),
        with_unit("a unit can be stopped before systemd knows that its file has gone", &service())
            .does(enable_and_start(ONE))
            .does([remove(&unit_path(ONE)), unit(Stop, ONE)])
            .does([define(ONE, &service()), DaemonReload]),
    ]
}

fn handovers() -> Vec<Case> {
    let take_both = || [[note(&[ONE, TWO])].as_slice(), &enable_and_start(ONE), &enable_and_start(TWO)].concat();
    vec![
        with_packaged("a unit that was off goes off, and one that ran is restarted only if asked")
            .does(enable_and_start(TWO))
            .does(take_both())
            .twice([give_back(Start, ONE), give_back(Start, TWO)])
            .does([give_back(Restart, TWO)]),
        with_packaged("a unit that was only enabled, or only running, is so again")
            .does([unit(Enable, ONE), unit(Start, TWO)])
            .does(take_both())
            .does([give_back(Restart, ONE), give_back(Restart, TWO)]),
        case("a unit that came after its note is stopped, and one with no note is left on")
            .does([write_daemon(), note(&[ONE]), define(ONE, &service()), define(TWO, &service())])
            .does(enable_and_start(ONE))
            .does([give_back(Restart, ONE), give_back(Start, TWO)]),
        with_unit("a unit that had failed is not started again", &service_without(&["Restart"]))
            .does([write(SETTINGS, CRASHES), unit(Start, ONE)])
            .does([note(&[ONE]), write(SETTINGS, "mended"), unit(Start, ONE)])
            .does([give_back(Restart, ONE)]),
        with_unit("giving a unit back does not wait to see it crash", &service_with("Type=notify"))
            .does([write(SETTINGS, CRASHES), give_back(Start, ONE)]),
    ]
}

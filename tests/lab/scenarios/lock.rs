//! One writer at a time, and a writer that has lost the lock writes no more.

use crate::harness::site::Site;
use crate::harness::wait;

/// Its command waits for the test, and leaves a mark each time that it runs.
const PLAYBOOK: &str = r#"
[[commands]]
check = "test -e /run/go"
run = "echo ran >>/run/marks; until test -e /run/go; do sleep 0.1; done"
"#;

pub fn write_slow_and_then(site: &Site) {
    site.inventory.write("playbooks/slow.toml", PLAYBOOK);
    site.inventory.write("playbooks/then.toml", "after = ['slow']\nfiles = [{ path = '/etc/then', content = 'x' }]");
}

/// Takes them off a cluster again.
pub fn drop_slow_and_then(site: &Site) {
    site.inventory.remove("playbooks/slow.toml");
    site.inventory.remove("playbooks/then.toml");
    site.kpush("up --yes --drop-playbook slow,then").exits(0);
    site.lab.hosts.iter().for_each(|host| drop(host.sh("rm -f /run/go /run/marks")));
}

pub fn await_marks(site: &Site) {
    for host in &site.lab.hosts {
        wait::until_equal("the command runs", "ran", || host.attempt("cat /run/marks").result());
    }
}

pub fn let_go(site: &Site) {
    site.lab.hosts.iter().for_each(|host| drop(host.sh("touch /run/go")));
}

pub fn a_second_run_is_told_who_holds_the_lock(site: &Site) {
    site.inventory.write("playbooks/slow.toml", PLAYBOOK);
    let first = site.kpush_in_background("up --only slow");
    await_marks(site);

    site.kpush("up --only slow --lock-timeout 0s").exits(1).says(&["the lock is held by", "(process ", " since 20"]);
    site.kpush("plan --only slow --exit-code").exits(3);
    await_marks(site);
    let_go(site);
    wait::until("the first run ends", || first.output().contains("Done").then_some(()).ok_or_else(|| first.errors()));
    site.assert_converged("--only slow");
}

pub fn a_run_whose_lock_was_broken_writes_no_more(site: &Site) {
    write_slow_and_then(site);
    let first = site.kpush_in_background("up --only slow,then");
    await_marks(site);

    assert!(site.kpush("unlock").text().starts_with("Broke the lock of"));
    let_go(site);
    wait::until("the first run stops", || {
        first.errors().contains("has lost the lock").then_some(()).ok_or_else(|| first.errors())
    });
    assert!(site.lab.hosts.iter().all(|host| !host.exists("/etc/then")));
    site.kpush("up --only slow,then").exits(0);
    assert!(site.lab.hosts.iter().all(|host| host.exists("/etc/then")));
}

/// The winner cannot end before the test lets it, so the two overlap however they are scheduled.
pub fn of_two_runs_started_together_one_proceeds(site: &Site) {
    write_slow_and_then(site);
    let mut runs = Vec::from([(); 2].map(|()| site.kpush_in_background("up --yes --lock-timeout 0s")));
    let loser = wait::until("one run has ended", || {
        runs.iter_mut().position(|run| run.has_ended()).ok_or("both are running".to_owned())
    });
    let told = runs.remove(loser).end().exits(1).says(&["the lock is held by ", "(process ", " since 20"]);
    assert!(!told.stderr.contains(" [") && told.stdout.is_empty(), "expected no step from {told}");
    let holder = site.lab.host("m1").sh("cut -d' ' -f4- /run/kpush/lease");
    told.says(&[&holder]);

    let_go(site);
    runs.remove(0).end().exits(0);
    site.assert_converged("");
    drop_slow_and_then(site);
}

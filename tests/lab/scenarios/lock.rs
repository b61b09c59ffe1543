//! One writer at a time, and a writer that has lost the lock writes no more.

use crate::harness::site::Site;
use crate::harness::wait;

/// Its command waits for the test, and leaves a mark each time that it runs.
const PLAYBOOK: &str = r#"
[[commands]]
check = "test -e /run/go"
run = "echo ran >>/run/marks; until test -e /run/go; do sleep 0.1; done"
"#;

fn await_marks(site: &Site) {
    for host in &site.lab.hosts {
        wait::until_equal("the command runs", "ran", || host.attempt("cat /run/marks").result());
    }
}

fn let_go(site: &Site) {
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
    site.inventory.write("playbooks/slow.toml", PLAYBOOK);
    site.inventory.write("playbooks/then.toml", "after = ['slow']\nfiles = [{ path = '/etc/then', content = 'x' }]");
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

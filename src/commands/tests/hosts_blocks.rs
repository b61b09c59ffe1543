//! The block of /etc/hosts in a cluster whose workers send only its digest.

use super::fixture::{Command, Fixture, up, up_within};
use crate::plan::{Action, HostAction};

/// How many hosts sent their block for a plan, and the lines that its diffs take from each host's and add to it.
async fn plan(fixture: &mut Fixture, command: &Command) -> (usize, Vec<String>) {
    fixture.world.blocks_sent.take();
    let mut changes = Vec::new();
    for turn in fixture.plan(command).await.turns {
        for step in turn.steps() {
            let Action::Host(HostAction::Block { diff: Some(diff), .. }) = &step.action else { continue };
            let lines = Vec::from_iter(diff.lines().skip(2).filter(|line| line.starts_with(['+', '-'])));
            changes.push(format!("{}: {}", turn.host.as_ref().unwrap(), lines.join(", ")));
        }
    }
    (fixture.world.blocks_sent.take(), changes)
}

#[tokio::test(start_paused = true)]
async fn a_block_is_sent_only_by_masters_and_by_one_host_for_each_way_that_it_has_drifted() {
    let mut fixture = Fixture::new(1, 16).installed().await;
    assert_eq!(plan(&mut fixture, &up()).await, (1, vec![]));
    assert_eq!(plan(&mut fixture, &up_within("w2", "host")).await, (1, vec![]));

    let mut edit = |host: &str, old: &str, new: &str| {
        let file = fixture.world.host(host).files.get_mut("/etc/hosts").unwrap();
        file.text = file.text.replace(old, new);
    };
    edit("w1", "localhost", "localhost theirs");
    ["w2", "w3"].into_iter().for_each(|host| edit(host, "100.11 m1", "100.99 m1"));
    // A stray marker changes the digest and not the block, so no text that is read can stand for another host's.
    ["w4", "w5"].into_iter().for_each(|host| edit(host, "# BEGIN", "# BEGIN kpush host\n# BEGIN"));
    let changes = ["w2", "w3"].map(|host| format!("{host}: -198.51.100.99 m1, +198.51.100.11 m1"));
    assert_eq!(plan(&mut fixture, &up()).await, (4, changes.to_vec()));
    fixture.converge().await;

    fixture.world.host("w6").files.get_mut("/etc/hosts").unwrap().text.clear();
    let (_, changes) = plan(&mut fixture, &up()).await;
    assert!(matches!(&changes[..], [only] if only.starts_with("w6: +") && only.matches('+').count() == 17));
}

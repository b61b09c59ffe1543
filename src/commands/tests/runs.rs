//! `kpush history`: what is logged, how masters' copies merge, and what outlasts a restore or a reset.

use std::time::Duration;

use super::fixture::{Command, Fixture, up, up_with, up_within};
use super::restores;
use crate::commands::history::{History, history};
use crate::error::Result;
use crate::event::Events;
use crate::host::simulated::{CRASHES, Simulated};
use crate::pipeline::membership::IfUnreachable;
use crate::pipeline::{Operation, lock, runs};
use crate::probe::READ_SH;
use crate::state::runs::Ending::{self, Failed, Succeeded, Unfinished};
use crate::state::runs::{Log, MOST_LINES, Run};
use crate::ui;

const FORMAT_1: &str = include_str!("format-1/history");

/// Runs a command with these events, and kills it after this many actions.
async fn run_as(fixture: &mut Fixture, events: &Events, command: &Command, actions: usize) -> Option<Result<()>> {
    let (project, prepared) = fixture.prepare(command).await.unwrap();
    // Runs are ordered by the real clock, in milliseconds.
    std::thread::sleep(Duration::from_millis(2));
    let fleet = Simulated::connect(&mut fixture.world, &project.inventory);
    fleet.kill_after(actions, prepared.execute(&project, &fleet, events)).await
}

async fn run(fixture: &mut Fixture, words: &str, command: &Command) {
    run_as(fixture, &said(words), command, usize::MAX).await.unwrap().unwrap();
}

fn said(words: &str) -> Events {
    Events::discard().of_command(words)
}

async fn read(fixture: &mut Fixture, last: usize) -> Result<History> {
    let project = fixture.project();
    history(&project.inventory, &Simulated::connect(&mut fixture.world, &project.inventory), last, &said("")).await
}

async fn assert_logged(fixture: &mut Fixture, expected: &[(&str, Ending)]) {
    let runs = read(fixture, 50).await.unwrap().runs;
    assert_eq!(Vec::from_iter(runs.iter().map(|run| (run.command.as_str(), run.result))), expected);
}

fn write_playbook(fixture: &Fixture, content: &str) {
    fixture.write("playbooks/own.toml", format!("files = [{{ path = '/etc/own', content = '{content}' }}]"));
}

#[tokio::test(start_paused = true)]
async fn each_run_is_logged_as_it_ended_and_a_killed_one_as_unfinished() {
    let mut fixture = Fixture::new(1, 1);
    fixture.append("[ssh]\nuser = 'ops'");
    assert!(run_as(&mut fixture, &said("killed"), &up(), 30).await.is_none());
    run(&mut fixture, "up", &up()).await;
    fixture.assert_converged().await;
    write_playbook(&fixture, "a");
    run(&mut fixture, "only on a worker", &up_within("w1", "own")).await;
    fixture.append(&format!("[components.kube-apiserver]\nflags = {{ {CRASHES} = true }}"));
    run_as(&mut fixture, &said("bad"), &up(), usize::MAX).await.unwrap().unwrap_err();
    let project = fixture.project();
    std::thread::sleep(Duration::from_millis(2));
    lock::unlock(&project, &Simulated::connect(&mut fixture.world, &project.inventory), &said("unlock")).await.unwrap();

    let early = [("killed", Unfinished), ("up", Succeeded), ("only on a worker", Succeeded)];
    assert_logged(&mut fixture, &[&early[..], &[("bad", Failed), ("unlock", Succeeded)]].concat()).await;
    let History { runs, earlier, .. } = read(&mut fixture, 2).await.unwrap();
    assert_eq!((earlier, &*runs[0].command, &*runs[0].login, &runs[0].operator), (3, "bad", "ops", &lock::operator()));
    assert!(fixture.world.host("w1").runs.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_command_of_several_plans_has_not_succeeded_until_it_says_so() {
    let (mut fixture, events) = (Fixture::new(1, 0), said("two plans"));
    let work = async {
        run_as(&mut fixture, &events, &up(), usize::MAX).await.unwrap()?;
        write_playbook(&fixture, "a");
        run_as(&mut fixture, &events, &up(), usize::MAX).await.unwrap()
    };
    let (outcome, closing) = runs::as_one(&events, work).await;
    outcome.unwrap();
    assert_logged(&mut fixture, &[("two plans", Unfinished)]).await;
    let inventory = &fixture.project().inventory.clone();
    closing.unwrap().close(inventory, &Simulated::connect(&mut fixture.world, inventory), &events).await;
    assert_logged(&mut fixture, &[("two plans", Succeeded)]).await;
}

#[tokio::test(start_paused = true)]
async fn a_master_that_was_away_or_is_new_gets_all_that_it_missed() {
    let mut fixture = Fixture::new(3, 1);
    run(&mut fixture, "up", &up()).await;
    fixture.world.host("m3").sshd_down = true;
    write_playbook(&fixture, "a");
    run(&mut fixture, "without m3", &up()).await;
    assert_eq!(read(&mut fixture, 50).await.unwrap().unreachable.len(), 1);
    fixture.world.host("m3").sshd_down = false;
    run(&mut fixture, "add", &Command::Add(vec!["m4=198.51.100.14".to_owned()])).await;
    run(&mut fixture, "remove", &Command::Remove(vec!["m1".to_owned()], IfUnreachable::Refuse)).await;

    let all = ["up", "without m3", "add", "remove"].map(|words| (words, Succeeded));
    for alone in ["m3", "m4"] {
        ["m2", "m3", "m4"].into_iter().for_each(|name| fixture.world.host(name).sshd_down = name != alone);
        assert_logged(&mut fixture, &all).await;
    }
    assert!(fixture.world.host("m1").runs.is_empty());
    fixture.world.host("m4").sshd_down = true;
    assert!(read(&mut fixture, 50).await.is_err());
}

#[tokio::test(start_paused = true)]
async fn the_log_outlasts_a_restore_even_onto_new_masters_and_goes_with_a_reset() {
    let mut fixture = Fixture::new(1, 1);
    run(&mut fixture, "up", &up()).await;
    let restore = restores::back_up(&mut fixture).await;
    run(&mut fixture, "in place", &restore).await;
    assert_logged(&mut fixture, &[("up", Succeeded), ("", Succeeded), ("in place", Succeeded)]).await;

    restores::replace_masters(&mut fixture, &[("m7", 17)]);
    run(&mut fixture, "elsewhere", &restore).await;
    assert_logged(&mut fixture, &[("up", Succeeded), ("", Unfinished), ("elsewhere", Succeeded)]).await;

    run(&mut fixture, "reset", &up_with(|options| options.operation = Operation::Reset)).await;
    assert!(fixture.world.host("m7").runs.is_empty());
}

#[tokio::test(start_paused = true)]
async fn format_1_is_shown_whatever_lies_between_its_lines_and_text_stays_text() {
    let mut fixture = Fixture::new(1, 0).installed().await;
    let first = Log::of(FORMAT_1.as_bytes()).runs().remove(0);
    let odd = Run { id: "x".into(), command: "a\nb \u{1b}[2J\u{202e} 'é'".into(), ..first }.line();
    let newer = "{\"began\":\"2027\",\"format\":2}\n";
    fixture.world.host("m1").runs =
        [b"\xff\0\n{\"began\":\"20\n", FORMAT_1.as_bytes(), odd.as_bytes(), newer.as_bytes()].concat();
    let history = read(&mut fixture, 50).await.unwrap();
    insta::assert_snapshot!(history.notes.join("\n") + "\n" + &ui::history::text(&history));
    assert!(Log::of(newer.as_bytes()).text() == newer, "it is passed on to other masters");
}

#[test]
#[cfg(target_os = "linux")]
fn a_host_keeps_the_newest_lines_as_the_merge_does_and_no_long_one() {
    let first = Log::of(FORMAT_1.as_bytes()).runs().remove(0);
    let long = Run { began: "2030".into(), command: "é\n\"$(x)".repeat(900), ..first.clone() }.line();
    assert!(long.len() <= 1025 && long.contains('…'));
    let old = (0..MOST_LINES).rev().map(|it| Run { began: format!("2028-{it:04}"), ..first.clone() }.line());
    let old = String::from_iter(old) + "{\"began\":\"torn";
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("history"), &old).unwrap();
    std::fs::write(folder.path().join("input"), format!("{long}{long}{FORMAT_1}")).unwrap();
    let script = format!("{READ_SH}STATE=. LEASE=./lease\n{}end_history <input", include_str!("../../host/lease.sh"));
    assert!(std::process::Command::new("sh").args(["-c", &script]).current_dir(&folder).status().unwrap().success());

    let kept = std::fs::read_to_string(folder.path().join("history")).unwrap();
    assert!(kept.lines().count() == MOST_LINES && kept.ends_with(&long) && !kept.contains("2028-0000"));
    assert!(kept == Log::of(format!("{old}\n{long}{FORMAT_1}").as_bytes()).text());
}

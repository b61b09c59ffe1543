//! Fuzzes the parsers of what hosts answer while a plan runs, and of the masters' index of backups.

use std::net::IpAddr;
use std::time::Duration;

use serde_json::json;

use super::bounded::Bounds;
use super::network_check::CheckStep;
use super::remote::shown_lease;
use super::request::succeeded;
use super::script::failure;
use crate::fuzz_tests::{Verdict, assert_in_proportion, fuzz};
use crate::names::{Digest, quote};
use crate::plan::operations::backups::{INDEX_PATH, Kept};
use crate::probe::{Facts, FileState, HostState};
use crate::ssh::Output;

/// The output of a script that printed `input` on both of its pipes.
fn output(status: i32, input: &[u8]) -> Output {
    Output { status, stdout: input.to_vec(), stderr: String::from_utf8_lossy(input).into_owned() }
}

#[test]
fn fuzz_replies_to_bounded_commands() {
    let samples =
        ["status 0\nomitted 0\n", "sh: warning: setlocale: LC_ALL: cannot change\nomitted   2999996\nstatus 124\n"];
    fuzz(
        8000,
        move |damage| damage.one_of(&samples),
        |input| {
            let bounds = Bounds { time: Duration::from_secs(60), bytes: 40 };
            let result = bounds.parse(output(0, input), Duration::from_secs(61));
            if let Ok(ran) = &result {
                assert_eq!(ran.output, String::from_utf8_lossy(&input[..input.len().min(bounds.bytes)]));
                assert!(ran.omitted >= input.len().saturating_sub(bounds.bytes) as u64);
                assert!(!matches!(ran.status, Some(124 | 137)));
            }
            Verdict::of(&result)
        },
    );
}

#[test]
fn fuzz_replies_of_failed_steps() {
    let sample = "\n@@step 0\n\n@@step 12\nJob for etcd.service failed.\nSee \"journalctl -xeu etcd.service\".\n";
    fuzz(
        8000,
        move |damage| damage.apply(sample),
        |input| {
            let result = succeeded(output(1, input));
            assert!(Verdict::of(&result) == Verdict::Refused && result.unwrap_err().evidence.len() <= 8);
            let stderr = String::from_utf8_lossy(input);
            let (place, said) = failure(&stderr);
            assert!(stderr.ends_with(said) && (place == 0 || !said.contains("\n@@step ")));
            Verdict::accepted_if(place > 0)
        },
    );
}

#[test]
fn fuzz_replies_about_the_lease() {
    let sample = "\n@@lease-of-kpush\n5f0c1e7a live ops@laptop (process 812) since 2026-12-01T02:00:00Z\n";
    fuzz(
        8000,
        move |damage| damage.apply(sample),
        |input| {
            let Some(lease) = shown_lease(input) else { return Verdict::Refused };
            let text = String::from_utf8_lossy(input);
            let line = text.lines().last().unwrap();
            assert!(line.starts_with(&format!("{} ", lease.id)) && line.ends_with(&format!(" {}", lease.holder)));
            assert_eq!(lease.live, line == format!("{} live {}", lease.id, lease.holder));
            Verdict::Accepted
        },
    );
}

#[test]
fn fuzz_replies_to_network_checks() {
    let running = json!({ "podIP": "10.244.1.7", "containerStatuses": [{ "state": { "running": {} } }] });
    let waiting =
        json!({ "containerStatuses": [{ "state": { "waiting": { "reason": "ErrImagePull", "message": "no" } } }] });
    let list = json!({ "kind": "List", "items": [
        { "kind": "Pod", "metadata": { "name": "check-0" }, "status": running },
        { "kind": "Pod", "metadata": { "name": "check-1" }, "status": waiting },
        { "kind": "Pod", "metadata": { "labels": { "k8s-app": "kpush-policy" } }, "spec": { "nodeName": "w1" }, "status": running },
        { "kind": "Service", "metadata": { "name": "check" }, "spec": { "clusterIP": "10.96.3.4" } },
    ] });
    let samples =
        [list.to_string(), "passed 0\npassed 17\nsilent check-1 error: unable to upgrade connection\n".to_owned()];
    fuzz(
        5000,
        move |damage| damage.one_of(&samples),
        |input| {
            let (look, probes) = (CheckStep::Look.parse(input), CheckStep::Probe(&[]).parse(input));
            assert!(look.passed.is_empty() && probes.pods.is_empty());
            assert_in_proportion(&(&look.pods, &look.policy_pods, &probes.passed, &probes.silent), input);
            assert!(probes.passed.len() <= String::from_utf8_lossy(input).matches("passed ").count());
            Verdict::accepted_if(!look.pods.is_empty() || !probes.passed.is_empty())
        },
    );
}

fn kept_in(index: &[u8]) -> Vec<Kept> {
    let mut state = HostState::bare(Facts::placeholder("m1", IpAddr::from([198, 51, 100, 11])));
    let file = FileState { mode: 0o600, owner: "root:root".to_owned(), content: Some(index.to_vec()) };
    state.files.insert(INDEX_PATH.to_owned(), file);
    Kept::all_on(&state)
}

#[test]
fn fuzz_the_index_of_backups() {
    let sample = format!(
        "before-etcd-3.5.32 2026-12-01T02:00:00Z quorum 81234 2026-12-01T01:59:58Z 1 20512 {}\n\
         before-restore-1_20261202T0200 2026-12-02T02:00:00Z alone - 2026-12-02T01:00:00Z 1796090400 544 {}\n",
        Digest::of("one"),
        Digest::of("two"),
    );
    fuzz(
        5000,
        move |damage| damage.apply(&sample),
        |input| {
            let all = kept_in(input);
            assert_in_proportion(&all, input);
            for kept @ Kept { name, taken, quorum, revision, written, epoch, blob } in &all {
                // The name becomes a folder that root removes, so it must not lead out of the backups' own.
                assert!(quote(name) == *name && !name.contains('/') && !name.starts_with(['.', '-']));
                let quorum = if *quorum { "quorum" } else { "alone" };
                let revision = revision.map_or("-".to_owned(), |revision| revision.to_string());
                let line =
                    format!("{name} {taken} {quorum} {revision} {written} {epoch} {} {}", blob.size, blob.digest);
                assert_eq!(kept_in(line.as_bytes()), std::slice::from_ref(kept));
            }
            // Damage to one line, even damage that is not UTF-8, hides no backup on another.
            assert_eq!(all, Vec::from_iter(input.split_inclusive(|byte| *byte == b'\n').flat_map(kept_in)));
            Verdict::accepted_if(all.len() >= 2)
        },
    );
}

//! Runs one of the operator's hooks. What it is told reaches it as environment variables, and never as a part of a
//! command. A hook that runs out of time is ended together with the programs that it started.

use std::fs::File;
use std::io::{self, Read as _, Seek as _, SeekFrom};
use std::path::Path;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::process::Command;
use tokio::sync::Semaphore;

use crate::error::{Error, Result};
use crate::names::command_line;
use crate::passwords::Passwords;
use crate::plan::{HookRun, HostAction, Shell};
use crate::ssh::output_tail;

/// How many local hooks run at once. A first install would otherwise start one for every host.
static AT_ONCE: Semaphore = Semaphore::const_new(8);

/// How much of the end of a hook's output is read for an error.
const TAIL_BYTES: u64 = 4096;

/// The action that runs a hook's shell text on its host.
pub fn on_host(text: &str, run: &HookRun) -> HostAction {
    let variables = run.variables.iter().map(|(name, value)| format!("{name}={value}"));
    let command = format!("export {}\n{text}", command_line(variables));
    // The host counts whole seconds, and would take none for no limit.
    let timeout = Some(run.hook.timeout.max(Duration::from_secs(1)));
    HostAction::Run(Shell { command, timeout, may_fail: false })
}

/// Runs a hook's program on this machine, in `folder`, with no shell and no input.
pub async fn locally(words: &[String], run: &HookRun, folder: &Path) -> Result<()> {
    let _place = AT_ONCE.acquire().await;
    let failed = |error| {
        Error::failed(format!("cannot run it: {error}"))
            .help("a program in the inventory's folder needs `./` before its name, and must be executable")
    };
    // The output goes to a file, since a pipe would stay open for as long as any daemon that the hook has started.
    let output = tempfile::tempfile().map_err(|error| Error::failed(format!("cannot keep its output: {error}")))?;
    let problem = match wait_for(words, run, folder, &output).await.map_err(failed)? {
        Some(status) if status.success() => return Ok(()),
        Some(status) => format!("it ended with {status}"),
        None => format!("it did not end within {}", humantime::format_duration(run.hook.timeout)),
    };
    Err(Error::failed(problem).evidence(output_tail(&Passwords::hidden_in(&end_of(output).unwrap_or_default()))))
}

/// Starts the program in a process group of its own. Returns how it ended, or None if it had to be killed.
async fn wait_for(words: &[String], run: &HookRun, folder: &Path, output: &File) -> io::Result<Option<ExitStatus>> {
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).envs(run.variables.iter().cloned()).current_dir(folder).process_group(0);
    command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output.try_clone()?);
    let mut child = command.kill_on_drop(true).spawn()?;
    if let Ok(status) = tokio::time::timeout(run.hook.timeout, child.wait()).await {
        return status.map(Some);
    }
    if let Some(group) = child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)) {
        // This fails only for a program that has changed its user, which the error about the time limit still covers.
        let _ = kill_process_group(group, Signal::KILL);
    }
    Ok(None)
}

fn end_of(mut output: File) -> io::Result<Vec<u8>> {
    output.seek(SeekFrom::Start(output.metadata()?.len().saturating_sub(TAIL_BYTES)))?;
    let mut end = Vec::new();
    output.take(TAIL_BYTES).read_to_end(&mut end).map(|_| end)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use tempfile::TempDir;

    use super::*;
    use crate::inventory::{Hook, HookCommand, Moment};
    use crate::names::Digest;

    const HOSTILE: &str = "-a 'b' \"c\" $(touch made) `touch made`; touch made \\";

    fn run_of(timeout: Duration) -> HookRun {
        HookRun {
            node: "w1".parse().unwrap(),
            moment: Moment::BeforeDrain,
            hook: Hook { command: HookCommand::Host(String::new()), timeout },
            variables: vec![("KPUSH_ADDRESS", HOSTILE.to_owned()), ("KPUSH_POOL", String::new())],
            family: Digest::of(""),
        }
    }

    async fn sh(folder: &TempDir, text: &str, timeout: Duration) -> Result<()> {
        locally(&["sh", "-c", text, "sh", HOSTILE].map(str::to_owned), &run_of(timeout), folder.path()).await
    }

    #[tokio::test]
    async fn text_stays_text_here_and_on_a_host() {
        let (folder, minute) = (TempDir::new().unwrap(), Duration::from_mins(1));
        let seen = || fs::read_to_string(folder.path().join("seen")).unwrap();
        sh(&folder, r#"printf '%s|%s|%s' "$1" "$KPUSH_ADDRESS" "$(cat)" >seen"#, minute).await.unwrap();
        assert_eq!(seen(), format!("{HOSTILE}|{HOSTILE}|"));

        let text = r#"printenv KPUSH_ADDRESS KPUSH_POOL >seen # A comment's end."#;
        let HostAction::Run(shell) = on_host(text, &run_of(Duration::from_millis(1))) else { panic!() };
        let status = Command::new("sh").args(["-c", &shell.command]).current_dir(folder.path()).status().await;
        assert!(status.unwrap().success());
        assert_eq!((seen(), shell.timeout), (format!("{HOSTILE}\n\n"), Some(Duration::from_secs(1))));
        assert!(!folder.path().join("made").exists());
    }

    #[tokio::test]
    async fn a_failure_has_the_end_of_both_outputs() {
        let (folder, minute) = (TempDir::new().unwrap(), Duration::from_mins(1));
        let error = sh(&folder, "seq 100000; echo refused >&2; exit 3", minute).await.unwrap_err();
        assert_eq!(error.message, "it ended with exit status: 3");
        let said = error.evidence.join("\n");
        assert!(said.ends_with("100000\nrefused") && said.len() < 100, "{said}");
        let missing = locally(&["./absent".to_owned()], &run_of(minute), folder.path()).await.unwrap_err();
        assert!(missing.message.starts_with("cannot run it: No such file"), "{missing}");
    }

    #[tokio::test]
    async fn a_hook_that_is_late_ends_with_its_children() {
        let folder = TempDir::new().unwrap();
        let text = "echo waiting; (sleep 2; touch late) & wait";
        let error = sh(&folder, text, Duration::from_secs(1)).await.unwrap_err();
        assert_eq!((&*error.message, &*error.evidence.concat()), ("it did not end within 1s", "waiting"));
        tokio::time::sleep(Duration::from_millis(1500)).await;
        assert!(!folder.path().join("late").exists());
    }
}

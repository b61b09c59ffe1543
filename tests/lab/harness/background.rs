//! A command from `limited` that runs while a scenario does something else.

use std::fs;
use std::process::{Child, Command, Stdio};

use tempfile::NamedTempFile;

use super::command::Outcome;

/// It is killed when dropped.
pub struct Background {
    child: Child,
    output: NamedTempFile,
    errors: NamedTempFile,
}

impl Background {
    pub fn start(command: &mut Command) -> Self {
        let [output, errors] = [(); 2].map(|()| NamedTempFile::new().expect("a temporary file"));
        let [stdout, stderr] = [&output, &errors].map(|file| file.reopen().expect("a second handle"));
        let child = command.stdin(Stdio::piped()).stdout(stdout).stderr(stderr).spawn().expect("a running command");
        Self { child, output, errors }
    }

    /// Its standard output so far.
    pub fn output(&self) -> String {
        fs::read_to_string(self.output.path()).expect("the command's output")
    }

    /// Its standard error so far.
    pub fn errors(&self) -> String {
        fs::read_to_string(self.errors.path()).expect("the command's errors")
    }

    #[track_caller]
    pub fn assert_running(&mut self) {
        if let Some(status) = self.child.try_wait().expect("the command's state") {
            panic!("a command in the background ended early with {status}:\n{}", self.errors());
        }
    }

    /// Closes its input, waits until it has succeeded, and returns its output.
    #[track_caller]
    pub fn finish(mut self) -> String {
        self.assert_running();
        let status = self.child.wait().expect("the command's status");
        assert!(status.success(), "a command in the background ended with {status}");
        self.output()
    }

    /// Waits until it has ended, one way or the other.
    pub fn end(mut self) -> Outcome {
        let code = self.child.wait().expect("the command's status").code();
        Outcome { label: "a command in the background".to_owned(), code, stdout: self.output(), stderr: self.errors() }
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().expect("the command's state").is_some()
    }

    /// Sends a signal such as `INT` to the command itself, since `timeout` would follow it with
    /// SIGKILL. False if the command has ended.
    pub fn signal(&self, name: &str) -> bool {
        let parent = format!("PPid:\t{}", self.child.id());
        let is_child = |process: &fs::DirEntry| {
            fs::read_to_string(process.path().join("status"))
                .is_ok_and(|status| status.lines().any(|line| line == parent))
        };
        fs::read_dir("/proc").expect("the processes").flatten().find(is_child).is_some_and(|process| {
            let kill = format!("kill -{name} {}", process.file_name().display());
            Command::new("bash").arg("-c").arg(kill).status().is_ok_and(|status| status.success())
        })
    }

    /// Sends SIGKILL to a command that must still be running.
    #[track_caller]
    pub fn kill(mut self) {
        self.assert_running();
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        if let Ok(None) = self.child.try_wait() {
            // `timeout` leads a process group that holds the command and nothing else.
            let _ = Command::new("bash").arg("-c").arg(format!("kill -KILL -- -{}", self.child.id())).status();
            let _ = self.child.kill();
            let _ = self.child.wait();
        }
    }
}

//! All that a person or a script sees. Results go to standard output, and progress to standard error.

pub mod adopt;
pub mod bundle;
pub mod check;
pub mod exec;
mod fit;
pub mod history;
mod lines;
mod live;
mod margin;
pub mod markdown;
pub mod plan;
pub mod prometheus;
pub mod prompt;
pub mod security;
pub mod stakes;
pub mod status;
pub mod summary;
pub mod timings;

use std::io::{self, IsTerminal as _, Write as _};
use std::sync::Arc;

use console::{Term, style};
pub use fit::Fit;
use lines::Lines;
use live::Live;
use serde::Serialize;

use crate::error::{Error, Result};
use crate::event::Events;
use crate::inventory::url;
use crate::ssh::Prompter;

/// The version of every JSON result. Keys may be added within one version, and never change meaning.
const JSON_FORMAT: u32 = 1;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Text,
    Json,
}

/// How much of a plan or of progress is shown.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Detail {
    /// Like `Normal`, but a plan leaves out diffs that only add lines, such as the content of new files.
    Brief,
    Normal,
    Verbose,
}

/// The output of one command: its progress display, its result and its error.
pub struct Ui {
    pub format: Format,
    pub detail: Detail,
    pub events: Events,
    live: Option<Arc<Live>>,
    terminal: Arc<prompt::Terminal>,
}

impl Ui {
    pub fn new(format: Format, detail: Detail) -> Self {
        let capable = io::stderr().is_terminal() && std::env::var("TERM").is_ok_and(|term| term != "dumb");
        let live = (capable && format == Format::Text).then(|| Arc::new(Live::new(detail, Term::buffered_stderr())));
        let events = match live.clone() {
            Some(live) => Events::new(move |event| live.show(&event)),
            None => {
                let lines = Lines::new(format, detail);
                Events::new(move |event| lines.show(&event))
            }
        };
        Self { format, detail, events, terminal: Arc::new(prompt::Terminal::new(live.clone())), live }
    }

    /// A way to ask the operator questions, or None without a terminal.
    pub fn prompter(&self) -> Option<Arc<dyn Prompter>> {
        let attended = io::stdin().is_terminal() && io::stderr().is_terminal();
        attended.then(|| self.terminal.clone() as Arc<dyn Prompter>)
    }

    /// The operator's answer to a question, or None without a terminal.
    pub fn ask(&self, question: &str) -> Option<String> {
        self.prompter().map(|_| self.terminal.line(&(Fit::Screen.lines(&format!("{question}:")) + " ")))
    }

    /// A function that leaves the terminal clean, for a process that is about to exit from another task.
    pub fn eraser(&self) -> impl Fn() + Send + 'static {
        let (live, terminal) = (self.live.clone(), self.terminal.clone());
        move || {
            live.iter().for_each(|live| live.close());
            terminal.abandon();
        }
    }

    /// Takes the progress display down, before anything else is printed.
    fn clear_progress(&self) {
        self.live.iter().for_each(|live| live.clear());
    }

    /// Prints a command's result: `value` as JSON, or else `text`.
    pub fn result(&self, value: &impl Serialize, text: impl FnOnce() -> String) -> Result<()> {
        #[derive(Serialize)]
        struct Versioned<'a, T> {
            format: u32,
            #[serde(flatten)]
            value: &'a T,
        }
        self.clear_progress();
        let output = match self.format {
            Format::Text => text(),
            Format::Json => {
                serde_json::to_string(&Versioned { format: JSON_FORMAT, value })
                    .map_err(|error| Error::failed(error.to_string()))?
                    + "\n"
            }
        };
        match io::stdout().write_all(output.as_bytes()) {
            // A broken pipe is no error: a reader such as `head` may exit early.
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                Err(Error::failed(format!("cannot write the result: {error}")))
            }
            _ => Ok(()),
        }
    }

    /// Says something to a person, on standard error.
    pub fn tell(&self, text: &str) {
        self.clear_progress();
        if self.format == Format::Text {
            say(text.trim_end());
        }
    }

    /// Says where the time went, if `--timings` asks. With `--json` that is one more line of progress.
    pub fn timings(&self) {
        let Some(spans) = self.events.timeline.spans() else { return };
        self.clear_progress();
        say(&match self.format {
            Format::Text => timings::text(&spans, self.detail),
            Format::Json => timings::json(&spans).to_string(),
        });
    }

    pub fn error(&self, error: &Error) {
        self.clear_progress();
        let error = &without_url_secrets(error);
        if self.format == Format::Json {
            let _ = self.result(&serde_json::json!({ "error": error }), String::new);
        }
        let text = Fit::of(&io::stderr()).lines(&printable(&error.to_string()));
        let lines = text.lines().map(|line| match line.split_once(':') {
            Some((word @ "error", rest)) => format!("{}:{rest}", style(word).for_stderr().red().bold()),
            Some((word @ "help", rest)) => format!("{}:{rest}", style(word).for_stderr().cyan().bold()),
            _ => line.to_owned(),
        });
        if self.format == Format::Text {
            say(&Vec::from_iter(lines).join("\n"));
        }
    }
}

/// The error with the secret parts of URLs hidden. It may quote a journal or a command line, and ends up in logs.
fn without_url_secrets(error: &Error) -> Error {
    let mut error = error.clone();
    for text in error.evidence.iter_mut().chain(&mut error.help).chain([&mut error.message]) {
        *text = url::hidden(text);
    }
    error.others = error.others.iter().map(without_url_secrets).collect();
    error
}

/// Prints a line on standard error. Failures are ignored, as a closed standard error must not stop a run halfway.
fn say(line: &str) {
    let _ = writeln!(io::stderr(), "{line}");
}

/// Replaces control characters with spaces, so that a host's output cannot drive the operator's terminal.
fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n' && c != '\t', " ")
}

/// A number with its noun, such as `1 host` or `3 hosts`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

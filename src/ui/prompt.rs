//! Asks the operator questions on the terminal, after clearing the progress display.

use std::io;
use std::sync::{Arc, Mutex};

use console::Term;
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcsetattr};
use secrecy::SecretString;

use super::Fit;
use super::live::Live;
use crate::mutex;
use crate::ssh::Prompter;

pub struct Terminal {
    live: Option<Arc<Live>>,
    /// The terminal's modes from before the question that is waiting for its answer, if one is.
    waiting: Mutex<Option<Termios>>,
}

/// A question for yes or no, as it is on the screen.
pub fn question(text: &str) -> String {
    // The `y` keeps the answer's place on the last line.
    let mut screen = Fit::Screen.lines(&format!("{text} [y/N]\u{a0}y"));
    screen.truncate(screen.len() - "\u{a0}y".len());
    screen + " "
}

impl Terminal {
    pub fn new(live: Option<Arc<Live>>) -> Self {
        Self { live, waiting: Mutex::default() }
    }

    fn ask(&self, text: &str, read: impl FnOnce(&Term) -> io::Result<String>) -> io::Result<String> {
        self.live.iter().for_each(|live| live.clear());
        let term = Term::stderr();
        *mutex::lock(&self.waiting) = tcgetattr(io::stdin()).ok();
        let answer = term.write_str(text).and_then(|()| read(&term));
        *mutex::lock(&self.waiting) = None;
        answer
    }

    /// Asks for a line of text.
    pub fn line(&self, text: &str) -> String {
        self.ask(text, |_| io::stdin().lines().next().unwrap_or(Ok(String::new()))).unwrap_or_default()
    }

    /// Ends the line of a question that will get no answer, and turns on the echo that a secret has turned off.
    pub fn abandon(&self) {
        if let Some(modes) = mutex::lock(&self.waiting).take() {
            // The process is about to exit, and could do nothing about a failure.
            let _ = tcsetattr(io::stdin(), OptionalActions::Now, &modes);
            super::say("");
        }
    }
}

impl Prompter for Terminal {
    fn confirm(&self, text: &str) -> bool {
        matches!(self.line(&question(text)).trim().to_lowercase().as_str(), "y" | "yes")
    }

    fn secret(&self, prompt: &str) -> Option<SecretString> {
        let text = Fit::Screen.lines(&format!("{prompt}:")) + " ";
        self.ask(&text, Term::read_secure_line).ok().map(SecretString::from)
    }
}

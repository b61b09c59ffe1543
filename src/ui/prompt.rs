//! Asks the operator questions on the terminal, after clearing the progress display.

use std::io;
use std::sync::Arc;

use console::Term;
use secrecy::SecretString;

use super::live::Live;
use crate::ssh::Prompter;

pub struct Terminal(pub Option<Arc<Live>>);

impl Terminal {
    fn ask(&self, text: &str) -> io::Result<Term> {
        self.0.iter().for_each(|live| live.clear());
        let term = Term::stderr();
        term.write_str(text).map(|()| term)
    }
}

impl Prompter for Terminal {
    fn confirm(&self, question: &str) -> bool {
        let mut answer = String::new();
        let asked = self.ask(&format!("{question} [y/N] ")).and_then(|_| io::stdin().read_line(&mut answer));
        asked.is_ok() && matches!(answer.trim().to_lowercase().as_str(), "y" | "yes")
    }

    fn secret(&self, prompt: &str) -> Option<SecretString> {
        self.ask(&format!("{prompt}: ")).and_then(|term| term.read_secure_line()).ok().map(SecretString::from)
    }
}

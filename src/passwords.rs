//! Finds the passwords among the variables of an operator's program, and takes them out of what it prints.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use percent_encoding::percent_decode_str;

/// A variable whose name holds one of these is taken for a password.
const SIGNS: [&str; 3] = ["PASS", "SECRET", "TOKEN"];

/// One whose name holds one of these may be a password, as may any that the inventory sets for the program.
const HINTS: [&str; 3] = ["KEY", "CREDENTIAL", "AUTH"];

/// What only may be a password is left if it is shorter than this. Hiding each `1` and `true` would garble a message.
const SHORTEST: usize = 5;

/// Each text to hide, and the variable that it came from. The longest are first, as one may hold another.
pub struct Passwords(Vec<(String, String)>);

impl Passwords {
    /// Looks in `env`, which the inventory sets for the program, and in kpush's own environment, which the program inherits.
    pub fn among(env: &BTreeMap<String, String>) -> Self {
        let inherited =
            std::env::vars_os().map(|(name, value)| (name.display().to_string(), value.display().to_string()));
        let mut found = Vec::new();
        for (name, value) in inherited.chain(env.clone()) {
            let is_named = |signs: &[&str]| signs.iter().any(|sign| name.to_uppercase().contains(sign));
            let is_suspect = value.len() >= SHORTEST && (env.contains_key(&name) || is_named(&HINTS));
            let mut texts = Vec::from_iter((is_named(&SIGNS) || is_suspect).then(|| value.clone()));
            if let Some(password) = in_url(&value) {
                texts.extend([password.to_owned(), percent_decode_str(password).decode_utf8_lossy().into_owned()]);
            }
            for text in texts.into_iter().filter(|text| !text.trim().is_empty()) {
                // Programs often quote what they complain of.
                let quoted = format!("{text:?}");
                found.extend([(quoted[1..quoted.len() - 1].to_owned(), name.clone()), (text, name.clone())]);
            }
        }
        found.sort_by_key(|(text, _)| Reverse(text.len()));
        found.dedup();
        Self(found)
    }

    /// The output of a program that gets only kpush's own variables, as an error may quote it.
    pub fn hidden_in(output: &[u8]) -> Vec<u8> {
        Self::among(&BTreeMap::new()).hide(&String::from_utf8_lossy(output)).into_bytes()
    }

    /// Puts `$NAME` in the place of each.
    pub fn hide(&self, text: &str) -> String {
        self.0.iter().fold(text.to_owned(), |text, (password, name)| text.replace(password, &format!("${name}")))
    }
}

/// The password in `[SCHEME://]USER:PASSWORD@HOST`, as it is written there.
pub fn in_url(url: &str) -> Option<&str> {
    let (login, _) = url.split_once("://").map_or(url, |(_, rest)| rest).rsplit_once('@')?;
    login.split_once(':').map(|(_, password)| password)
}

//! Reads the secrets that the inventory points to. No message quotes one.

use std::path::Path;
use std::process::Output;

use super::folder;
use crate::error::{Error, Result};
use crate::inventory::{self, Secret, SecretSource};
use crate::program;

pub fn stored(source: &SecretSource, folder: &Path) -> Result<String> {
    let text = match source {
        SecretSource::Env(name) => std::env::var(name)
            .map_err(|_| Error::input(format!("{source} is not set")).help("export it, and run the command again")),
        SecretSource::File(path) => folder::text(&folder::locate(folder, path)),
    }?;
    match text.trim_end_matches('\n') {
        "" => Err(Error::input(format!("{source} is empty"))),
        _ => Ok(text),
    }
}

/// The secret's value. A single line comes without its line break, while a longer text, such as a key, stays whole.
pub async fn read(secret: &Secret, folder: &Path) -> Result<String> {
    let text = match secret {
        Secret::Stored(source) => stored(source, folder)?,
        Secret::Command(words) => printed_by(words, folder).await.map_err(|error| error.at(&words[0]))?,
    };
    Ok(Some(text.trim_end_matches('\n')).filter(|line| !line.contains('\n')).unwrap_or(&text).to_owned())
}

async fn printed_by(words: &[String], folder: &Path) -> Result<String> {
    // What it writes to standard error is dropped, since a script that traces itself would print the secret there.
    let Output { status, stdout: printed, .. } = program::run(words, &[], folder).await?;
    if !status.success() || printed.trim_ascii().is_empty() {
        let how = if status.success() { "printed nothing".to_owned() } else { format!("ended with {status}") };
        return Err(Error::input(format!("it {how}")).help("run it by hand to see why; its words are not shown here"));
    }
    inventory::decode(&printed, "its output")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_command_gives_its_output_and_no_error_quotes_it() {
        let folder = tempfile::tempdir().unwrap();
        let run =
            async |text: &str| read(&Secret::Command(["sh", "-c", text].map(String::from).into()), folder.path()).await;
        std::fs::write(folder.path().join("key"), "first\nsecond\n").unwrap();
        assert_eq!([run("echo ' a b'").await.unwrap(), run("cat key").await.unwrap()], [" a b", "first\nsecond\n"]);
        for (text, cause) in
            [("echo marker; echo marker >&2; false", "exit status: 1"), ("echo", "nothing"), ("yes marker", "limit")]
        {
            let error = run(text).await.unwrap_err().to_string();
            assert!(error.contains(cause) && !error.contains("marker"), "{error}");
        }
    }
}

//! Adds a credential to somebody's kubeconfig. The text is edited in place, so that its comments and
//! its order stay, and an edit counts only if the file then parses to exactly what was meant.

use std::fs::{self, OpenOptions};
use std::io::{self, ErrorKind, Write as _};
use std::os::unix::fs::{MetadataExt as _, fchown};
use std::path::{Path, PathBuf};

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use serde_json::Value;

use crate::error::{Error, Result};
use crate::pki::leaf;

const AUTHORITY: &str = "certificate-authority-data";
const CERTIFICATE: &str = "client-certificate-data";

/// The file where kubectl would put a new entry, given a list such as `$KUBECONFIG`: the first that exists, or else the
/// last.
pub fn file_among(list: &Path) -> PathBuf {
    let mut files = Vec::from_iter(std::env::split_paths(list).filter(|file| !file.as_os_str().is_empty()));
    let last = files.last().cloned().unwrap_or_else(|| list.to_owned());
    files.insert(0, list.to_owned());
    files.into_iter().find(|file| file.exists()).unwrap_or(last)
}

/// Merges `new`, which has one cluster, one user and one context, into the kubeconfig at `path`, creating it if need
/// be. An entry is this cluster's if it goes back to one of the authorities in `lineage`.
pub fn into_file(path: &Path, new: &str, lineage: &[String]) -> Result<()> {
    let failed = |error: io::Error| Error::failed(format!("cannot update {}: {error}", path.display()));
    fs::create_dir_all(Path::new(".").join(path.parent().unwrap_or(path))).map_err(failed)?;
    let _lock = Lock::take(path)?;
    // Write to a symlink's target, so that the link is not replaced by a file.
    let (target, old) = match path.symlink_metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => (path.to_owned(), String::new()),
        _ if !path.is_file() => return Err(Error::input(format!("{} is not a regular file", path.display()))),
        _ => (fs::canonicalize(path).map_err(failed)?, fs::read_to_string(path).map_err(failed)?),
    };
    let text = merged(&old, new, lineage).map_err(|error| error.at(path.display()))?;
    let write = || {
        let mut file = crate::atomic::create(&target, 0o600)?;
        file.write_all(text.as_bytes())?;
        if let Some(was) = target.metadata().ok().filter(|was| file.metadata().is_ok_and(|is| is.uid() != was.uid())) {
            fchown(file.as_file(), Some(was.uid()), Some(was.gid()))?;
        }
        file.commit()
    };
    write().map_err(failed)
}

/// The lock file that kubectl also uses to keep other writers out. Dropping this removes it.
struct Lock(PathBuf);

impl Lock {
    fn take(path: &Path) -> Result<Self> {
        let lock = path.with_added_extension("lock");
        match OpenOptions::new().write(true).create_new(true).open(&lock) {
            Ok(_) => Ok(Self(lock)),
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                Err(Error::failed(format!("another program is writing {}", path.display()))
                    .help(format!("try again or, if none is, remove {}", lock.display())))
            }
            Err(error) => Err(Error::failed(format!("cannot write {}: {error}", lock.display()))),
        }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

/// Parses YAML. The parser's error is discarded, as it may quote a private key.
fn parse(text: &str) -> Option<Value> {
    serde_saphyr::from_str(text).ok()
}

fn yaml(value: &Value) -> Result<String> {
    serde_saphyr::to_string(value).map_err(|_| Error::failed("cannot write a kubeconfig"))
}

struct Document {
    value: Value,
    /// The file's text with the edits so far, or None once an edit could not be made in place.
    text: Option<String>,
}

fn merged(old: &str, new_text: &str, lineage: &[String]) -> Result<String> {
    if old.lines().all(|line| line.trim().is_empty() || line.starts_with('#')) {
        return Ok(old.lines().map(|line| format!("{line}\n")).chain([new_text.to_owned()]).collect());
    }
    let is_list = |value: &Value| value.is_null() || value.is_array();
    let value = parse(old).filter(|value| {
        value.is_object() && (value["kind"] == "Config" || value["kind"].is_null() && value.get("clusters").is_some())
    });
    let value = value.filter(|value| ["clusters", "users", "contexts"].iter().all(|list| is_list(&value[list])));
    let value = value.ok_or_else(|| Error::input("this is not a kubeconfig, and has been left as it is"))?;
    let new = parse(new_text).unwrap_or_default();
    let mut document = Document { value, text: Some(format!("{old}{}", if old.ends_with('\n') { "" } else { "\n" })) };

    let pem = |data: &Value| STANDARD.decode(data.as_str().unwrap_or_default()).unwrap_or_default();
    let trusts = |data: &Value| lineage.iter().any(|own| String::from_utf8_lossy(&pem(data)).contains(own.trim()));
    let has_signed = |data: &Value| lineage.iter().any(|own| leaf::is_signed_by(&pem(data), own.as_bytes()));
    for kind in ["cluster", "user", "context"] {
        let list = format!("{kind}s");
        let entry = &new[&list][0];
        let mut entries = document.value[&list].as_array().into_iter().flatten().enumerate();
        let Some((place, found)) = entries.find(|(_, found)| found["name"] == entry["name"]) else {
            document.add(&list, entry)?;
            continue;
        };
        let (found, wanted) = (&found[kind], &entry[kind]);
        let (ours, fields): (bool, &[&str]) = match kind {
            "cluster" => (trusts(&found[AUTHORITY]), &["server", AUTHORITY]),
            "user" => (has_signed(&found[CERTIFICATE]), &[CERTIFICATE, "client-key-data"]),
            _ => (found["cluster"] == wanted["cluster"] && found["user"] == wanted["user"], &[]),
        };
        if !ours || fields.iter().any(|field| !found[field].is_string()) {
            return Err(Error::failed(format!("it has a {kind} named {} that is not this cluster's", entry["name"]))
                .help("rename or remove that entry, or merge into another file; this one has been left as it is"));
        }
        fields.iter().for_each(|field| document.replace(&format!("/{list}/{place}/{kind}/{field}"), &wanted[field]));
    }
    if document.value["current-context"].as_str().is_none_or(str::is_empty) {
        document.value["current-context"] = new["current-context"].clone();
        document.set_key("current-context", &format!("current-context: {}\n", new["current-context"]));
    }

    match document.text {
        Some(text) => Ok(text),
        None if serde_json::from_str::<Value>(old).is_ok() => Ok(format!("{:#}\n", document.value)),
        None if !old.contains('#') => yaml(&document.value),
        None => Err(Error::failed("kpush cannot add to it without losing its comments, and has left it as it is")
            .help("write its lists with one `- ` item to a line, or merge into another file")),
    }
}

impl Document {
    /// Replaces the text with the first candidate that parses to `self.value`, or with None if none does.
    fn edit(&mut self, candidates: impl FnOnce(&str) -> Vec<String>) {
        let candidates = self.text.as_deref().map(candidates).unwrap_or_default();
        self.text = candidates.into_iter().find(|text| parse(text).as_ref() == Some(&self.value));
    }

    fn replace(&mut self, pointer: &str, new: &Value) {
        let Some(slot) = self.value.pointer_mut(pointer).filter(|slot| *slot != new) else { return };
        let old = std::mem::replace(slot, new.clone());
        let (old, new) = (old.as_str().unwrap_or_default(), new.as_str().unwrap_or_default());
        self.edit(|text| {
            text.match_indices(old).map(|(at, _)| format!("{}{new}{}", &text[..at], &text[at + old.len()..])).collect()
        });
    }

    /// Puts `entry` at the head of a list.
    fn add(&mut self, list: &str, entry: &Value) -> Result<()> {
        let old = self.value[list].as_array().cloned().unwrap_or_default();
        self.value[list] = [entry.clone()].into_iter().chain(old).collect();
        let lines = yaml(entry)?;
        let after_key = self.text.iter().flat_map(|text| text.lines()).skip_while(|line| !opens(line, list)).skip(1);
        let mut after_key = after_key.filter(|line| !line.trim().is_empty() && !line.trim_start().starts_with('#'));
        let indent = after_key.next().and_then(|line| line.split_once('-')).map(|(indent, _)| indent);
        let indent = indent.filter(|indent| indent.trim().is_empty()).unwrap_or_default();
        let item =
            lines.lines().enumerate().map(|(at, line)| format!("{indent}{} {line}\n", if at == 0 { '-' } else { ' ' }));
        let block = format!("{list}:\n{}", String::from_iter(item));
        self.set_key(list, &block);
        Ok(())
    }

    /// Puts `block` in place of the line that opens a top-level key, or else at the end.
    fn set_key(&mut self, key: &str, block: &str) {
        self.edit(|text| {
            let rewrite = |line: &str| match line.find(" #") {
                _ if !opens(line, key) => line.to_owned(),
                Some(comment) => block.replacen('\n', &line[comment..], 1),
                None => block.to_owned(),
            };
            vec![text.split_inclusive('\n').map(rewrite).collect(), format!("{text}{block}")]
        });
    }
}

fn opens(line: &str, key: &str) -> bool {
    line.strip_prefix(key).is_some_and(|rest| rest.starts_with(':'))
}

//! Finds a registry's credentials where Docker keeps them: in `config.json` or behind a helper.
//!
//! Credentials go only to the registry that they are stored for, and into no message.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Output, Stdio};
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use oci_client::secrets::RegistryAuth;
use serde::Deserialize;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use crate::error::{Error, Result};

/// The time limit for a credential helper, which is long enough for a person to unlock a keychain.
const HELPER_TIMEOUT: Duration = Duration::from_secs(60);
/// Docker Hub's credentials are stored under this name.
const HUB: &str = "https://index.docker.io/v1/";

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Config {
    auths: BTreeMap<String, Stored>,
    cred_helpers: BTreeMap<String, String>,
    creds_store: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Stored {
    auth: String,
    username: String,
    password: String,
    identitytoken: String,
    registrytoken: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Answer {
    username: String,
    secret: String,
}

pub fn docker_config(variable: impl Fn(&str) -> Option<OsString>) -> Option<PathBuf> {
    let path = |name| variable(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let folder = path("DOCKER_CONFIG").or_else(|| Some(path("HOME")?.join(".docker")))?;
    Some(folder.join("config.json"))
}

pub async fn find(config: Option<&Path>, registry: &str) -> Result<RegistryAuth> {
    find_with(config, registry, |program| Command::new(program)).await
}

async fn find_with(path: Option<&Path>, registry: &str, command: impl FnOnce(&str) -> Command) -> Result<RegistryAuth> {
    let Some(path) = path else {
        return Ok(RegistryAuth::Anonymous);
    };
    let bad = |reason: String| Error::failed(format!("cannot use {}: {reason}", path.display()));
    let config: Config = match tokio::fs::read(path).await {
        Ok(bytes) if bytes.trim_ascii().is_empty() => Config::default(),
        // The error gives only the line number, because the parser's message could quote a secret.
        Ok(bytes) => {
            serde_json::from_slice(&bytes).map_err(|error| bad(format!("line {} is malformed", error.line())))?
        }
        Err(error) if error.kind() == io::ErrorKind::NotFound => Config::default(),
        Err(error) => return Err(bad(error.to_string())),
    };

    let server = server(registry);
    let helper = entry(&config.cred_helpers, server).unwrap_or(&config.creds_store);
    if !helper.is_empty() {
        let program = format!("docker-credential-{helper}");
        if let Some(auth) = ask(command(&program), &program, server).await? {
            return Ok(auth);
        }
    }
    let Some(stored) = entry(&config.auths, server) else {
        return Ok(RegistryAuth::Anonymous);
    };
    let basic = |user: &str, secret: &str| {
        let token = Some(stored.identitytoken.as_str()).filter(|token| !token.is_empty());
        RegistryAuth::Basic(user.to_owned(), token.unwrap_or(secret).to_owned())
    };
    if !stored.registrytoken.is_empty() {
        Ok(RegistryAuth::Bearer(stored.registrytoken.clone()))
    } else if !stored.auth.is_empty() {
        let text = STANDARD.decode(stored.auth.trim()).unwrap_or_default();
        let text = String::from_utf8_lossy(&text);
        let (user, secret) =
            (text.split_once(':')).ok_or_else(|| bad(format!("the `auth` of {registry} is malformed")))?;
        Ok(basic(user, secret))
    } else if !stored.username.is_empty() {
        Ok(basic(&stored.username, &stored.password))
    } else {
        Ok(RegistryAuth::Anonymous)
    }
}

/// Returns the key under which Docker stores a registry's credentials, however the registry's name is spelt.
fn server(name: &str) -> &str {
    let host = name.split_once("://").map_or(name, |(_, rest)| rest);
    match host.split('/').next().unwrap_or(host) {
        "docker.io" | "index.docker.io" | "registry-1.docker.io" => HUB,
        host => host,
    }
}

fn entry<'a, T>(map: &'a BTreeMap<String, T>, wanted: &str) -> Option<&'a T> {
    let respelt = || map.iter().find(|(name, _)| server(name) == wanted);
    map.get(wanted).or_else(|| respelt().map(|(_, value)| value))
}

async fn ask(command: Command, program: &str, server: &str) -> Result<Option<RegistryAuth>> {
    let failed = |reason: String| {
        Error::failed(format!("{program} {reason}"))
            .help("Docker's config.json names this helper: repair it, or set DOCKER_CONFIG to another folder")
    };
    let output = tokio::time::timeout(HELPER_TIMEOUT, run(command, server))
        .await
        .map_err(|_| failed(format!("did not answer within {}s", HELPER_TIMEOUT.as_secs())))?
        .map_err(|error| failed(format!("cannot be run: {error}")))?;
    if !output.status.success() {
        // This text is the only way in which a helper can say that it has no credentials for the server.
        if String::from_utf8_lossy(&output.stdout).contains("credentials not found") {
            return Ok(None);
        }
        return Err(failed(format!("failed for {server} ({})", output.status)));
    }
    let answer: Answer =
        serde_json::from_slice(&output.stdout).map_err(|_| failed("gave a malformed answer".to_owned()))?;
    Ok((!answer.secret.is_empty()).then_some(RegistryAuth::Basic(answer.username, answer.secret)))
}

async fn run(mut command: Command, server: &str) -> io::Result<Output> {
    let mut child = command
        .arg("get")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .kill_on_drop(true)
        .spawn()?;
    if let Some(mut stdin) = child.stdin.take() {
        // A helper that exits without reading is judged by its status.
        let _ = stdin.write_all(server.as_bytes()).await;
    }
    child.wait_with_output().await
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// Every helper is `script`, which has the helper's name in `$0`.
    async fn look_up(config: Value, registry: &str, script: &str) -> Result<RegistryAuth> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, config.to_string()).unwrap();
        let command = |program: &str| {
            let mut command = Command::new("sh");
            command.args(["-c", script, program]);
            command
        };
        find_with(Some(file.path()), registry, command).await
    }

    fn basic(user: &str, secret: &str) -> Result<RegistryAuth> {
        Ok(RegistryAuth::Basic(user.to_owned(), secret.to_owned()))
    }

    #[tokio::test]
    async fn stored_credentials_go_to_their_own_registry_only() {
        let config = json!({ "auths": {
            HUB: { "auth": STANDARD.encode("hub:a:b") },
            "https://one.example/v2/": { "username": "one", "password": "p" },
            "two.example:5000": { "registrytoken": "t" },
            "three.example": { "auth": STANDARD.encode("three:"), "identitytoken": "i" },
        } });
        for (registry, expected) in [
            ("docker.io", basic("hub", "a:b")),
            ("one.example", basic("one", "p")),
            ("two.example:5000", Ok(RegistryAuth::Bearer("t".to_owned()))),
            ("two.example", Ok(RegistryAuth::Anonymous)),
            ("three.example", basic("three", "i")),
        ] {
            assert_eq!(look_up(config.clone(), registry, "exit 1").await, expected, "{registry}");
        }
    }

    #[tokio::test]
    async fn a_registrys_own_helper_beats_the_store() {
        let config = json!({ "credsStore": "all", "credHelpers": { "one.example": "one" } });
        let echo = r#"printf '{"Username":"%s","Secret":"%s"}' "$0 $1" "$(cat)""#;
        let found = look_up(config.clone(), "one.example", echo).await;
        assert_eq!(found, basic("docker-credential-one get", "one.example"));
        let found = look_up(config.clone(), "docker.io", echo).await;
        assert_eq!(found, basic("docker-credential-all get", HUB));
        let none = "echo credentials not found in native keychain; exit 1";
        assert_eq!(look_up(config, "two.example", none).await, Ok(RegistryAuth::Anonymous));
    }

    #[tokio::test]
    async fn failures_quote_no_secret() {
        for (config, script, ending) in [
            (json!({ "auths": "hunter2" }), "", "line 1 is malformed"),
            (json!({ "auths": { "r": { "auth": "hunter2" } } }), "", "`auth` of r is malformed"),
            (json!({ "credsStore": "x" }), "echo hunter2", "gave a malformed answer"),
            (json!({ "credsStore": "x" }), "echo hunter2; exit 3", "(exit status: 3)"),
        ] {
            let error = look_up(config, "r", script).await.unwrap_err();
            assert!(error.message.ends_with(ending), "{error}");
            assert!(!error.to_string().contains("hunter2"));
        }
    }
}

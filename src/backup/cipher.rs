//! Encrypts and decrypts backups. An encrypted backup is an ordinary age file, which `age` itself can open.

// age deprecates other keys in favour of post-quantum ones, but operators have X25519 and SSH keys, and Debian's age
// knows no others.
#![expect(deprecated)]

use std::fs::{self, File};
use std::io::{self, BufReader, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use age::armor::ArmoredReader;
use age::ssh::ParseRecipientKeyError;
use age::stream::StreamWriter;
use age::{DecryptError, Decryptor, Encryptor, Identity, IdentityFile};
use secrecy::{ExposeSecret as _, SecretString};

use crate::error::{Error, Result};
use crate::project::folder;
use crate::ssh::Prompter;

pub const PASSPHRASE: &str = "KPUSH_BACKUP_PASSPHRASE";
const MAGIC: &[u8] = b"age-encryption.org/";
/// scrypt's cost, as a power of two. It is fixed, since one measured on a fast machine can be too much for a slow one.
const WORK: u8 = 18;
const MOST_WORK: u8 = 22;

/// What a backup is encrypted to.
pub enum Cipher {
    Recipients(Vec<Recipient>),
    Passphrase(SecretString),
    Unencrypted,
}

/// A public key that a backup is encrypted to.
pub struct Recipient {
    /// The public key, without a comment.
    pub text: String,
    key: Box<dyn age::Recipient>,
    /// Where the private key probably is: the file `NAME`, if this key was read from `NAME.pub`.
    beside: Option<PathBuf>,
}

/// Where passphrases come from: the environment first, and then the terminal.
#[derive(Default)]
pub struct Passphrases {
    pub given: Option<SecretString>,
    pub prompter: Option<Arc<dyn Prompter>>,
}

impl Passphrases {
    pub fn new(prompter: Option<Arc<dyn Prompter>>) -> Result<Self> {
        let given = std::env::var_os(PASSPHRASE).filter(|text| !text.is_empty()).map(|text| text.into_string());
        let given = given.transpose().map_err(|_| Error::input(format!("{PASSPHRASE} is not UTF-8")))?;
        Ok(Self { given: given.map(SecretString::from), prompter })
    }

    /// The passphrase for a new backup. On a terminal it is asked for twice, since a typo would lock the backup for
    /// good.
    pub fn choose(self) -> Result<SecretString> {
        if let Some(given) = self.given {
            return Ok(given);
        }
        let refusal = || {
            Error::input("a backup holds all of the cluster's secrets, and there is nothing to encrypt it to").help(format!(
                "pass --recipient with an age or SSH public key, list some as `backup.recipients` in the inventory, \
                 or give a passphrase on a terminal or in {PASSPHRASE}; --unencrypted writes it in the clear"
            ))
        };
        let ask =
            |prompt: &str| self.prompter.as_ref()?.secret(prompt).filter(|typed| !typed.expose_secret().is_empty());
        let first = ask("Passphrase for the backup").ok_or_else(refusal)?;
        match ask("The same passphrase again") {
            Some(second) if second.expose_secret() == first.expose_secret() => Ok(first),
            _ => Err(Error::input("the two passphrases differ").help("run the command again")),
        }
    }

    /// Tries the given passphrase, and then up to three from the terminal, until `open` takes one.
    fn unlock<T>(&self, what: &str, mut open: impl FnMut(SecretString) -> Result<Option<T>>) -> Result<T> {
        let typed = ["", "Wrong passphrase. ", "Wrong passphrase. "].into_iter();
        let typed = typed.map_while(|again| self.prompter.as_ref()?.secret(&format!("{again}Passphrase for {what}")));
        let mut problem = format!("{what} needs a passphrase");
        for passphrase in self.given.clone().into_iter().chain(typed) {
            if let Some(opened) = open(passphrase)? {
                return Ok(opened);
            }
            problem = format!("the passphrase does not open {what}");
        }
        Err(Error::failed(problem).help(format!("give its passphrase on a terminal, or in {PASSPHRASE}")))
    }
}

impl Recipient {
    /// Reads recipients from `given`: a public key, or a file with one on each line. A relative path starts at `base`.
    pub fn read(given: &str, base: &Path) -> Result<Vec<Self>> {
        let given = given.trim();
        let path = folder::locate(base, Path::new(given));
        if !path.is_file() {
            return Ok(vec![Self::parse(given, None)?]);
        }
        let beside = path.extension().is_some_and(|ending| ending == "pub").then(|| path.with_extension(""));
        let text = folder::text(&path)?;
        let lines = text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
        let keys: Result<Vec<Self>> = lines.map(|line| Self::parse(line, beside.clone())).collect();
        match keys {
            Ok(keys) if keys.is_empty() => Err(Error::input("it has no public key")),
            keys => keys,
        }
        .map_err(|error| error.at(path.display()))
    }

    /// Parses one public key. No error quotes the text, which may be a private key that was given by mistake.
    fn parse(text: &str, beside: Option<PathBuf>) -> Result<Self> {
        let text = Vec::from_iter(text.split_whitespace().take(2)).join(" ");
        let key: Box<dyn age::Recipient> = if let Ok(key) = text.parse::<age::x25519::Recipient>() {
            Box::new(key)
        } else if let Ok(key) = text.parse::<age::pq::Recipient>() {
            Box::new(key)
        } else {
            Box::new(text.parse::<age::ssh::Recipient>().map_err(|error| {
                Error::input(match error {
                    ParseRecipientKeyError::Unsupported(kind) => format!("age cannot open a backup with an {kind} key"),
                    ParseRecipientKeyError::RsaModulusTooSmall | ParseRecipientKeyError::RsaModulusTooLarge => {
                        "age takes no RSA key of this size".to_owned()
                    }
                    _ => "a recipient is neither a public key that age can use nor a file of them".to_owned(),
                })
                .help("use an `age1...` key from `age-keygen`, or an ssh-ed25519 or ssh-rsa public key")
            })?)
        };
        Ok(Self { text, key, beside })
    }

    /// Whether the private key is in an SSH agent, which cannot decrypt, and in none of `files` in a form that age
    /// reads.
    pub fn is_only_in_agent(&self, in_agents: &[String], files: &[PathBuf]) -> bool {
        let public = |path: &PathBuf| {
            let file = File::open(Some(path).filter(|path| path.is_file())?).ok()?;
            let identity = age::ssh::Identity::from_buffer(BufReader::new(file.take(1 << 16)), None).ok()?;
            Some(age::ssh::Recipient::try_from(identity).ok()?.to_string())
        };
        in_agents.contains(&self.text)
            && !self.beside.iter().chain(files).filter_map(public).any(|key| key == self.text)
    }
}

/// A writer that passes bytes on to `W`, encrypted or in the clear.
pub enum Sealing<W> {
    Encrypted(StreamWriter<W>),
    Clear(W),
}

impl Cipher {
    /// Fails if every recipient's private key is only in an SSH agent, as nobody could then open the backup. If only
    /// some are, returns a warning for each of those.
    pub fn check_openable(&self, in_agents: &[String], files: &[PathBuf]) -> Result<Vec<String>> {
        let Self::Recipients(recipients) = self else { return Ok(Vec::new()) };
        let locked = recipients.iter().filter(|recipient| recipient.is_only_in_agent(in_agents, files));
        let lines: Vec<String> = locked
            .map(|key| format!("the private key of {} is only in an SSH agent, which cannot decrypt", key.text))
            .collect();
        if lines.len() < recipients.len() {
            return Ok(lines);
        }
        Err(lines.iter().fold(Error::input("no recipient could open this backup"), Error::evidence).help(
            "add a key from `age-keygen`, or use a passphrase; if the private key is in a file NAME, pass --recipient NAME.pub",
        ))
    }

    /// The encryptor, or None for an unencrypted backup. Making it can fail or be slow, so do so before writing
    /// anything.
    pub fn encryptor(&self) -> Result<Option<Encryptor>> {
        let encryptor = match self {
            Self::Unencrypted => return Ok(None),
            Self::Recipients(recipients) => Encryptor::with_recipients(recipients.iter().map(|one| &*one.key)),
            Self::Passphrase(passphrase) => {
                let mut recipient = age::scrypt::Recipient::new(passphrase.clone());
                recipient.set_work_factor(WORK);
                Encryptor::with_recipients([&recipient as &dyn age::Recipient].into_iter())
            }
        };
        encryptor.map(Some).map_err(|error| Error::input(format!("cannot encrypt to these recipients: {error}")))
    }
}

impl<W: Write> Sealing<W> {
    pub fn new(encryptor: Option<Encryptor>, out: W) -> io::Result<Self> {
        match encryptor {
            Some(encryptor) => encryptor.wrap_output(out).map(Self::Encrypted),
            None => Ok(Self::Clear(out)),
        }
    }

    pub fn writer(&mut self) -> &mut dyn Write {
        match self {
            Self::Encrypted(stream) => stream,
            Self::Clear(out) => out,
        }
    }

    pub fn finish(self) -> io::Result<W> {
        match self {
            Self::Encrypted(stream) => stream.finish(),
            Self::Clear(out) => Ok(out),
        }
    }
}

/// What the operator has to open a backup with.
#[derive(Default)]
pub struct Keyring {
    pub identities: Vec<PathBuf>,
    pub passphrases: Passphrases,
}

/// A backup's bytes in the clear, which exist only in memory.
pub trait Clear: Read + Seek + Send {}

impl<T: Read + Seek + Send> Clear for T {}

fn with_passphrase<R: Read>(input: R, passphrase: SecretString) -> Result<Option<age::stream::StreamReader<R>>> {
    let mut identity = age::scrypt::Identity::new(passphrase);
    identity.set_max_work_factor(MOST_WORK);
    decrypt(input, &identity)
}

/// A reader of the decrypted bytes, or None if the file is not encrypted to this identity.
fn decrypt<R: Read>(input: R, identity: &dyn Identity) -> Result<Option<age::stream::StreamReader<R>>> {
    match Decryptor::new(input).and_then(|decryptor| decryptor.decrypt([identity].into_iter())) {
        Ok(stream) => Ok(Some(stream)),
        Err(DecryptError::NoMatchingKeys | DecryptError::DecryptionFailed) => Ok(None),
        Err(error) => Err(bad_header(&error)),
    }
}

fn bad_header(error: &DecryptError) -> Error {
    super::archive::damaged("age cannot read its header").evidence(error.to_string())
}

impl Keyring {
    /// Opens a backup file for reading, and decrypts it if it is an age file.
    pub fn open(&self, path: &Path) -> Result<Box<dyn Clear>> {
        let unreadable = |error: io::Error| Error::input(format!("cannot read it: {error}"));
        let input = || File::open(path).map(BufReader::new).map_err(unreadable);
        let mut start = Vec::new();
        input()?.take(MAGIC.len() as u64).read_to_end(&mut start).map_err(unreadable)?;
        if start != MAGIC {
            return Ok(Box::new(input()?));
        }
        if Decryptor::new(input()?).map_err(|error| bad_header(&error))?.is_scrypt() {
            let stream = self.passphrases.unlock("this backup", |passphrase| with_passphrase(input()?, passphrase))?;
            return Ok(Box::new(stream));
        }
        for file in &self.identities {
            for identity in self.identities_in(file)? {
                if let Some(stream) = decrypt(input()?, &*identity)? {
                    return Ok(Box::new(stream));
                }
            }
        }
        let tried = Vec::from_iter(self.identities.iter().map(|file| file.display().to_string())).join(", ");
        Err(Error::failed(match tried.is_empty() {
            true => "this backup is encrypted to public keys, and no private key was given".to_owned(),
            false => format!("this backup is not encrypted to any key in {tried}"),
        })
        .help("pass --identity with the age identity file or the SSH private key of one of its recipients"))
    }

    fn identities_in(&self, file: &Path) -> Result<Vec<Box<dyn Identity + Send + Sync>>> {
        let name = file.display().to_string();
        let mut bytes = fs::read(file).map_err(|error| folder::unreadable(file, &error))?;
        let unusable = || {
            Error::input(format!("{name} is no private key that age can use")).help(
                "give an age identity file, or an ssh-ed25519 or ssh-rsa private key; `ssh-keygen -p` renews an old key's format",
            )
        };
        if Decryptor::new(ArmoredReader::new(&bytes[..])).is_ok() {
            let sealed = std::mem::take(&mut bytes);
            let open = |passphrase| with_passphrase(ArmoredReader::new(&sealed[..]), passphrase);
            self.passphrases.unlock(&name, open)?.read_to_end(&mut bytes).map_err(|_| unusable())?;
        }
        // A key that went through a variable or a web form has often lost its last newline.
        let bytes = [bytes.trim_ascii(), b"\n"].concat();
        match age::ssh::Identity::from_buffer(&bytes[..], None) {
            Ok(age::ssh::Identity::Encrypted(key)) => {
                let key = self.passphrases.unlock(&name, |passphrase| Ok(key.decrypt(passphrase).ok()))?;
                Ok(vec![Box::new(age::ssh::Identity::from(key))])
            }
            Ok(age::ssh::Identity::Unsupported(_)) => Err(unusable()),
            Ok(key) => Ok(vec![Box::new(key)]),
            Err(_) => {
                IdentityFile::from_buffer(&bytes[..]).map_err(|_| unusable())?.into_identities().map_err(|_| unusable())
            }
        }
    }
}

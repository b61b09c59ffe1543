//! Test fixtures: a real sshd on loopback, and an operator with a temporary home folder. Nothing outside temporary
//! folders is changed.
//!
//! The test owns the listener and starts `sshd -i` for each connection, so there is no port to
//! race for and no start to wait for, and it can count and cut connections.

use std::fs;
use std::io::Write as _;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt as _;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use secrecy::SecretString;
use tempfile::TempDir;

use crate::error::{Error, Kind, Result};
use crate::event::{Event, Events};
use crate::inventory::{HostKeys, Ssh};
use crate::ssh::laptop::Laptop;
use crate::ssh::{Dialer, Prompter, Session, Target};

pub const LONG: Duration = Duration::from_secs(60);
pub const PASSWORD: &str = "it's a $ecret";
const PASSWORD_HASH: &str =
    "$6$kpushtest$ogcOGAD/m4G36ShUNEsqqNrCoZhKBUykj5T5PNBiv0duAZKkYiHpHg8gp4Aq.9ggmYg9b/bNCgC91bkqRewQv0";

/// Returns whether the test must be skipped for lack of a program or of root, and prints why. In CI it fails instead.
pub fn lacks(programs: &[&str]) -> bool {
    let works = |script: &str| {
        let mut shell = Command::new("sh");
        let output = shell.args(["-c", script]).output().unwrap();
        output.status.success()
    };
    let mut all = ["/usr/sbin/sshd", "ssh", "ssh-keygen"].iter().chain(programs);
    let missing = match all.find(|program| !works(&format!("command -v {program}"))) {
        Some(program) => program,
        None if works("unshare -m true") => return false,
        None => "root, with mount namespaces",
    };
    let thread = std::thread::current();
    let message = format!("skipped {}: it needs {missing}", thread.name().unwrap());
    assert!(std::env::var_os("CI").is_none(), "{message}");
    // This writes to stderr directly, because the test harness hides what a passing test prints with `eprintln!`.
    writeln!(std::io::stderr(), "{message}").unwrap();
    true
}

pub fn write(path: impl AsRef<Path>, text: impl AsRef<[u8]>) {
    fs::create_dir_all(path.as_ref().parent().unwrap()).unwrap();
    fs::write(path, text).unwrap();
}

pub fn keygen(arguments: &[&str]) {
    let output = Command::new("ssh-keygen").args(arguments).output().unwrap();
    assert!(output.status.success(), "{output:?}");
}

/// Makes a key and returns its public half. `options` may override the type and passphrase.
pub fn new_key(path: &Path, options: &[&str]) -> String {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    let usual = ["-t", "ed25519", "-N", "", "-a", "1", "-f", text(path)];
    keygen(&[&usual, options].concat());
    fs::read_to_string(format!("{}.pub", path.display())).unwrap()
}

pub fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

pub async fn until(what: &str, condition: impl Fn() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < LONG, "never saw {what}");
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

/// Checks an error's kind, and that it says each of `words`.
#[track_caller]
pub fn fails<T>(result: Result<T>, kind: Kind, words: &[&str]) -> Error {
    let Err(error) = result else {
        panic!("succeeded, but should have failed with {words:?}");
    };
    assert_eq!(error.kind, kind, "{error}");
    for word in words {
        assert!(error.to_string().contains(word), "no {word:?} in {error}");
    }
    error
}

pub async fn stdout(session: &Session, script: &str) -> String {
    let output = session.run(script, b"", LONG).await.unwrap();
    assert_eq!((output.status, output.stderr.as_str()), (0, ""));
    String::from_utf8(output.stdout).unwrap()
}

pub async fn connect(dialer: &Dialer, target: Target) -> Result<Session> {
    dialer.connect_all(&[target]).await.remove(0)
}

fn scratch() -> TempDir {
    let folder = TempDir::with_prefix("kpush-ssh-").unwrap();
    fs::set_permissions(&folder, fs::Permissions::from_mode(0o755)).unwrap();
    folder
}

/// A host that runs a real sshd. Its users are `root`, `free` (sudo without a password), `asked` (sudo with one), `tty`
/// (`requiretty`), `plain` (no sudo), and `bash`, `tcsh` and `zsh`, who are like `free` with those login shells.
pub struct Host {
    folder: TempDir,
    pub port: u16,
    /// The public half of the host's Ed25519 key.
    pub key: String,
    state: Arc<ListenerState>,
}

#[derive(Default)]
struct ListenerState {
    connections: Mutex<Vec<TcpStream>>,
    /// How many of the next connections to hang up on.
    busy: AtomicUsize,
    closed: AtomicBool,
}

impl Host {
    pub fn start(authorized: &str, settings: &str) -> Self {
        let folder = scratch();
        let root = folder.path().to_owned();
        let at = root.display();
        let mut passwd = "sshd:x:99:99::/run/sshd:/bin/false\n".to_owned();
        let mut shadow = String::new();
        let users = ["root", "free", "asked", "tty", "plain", "bash", "tcsh", "zsh"];
        for (index, user) in users.into_iter().enumerate() {
            let id = if index == 0 { 0 } else { 61000 + index };
            let shell = if user.ends_with("sh") { user } else { "sh" };
            passwd += &format!("{user}:x:{id}:{id}::{at}/home:/bin/{shell}\n");
            shadow += &format!("{user}:{PASSWORD_HASH}:20000::::::\n");
        }
        write(root.join("home/.hushlogin"), "");
        write(root.join("etc/passwd"), passwd);
        write(root.join("etc/shadow"), shadow);
        write(root.join("etc/nsswitch.conf"), "passwd: files\nhosts: files\n");
        write(
            root.join("etc/pam.d/other"),
            format!(
                "auth optional pam_exec.so expose_authtok quiet log={at}/tries /bin/echo try\n\
                 auth required pam_unix.so use_first_pass nodelay\n\
                 account required pam_permit.so\nsession required pam_permit.so\n"
            ),
        );
        write(
            root.join("etc/sudoers"),
            "Defaults !fqdn, !syslog, badpass_message=\"Désolé\", passprompt=\"Mot de passe\"\n\
             Defaults:tty requiretty\n\
             free,tty,bash,tcsh,zsh ALL=(ALL) NOPASSWD: ALL\nasked ALL=(ALL) ALL\n",
        );
        write(root.join("authorized"), authorized);
        write(
            root.join("sshd_config"),
            format!(
                "{settings}\nHostKey {at}/key\nAuthorizedKeysFile {at}/authorized\nStrictModes no\n\
                 PasswordAuthentication no\nKbdInteractiveAuthentication no\nMaxSessions 1\n\
                 LogLevel VERBOSE\n"
            ),
        );
        let key = new_key(&root.join("key"), &[]);
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let state = Arc::<ListenerState>::default();
        std::thread::spawn({
            let state = Arc::clone(&state);
            move || serve(&listener, &root, &state)
        });
        Self { folder, port, key, state }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    /// Adds `settings` to sshd_config for later connections. They go first, because sshd takes the first value it
    /// finds.
    pub fn configure(&self, settings: &str) {
        let old = self.read("sshd_config");
        write(self.path("sshd_config"), format!("{settings}\n{old}"));
    }

    /// The host's name in known_hosts.
    pub fn name(&self) -> String {
        format!("[127.0.0.1]:{}", self.port)
    }

    pub fn target(&self, user: &str) -> Target {
        Target {
            machine: None,
            address: "127.0.0.1".into(),
            ssh: Ssh {
                user: Some(user.into()),
                port: Some(self.port),
                host_keys: HostKeys::AcceptNew,
                ..Ssh::default()
            },
        }
    }

    pub fn connections(&self) -> usize {
        self.state.connections.lock().unwrap().len()
    }

    /// How many passwords PAM has been given.
    pub fn password_tries(&self) -> usize {
        self.read("tries").lines().filter(|line| *line == "try").count()
    }

    /// Returns a script that reads no input, and runs until the host's folder is removed.
    pub fn endless_script(&self) -> String {
        let runs = self.path("runs");
        format!("echo >>{0}; while [ -e {0} ]; do sleep 0.2; done", text(&runs))
    }

    pub async fn started(&self, runs: usize) {
        until("the script start", || self.read("runs").len() == runs).await;
    }

    pub fn hang_up_on_next(&self, count: usize) {
        self.state.busy.store(count, SeqCst);
    }

    pub fn cut(&self) {
        for stream in self.state.connections.lock().unwrap().iter() {
            let _ = stream.shutdown(Shutdown::Both);
        }
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        self.cut();
        self.state.closed.store(true, SeqCst);
        let _wake = TcpStream::connect(("127.0.0.1", self.port));
    }
}

fn serve(listener: &TcpListener, root: &Path, state: &ListenerState) {
    for stream in listener.incoming().map(Result::unwrap) {
        if state.closed.load(SeqCst) {
            return;
        }
        if state.busy.load(SeqCst) > 0 {
            state.busy.fetch_sub(1, SeqCst);
            continue;
        }
        let copy = || stream.try_clone().unwrap();
        state.connections.lock().unwrap().push(copy());
        let mut sshd = Command::new("unshare");
        sshd.args(["-m", "sh", "-c", include_str!("sshd.sh"), "sshd.sh", text(root)])
            .stdin(OwnedFd::from(copy()))
            .stdout(OwnedFd::from(copy()))
            .stderr(Stdio::inherit());
        std::thread::spawn(move || {
            sshd.status().unwrap();
            let _ = stream.shutdown(Shutdown::Both);
        });
    }
}

/// The operator's side: a home folder with `~/.ssh/id_ed25519`, and someone to answer prompts.
pub struct Operator {
    folder: TempDir,
    pub key: String,
    pub person: Arc<Person>,
    pub warnings: Arc<Mutex<Vec<String>>>,
}

#[derive(Default)]
pub struct Person {
    pub agrees: AtomicBool,
    pub secrets: Mutex<Vec<&'static str>>,
    asked: Mutex<Vec<String>>,
}

impl Prompter for Person {
    fn confirm(&self, question: &str) -> bool {
        self.asked.lock().unwrap().push(question.into());
        self.agrees.load(SeqCst)
    }

    fn secret(&self, prompt: &str) -> Option<SecretString> {
        self.asked.lock().unwrap().push(prompt.into());
        let mut secrets = self.secrets.lock().unwrap();
        (!secrets.is_empty()).then(|| secrets.remove(0).into())
    }
}

impl Operator {
    pub fn new() -> Self {
        let folder = scratch();
        Self {
            key: new_key(&folder.path().join(".ssh/id_ed25519"), &[]),
            folder,
            person: Arc::default(),
            warnings: Arc::default(),
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn host(&self) -> Host {
        Host::start(&self.key, "")
    }

    pub fn will_type(&self, secrets: &[&'static str]) {
        *self.person.secrets.lock().unwrap() = secrets.to_vec();
    }

    /// Returns the prompts that were shown since the last call.
    pub fn asked(&self) -> Vec<String> {
        std::mem::take(&mut self.person.asked.lock().unwrap())
    }

    pub fn on_terminal(&self) -> Dialer {
        let person: Arc<dyn Prompter> = self.person.clone();
        Dialer::on(self.laptop(), Some(person), Events::discard())
    }

    /// Returns a dialer that has no terminal, and so cannot prompt.
    pub fn dialer(&self) -> Dialer {
        self.dialer_with(|_| {})
    }

    pub fn dialer_with(&self, change: impl FnOnce(&mut Laptop)) -> Dialer {
        let mut laptop = self.laptop();
        change(&mut laptop);
        let warnings = Arc::clone(&self.warnings);
        let events = Events::new(move |event| {
            if let Event::Warning { message } = event {
                warnings.lock().unwrap().push(message);
            }
        });
        Dialer::on(laptop, None, events)
    }

    fn laptop(&self) -> Laptop {
        // Without this setting, `ssh -G` would point at this machine's real global known_hosts file.
        let config = self.path(".ssh/config");
        if config.exists() {
            let global = self.path("etc/ssh_known_hosts");
            let setting = format!("GlobalKnownHostsFile {}\n", global.display());
            write(self.path("etc/ssh_config"), setting);
        }
        Laptop {
            home: self.folder.path().to_owned(),
            user: "free".into(),
            folder: self.path("cluster"),
            system: self.path("etc"),
            ssh_program: "ssh".into(),
            agent: None,
            sudo_password: None,
        }
    }
}

pub async fn skip(time: Duration) {
    tokio::time::pause();
    tokio::time::advance(time).await;
    tokio::time::resume();
}

//! Tests how the login user's shell becomes a root shell.

use super::fixture::*;
use crate::error::Kind;
use crate::ssh::Dialer;

fn with_variable(operator: &Operator, password: &str) -> Dialer {
    operator.dialer_with(|laptop| laptop.sudo_password = Some(password.into()))
}

#[tokio::test]
async fn any_login_shell_will_do_however_much_it_says() {
    if lacks(&["sudo", "bash", "tcsh", "zsh"]) {
        return;
    }
    let operator = Operator::new();
    let host = operator.host();
    write(host.path("banner"), "Authorised use only\n");
    host.configure(&format!("Banner {}", text(&host.path("banner"))));
    for file in [".bashrc", ".cshrc", ".zshenv"] {
        let chatter = "printf 'Welcome'; sh -c 'printf oops >&2'; umask 0\n";
        write(host.path("home").join(file), chatter);
    }
    let targets = ["bash", "tcsh", "zsh"].map(|user| host.target(user));
    for session in operator.dialer().connect_all(&targets).await {
        assert_eq!(stdout(&session.unwrap(), "id -u; umask").await, "0\n0077\n");
    }
}

/// Like every host in these tests, this one has no SFTP and sets `MaxSessions` to 1.
#[tokio::test]
async fn a_hardened_host_in_another_language_takes_scripts_and_uploads() {
    if lacks(&["sudo"]) {
        return;
    }
    let operator = Operator::new();
    let host = operator.host();
    host.configure("DisableForwarding yes\nPermitTTY no\nSetEnv LC_ALL=fr_FR.UTF-8 LANGUAGE=fr TMOUT=1");
    write(host.path("noexec-tmp"), "");
    write(host.path("home/.bashrc"), "umask 777; PATH=/nowhere\n");
    write(host.path("etc/sudoers"), host.read("etc/sudoers") + "Defaults use_pty, umask=0777, timestamp_timeout=0\n");
    write(operator.path("program"), "#!/bin/sh\n");
    let targets = ["root", "asked", "bash"].map(|user| host.target(user));
    for session in with_variable(&operator, PASSWORD).connect_all(&targets).await {
        let script = "f=$(mktemp); cat >$f; chmod +x $f; $f; echo $? $(id -u) $(umask) $LC_ALL $(wc -c <$f); rm $f";
        let output = session.unwrap().run_with_file(script, &operator.path("program"), 0, &|_| {}).await.unwrap();
        assert_eq!(String::from_utf8(output.stdout).unwrap(), "126 0 0077 C 10\n");
    }
}

#[tokio::test]
async fn the_password_is_asked_once_and_only_when_sudo_wants_it() {
    if lacks(&["sudo"]) {
        return;
    }
    let operator = Operator::new();
    let host = operator.host();
    let unasked = connect(&operator.dialer(), host.target("asked")).await;
    fails(unasked, Kind::Failed, &["KPUSH_SUDO_PASSWORD"]);

    operator.will_type(&[PASSWORD]);
    let targets = ["asked", "free", "asked", "root"].map(|user| host.target(user));
    for session in operator.on_terminal().connect_all(&targets).await {
        assert_eq!(stdout(&session.unwrap(), "id -u; cat").await, "0\n");
    }
    assert_eq!(operator.asked(), ["sudo password for asked"]);

    let given = connect(&with_variable(&operator, PASSWORD), host.target("asked")).await;
    assert_eq!(stdout(&given.unwrap(), "id -u").await, "0\n");
    assert_eq!(host.password_tries(), 3);
}

#[tokio::test]
async fn a_wrong_password_is_tried_once_on_one_host() {
    if lacks(&["sudo"]) {
        return;
    }
    let operator = Operator::new();
    for setting in ["", "Defaults passwd_tries=1\n"] {
        let hosts = [operator.host(), operator.host()];
        for host in &hosts {
            write(host.path("etc/sudoers"), host.read("etc/sudoers") + setting);
        }
        let targets = hosts.each_ref().map(|host| host.target("asked"));
        let dialer = with_variable(&operator, "hunter2");
        for _ in 0..2 {
            for refused in dialer.connect_all(&targets).await {
                let error = fails(refused, Kind::Failed, &["sudo refused the password"]);
                assert!(!error.to_string().contains("hunter2"));
            }
        }
        assert_eq!(hosts[0].password_tries() + hosts[1].password_tries(), 1);
    }
}

#[tokio::test]
async fn each_way_of_having_no_root_names_its_fix() {
    if lacks(&["sudo"]) {
        return;
    }
    let operator = Operator::new();
    let host = operator.host();
    let dialer = with_variable(&operator, PASSWORD);
    let tty = connect(&dialer, host.target("tty")).await;
    fails(tty, Kind::Failed, &["Defaults:tty !requiretty"]);
    let plain = connect(&dialer, host.target("plain")).await;
    fails(plain, Kind::Failed, &["not in the sudoers"]);
    let two_lines = connect(&with_variable(&operator, "a\nb"), host.target("asked")).await;
    fails(two_lines, Kind::Failed, &["line break"]);

    write(host.path("no-sudo"), "");
    let bare = connect(&dialer, host.target("free")).await;
    fails(bare, Kind::Failed, &["sudo is not installed"]);

    host.configure("ForceCommand echo Please log in as ubuntu");
    let forced = connect(&dialer, host.target("root")).await;
    fails(forced, Kind::Failed, &["Please log in as ubuntu"]);
}

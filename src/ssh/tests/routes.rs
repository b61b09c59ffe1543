//! Reaching a host: ssh_config, bastions, proxies, and hosts that do not answer.

use std::path::Path;
use std::sync::atomic::Ordering::SeqCst;

use tokio::net::{TcpListener, TcpSocket, TcpStream};

use super::fixture::*;
use crate::error::Kind;
use crate::inventory::{HostKeys, Ssh};
use crate::ssh::Target;

const CONFIG: &str = ".ssh/config";

fn alias(name: &str) -> Target {
    Target { address: name.into(), ssh: Ssh::default(), machine: None }
}

fn behind(jump: &[&Host], host: &Host) -> Target {
    let hop = |bastion: &&Host| format!("plain@127.0.0.1:{}", bastion.port);
    let mut target = host.target("root");
    target.ssh.jump = Some(jump.iter().map(hop).collect::<Vec<_>>().join(","));
    target
}

fn on_port(host: &Host, port: u16) -> Target {
    let mut target = host.target("root");
    target.ssh.port = Some(port);
    target
}

/// Holds a port on which nothing listens.
fn dead_port() -> (TcpSocket, u16) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let port = socket.local_addr().unwrap().port();
    (socket, port)
}

#[tokio::test]
async fn ssh_config_is_read_from_home_and_the_inventory_outranks_it() {
    if lacks(&["sudo"]) {
        return;
    }
    let operator = Operator::new();
    let host = Host::start(&new_key(&operator.path("keys/127.0.0.1"), &[]), "");
    let included = operator.path(".ssh/more");
    write(operator.path(CONFIG), format!("Include {}\nHost web\n HostName 127.0.0.1\n", text(&included)));
    write(
        included,
        format!(
            "Match originalhost web\n Port {}\n User free\n IdentityFile ~/keys/%h\n \
             HostKeyAlias shop\n StrictHostKeyChecking accept-new\n",
            host.port
        ),
    );
    let mut as_root = alias("web");
    as_root.ssh.user = Some("root".into());
    let sessions = operator.dialer().connect_all(&[alias("web"), as_root]).await;
    for (session, sudoer) in sessions.into_iter().zip(["free\n", "\n"]) {
        let session = session.unwrap();
        assert_eq!(session.hostname(), "127.0.0.1");
        assert_eq!(stdout(&session, "echo $SUDO_USER").await, sudoer);
    }
    let known = std::fs::read_to_string(operator.path(".ssh/known_hosts")).unwrap();
    assert!(known.starts_with("shop ssh-ed25519 ") && known.lines().count() == 1);

    write(operator.path(CONFIG), "Port many\n");
    let bad = connect(&operator.dialer(), host.target("root")).await;
    fails(bad, Kind::Failed, &["SSH configuration", "config line 1"]);
}

#[tokio::test]
async fn ssh_is_run_only_for_a_configuration_and_is_never_required() {
    if lacks(&[]) {
        return;
    }
    let operator = Operator::new();
    let host = operator.host();
    let usual =
        format!("Include {}/*.conf\nHost *\n#   Port 22\n    SendEnv LANG\n", text(&operator.path("etc/ssh_config.d")));
    write(operator.path("etc/ssh_config"), usual);
    for warnings in [0, 1] {
        let dialer = operator.dialer_with(|laptop| laptop.ssh_program = operator.path("absent"));
        for session in dialer.connect_all(&vec![host.target("root"); 2]).await {
            session.unwrap();
        }
        assert_eq!(operator.warnings.lock().unwrap().len(), warnings);
        write(operator.path("etc/ssh_config.d/site.conf"), "User admin\n");
    }
}

#[tokio::test]
async fn hosts_share_one_connection_to_each_bastion_of_a_chain() {
    if lacks(&[]) {
        return;
    }
    let operator = Operator::new();
    operator.person.agrees.store(true, SeqCst);
    let [outer, inner, host] = [(); 3].map(|()| operator.host());
    outer.configure(&format!("PermitOpen 127.0.0.1:{}", inner.port));
    let mut target = behind(&[&outer, &inner], &host);
    target.ssh.host_keys = HostKeys::Ask;
    let sessions = operator.on_terminal().connect_all(&vec![target; 4]).await;
    let sessions: Vec<_> = sessions.into_iter().map(Result::unwrap).collect();
    // Each bastion has had two connections: one that found its key unknown, and one after the key was confirmed.
    assert_eq!((outer.connections(), inner.connections()), (2, 2));
    assert_eq!(operator.asked().len(), 3);
    let input = vec![7; 5 << 20];
    assert!(sessions[0].run("cat", &input, LONG).await.unwrap().stdout == input);

    let upload = operator.path("upload");
    std::fs::File::create(&upload).unwrap().set_len(1 << 30).unwrap();
    let cut_midway = |sent| {
        if sent == 4 << 20 {
            outer.cut();
        }
    };
    let result = sessions[0].run_with_file("wc -c", &upload, 0, &cut_midway).await;
    fails(result, Kind::Unreachable, &["connection broke"]);
    assert_eq!(stdout(&sessions[0], "echo back").await, "back\n");
    assert_eq!((outer.connections(), inner.connections()), (3, 3));
}

#[tokio::test]
async fn a_bastion_s_troubles_are_told_from_the_host_s() {
    if lacks(&[]) {
        return;
    }
    let operator = Operator::new();
    let (bastion, host) = (operator.host(), operator.host());
    let (_held, port) = dead_port();
    let mut down = behind(&[&bastion], &host);
    down.ssh.port = Some(port);
    let result = connect(&operator.dialer(), down).await;
    fails(result, Kind::Unreachable, &["the bastion cannot connect"]);

    let targets = vec![behind(&[&bastion], &host); 3];
    bastion.configure("AllowTcpForwarding no");
    let result = connect(&operator.dialer(), targets[0].clone()).await;
    fails(result, Kind::Failed, &["AllowTcpForwarding"]);

    write(bastion.path("authorized"), "");
    for result in operator.dialer().connect_all(&targets).await {
        fails(result, Kind::Failed, &["bastion 127.0.0.1: cannot log in"]);
    }
    assert_eq!((bastion.connections(), host.connections()), (3, 0));
}

#[tokio::test]
async fn proxy_jump_and_proxy_command_come_from_ssh_config() {
    if lacks(&["bash"]) {
        return;
    }
    let operator = Operator::new();
    let (bastion, host) = (operator.host(), operator.host());
    let (gate, port, used) = (bastion.port, host.port, operator.path("used"));
    write(
        operator.path(CONFIG),
        format!(
            "Host web\n ProxyJump gate\n Port {port}\n\
             Host gate\n Port {gate}\n ProxyCommand bash -c \
             'echo %n %r >{}; exec 3<>/dev/tcp/%h/%p; cat <&3 & cat >&3'\n\
             Host broken\n ProxyCommand sh -c 'echo token expired >&2'\n\
             Host hen\n ProxyJump egg\nHost egg\n ProxyJump hen\n\
             Host *\n HostName 127.0.0.1\n User root\n Port {port}\n StrictHostKeyChecking no\n",
            text(&used)
        ),
    );
    let targets = ["web", "broken", "hen"].map(alias);
    let mut results = operator.dialer().connect_all(&targets).await;
    assert_eq!(stdout(&results.remove(0).unwrap(), "echo in").await, "in\n");
    assert_eq!(std::fs::read_to_string(used).unwrap(), "gate root\n");
    fails(results.remove(0), Kind::Unreachable, &["token expired"]);
    fails(results.remove(0), Kind::Failed, &["ProxyJump none"]);
}

#[tokio::test]
async fn hosts_that_do_not_answer_are_unreachable_and_results_keep_their_order() {
    if lacks(&[]) {
        return;
    }
    let operator = Operator::new();
    write(operator.path(CONFIG), "ConnectTimeout 1\n");
    let [host, swamped] = [(); 2].map(|()| operator.host());
    let silent = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (_held, port) = dead_port();
    swamped.hang_up_on_next(usize::MAX);
    let targets = [on_port(&host, silent.local_addr().unwrap().port()), on_port(&host, port), swamped.target("root")];
    let results = operator.dialer().connect_all(&targets).await;
    for (result, words) in results.into_iter().zip(["within 1s", "refused", "MaxStartups"]) {
        fails(result, Kind::Unreachable, &[words]);
    }
}

#[tokio::test]
async fn a_busy_sshd_is_tried_again_and_a_dropped_session_ends_its_shell() {
    if lacks(&[]) {
        return;
    }
    let operator = Operator::new();
    let host = operator.host();
    host.hang_up_on_next(2);
    let session = connect(&operator.dialer(), host.target("root")).await.unwrap();
    let program = stdout(&session, "printf /proc/$$/exe").await;
    assert!(Path::new(&program).exists());
    drop(session);
    until("the shell end", || !Path::new(&program).exists()).await;
}

#[tokio::test]
async fn keepalives_notice_a_host_that_falls_silent() {
    if lacks(&[]) {
        return;
    }
    let operator = Operator::new();
    write(operator.path(CONFIG), "ServerAliveInterval 1\nServerAliveCountMax 2\n");
    let host = operator.host();
    let relay = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let target = on_port(&host, relay.local_addr().unwrap().port());
    let mut carry = Box::pin(async {
        let mut near = relay.accept().await?.0;
        let mut far = TcpStream::connect(("127.0.0.1", host.port)).await?;
        tokio::io::copy_bidirectional(&mut near, &mut far).await
    });
    let dialer = operator.dialer();
    let session = tokio::select! {
        session = connect(&dialer, target) => session.unwrap(),
        end = &mut carry => panic!("the relay ended: {end:?}"),
    };
    // The relay is no longer polled, so the connection stays open but goes silent, and only keepalives can notice.
    fails(session.run("true", b"", LONG).await, Kind::Unreachable, &["connection broke"]);
}

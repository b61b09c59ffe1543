//! Opens one SSH connection and performs its handshake. A `Connection` exists only once its host key is verified.

use std::process::Stdio;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use russh::client::{self, DisconnectReason, Handle};
use russh::keys::{Algorithm, PublicKeyOrCertificate};
use russh::{ChannelOpenFailure, Preferred, kex};
use tokio::io::{AsyncRead, AsyncReadExt as _, AsyncWrite, BufReader};
use tokio::net::TcpStream;
use tokio::process::{Child, Command};
use tokio::task::JoinHandle;

use super::endpoint::{Endpoint, Via};
use super::trust::{Expected, Trust, UnknownKey};
use super::{lock, output_tail};
use crate::error::Error;
use crate::inventory::HostKeys;

const RELAY_BUFFER: usize = 64 << 10;
/// The number of the error EMFILE, which is the same on Linux and macOS.
const TOO_MANY_OPEN_FILES: i32 = 24;
const CHECK_HOST: &str = "check that the host is up, and that its address and port are right";

/// Why there is no connection, sorted by what can be done about it.
#[derive(Clone, Debug)]
pub enum ConnectError {
    /// The host's key is not known. Connecting again will work if the operator accepts it.
    Unknown(Box<UnknownKey>),
    /// The host hung up before the handshake ended, as a busy sshd does, so another try may work.
    Dropped(Error),
    Final(Error),
}

impl From<Error> for ConnectError {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

impl From<russh::Error> for ConnectError {
    fn from(error: russh::Error) -> Self {
        use russh::Error::{ConnectionTimeout, Disconnect, HUP, IO, KeepaliveTimeout, SendError};
        match error {
            IO(_) | Disconnect | HUP | SendError | ConnectionTimeout | KeepaliveTimeout => Self::Dropped(
                Error::unreachable("the connection closed during the SSH handshake")
                    .evidence(error.to_string())
                    .help("see sshd's log on the host; `MaxStartups` may be too low"),
            ),
            _ => Self::Final(
                Error::failed("the SSH handshake failed")
                    .evidence(output_tail(error.to_string().as_bytes()))
                    .help("check that this port is sshd's, and compare with `ssh -v`"),
            ),
        }
    }
}

impl ConnectError {
    pub fn map(self, change: impl FnOnce(Error) -> Error) -> Self {
        match self {
            Self::Unknown(unknown) => Self::Unknown(unknown),
            Self::Dropped(error) => Self::Dropped(change(error)),
            Self::Final(error) => Self::Final(change(error)),
        }
    }

    pub fn into_error(self) -> Error {
        match self {
            Self::Unknown(unknown) => unknown.refusal(
                "check the fingerprint and add the key to known_hosts, run kpush on a terminal, \
                 or set `host_keys = \"accept-new\"` under [ssh]",
            ),
            Self::Dropped(error) | Self::Final(error) => error,
        }
    }
}

/// An SSH connection to a verified host. It closes once it and all of its channels are dropped.
pub struct Connection {
    pub handle: Handle<Verifier>,
    disconnect_reason: Arc<Mutex<Option<String>>>,
    _bastion: Option<Arc<Connection>>,
    _proxy: Option<Proxy>,
}

trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Stream for T {}

impl Connection {
    /// Connects to `endpoint` and verifies its host key. If it is behind a bastion, `bastion` is the connection to
    /// that.
    pub async fn open(
        endpoint: &Endpoint,
        bastion: Option<Arc<Self>>,
        trust: &Arc<Trust>,
    ) -> Result<Self, ConnectError> {
        let expected = trust.expect(endpoint).await?;
        let config = Arc::new(client::Config {
            preferred: preferred(&expected),
            keepalive_interval: Some(endpoint.keepalive_interval),
            keepalive_max: endpoint.keepalive_count,
            // A channel whose buffer is full blocks its whole connection, and a bastion's connection carries many
            // hosts, so the buffer is large.
            channel_buffer_size: 4096,
            ..client::Config::default()
        });
        let disconnect_reason = Arc::default();
        let verifier =
            Verifier { expected, trust: Arc::clone(trust), disconnect_reason: Arc::clone(&disconnect_reason) };
        let mut proxy = None;
        let handshake = async {
            let stream = match (&bastion, &endpoint.via) {
                (Some(bastion), _) => bastion.tunnel(endpoint).await?,
                (None, Via::Command(command)) => {
                    let (started, stream) = Proxy::start(command)?;
                    proxy = Some(started);
                    stream
                }
                (None, _) => dial(endpoint).await?,
            };
            client::connect_stream(config, stream, verifier).await
        };
        let timeout = endpoint.connect_timeout;
        let outcome = tokio::time::timeout(timeout, handshake).await;
        let outcome = outcome.unwrap_or_else(|_| {
            let (address, seconds) = (endpoint.address(), timeout.as_secs());
            let message = format!("no answer from {address} within {seconds}s");
            Err(Error::unreachable(message).help(CHECK_HOST).into())
        });
        match (outcome, proxy) {
            (Ok(handle), proxy) => Ok(Self { handle, disconnect_reason, _bastion: bastion, _proxy: proxy }),
            (Err(failure), Some(proxy)) => {
                let error_output = proxy.error_output().await;
                Err(failure.map(|error| error.evidence(error_output)))
            }
            (Err(failure), None) => Err(failure),
        }
    }

    pub fn is_closed(&self) -> bool {
        self.handle.is_closed()
    }

    /// The reason that the host gave for hanging up, if it did.
    pub fn disconnect_reason(&self) -> Option<String> {
        lock(&self.disconnect_reason).clone()
    }

    async fn tunnel(&self, to: &Endpoint) -> Result<Box<dyn Stream>, ConnectError> {
        let (host, port) = (&to.hostname, to.port.into());
        let open = self.handle.channel_open_direct_tcpip(host, port, "127.0.0.1", 0);
        let address = to.address();
        match open.await {
            Ok(channel) => Ok(relay(channel.into_stream())),
            Err(russh::Error::ChannelOpenFailure(ChannelOpenFailure::AdministrativelyProhibited)) => {
                Err(Error::failed(format!("the bastion may not forward to {address}"))
                    .help("allow it with `AllowTcpForwarding` and `PermitOpen` in its sshd_config")
                    .into())
            }
            Err(russh::Error::ChannelOpenFailure(_)) => {
                Err(Error::unreachable(format!("the bastion cannot connect to {address}")).help(CHECK_HOST).into())
            }
            Err(error) => Err(ConnectError::Dropped(
                Error::unreachable("the connection to the bastion broke")
                    .evidence(error.to_string())
                    .help("check that the bastion is up"),
            )),
        }
    }
}

/// Copies between a bastion's tunnel and an in-memory stream, and closes that stream when either direction ends. russh
/// never wakes a writer whose connection has ended, so without this a host's connection would hang when its bastion's
/// breaks.
fn relay(tunnel: impl Stream + 'static) -> Box<dyn Stream> {
    let (near, far) = tokio::io::duplex(RELAY_BUFFER);
    tokio::spawn(async move {
        let (from_host, mut to_host) = tokio::io::split(tunnel);
        let (from_kpush, mut to_kpush) = tokio::io::split(far);
        let mut from_host = BufReader::with_capacity(RELAY_BUFFER, from_host);
        let mut from_kpush = BufReader::with_capacity(RELAY_BUFFER, from_kpush);
        tokio::select! {
            _ = tokio::io::copy_buf(&mut from_host, &mut to_kpush) => {}
            _ = tokio::io::copy_buf(&mut from_kpush, &mut to_host) => {}
        }
    });
    Box::new(near)
}

async fn dial(endpoint: &Endpoint) -> Result<Box<dyn Stream>, Error> {
    let refused = |error: std::io::Error| {
        let message = format!("cannot connect to {}", endpoint.address());
        match error.raw_os_error() {
            Some(TOO_MANY_OPEN_FILES) => {
                Error::failed(message).help("each host takes an open file: raise `ulimit -Hn`")
            }
            _ => Error::unreachable(message).help(CHECK_HOST),
        }
        .evidence(error.to_string())
    };
    let address = (endpoint.hostname.as_str(), endpoint.port);
    let stream = TcpStream::connect(address).await.map_err(refused)?;
    // Without TCP_NODELAY, every small request waits some 40 ms for a delayed acknowledgement.
    stream.set_nodelay(true).map_err(refused)?;
    Ok(Box::new(stream))
}

fn preferred(expected: &Expected) -> Preferred {
    let mut keys = Preferred::DEFAULT.key.to_vec();
    // RSA with no hash named means SHA-1, which OpenSSH no longer accepts either.
    keys.retain(|algorithm| *algorithm != Algorithm::Rsa { hash: None });
    let (certified, plain) = expected.wanted(&keys);
    let mut ciphers = Preferred::DEFAULT.cipher.to_vec();
    // AES-GCM comes first, because it is the fastest cipher on processors with AES instructions.
    ciphers.sort_by_key(|name| !name.as_ref().contains("-gcm"));
    // The NIST curves are added for hosts in FIPS mode, which share no other key exchange with kpush. They come last.
    let mut exchanges = Preferred::DEFAULT.kex.to_vec();
    exchanges.extend([kex::ECDH_SHA2_NISTP256, kex::ECDH_SHA2_NISTP384, kex::ECDH_SHA2_NISTP521]);
    Preferred {
        kex: exchanges.into(),
        host_key_certificates: certified.into(),
        key: plain.into(),
        cipher: ciphers.into(),
        ..Preferred::DEFAULT
    }
}

pub struct Verifier {
    expected: Expected,
    trust: Arc<Trust>,
    disconnect_reason: Arc<Mutex<Option<String>>>,
}

impl client::Handler for Verifier {
    type Error = ConnectError;

    async fn check_server_key(&mut self, key: &PublicKeyOrCertificate) -> Result<bool, ConnectError> {
        let Some(unknown) = self.expected.verify(key).await? else {
            return Ok(true);
        };
        match self.expected.policy {
            HostKeys::AcceptNew => Ok(self.trust.accept(&unknown).map(|()| true)?),
            HostKeys::Ask => Err(ConnectError::Unknown(Box::new(unknown))),
            HostKeys::Strict => {
                Err(unknown.refusal("checking is strict: verify the fingerprint and add the key to known_hosts").into())
            }
        }
    }

    async fn disconnected(&mut self, reason: DisconnectReason<ConnectError>) -> Result<(), ConnectError> {
        match reason {
            DisconnectReason::ReceivedDisconnect(info) => {
                *lock(&self.disconnect_reason) = Some(output_tail(info.message.as_bytes()));
                Ok(())
            }
            DisconnectReason::Error(failure) => Err(failure),
        }
    }
}

/// A running `ProxyCommand`, which ends when it is dropped.
struct Proxy {
    child: Child,
    stderr: JoinHandle<Vec<u8>>,
}

impl Proxy {
    fn start(command: &str) -> Result<(Self, Box<dyn Stream>), Error> {
        let failed = |reason: String| {
            Error::failed("cannot start the ProxyCommand")
                .evidence(reason)
                .help("check `ProxyCommand` in ~/.ssh/config")
        };
        let mut child = Command::new("/bin/sh")
            // The proxy ignores Ctrl-C, which reaches the whole process group, because running steps need their
            // connection in order to finish.
            .args(["-c", &format!("trap '' INT; exec {command}")])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .map_err(|error| failed(error.to_string()))?;
        let pipes = (child.stdin.take(), child.stdout.take(), child.stderr.take());
        let (Some(stdin), Some(stdout), Some(mut stderr)) = pipes else {
            return Err(failed("it has no pipes".to_owned()));
        };
        let stderr = tokio::spawn(async move {
            let mut kept = Vec::new();
            // Only the start of stderr is kept, but the rest is drained so that the command never blocks on a full
            // pipe.
            let _ = (&mut stderr).take(16 << 10).read_to_end(&mut kept).await;
            let _ = tokio::io::copy(&mut stderr, &mut tokio::io::sink()).await;
            kept
        });
        let stream = Box::new(tokio::io::join(stdout, stdin));
        Ok((Self { child, stderr }, stream))
    }

    async fn error_output(self) -> String {
        drop(self.child);
        match tokio::time::timeout(Duration::from_secs(1), self.stderr).await {
            Ok(Ok(said)) if !said.is_empty() => format!("ProxyCommand: {}", output_tail(&said)),
            _ => String::new(),
        }
    }
}

//! A web server on loopback that answers as each test tells it to.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

#[derive(Clone)]
pub enum Reply {
    Body(Vec<u8>),
    /// A status, with one header line.
    Status(u16, String),
    /// Promises more than it sends, and hangs up.
    Cut,
    /// Promises more than it sends, and waits for the client to leave.
    Stall,
}

#[derive(Default)]
struct State {
    /// The replies for each path, in the order in which they are given. The last one repeats.
    routes: BTreeMap<String, Vec<Reply>>,
    /// The request line and headers of each request received.
    requests: Vec<String>,
}

pub struct Server {
    pub address: String,
    state: Arc<Mutex<State>>,
}

impl Server {
    pub async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let server = Self { address: listener.local_addr().unwrap().to_string(), state: Arc::default() };
        let state = server.state.clone();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(answer(stream, state.clone()));
            }
        });
        server
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address)
    }

    pub fn serve(&self, path: &str, body: impl AsRef<[u8]>) {
        self.script(path, [Reply::Body(body.as_ref().to_vec())]);
    }

    pub fn script(&self, path: &str, replies: impl Into<Vec<Reply>>) {
        let routes = &mut self.state.lock().unwrap().routes;
        routes.insert(path.to_owned(), replies.into());
    }

    /// Returns the requests that were received since the last call.
    pub fn requests(&self) -> Vec<String> {
        std::mem::take(&mut self.state.lock().unwrap().requests)
    }
}

async fn answer(stream: TcpStream, state: Arc<Mutex<State>>) -> std::io::Result<()> {
    let (mut stream, mut head) = (BufReader::new(stream), String::new());
    while stream.read_line(&mut head).await? > 2 {}
    let reply = {
        let mut state = state.lock().unwrap();
        state.requests.push(head.clone());
        match state.routes.get_mut(head.split([' ', '?']).nth(1).unwrap_or_default()) {
            Some(replies) if replies.len() > 1 => replies.remove(0),
            Some(replies) => replies[0].clone(),
            None => Reply::Status(404, "server: test".to_owned()),
        }
    };
    let (status, header, length, body) = match &reply {
        Reply::Body(body) => (200, "server: test", body.len(), body.as_slice()),
        Reply::Status(status, header) => (*status, header.as_str(), 0, &b""[..]),
        Reply::Cut | Reply::Stall => (200, "server: test", 100, &b"\x7fELF"[..]),
    };
    let head = format!("HTTP/1.1 {status} Test\r\n{header}\r\ncontent-length: {length}\r\nconnection: close\r\n\r\n");
    stream.write_all(&[head.as_bytes(), body].concat()).await?;
    if matches!(reply, Reply::Stall) {
        stream.read_to_end(&mut Vec::new()).await?;
    }
    Ok(())
}

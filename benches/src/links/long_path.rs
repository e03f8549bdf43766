//! A relay on loopback that gives a TCP connection a long round trip.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::mpsc::sync_channel;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::Result;

const CHUNK_LEN: usize = 64 << 10;
/// 2 MiB for half of a round trip. By default Linux lets a socket send 4 MiB in a whole one.
const CHUNKS: usize = 32;

/// Its drop waits until the client has closed its socket, and the server has had the last bytes.
pub(crate) struct Relay(Option<JoinHandle<Result<()>>>);

impl Relay {
    /// Relays one connection to `address`, which becomes the address to dial.
    pub(crate) fn start(address: &mut String, round_trip: Duration) -> Result<Self> {
        let server = address.trim_start_matches("tcp://");
        let (listener, far) = (TcpListener::bind("127.0.0.1:0")?, TcpStream::connect(server)?);
        *address = address.replace(server, &listener.local_addr()?.to_string());
        Ok(Self(Some(thread::spawn(move || {
            let near = listener.accept()?.0;
            let back = (far.try_clone()?, near.try_clone()?);
            thread::spawn(move || delay(back.0, back.1, round_trip / 2));
            delay(near, far, round_trip / 2)
        }))))
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        let _ = self.0.take().map(JoinHandle::join);
    }
}

fn delay(mut from: TcpStream, mut to: TcpStream, by: Duration) -> Result<()> {
    to.set_nodelay(true)?;
    let (sent, under_way) = sync_channel(CHUNKS);
    thread::spawn(move || {
        let mut chunk = vec![0; CHUNK_LEN];
        while let Ok(len @ 1..) = from.read(&mut chunk)
            && sent.send((Instant::now() + by, chunk[..len].to_vec())).is_ok()
        {}
    });
    for (due, chunk) in under_way {
        thread::sleep(due.saturating_duration_since(Instant::now()));
        to.write_all(&chunk)?;
    }
    Ok(to.shutdown(Shutdown::Write)?)
}

//! Sends a connection request without blocking the runtime.
//!
//! On iWARP, `rdma_connect` returns only once TCP has connected or given up, which takes about two
//! minutes. Destroying the id or its queue pair then blocks until the peer replies or the driver
//! gives up, after 10 s on siw. Neither wait can be cancelled, so a thread has the attempt until both
//! are over. It is not of Tokio's pool, whose shutdown would wait for it.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;
use std::{future, io, thread};

use tokio::net::TcpSocket;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use verbstream_verbs::{ConnectParams, Transport};

use super::events::Events;
use crate::listener::BACKLOG;
use crate::{Error, Result, lock};

/// The most attempts in the process that have a thread. Further ones wait, and can be cancelled.
static THREADS: Semaphore = Semaphore::const_new(BACKLOG);
/// The most attempts that wait for a silent host. Each keeps its locked memory, and 8 MiB hold five.
const TURNS_PER_HOST: usize = 2;
/// How long an attempt waits for a turn before it asks whether the host answers. A guess.
const TURN_WAIT: Duration = Duration::from_millis(200);

/// Connects the id in `events`, whose queue pair is in `end`, and gives both back. The outcome is the
/// id's next event.
pub(crate) async fn dial<T: Send + 'static>(
    end: T,
    mut events: Events,
    private_data: Vec<u8>,
    params: ConnectParams<'static>,
) -> Result<(T, Events)> {
    let connect = move |events: &Events| {
        events.cm.id.connect(&params.private_data(&private_data)).map_err(Error::verbs)
    };
    let id = &events.cm.id;
    let (Transport::Iwarp, Some(local), Some(peer)) =
        (events.transport, id.local_addr(), id.peer_addr())
    else {
        connect(&events)?;
        return events.cm.fetch_answer().await.map(|()| (end, events));
    };
    let turn = take_turn(local, peer).await;
    let place = THREADS.acquire().await;
    let (done, outcome) = oneshot::channel();
    let attempt = move || {
        let connected = connect(&events);
        drop(turn);
        let replied = connected.and_then(|()| events.cm.block_until_event());
        // If nobody waits any more, this destroys the attempt.
        drop(done.send(replied.map(|()| (end, events))));
        drop(place);
    };
    let spawned = thread::Builder::new().name("verbstream-dial".into()).spawn(attempt);
    spawned.map_err(|error| Error::io("cannot start a thread to connect on", error))?;
    outcome.await.expect("the attempt does not panic")
}

/// Waits for a turn to connect to `peer`. A host that answers needs none: the attempts that have
/// them may be up to a minute from their next try.
async fn take_turn(local: SocketAddr, peer: SocketAddr) -> Option<OwnedSemaphorePermit> {
    static HOSTS: Mutex<BTreeMap<IpAddr, Weak<Semaphore>>> = Mutex::new(BTreeMap::new());
    let turns = {
        let mut hosts = lock(&HOSTS);
        hosts.retain(|_, turns| turns.strong_count() > 0);
        let known = hosts.get(&peer.ip()).and_then(Weak::upgrade);
        let turns = known.unwrap_or_else(|| Arc::new(Semaphore::new(TURNS_PER_HOST)));
        hosts.insert(peer.ip(), Arc::downgrade(&turns));
        turns
    };
    let answered = async {
        tokio::time::sleep(TURN_WAIT).await;
        if knock(local, peer).await.is_err_and(|e| e.kind() != io::ErrorKind::ConnectionRefused) {
            future::pending().await
        }
    };
    tokio::select! {
        biased;
        turn = turns.acquire_owned() => turn.ok(),
        () = answered => None,
    }
}

/// Tries TCP port 0, which a host refuses if it is there. The listener's own port will not do: siw
/// stops listening if a connection is closed before it has accepted it.
async fn knock(mut local: SocketAddr, mut peer: SocketAddr) -> io::Result<()> {
    let socket = if peer.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    local.set_port(0);
    peer.set_port(0);
    socket.bind(local)?;
    socket.connect(peer).await.map(drop)
}

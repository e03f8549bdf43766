//! The four ways to use a device, behind one shape: a near end and a far end, each on its own device.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use verbstream::{Config, Error, Listener, PeerEvent, RecvQueue, Result, SendQueue};
use verbstream_tests::*;

/// The lab runs one test at a time, so a child knows where its parent listens.
pub(crate) const PORT: u16 = 7471;
/// What "at once" may take under emulation, and what is added to every deadline.
pub(crate) const SLACK: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Connection,
    /// A connection to a queue of many peers.
    Queue,
    Plain,
    Datagrams,
}

impl Kind {
    pub(crate) fn named(name: &str) -> Self {
        match name {
            "connection" => Self::Connection,
            "queue" => Self::Queue,
            "plain" => Self::Plain,
            "datagrams" => Self::Datagrams,
            _ => panic!("there is no kind `{name}`"),
        }
    }

    /// Whether it speaks our protocol, and so has end marks, keepalives and remote memory.
    pub(crate) fn is_ours(self) -> bool {
        matches!(self, Self::Connection | Self::Queue)
    }

    pub(crate) fn adapt(self, config: &Config) -> Config {
        if self == Self::Plain { config.clone().plain() } else { config.clone() }
    }

    pub(crate) async fn serve(self, config: &Config, ip: Ipv4Addr, port: u16) -> Server {
        let (listener, rx) = match self {
            Self::Datagrams => {
                (None, Some(config.bind(format!("rdma-ud://{ip}:{port}")).await.unwrap()))
            }
            _ => {
                let listener = self.adapt(config).listen(format!("rdma://{ip}:{port}"));
                (Some(listener.await.unwrap()), None)
            }
        };
        let addr =
            listener.as_ref().map(Listener::local_addr).or_else(|| rx.as_ref()?.local_addr());
        let port = addr.unwrap().port().unwrap();
        let (listener, rx) = match self {
            Self::Queue => (None, listener.map(Listener::into_recv_queue)),
            _ => (listener, rx),
        };
        Server { kind: self, config: config.clone(), port, listener, rx }
    }

    /// The near end, for a server at the far one. For datagrams, it has a receiver of its own.
    pub(crate) async fn dial(self, config: &Config, port: u16) -> Result<End> {
        let (config, far) =
            (self.adapt(config).local_addr(lab::client_ip().into()), lab::server_ip());
        if self != Self::Datagrams {
            return config.connect(format!("rdma://{far}:{port}")).await.map(End::from);
        }
        let tx = config.sender(format!("rdma-ud://{far}:{port}")).await?;
        Ok(End { tx, rx: config.bind(format!("rdma-ud://{}:0", lab::client_ip())).await? })
    }

    pub(crate) async fn open(self, config: &Config) -> Flow {
        self.serve(config, lab::server_ip(), 0).await.into_flow().await
    }
}

/// A listener, or else the queue that all peers send to.
pub(crate) struct Server {
    kind: Kind,
    config: Config,
    pub(crate) port: u16,
    pub(crate) listener: Option<Listener>,
    pub(crate) rx: Option<RecvQueue>,
}

impl Server {
    /// The way to the next peer that connects, whose messages then come from [`rx`](Self::rx).
    pub(crate) async fn accept(&mut self) -> Result<SendQueue> {
        if let Some(listener) = &self.listener {
            let End { rx, tx } = listener.accept().await?.into();
            self.rx = Some(rx);
            return Ok(tx);
        }
        let peers = self.rx().peers().unwrap();
        loop {
            match peers.next_event().await.expect("the queue has failed") {
                PeerEvent::Joined { peer, .. } => return Ok(peers.sender(peer).unwrap()),
                PeerEvent::Refused { error, .. } => return Err(error),
                _ => {}
            }
        }
    }

    pub(crate) fn rx(&mut self) -> &mut RecvQueue {
        self.rx.as_mut().unwrap()
    }

    /// A new near end, and the far end's way to it.
    pub(crate) async fn join(&mut self) -> (End, SendQueue) {
        let near = self.kind.dial(&self.config, self.port).await.unwrap();
        let tx = match near.rx.local_addr().filter(|_| self.kind == Kind::Datagrams) {
            Some(back) => {
                self.config.clone().local_addr(lab::server_ip().into()).sender(back).await
            }
            None => self.accept().await,
        };
        (near, tx.unwrap())
    }

    /// Shows that a new peer is served.
    pub(crate) async fn assert_serves(&mut self) {
        soon("serving a new peer", async {
            let (near, _tx) = self.join().await;
            queue(&near.tx, 0..3).await;
            expect_numbers(self.rx(), 0..3).await;
        })
        .await;
    }

    pub(crate) async fn into_flow(mut self) -> Flow {
        let (near, tx) = self.join().await;
        Flow { near, far: End { rx: self.rx.unwrap(), tx }, listener: self.listener }
    }
}

pub(crate) struct Flow {
    pub(crate) near: End,
    pub(crate) far: End,
    pub(crate) listener: Option<Listener>,
}

/// Receives intact messages in order, from number `next`, until their sender's stream is over. Gives
/// the next number, and the fault if there was one.
pub(crate) async fn outcome(rx: &mut RecvQueue, mut next: u64) -> (u64, Option<Error>) {
    let peers = rx.peers();
    loop {
        let event = async {
            match &peers {
                Some(peers) => peers.next_event().await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            biased;
            event = event => match event {
                Some(PeerEvent::Left { .. }) => return (next, None),
                Some(PeerEvent::Failed { error, .. }) => return (next, Some(error)),
                other => panic!("{other:?} came in place of a leave"),
            },
            batch = rx.next_batch(64) => match batch {
                Ok(Some(batch)) => for message in &batch {
                    assert!(*message == *patterned(next, message.len()), "message {next} is wrong");
                    next += 1;
                },
                Ok(None) => return (next, None),
                // The last peer's event is queued before its queue fails.
                Err(_) if peers.is_some() => {}
                Err(error) => return (next, Some(error)),
            },
        }
    }
}

/// Sends numbered messages from `first` on, until that fails.
pub(crate) async fn flood(tx: &SendQueue, first: u64) -> Error {
    tx.send_batch((first..).map(|n| patterned(n, KIB))).await.unwrap_err()
}

/// Fails unless `future` is ready within `limit` and the slack.
pub(crate) async fn within<F: Future>(limit: Duration, what: &str, future: F) -> F::Output {
    let (start, limit) = (Instant::now(), limit + SLACK);
    // A future that the timer's own poll completes had lost its wake-up.
    match tokio::time::timeout(limit, future).await {
        Ok(output) if start.elapsed() < limit => output,
        _ => panic!("{what} took more than {limit:?}"),
    }
}

pub(crate) async fn soon<F: Future>(what: &str, future: F) -> F::Output {
    within(Duration::ZERO, what, future).await
}

/// On iWARP a plain message that finds no receive ends the connection, so there this posts enough.
pub(crate) fn with_receives(kind: Kind, config: Config) -> Config {
    if kind == Kind::Plain && lab::is_iwarp() { config.queue_depth(600) } else { config }
}

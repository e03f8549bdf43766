//! A queue of many peers, and its clients.

use verbstream::{Addr, Config, PeerEvent, PeerId, Peers, RecvQueue};
use verbstream_tests::*;

pub(crate) struct Server {
    pub(crate) rx: RecvQueue,
    pub(crate) peers: Peers,
    pub(crate) addr: Addr,
    transport: Transport,
}

impl Server {
    pub(crate) async fn start(transport: Transport, config: Config) -> Self {
        transport.vacated().await;
        let listener = transport.server(config).listen(transport.free_address()).await.unwrap();
        let (addr, rx) = (listener.local_addr(), listener.into_recv_queue());
        Self { peers: rx.peers().unwrap(), rx, addr, transport }
    }

    pub(crate) async fn connect(&self) -> verbstream::Result<End> {
        self.transport.client(narrow()).connect(&self.addr).await.map(End::from)
    }

    pub(crate) async fn join(&self) -> (PeerId, End) {
        let client = self.connect().await.unwrap();
        (self.joined().await, client)
    }

    /// A peer in another process, which has flushed `count` messages.
    pub(crate) async fn join_child(&self, count: u64) -> (PeerId, Peer) {
        let mut command = Peer::command(env!("CARGO_BIN_EXE_peer"), self.transport, &self.addr);
        let child = Peer::start(command.arg(format!("send={count}"))).await;
        assert_eq!(child.report, "ok");
        (self.joined().await, child)
    }

    pub(crate) async fn joined(&self) -> PeerId {
        match self.peers.next_event().await {
            Some(PeerEvent::Joined { peer, .. }) => peer,
            other => panic!("{other:?} came in place of a join"),
        }
    }

    /// Who went, and its fault if it had one.
    pub(crate) async fn went(&self) -> (PeerId, Option<verbstream::ErrorKind>) {
        match self.peers.next_event().await {
            Some(PeerEvent::Left { peer, .. }) => (peer, None),
            Some(PeerEvent::Failed { peer, error, .. }) => (peer, Some(error.kind())),
            other => panic!("{other:?} came in place of a leave"),
        }
    }
}

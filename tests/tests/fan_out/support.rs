//! A feed under test.

use verbstream::{
    Addr, Config, Error, PeerEvent, PeerId, Peers, RecvQueue, SendQueue, TrySendError,
};
use verbstream_tests::*;

pub(crate) struct Feed {
    pub(crate) tx: SendQueue,
    pub(crate) peers: Peers,
    pub(crate) addr: Addr,
    transport: Transport,
}

impl Feed {
    pub(crate) async fn start(transport: Transport, config: Config) -> Self {
        let listener = transport.server(config).listen(transport.free_address()).await.unwrap();
        let (addr, tx) = (listener.local_addr(), listener.into_send_queue());
        Self { peers: tx.peers().unwrap(), tx, addr, transport }
    }

    /// It may not have joined yet.
    pub(crate) async fn connect(&self) -> End {
        self.transport.client(narrow()).connect(&self.addr).await.unwrap().into()
    }

    pub(crate) async fn subscribe(&self) -> (PeerId, RecvQueue) {
        let rx = self.connect().await.rx;
        (self.joined().await, rx)
    }

    /// A subscriber in a process of its own, which never reads.
    pub(crate) async fn spawn(&self) -> (Peer, PeerId) {
        (
            Peer::start(&mut Peer::command(env!("CARGO_BIN_EXE_peer"), self.transport, &self.addr))
                .await,
            self.joined().await,
        )
    }

    async fn joined(&self) -> PeerId {
        match self.peers.next_event().await {
            Some(PeerEvent::Joined { peer, .. }) => peer,
            other => panic!("{other:?}"),
        }
    }

    /// The next event, which is the end of `id`, and its fault.
    pub(crate) async fn ended(&self, id: PeerId) -> Option<Error> {
        match self.peers.next_event().await {
            Some(PeerEvent::Left { peer, .. }) if peer == id => None,
            Some(PeerEvent::Failed { peer, error, .. }) if peer == id => Some(error),
            other => panic!("{other:?}"),
        }
    }

    /// Sends until nothing has room, and says how many that took.
    pub(crate) async fn fill(&self) -> u64 {
        let mut sent = 0;
        for _ in 0..5 {
            while !matches!(self.tx.try_send(&patterned(sent, FLOOD_LEN)), Err(TrySendError::Full))
            {
                sent += 1;
            }
            tokio::task::yield_now().await;
        }
        sent
    }

    /// Many windows of them.
    pub(crate) async fn flood(&self, numbers: std::ops::Range<u64>) {
        self.tx.send_batch(numbers.map(|n| patterned(n, FLOOD_LEN))).await.unwrap();
    }
}

pub(crate) const FLOOD_LEN: usize = 1000;
pub(crate) const FLOOD: u64 = 2000;

/// Reads to the end or the error, and gives the numbers of the flood's messages, which are checked.
pub(crate) async fn read_all(rx: &mut RecvQueue) -> (Vec<u64>, Option<Error>) {
    let mut numbers = Vec::new();
    loop {
        match rx.next_batch(100).await {
            Ok(Some(batch)) => numbers.extend(batch.iter().map(|message| {
                assert!(*message == *patterned(message.sequence().unwrap(), FLOOD_LEN));
                number(&message)
            })),
            ended => return (numbers, ended.err()),
        }
    }
}

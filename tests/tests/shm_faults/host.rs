//! The end under test.

use verbstream::{Addr, Config, Listener, PeerEvent, PeerId, Peers, RecvQueue, Result, SendQueue};
use verbstream_tests::*;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Shape {
    Connection,
    Queue,
}

enum Entrance {
    Listener(Box<Listener>),
    Queue(Peers),
}

/// Listens, and attends to one peer at a time.
pub(crate) struct Host {
    pub(crate) addr: Addr,
    entrance: Entrance,
    rx: Option<RecvQueue>,
    guest: Option<PeerId>,
    /// A sound peer that came first. Its connection's receiver is here too, unless that is the queue.
    bystander: Option<(End, SendQueue, Option<RecvQueue>)>,
}

impl Host {
    pub(crate) async fn start(shape: Shape, config: Config) -> Self {
        let listener = config.listen(Transport::Shm.free_address()).await.unwrap();
        let addr = listener.local_addr();
        let (entrance, rx) = match shape {
            Shape::Connection => (Entrance::Listener(listener.into()), None),
            Shape::Queue => {
                let rx = listener.into_recv_queue();
                (Entrance::Queue(rx.peers().unwrap()), Some(rx))
            }
        };
        let mut host = Self { addr, entrance, rx, guest: None, bystander: None };
        let client = narrow().connect(&host.addr).await.unwrap().into();
        let tx = host.admit().await;
        host.bystander = Some((client, tx, host.rx.take_if(|_| host.guest.is_none())));
        host
    }

    /// Attends to the next peer, and gives the way to answer it.
    pub(crate) async fn admit(&mut self) -> SendQueue {
        match &self.entrance {
            Entrance::Listener(listener) => {
                let (rx, tx) = listener.accept().await.unwrap().into_split();
                self.rx = Some(rx);
                tx
            }
            Entrance::Queue(peers) => match peers.next_event().await {
                Some(PeerEvent::Joined { peer, .. }) => {
                    self.guest = Some(peer);
                    peers.sender(peer).unwrap()
                }
                other => panic!("{other:?} came in place of a join"),
            },
        }
    }

    pub(crate) fn rx(&mut self) -> &mut RecvQueue {
        self.rx.as_mut().unwrap()
    }

    /// Shows each message of the peer to `look`, and then gives its end or its fault.
    pub(crate) async fn outcome(&mut self, mut look: impl FnMut(&[u8])) -> Result<()> {
        let rx = self.rx.as_mut().unwrap();
        let Entrance::Queue(peers) = &self.entrance else {
            while let Some(batch) = rx.next_batch(64).await? {
                batch.iter().for_each(|message| look(&message));
            }
            return Ok(());
        };
        loop {
            tokio::select! {
                biased;
                event = peers.next_event() => return match event {
                    Some(PeerEvent::Left { peer, .. }) if Some(peer) == self.guest => Ok(()),
                    Some(PeerEvent::Failed { peer, error, .. }) if Some(peer) == self.guest => Err(error),
                    other => panic!("{other:?} came in place of a leave"),
                },
                batch = rx.next_batch(64) => for message in &batch.unwrap().unwrap() {
                    assert_eq!(message.peer(), self.guest);
                    look(&message);
                },
            }
        }
    }

    /// The peer that came first can still send more than a window, and be answered.
    pub(crate) async fn assert_unharmed(&mut self) {
        let (client, tx, own) = self.bystander.as_mut().unwrap();
        let rx = own.as_mut().or(self.rx.as_mut()).unwrap();
        let send = client.tx.send_batch(overfill().take(64));
        tokio::join!(send, expect_numbers(rx, 0..64)).0.unwrap();
        assert_eq!(rx.waiting().unwrap(), 0);
        queue(tx, 0..1).await;
        expect_numbers(&mut client.rx, 0..1).await;
    }
}

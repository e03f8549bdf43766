//! Makes a plain connection, and runs its task. That ends when both directions have, at a
//! disconnect or at a fault, and then destroys the verbs objects, whatever handles the user holds.

use std::future::{pending, poll_fn};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use verbstream_cq::Watcher;
use verbstream_verbs::{
    Capacity, CmEvent, CompletionQueue, Device, ProtectionDomain, QueuePairControl, Transport, raw,
};

use super::prober::{self, ArrivalReads};
use super::receiver::{PlainReceiver, slot_len};
use super::sender::{self, PlainSender};
use super::shared::PlainShared;
use crate::connection::{JoinState, PeerPermit, Place, Watch};
use crate::driver::{self, Driver};
use crate::nic::{Completions, Events, device_removed, domain, needing};
use crate::recv::{AnySource, SlotSource};
use crate::transport::rdma::cm::rdma_addr;
use crate::{Config, Connection, Error, ErrorKind, PeerInfo, RecvQueue, Result, datagram};

/// How long a flushed request waits for the disconnect or the error behind it. A guess.
const CAUSE_LIMIT: Duration = Duration::from_millis(100);

/// One end, with its receives posted, before the peer can send.
pub(super) struct Prepared {
    pub(super) control: QueuePairControl,
    receiver: PlainReceiver,
    sender: PlainSender,
    shared: Arc<PlainShared>,
    device: String,
}

impl Prepared {
    /// `make` gets the queue for sends, and then that for receives. This blocks.
    pub(super) fn new(
        config: &Config,
        device: &Device,
        make: impl FnOnce(
            &ProtectionDomain,
            [&CompletionQueue; 2],
            Capacity,
        ) -> verbstream_verbs::Result<raw::QueuePair>,
    ) -> Result<Self> {
        let shared = Arc::new(PlainShared::new(device.transport() == Transport::Iwarp));
        let (max_len, slots) = config.plain.sizes(config.chosen_depth, shared.is_iwarp);
        let domain = domain(device, config)?;
        let (sent, received) =
            (Completions::new(device, sender::DEPTH)?, Completions::new(device, slots)?);
        let capacity =
            Capacity::new(sender::DEPTH as u32, slots as u32).inline_size(sender::INLINE_SIZE);
        let raw::QueuePair { sends, receives, control } =
            make(&domain, [sent.queue(), received.queue()], capacity).map_err(Error::verbs)?;
        let lens = [slots.saturating_mul(slot_len(max_len)), sender::context_len(max_len)];
        let explain = |error| needing(error, "each connection", &lens);
        Ok(Self {
            receiver: PlainReceiver::new(
                &domain,
                (receives, received),
                shared.clone(),
                (max_len, slots),
            )
            .map_err(explain)?,
            sender: PlainSender::new(&domain, (sends, sent), shared.clone(), max_len)
                .map_err(explain)?,
            control,
            shared,
            device: device.name().to_owned(),
        })
    }

    /// Call it once the queue pair is connected.
    pub(super) fn start(self, config: &Config, events: Events, place: Place) -> Result<Connection> {
        let Self { control, receiver, mut sender, shared, device } = self;
        let probes = shared.is_iwarp && control.initiator_depth().map_err(Error::verbs)? > 0;
        sender.receipts = probes.then(ArrivalReads::default);
        let (max_len, slots) =
            (sender.max_len, config.plain.sizes(config.chosen_depth, shared.is_iwarp).1);
        let (lifecycle, account) =
            (shared.lifecycle.clone(), place.account(shared.lifecycle.clone()));
        let (tx, ticket) = (
            datagram::send_queue(sender, max_len, config, Some(account.clone()))?,
            place.ticket.clone(),
        );
        let rx =
            RecvQueue::new(SlotSource::new(receiver, slots, lifecycle.clone(), config), config);
        let queue = rx.stream.watcher();
        let prober: ProbeLoop = match probes {
            true => Box::pin(prober::run(shared.clone(), queue.clone(), config.link_timeout)),
            false => Box::pin(pending()),
        };
        let join_state = JoinState { account, pool: None, watch: Watch::Itself, place };
        let addr = events.cm.id.peer_addr().map(rdma_addr);
        let local_addr = events.cm.id.local_addr().map(rdma_addr);
        let peer = PeerInfo::new(crate::Transport::Rdma, addr);
        let verbs = Some(ConnectionObjects { control, events, _ticket: ticket });
        driver::spawn(lifecycle, PlainDriver { shared, verbs, queue, prober, hang_up: None });
        Ok(Connection {
            device: Some(device),
            local_addr,
            ..Connection::new(rx, tx, join_state, peer)
        })
    }
}

/// Ends only if a probe goes unanswered.
type ProbeLoop = Pin<Box<dyn Future<Output = Error> + Send>>;

struct ConnectionObjects {
    control: QueuePairControl,
    events: Events,
    _ticket: Option<PeerPermit>,
}

struct PlainDriver {
    shared: Arc<PlainShared>,
    /// Until it stops.
    verbs: Option<ConnectionObjects>,
    queue: Watcher<AnySource>,

    prober: ProbeLoop,
    /// The outcome of an iWARP connection, while the sender has yet to say what it lost.
    hang_up: Option<Result<()>>,
}

impl Driver for PlainDriver {
    async fn step(&mut self) -> Result<()> {
        let (sending_over, receiving_over, flushed) =
            self.shared.read(|state| (state.sending_over, state.receiving_over, state.flushed));
        if sending_over && (receiving_over || self.hang_up.is_some()) {
            self.shared.stop(self.hang_up.take().unwrap_or(Ok(())));
            return Ok(());
        }
        let (Some(verbs), None) = (&mut self.verbs, &self.hang_up) else { return pending().await };
        let outcome = tokio::select! {
            biased;
            outcome = poll_fn(|cx| poll_outcome(&mut verbs.events, cx)) => outcome,
            error = &mut self.prober => return Err(error),
            () = tokio::time::sleep(CAUSE_LIMIT), if flushed => {
                return Err(Error::peer_lost("the queue pair has failed"));
            }
        };
        let is_hang_up = self.shared.is_iwarp
            && outcome.as_ref().err().is_none_or(|error| error.kind() == ErrorKind::PeerLost);
        if is_hang_up {
            self.shared.change(|state| state.flushed = true);
            // The event can come before the completions, and this waits for them.
            let _ = verbs.control.fail();
        }
        // Each direction has its say first, since a failed request tells more than its event.
        self.queue.drain();
        if is_hang_up {
            self.shared.hang_up();
            self.hang_up = Some(outcome);
        } else {
            self.shared.stop(outcome);
        }
        Ok(())
    }

    fn stop(&mut self, _: &Result<()>) {
        self.shared.sender.notify();
        self.queue.drain();
        // If this fails, the device is gone and runs nothing.
        let _ = self.verbs.as_ref().map(|verbs| verbs.control.fail());
        self.shared.lifecycle.announce();
        driver::destroy(self.verbs.take());
    }
}

fn poll_outcome(events: &mut Events, cx: &mut Context<'_>) -> Poll<Result<()>> {
    loop {
        return Poll::Ready(match ready!(events.poll_next(cx))? {
            CmEvent::Disconnected => Ok(()),
            CmEvent::DeviceRemoved => Err(device_removed()),
            CmEvent::Failed(error) | CmEvent::Rejected { error, .. } => {
                Err(Error::peer_lost(error))
            }
            _ => continue,
        });
    }
}

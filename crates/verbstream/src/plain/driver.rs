//! Makes a plain connection, and runs its task. That ends when both directions have, at a
//! disconnect or at a fault, and then destroys the verbs objects, whatever handles the user holds.

use std::future::poll_fn;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tracing::Instrument;
use verbstream_cq::Watcher;
use verbstream_verbs::{
    Capacity, CmEvent, CompletionQueue, Device, ProtectionDomain, QueuePairControl, Transport, raw,
};

use super::completions::Completions;
use super::link::Link;
use super::prober::{self, Receipts};
use super::sender::{self, Sender};
use super::source::{self, PlainSource, Receives};
use crate::fan_in::{Fitting, Ticket, Tie, Watch};
use crate::rdma::{Events, device_removed, needing, verbs_error};
use crate::recv::AnySource;
use crate::{Config, Connection, Error, ErrorKind, RecvQueue, Result, datagram, lock};

/// How long a flushed request waits for the disconnect or the error behind it. A guess.
const CAUSE_LIMIT: Duration = Duration::from_millis(100);

/// One end, with its receives posted, before the peer can send.
pub(super) struct Prepared {
    pub(super) control: QueuePairControl,
    source: PlainSource,
    sender: Sender,
    link: Arc<Link>,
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
        let link = Arc::new(Link::new(device.transport() == Transport::Iwarp));
        let (max_len, slots) = super::settings::sizes(config, link.is_iwarp);
        let domain = ProtectionDomain::new(device).map_err(verbs_error)?;
        let (sent, received) =
            (Completions::new(device, sender::DEPTH)?, Completions::new(device, slots)?);
        let capacity =
            Capacity::new(sender::DEPTH as u32, slots as u32).inline_size(sender::INLINE_SIZE);
        let raw::QueuePair { sends, receives, control } =
            make(&domain, [&sent.queue, &received.queue], capacity).map_err(verbs_error)?;
        let inline_size = control.capacity().inline_size as usize;
        let lens = [source::memory_len(max_len, slots), sender::context_len(max_len)];
        let explain = |error| needing(error, "each connection", &lens);
        Ok(Self {
            source: PlainSource::new(config, &domain, (receives, received), link.clone())
                .map_err(explain)?,
            sender: Sender::new(&domain, (sends, sent), link.clone(), inline_size, max_len)
                .map_err(explain)?,
            control,
            link,
            device: device.name().to_owned(),
        })
    }

    /// Call it once the queue pair is connected.
    pub(super) fn start(
        self,
        config: &Config,
        events: Events,
        ticket: Option<Ticket>,
    ) -> Result<Connection> {
        let Self { control, source, mut sender, link, device } = self;
        let probes = link.is_iwarp && control.initiator_depth().map_err(verbs_error)? > 0;
        sender.receipts = probes.then(Receipts::default);
        let (receives, max_len, tie) =
            (source.receives.clone(), sender.max_len, Arc::<Tie>::default());
        let tx = datagram::send_queue(sender, max_len, config)?;
        let rx = RecvQueue::new(source, config);
        let fitting = Fitting { tie: tie.clone(), watch: Watch::Itself, ticket: ticket.clone() };
        let driver =
            Driver { link, control, receives, queue: rx.0.watcher(), tie, events, _ticket: ticket };
        let prober =
            probes.then(|| prober::run(driver.link.clone(), rx.0.watcher(), config.link_timeout));
        tokio::spawn(driver.run(prober).in_current_span());
        Ok(Connection {
            rx,
            tx,
            device: Some(device),
            peer_addr: None,
            private_data: Vec::new(),
            fitting,
        })
    }
}

struct Driver {
    link: Arc<Link>,
    control: QueuePairControl,
    receives: Arc<Mutex<Option<Receives>>>,
    queue: Watcher<AnySource>,
    tie: Arc<Tie>,
    events: Events,
    _ticket: Option<Ticket>,
}

impl Driver {
    async fn run(mut self, prober: Option<impl Future<Output = Error>>) {
        let outcome = match prober {
            Some(prober) => tokio::select! {
                biased;
                outcome = self.drive() => outcome,
                error = prober => Err(error),
            },
            None => self.drive().await,
        };
        match &outcome {
            Ok(()) => tracing::debug!("closed"),
            Err(error) => tracing::warn!(%error, "failed"),
        }
        self.link.stop(outcome);
        self.queue.drain();
        // Destroying a queue pair and its regions can take milliseconds.
        tokio::task::spawn_blocking(move || drop(self));
    }

    async fn drive(&mut self) -> Result<()> {
        loop {
            let (outcome, flushed) = self.link.read(|state| {
                let finished = (state.sending_over && state.receiving_over).then_some(Ok(()));
                (state.outcome.clone().or(finished), state.flushed)
            });
            if let Some(outcome) = outcome {
                return outcome;
            }
            tokio::select! {
                biased;
                outcome = poll_fn(|cx| poll_outcome(&mut self.events, cx)) => {
                    return self.wind_up(outcome).await;
                }
                () = self.link.attention.notified() => {}
                () = tokio::time::sleep(CAUSE_LIMIT), if flushed => {
                    return Err(Error::peer_lost("the queue pair has failed"));
                }
            }
        }
    }

    /// Lets each direction have its say, since a failed request tells more than the event it causes.
    async fn wind_up(&mut self, outcome: Result<()>) -> Result<()> {
        let is_hang_up = self.link.is_iwarp
            && outcome.as_ref().err().is_none_or(|error| error.kind() == ErrorKind::PeerLost);
        if is_hang_up {
            self.link.change(|state| state.flushed = true);
            // The event can come before the completions, and this waits for them.
            let _ = self.control.fail();
        }
        self.queue.drain();
        if is_hang_up {
            self.link.hang_up();
            while !self.link.read(|state| state.sending_over) {
                self.link.attention.notified().await;
            }
        }
        self.link.stop(outcome.clone());
        self.link.read(|state| state.outcome.clone()).unwrap_or(outcome)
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

/// Also fails every waiter if the task is dropped with its runtime.
impl Drop for Driver {
    fn drop(&mut self) {
        self.link.stop(Err(Error::runtime_gone()));
        // If this fails, the device is gone and runs nothing.
        let _ = self.control.fail();
        self.queue.drain();
        self.tie.alert();
        let receives = lock(&self.receives).take();
        drop(receives);
    }
}

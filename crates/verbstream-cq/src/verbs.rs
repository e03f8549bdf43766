//! A verbs completion queue as a source.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::task::{Context, Poll};

use verbstream_verbs::{
    CompletionChannel, CompletionQueue, DeviceEvent, DeviceEvents, WorkCompletion,
};

use crate::{CompletionSource, Drained, Notifier, Prefetch};

/// Completions taken by one call to the device. A guess: enough to spread the cost of the call,
/// in an array of 3 KiB that stays in the cache.
const POLL_LEN: usize = 64;

/// The work completions of a [`CompletionQueue`] that you made.
///
/// A failed work request is an item like any other, so check each one's
/// [`status`](WorkCompletion::status). The source itself fails only if the queue overruns or the
/// device dies, and it never ends. It knows nothing of connections: watch their
/// [`CmChannel`](verbstream_verbs::CmChannel) for disconnects and for the device's removal.
///
/// ```no_run
/// use verbstream_cq::{CompletionStream, VerbsSource};
/// use verbstream_verbs::{CompletionChannel, CompletionQueue, Device};
///
/// # async fn run(device: &Device) -> Result<(), Box<dyn std::error::Error>> {
/// let channel = CompletionChannel::new(device)?;
/// let queue = CompletionQueue::with_channel(&channel, 256)?;
/// // Make queue pairs that report to `queue`, and then:
/// let mut completions = CompletionStream::new(VerbsSource::new(queue, channel)?);
/// while let Some(batch) = completions.next_batch(64).await? {
///     println!("{} completions, {} more waiting", batch.len(), batch.backlog());
/// }
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct VerbsSource {
    notifier: Notifier,
    channel: CompletionChannel,
    /// An overrun or a dead device shows neither in a poll nor on the channel.
    events: DeviceEvents,
    fault: Option<DeviceEvent>,
    queue: Arc<CompletionQueue>,
    polled: Box<[WorkCompletion; POLL_LEN]>,
}

impl VerbsSource {
    /// Takes over `queue` and the channel that it was made with, which no other queue may need.
    ///
    /// To attach more queue pairs later, pass an `Arc` and keep a clone; but leave polling and arming
    /// to the source.
    ///
    /// # Errors
    ///
    /// If `queue` does not signal `channel`, or outside a Tokio runtime.
    pub fn new(
        queue: impl Into<Arc<CompletionQueue>>,
        channel: CompletionChannel,
    ) -> io::Result<Self> {
        let queue = queue.into();
        if !queue.signals(&channel) {
            return Err(io::Error::new(
                io::ErrorKind::InvalidInput,
                "the completion queue does not signal this channel, so a wait would never end; \
                 make the queue with `CompletionQueue::with_channel`",
            ));
        }
        Ok(Self {
            notifier: Notifier::new(channel.as_fd().try_clone_to_owned()?)?,
            channel,
            events: queue.events()?,
            fault: None,
            queue,
            polled: Box::new([WorkCompletion::default(); POLL_LEN]),
        })
    }

    /// A fault is reported only after a later poll has found the queue empty, so that everything
    /// that came before it is delivered first.
    fn found_empty(&mut self) -> io::Result<Drained> {
        if let Some(fault) = self.fault {
            return Err(io::Error::other(fault.to_string()));
        }
        self.fault = std::iter::from_fn(|| self.events.try_next()).find(|event| event.is_fatal());
        Ok(if self.fault.is_some() { Drained::More } else { Drained::Empty })
    }
}

impl CompletionSource for VerbsSource {
    type Item = WorkCompletion;

    fn drain(&mut self, buffer: &mut Prefetch<WorkCompletion>) -> io::Result<Drained> {
        while !buffer.is_full() {
            let room = &mut self.polled[..buffer.room().min(POLL_LEN)];
            let count = self.queue.poll(room)?;
            room[..count].iter().for_each(|&completion| buffer.push(completion));
            if count < room.len() {
                return self.found_empty();
            }
        }
        Ok(Drained::More)
    }

    fn arm(&mut self) -> io::Result<()> {
        Ok(self.queue.arm()?)
    }

    fn poll_notified(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while let Poll::Ready(event) = self.events.poll_next(cx) {
            if event.is_fatal() {
                self.fault.get_or_insert(event);
                return Poll::Ready(Ok(()));
            }
        }
        self.notifier.poll_notified(cx, || Ok(self.channel.take_events()?)).map_ok(drop)
    }

    fn capacity(&self) -> usize {
        self.queue.depth() as usize
    }

    fn bytes_each(completion: &WorkCompletion) -> usize {
        completion.byte_len()
    }
}

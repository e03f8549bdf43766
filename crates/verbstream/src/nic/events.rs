//! What the connection manager and the device say about one connection.

use std::future::poll_fn;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use verbstream_verbs::{CmEvent, DeviceEvent, DeviceEvents, QueuePairControl, Transport};

use super::cm::Cm;
use super::errors::device_removed;
use crate::error::{Error, ErrorKind, Result};

/// How long a failed queue pair may take to let go of a shared receive queue. Some drivers never
/// say that it has. A guess.
const RETIREMENT_LIMIT: Duration = Duration::from_millis(100);

pub(crate) struct Events {
    device: DeviceEvents,
    pub(crate) cm: Cm,
    pub(crate) transport: Transport,
    /// The queue pair takes no more receives from its shared queue.
    retired: bool,
}

impl Events {
    pub(crate) fn new(queue_pair: &QueuePairControl, cm: Cm) -> Result<Self> {
        // The id of a hand-connected queue pair may be on no device, and is never on iWARP.
        let transport = cm.id.device().map_or(Transport::InfiniBand, |device| device.transport());
        Ok(Self {
            device: queue_pair.events().map_err(Error::verbs)?,
            cm,
            transport,
            retired: false,
        })
    }

    /// Waits for the end of a handshake, and gives the peer's private data. `explain` gets that of
    /// a rejection.
    pub(crate) async fn established(
        &mut self,
        explain: impl Fn(verbstream_verbs::Error, &[u8]) -> Error,
    ) -> Result<Vec<u8>> {
        loop {
            return match poll_fn(|cx| self.poll_next(cx)).await? {
                CmEvent::Established { private_data } => Ok(private_data),
                CmEvent::Rejected { error, private_data } => Err(explain(error, &private_data)),
                CmEvent::Failed(error) => Err(Error::verbs(error)),
                CmEvent::Disconnected => Err(Error::peer_lost("it hung up during the handshake")),
                CmEvent::DeviceRemoved => Err(device_removed()),
                _ => continue,
            };
        }
    }

    /// The next event of the connection manager. Those of the device are dealt with here.
    pub(crate) fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Result<CmEvent>> {
        while let Poll::Ready(event) = self.device.poll_next(cx) {
            match event {
                DeviceEvent::CommunicationEstablished => {
                    self.cm.id.notify_established().map_err(Error::verbs)?
                }
                DeviceEvent::LastReceiveReached => self.retired = true,
                // siw raises these when TCP refuses a request, or the answer to one.
                DeviceEvent::QueuePairFatal | DeviceEvent::QueuePairRequestError
                    if self.transport == Transport::Iwarp =>
                {
                    return Poll::Ready(Err(Error::peer_lost("its TCP connection broke")));
                }
                event if event.is_fatal() => {
                    return Poll::Ready(Err(Error::fatal(ErrorKind::Device, event)));
                }
                event => tracing::info!(%event, "device event"),
            }
        }
        self.cm.poll_event(cx)
    }

    /// Waits until every receive that a queue pair took from a shared queue has completed.
    pub(crate) async fn retire(&mut self, queue_pair: &QueuePairControl) {
        if queue_pair.fail().is_ok() && !self.retired {
            let last = poll_fn(|cx| {
                while ready!(self.device.poll_next(cx)) != DeviceEvent::LastReceiveReached {}
                Poll::Ready(())
            });
            let _ = tokio::time::timeout(RETIREMENT_LIMIT, last).await;
        }
    }

    pub(crate) fn poll_fault(&mut self, cx: &mut Context<'_>) -> Poll<Error> {
        loop {
            return Poll::Ready(match ready!(self.poll_next(cx)) {
                Ok(CmEvent::Disconnected) => {
                    Error::peer_lost("it disconnected, or its process died")
                }
                Ok(CmEvent::DeviceRemoved) => device_removed(),
                Ok(CmEvent::Failed(error) | CmEvent::Rejected { error, .. }) => {
                    Error::peer_lost(error)
                }
                Ok(_) => continue,
                Err(error) => error,
            });
        }
    }
}

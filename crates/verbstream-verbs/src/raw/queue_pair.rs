//! A queue pair, as parts that can go to different owners.

use std::sync::Arc;

use super::control::{OwnedQueuePair, QueuePairControl, Receives, Via};
use super::{ReceiveQueue, SendQueue, SharedReceiveQueue};
use crate::{Capacity, CmId, CompletionQueue, Error, Port, ProtectionDomain, Result};

/// A reliable-connection queue pair. Take it apart to post sends and receives from different
/// threads; it is disconnected and destroyed when the last part is dropped.
#[derive(Debug)]
pub struct QueuePair {
    /// Posts sends.
    pub sends: SendQueue,
    /// Posts receives.
    pub receives: ReceiveQueue,
    /// Everything else.
    pub control: QueuePairControl,
}

impl QueuePair {
    /// Creates the queue pair of `id`, ready for receives. The domain and the completion queues,
    /// which may be one and the same, must be on [`CmId::device`].
    ///
    /// # Errors
    ///
    /// [`Exhausted`](crate::ErrorKind::Exhausted) if a completion queue has too little unreserved
    /// room for the queue that reports to it.
    pub fn new(
        id: &CmId,
        domain: &ProtectionDomain,
        send_completions: &CompletionQueue,
        receive_completions: &CompletionQueue,
        capacity: Capacity,
    ) -> Result<Self> {
        let receives = Receives::Own(receive_completions);
        OwnedQueuePair::create(Via::Id(id), domain, send_completions, receives, capacity)
            .map(Self::split)
    }

    /// Like [`new`](Self::new), but with no connection manager: post receives, and then
    /// [`connect`](QueuePairControl::connect) it. `port` is one of the domain's device.
    pub fn unconnected(
        domain: &ProtectionDomain,
        port: &Port,
        send_completions: &CompletionQueue,
        receive_completions: &CompletionQueue,
        capacity: Capacity,
    ) -> Result<Self> {
        let receives = Receives::Own(receive_completions);
        let owned =
            OwnedQueuePair::create(Via::Hand(port), domain, send_completions, receives, capacity)?;
        owned.initialise(port)?;
        Ok(Self::split(owned))
    }

    /// Like [`new`](Self::new), but the queue pair is in the domain of `shared`, and takes its
    /// receives from there. `capacity.receives` is ignored, and the `receives` part refuses posts.
    ///
    /// To retire it without losing a receive: [`fail`](QueuePairControl::fail) it, wait with a
    /// deadline for [`LastReceiveReached`](crate::DeviceEvent::LastReceiveReached), poll the
    /// completion queue empty, and then drop it.
    pub fn with_shared_receives(
        id: &CmId,
        shared: &SharedReceiveQueue,
        send_completions: &CompletionQueue,
        capacity: Capacity,
    ) -> Result<Self> {
        let (domain, receives) = (&shared.queue.domain, Receives::Shared(&shared.queue));
        OwnedQueuePair::create(Via::Id(id), domain, send_completions, receives, capacity)
            .map(Self::split)
    }

    fn split(owned: OwnedQueuePair) -> Self {
        let owned = Arc::new(owned);
        Self {
            sends: SendQueue::new(Arc::clone(&owned)),
            receives: ReceiveQueue::new(Arc::clone(&owned)),
            control: QueuePairControl(owned),
        }
    }

    /// Does what dropping does, but tells whether it worked. On success the device has finished with
    /// every request, though their completions may or may not still be polled.
    pub fn destroy(self) -> Result<()> {
        let Self { sends, receives, control } = self;
        drop((sends, receives));
        match Arc::into_inner(control.0) {
            Some(mut owned) => owned.destroy(),
            None => Err(Error::invalid(
                "cannot destroy parts of different queue pairs; put each back with its own",
            )),
        }
    }
}

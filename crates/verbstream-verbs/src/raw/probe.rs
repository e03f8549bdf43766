//! Finds out what a device does, by trying it.

use super::control::{OwnedQueuePair, Receives, Via};
use crate::{
    Capacity, CompletionQueue, Device, ErrorKind, LockBudget, ProtectionDomain, Result, Transport,
};

/// What a device can do. Unlike its [limits](Device::limits), this does not go by its claims.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Abilities {
    /// Reliable-connection queue pairs.
    pub has_connections: bool,
    /// Unreliable-datagram queue pairs that rdma_cm can address, which EFA's are not.
    pub has_datagrams: bool,
    /// Type-2 memory windows.
    pub has_windows: bool,
    /// The inline size that a connection is granted when it asks for 256 bytes.
    pub inline_size: u32,
}

impl Device {
    /// Makes and destroys a few objects, so it blocks.
    pub fn abilities(&self) -> Result<Abilities> {
        let domain = ProtectionDomain::new(self)?;
        let (completions, port) = (CompletionQueue::new(self, 4)?, self.port(1)?);
        let inline_size = |receives| {
            let capacity = Capacity::new(1, 1).inline_size(256);
            match OwnedQueuePair::create(
                Via::Hand(&port),
                &domain,
                &completions,
                receives,
                capacity,
            ) {
                Ok(made) => Ok(Some(made.capacity.inline_size)),
                Err(error)
                    if matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::InvalidInput) =>
                {
                    Ok(None)
                }
                Err(error) => Err(error),
            }
        };
        let connected = inline_size(Receives::Own(&completions))?;
        Ok(Abilities {
            has_connections: connected.is_some(),
            has_datagrams: self.transport() == Transport::InfiniBand
                && inline_size(Receives::Datagrams(&completions))?.is_some(),
            has_windows: domain.has_windows()?,
            inline_size: connected.unwrap_or(0),
        })
    }
}

impl ProtectionDomain {
    /// The bytes that the rings of one connection's queue pair lock: 0 on a software device, or
    /// without `/proc`. It makes and destroys a few, so it blocks.
    pub fn ring_len(&self, capacity: Capacity) -> Result<usize> {
        // The middle one counts, since other threads may lock or unlock memory meanwhile.
        let mut trials = [0; 3];
        let (device, entries) = (self.device(), capacity.sends.saturating_add(capacity.receives));
        let (completions, port) =
            (CompletionQueue::new(device, entries.saturating_mul(3))?, device.port(1)?);
        for trial in &mut trials {
            let (before, receives) = (LockBudget::now().pinned, Receives::Own(&completions));
            let _made =
                OwnedQueuePair::create(Via::Hand(&port), self, &completions, receives, capacity)?;
            *trial = LockBudget::now().pinned.saturating_sub(before);
        }
        trials.sort_unstable();
        Ok(trials[1])
    }
}

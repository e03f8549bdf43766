//! Takes the packets that had already arrived when a command was told to stop.

use std::time::SystemTime;

use anyhow::Result;
use verbstream::{Batch, RecvQueue, TryRecvError};

/// The most messages of one receive call.
pub(crate) const BATCH: usize = 256;

/// Shows up to `most` packets to `take`, until the queue and its sockets are empty.
///
/// Under continuing traffic they never are. So it also ends after a queue's worth of packets in a row
/// that came later, by when every socket has had its turn.
pub(crate) fn drain(
    rx: &mut RecvQueue,
    mut most: u64,
    mut take: impl FnMut(&Batch<'_>) -> Result<()>,
) -> Result<()> {
    let (stop, enough, mut later) = (SystemTime::now(), rx.capacity().max(BATCH), 0);
    while most > 0 && later < enough {
        let batch = match rx.try_next_batch(most.min(BATCH as u64) as usize) {
            Err(TryRecvError::Empty | TryRecvError::Closed) => break,
            batch => batch?,
        };
        let has_earlier =
            batch.iter().any(|packet| packet.timestamp().is_some_and(|at| at <= stop));
        later = if has_earlier { 0 } else { later + batch.len() };
        most -= batch.len() as u64;
        take(&batch)?;
    }
    Ok(())
}

//! How `send` learns that `recv` has written everything, which no acknowledgement of a connection shows.
//!
//! The two know each other by a tag in the handshake. After its last write, `recv` answers with the
//! number of messages that it wrote.

use anyhow::{Result, bail};
use verbstream::{Connection, RecvQueue, SendQueue};

use crate::exit::Unwritten;

pub(crate) const TAG: u16 = 1;

/// The way that a receipt is to come, unless the peer is another program.
pub(crate) fn expect(connection: Connection) -> (Option<RecvQueue>, SendQueue) {
    let gives_receipt = connection.peer_tag() == TAG;
    let (rx, tx) = connection.into_split();
    (gives_receipt.then_some(rx), tx)
}

/// Waits for as long as the peer lives, since its output may be slow.
pub(crate) async fn check(mut rx: RecvQueue, sent: u64) -> Result<()> {
    let receipt = rx.recv().await?.and_then(|receipt| receipt[..].try_into().ok());
    match receipt.map_or(0, u64::from_le_bytes) {
        written if written == sent => Ok(()),
        written => bail!(Unwritten { written, sent }),
    }
}

/// A sender that has gone is told nothing, and the output is whole all the same.
pub(crate) async fn give(tx: SendQueue, written: u64) {
    if tx.send(&written.to_le_bytes()).await.is_ok() {
        let _ = tx.shutdown().await;
    }
}

//! RDMA for Tokio, a batch at a time.
//!
//! Zero-copy message queues with backpressure, over InfiniBand, RoCE, iWARP, shared memory and TCP.
//!
//! [`RecvQueue::next_batch`] takes all that the device has ready, hands over as many messages as
//! were asked for, says how many more are waiting, and sleeps when there are none. The same API
//! runs on Linux over verbs (`rdma://`, `rdma-ud://`), shared memory (`shm://`), TCP (`tcp://`),
//! UDP (`udp://`) and capture files (`pcap://`). `auto://` picks the best of shared memory, RDMA and TCP; see
//! [`Addr`].
//!
//! ```
//! use verbstream::{Connection, Listener};
//!
//! # #[tokio::main]
//! # async fn main() -> verbstream::Result<()> {
//! let listener = Listener::bind("shm://orders").await?; // or "rdma://0.0.0.0:7471"
//! # let client = tokio::spawn(async {
//! #     let (mut rx, tx) = Connection::connect("shm://orders").await?.into_split();
//! #     tx.send(b"buy").await?;
//! #     tx.shutdown().await?;
//! #     assert_eq!(rx.recv().await?.as_deref(), Some(&b"buy"[..]));
//! #     rx.recv().await
//! # });
//! let (mut rx, tx) = listener.accept().await?.into_split();
//! while let Some(batch) = rx.next_batch(64).await? {
//!     println!("got {}, {} waiting", batch.len(), batch.backlog());
//!     for message in &batch {
//!         tx.send(&message).await?;
//!     }
//! }
//! tx.shutdown().await?;
//! # assert!(client.await.unwrap()?.is_none());
//! # Ok(()) }
//! ```
//!
//! Each connection has a driver task on the runtime that made it. That runtime needs I/O and time
//! enabled, as `#[tokio::main]` has them, and must outlive the connection.

mod addr;
mod bulk;
mod byte_stream;
mod config;
mod connection;
mod datagram;
mod driver;
mod error;
mod fan_in;
mod fan_out;
mod link;
mod listener;
mod memory_file;
mod nic;
mod open;
mod peers;
mod recv;
pub mod remote;
mod send;
mod transport;

pub use addr::{Addr, ToAddr};
pub use byte_stream::ByteStream;
pub use config::{Config, Lag, PeerCred, PeerInfo, Transport, UdpPath};
pub use connection::Connection;
pub use error::{Error, ErrorKind, Result, TryRecvError, TrySendError};
pub use listener::{Incoming, Listener};
pub use peers::{PeerEvent, PeerStats, Peers};
pub use recv::{
    Batch, BatchStream, BatchesWithin, Message, MessageRef, MessageStream, Messages, PeerId,
    RecvQueue, SharedRecvQueue, Watcher,
};
/// The version of rustls that [`Config::tls_server`] and [`Config::tls_client`] take.
#[cfg(feature = "tls")]
pub use rustls;
pub use send::{Loan, MessageSink, Permit, PermitPart, SendQueue, SendStats};
pub use transport::rdma::plain;
pub use transport::udp::UdpBinding;
pub use verbstream_cq::{Discarded, Drops, Stats, Wait};

/// What it takes to write a source for [`RecvQueue::from_source`].
pub mod source {
    pub use verbstream_cq::{CompletionSource, Drained, Notifier, Prefetch, Room, Signal};
}

use driver::{blocking, lock};

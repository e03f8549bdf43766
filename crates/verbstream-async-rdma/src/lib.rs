//! Gives an existing [`async_rdma::Rdma`] connection a [`RecvQueue`](verbstream::RecvQueue), and so
//! batches, peeking and `Stream`. The peer does not change, nor does the way that either end sends.
//!
//! ```no_run
//! use std::sync::Arc;
//!
//! use verbstream::RecvQueue;
//! use verbstream_async_rdma::RdmaSource;
//!
//! # async fn serve(rdma: Arc<async_rdma::Rdma>) -> std::io::Result<()> {
//! let mut rx = RecvQueue::from_source(RdmaSource::new(rdma.clone())?);
//! while let Some(batch) = rx.next_batch(64).await? {
//!     println!("got {}, {} waiting", batch.len(), batch.backlog());
//! }
//! # Ok(()) }
//! ```
//!
//! Every message still passes through async-rdma, and is then copied once, so the adapter makes
//! nothing faster. It has run only on Soft-RoCE.
//!
//! # What it hides
//!
//! In raw mode a cancelled `receive_raw` swallows the next message, and no receive is posted
//! between two calls. The adapter keeps receives posted, and every call on the queue is cancel safe.
//!
//! # What it cannot hide
//!
//! | Mode | What async-rdma does | What the queue gives |
//! |---|---|---|
//! | default | It cuts a message at the sender's `set_max_message_length`, 512 bytes unless set, and marks no last piece. | Each piece as a message. |
//! | default | It sends nothing for an empty message. | Nothing. |
//! | default | It reorders sends that are under way together. | That order. Await each send to keep yours. |
//! | default | A send that finds every queue full fails after 5 s. | That message too, once there is room. |
//! | default | It does not report a failed receive. | No error: the queue waits. |
//! | raw | It drops the received length. | Messages of the one length that you name, padded with zeros. A longer one fails the connection. |
//! | raw | A send that finds no receive fails after six tries, about 30 ms, unless the sender has `set_rnr_retry(7)`. | Nothing from then on. |
//! | raw | A posted receive cannot be withdrawn. | After the queue is dropped, its receives swallow the next messages. |
//! | both | It has no end mark and no keepalive. | Never `None`, and no error for a peer that has gone. |
//!
//! The queue carries bytes alone: as with `receive` and `receive_raw`, immediate data is dropped.
//!
//! So await each send, and add a last message and a timeout of your own. In default mode, raise
//! `set_max_message_length` at both ends and keep receiving. In raw mode, put the length in the message,
//! call `set_rnr_retry(7)`, and keep the queue as long as the connection.
//!
//! # Building
//!
//! async-rdma 0.5.0 needs libclang 14, the headers of libibverbs and librdmacm, and a lock file that
//! already holds the yanked `simd-abstraction` 0.5.1. Run it with `_RJEM_MALLOC_CONF=tcache:false`.
//! It is under the GPL, version 3, and so is this crate; the rest of verbstream is not.
//!
//! ```sh
//! sudo lab/install-packages libclang-14-dev libibverbs-dev librdmacm-dev make pkg-config
//! lab/test --manifest-path crates/verbstream-async-rdma/Cargo.toml
//! ```
//!
#![doc = include_str!("calls.md")]

mod posted;
mod source;

pub use source::RdmaSource;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/guide/async-rdma.md")]
struct Guide;

//! Send contexts: rings of 64-byte blocks with many writers and one reader.
//!
//! A writer claims blocks of a [`Context`], fills them in any order, and commits them with one
//! release store. Writers finish in any order; the [`Reader`] sees the committed prefix, and
//! returns credit when it is done with it. Nothing here blocks or does I/O: a [`Doorbell`] only
//! says when the other side needs waking. A feed has a [log](LogWriter) behind its contexts, which many read.
//!
//! This crate is internal to `verbstream`, and its API may change in any release.
//!
//! ```
//! let (context, mut reader) = verbstream_ring::Context::on_heap(64);
//! let mut first = context.claim(1, 0).unwrap();
//! let mut second = context.claim(1, 0).unwrap();
//! second.bytes()[..5].copy_from_slice(b"world");
//! second.commit(5, 2);
//! assert_eq!(reader.peek(), Ok(None), "it waits behind the first");
//!
//! first.bytes()[..5].copy_from_slice(b"hello");
//! first.commit(5, 1);
//! assert_eq!(reader.peek().unwrap().unwrap().tag, Some(1));
//! ```

mod claim;
mod context;
mod doorbell;
mod log;
mod memory;
#[cfg(all(test, verbstream_loom))]
mod models;
mod reader;
mod reservation;
mod sync;
mod word;

pub use claim::Claim;
pub use context::{ClaimError, Context};
pub use doorbell::{Doorbell, Rung};
pub use log::{Cursor, Entry, LogError, LogReader, LogWriter, Words, log_words};
pub use memory::{Memory, prefetch};
pub use reader::{Corrupt, Reader, Record};
pub use reservation::{Part, Reservation, Voided};

/// The bytes in a block, the unit of claim and credit.
pub const BLOCK: usize = 64;
/// The most blocks in one claim.
pub const MAX_CLAIM_BLOCKS: usize = 1 << 14;
/// [`Context::claim_quickly`] refuses once in this many blocks, so that a writer's slow path can
/// do what is due now and then.
pub const QUICK_BLOCKS: usize = 64;
/// The bits of a tag that a commit carries to the reader.
pub const TAG_BITS: u32 = 42;

//! Completions for Tokio, a batch at a time.
//!
//! A [`CompletionStream`] drains a [`CompletionSource`] into a pre-fetch buffer, hands over as
//! many completions as were asked for, and keeps the rest for the next call. With nothing to hand
//! over it arms the source, looks once more, and sleeps.
//!
//! ```
//! use std::{io, sync::mpsc, task::{Context, Poll}};
//! use verbstream_cq::{CompletionSource, CompletionStream, Drained, Prefetch, Signal};
//!
//! struct Numbers(mpsc::Receiver<u32>, Signal);
//!
//! impl CompletionSource for Numbers {
//!     type Item = u32;
//!
//!     fn drain(&mut self, buffer: &mut Prefetch<u32>) -> io::Result<Drained> {
//!         while !buffer.is_full() {
//!             match self.0.try_recv() {
//!                 Ok(number) => buffer.push(number),
//!                 Err(mpsc::TryRecvError::Empty) => return Ok(Drained::Empty),
//!                 Err(mpsc::TryRecvError::Disconnected) => return Ok(Drained::Ended),
//!             }
//!         }
//!         Ok(Drained::More)
//!     }
//!
//!     fn poll_notified(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
//!         self.1.poll_notified(cx).map(Ok)
//!     }
//! }
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), verbstream_cq::Error> {
//! let ((sender, receiver), signal) = (mpsc::channel(), Signal::new());
//! let mut stream = CompletionStream::new(Numbers(receiver, signal.clone()));
//! (0..5).for_each(|number| sender.send(number).unwrap());
//! signal.notify();
//!
//! let batch = stream.next_batch(3).await?.unwrap();
//! assert_eq!((batch.items(), batch.backlog()), (&[0, 1, 2][..], 2));
//! # Ok(()) }
//! ```

mod adapters;
mod batch;

mod cursor;
mod error;
mod merge;
mod notifier;
mod options;
mod prefetch;
mod pump;
mod queue;
mod relay;
mod shared;
mod signal;
mod source;
mod spinner;
mod stats;
mod stream;
#[cfg(feature = "verbs")]
mod verbs;
mod waiters;
mod watcher;

pub use adapters::{Batches, Items};
pub use batch::Batch;

pub use error::{Error, ErrorKind, TryRecvError};
pub use notifier::Notifier;
pub use options::{Options, Wait};
pub use prefetch::Prefetch;
pub use pump::Pump;

pub use shared::SharedStream;
pub use signal::Signal;
pub use source::{CompletionSource, Drained, Room};
pub use spinner::{Spinner, Spun};
pub use stats::{Discarded, Drops, Stats};
pub use stream::CompletionStream;
#[cfg(feature = "verbs")]
pub use verbs::VerbsSource;
pub use watcher::Watcher;

/// What only `verbstream`'s queue of many peers uses. It may change in any release, as may every hidden method.
#[doc(hidden)]
pub mod internal {
    pub use crate::merge::Branch;
    pub use crate::relay::Relay;
}

use std::sync::{Mutex, MutexGuard, PoisonError};

/// A panic in a user's source or closure leaves our own state whole, so poison is ignored.
#[inline]
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

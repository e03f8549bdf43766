//! Several consumers of one source.

use std::fmt;
use std::future::poll_fn;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use crate::queue::{Caller, Demand, Locked, Queue};
use crate::{CompletionSource, CompletionStream, Error, TryRecvError, Wait};

/// A stream that several tasks take from. Each completion goes to one of them.
///
/// Its calls are cancel safe, and one that is left unpolled holds up no other. They spin only
/// under [`Wait::Busy`].
pub struct SharedStream<S: CompletionSource> {
    queue: Arc<Queue<S>>,
    /// Closes the source when the last clone goes. Never locked: the mutex only makes it `Sync`.
    _stream: Arc<Mutex<CompletionStream<S>>>,
}

impl<S: CompletionSource> SharedStream<S> {
    pub(crate) fn new(stream: CompletionStream<S>) -> Self {
        Self { queue: stream.queue.clone(), _stream: Arc::new(Mutex::new(stream)) }
    }

    /// Waits for one completion. `None` is the end.
    pub async fn recv(&self) -> Result<Option<S::Item>, Error> {
        Ok(self.serve(1, |locked| locked.move_out(1).next()).await?.flatten())
    }

    /// [`recv`](Self::recv) without waiting.
    pub fn try_recv(&self) -> Result<S::Item, TryRecvError> {
        self.queue.try_serve(1, |_| {})?.move_out(1).next().ok_or(TryRecvError::Empty)
    }

    /// Waits for one completion, appends up to `n` to `items`, and says how many: 0 at the end.
    pub async fn recv_many(&self, items: &mut Vec<S::Item>, n: usize) -> Result<usize, Error> {
        let before = items.len();
        self.serve(n, |locked| items.extend(locked.move_out(n))).await?;
        Ok(items.len() - before)
    }

    /// See [`CompletionStream::poll_copy`].
    pub async fn copy(
        &self,
        n: usize,
        mut copy: impl FnMut(&S::Item, Range<usize>),
    ) -> Result<usize, Error> {
        Ok(self.serve(n, |locked| locked.copy_out(n, &mut copy)).await?.unwrap_or(0))
    }

    /// [`copy`](Self::copy) without waiting.
    pub fn try_copy(
        &self,
        n: usize,
        copy: impl FnMut(&S::Item, Range<usize>),
    ) -> Result<usize, TryRecvError> {
        Ok(self.queue.try_serve(n, |_| {})?.copy_out(n, copy))
    }

    /// Drains the source, and says how many messages are waiting.
    pub fn waiting(&self) -> Result<usize, Error> {
        self.queue.waiting()
    }

    async fn serve<R>(
        &self,
        n: usize,
        mut take: impl FnMut(&mut Locked<'_, S>) -> R,
    ) -> Result<Option<R>, Error> {
        // A caller that lives for one call cannot learn whether spinning pays.
        let wait = if self.queue.wait == Wait::Busy { Wait::Busy } else { Wait::Sleep };
        let mut caller = Caller::new(wait);
        poll_fn(|cx| {
            let served = self.queue.poll_serve(cx, &mut caller, Demand::up_to(n), None);
            served.map_ok(|locked| locked.map(|mut locked| take(&mut locked)))
        })
        .await
    }
}

impl<S: CompletionSource> Clone for SharedStream<S> {
    fn clone(&self) -> Self {
        Self { queue: self.queue.clone(), _stream: self._stream.clone() }
    }
}

impl<S: CompletionSource> fmt::Debug for SharedStream<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedStream").finish_non_exhaustive()
    }
}

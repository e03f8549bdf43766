//! The descriptor on which connection events arrive.

#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::ptr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::owned_id::IdState;
use super::{CmEvent, CmIdKey};
use crate::error::errno;
use crate::sys::{self, Handle, RdmaCm};
use crate::{Error, Result};

/// A non-blocking descriptor that is readable while its [ids](crate::CmId) have events waiting.
///
/// Watch it for a connection's whole life: a disconnect or a removed device shows up nowhere else.
/// Clones share the descriptor.
#[derive(Clone, Debug)]
pub struct CmChannel(pub(super) Arc<OwnedChannel>);

#[derive(Debug)]
pub(super) struct OwnedChannel {
    pub(super) library: &'static RdmaCm,
    pub(super) handle: Handle<sys::rdma_event_channel>,
    /// Reading an event changes its id and that id's queue pair, so this is held for it and for
    /// every use of an id. No event stays unacknowledged outside it, so destroying an id never waits.
    turn: Mutex<()>,
}

impl CmChannel {
    /// Opens a channel.
    ///
    /// # Errors
    ///
    /// [`LibraryMissing`](crate::ErrorKind::LibraryMissing) or
    /// [`NoDevice`](crate::ErrorKind::NoDevice) on a machine without RDMA.
    pub fn new() -> Result<Self> {
        let library = RdmaCm::get()?;
        // SAFETY: the call has no preconditions.
        let handle = Handle::created(unsafe { (library.rdma_create_event_channel)() })
            .map_err(|errno| Error::discovery("open the RDMA connection manager", errno))?;
        let channel = Self(Arc::new(OwnedChannel { library, handle, turn: Mutex::new(()) }));
        sys::set_nonblocking(channel.as_fd())?;
        Ok(channel)
    }

    /// Takes and acknowledges the oldest event, or returns `None` if the descriptor would block.
    ///
    /// The key tells which id the event is about; for a connection request, that is the listener.
    /// Taking the answer to a request connects its queue pair, which can take a card milliseconds.
    pub fn next_event(&self) -> Result<Option<(CmIdKey, CmEvent)>> {
        let library = self.0.library;
        let _turn = self.0.lock();
        let mut raw = ptr::null_mut();
        // SAFETY: the channel is alive, and we hold its lock. `errno` is this thread's.
        let get = || unsafe {
            *libc::__errno_location() = 0;
            (library.rdma_get_cm_event)(self.0.handle.as_ptr(), &mut raw)
        };
        if !sys::take_event("read a connection event", get)? {
            return Ok(None);
        }
        let errno = errno();
        // SAFETY: the event and its id are valid until the one acknowledgement. A request's new id
        // still has the listener's state at first. Our lock keeps either id, and so its state, alive.
        unsafe {
            let state = &*(*(*raw).id).context.cast::<IdState>();
            let (key, event) = (CmIdKey(state.key), CmEvent::copy(&*raw, state, errno, &self.0));
            (library.rdma_ack_cm_event)(raw);
            Ok(Some((key, event)))
        }
    }

    /// Appends events to `events` until the descriptor would block, and says how many there were.
    pub fn take_events(&self, events: &mut Vec<(CmIdKey, CmEvent)>) -> Result<usize> {
        let before = events.len();
        while let Some(event) = self.next_event()? {
            events.push(event);
        }
        Ok(events.len() - before)
    }
}

impl AsFd for CmChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open until the channel is destroyed.
        unsafe { BorrowedFd::borrow_raw((*self.0.handle.as_ptr()).fd) }
    }
}

impl AsRawFd for CmChannel {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

impl OwnedChannel {
    pub(super) fn lock(&self) -> MutexGuard<'_, ()> {
        self.turn.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for OwnedChannel {
    fn drop(&mut self) {
        // SAFETY: its ids held it, so none is in use.
        unsafe { (self.library.rdma_destroy_event_channel)(self.handle.as_ptr()) };
    }
}

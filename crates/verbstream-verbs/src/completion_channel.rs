//! The descriptor through which completion queues wake a sleeper.

#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::ptr;
use std::sync::Arc;

use crate::sys::{self, Handle};
use crate::{Device, Error, Result};

/// A non-blocking descriptor that turns readable when an [armed](crate::CompletionQueue::arm)
/// completion queue gains an entry.
///
/// When the device is removed it may report an error without being readable, so wait for both.
#[derive(Debug)]
pub struct CompletionChannel(pub(crate) Arc<OwnedChannel>);

#[derive(Debug)]
pub(crate) struct OwnedChannel {
    pub(crate) handle: Handle<sys::ibv_comp_channel>,
    pub(crate) device: Device,
}

impl CompletionChannel {
    /// Creates a channel on `device`.
    pub fn new(device: &Device) -> Result<Self> {
        // SAFETY: the context is open.
        let created = unsafe { (device.verbs().ibv_create_comp_channel)(device.as_ptr()) };
        let handle = Handle::created(created)
            .map_err(|errno| Error::os("create a completion channel", errno))?;
        let device = device.clone();
        let channel = Self(Arc::new(OwnedChannel { handle, device }));
        sys::set_nonblocking(channel.as_fd())?;
        Ok(channel)
    }

    /// Takes and acknowledges events until the descriptor would block, and says how many there were.
    ///
    /// Each arming yields at most one. After any event, treat the queue as no longer armed.
    pub fn take_events(&self) -> Result<usize> {
        let mut count = 0;
        while self.take_event()? {
            count += 1;
        }
        Ok(count)
    }

    /// Takes and acknowledges the oldest event, and says whether there was one.
    pub fn take_event(&self) -> Result<bool> {
        let verbs = self.0.device.verbs();
        let (mut cq, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is alive, and both outputs are valid for writes.
        let taken = sys::take_event("read a completion event", || unsafe {
            (verbs.ibv_get_cq_event)(self.0.handle.as_ptr(), &mut cq, &mut context)
        })?;
        if taken {
            // SAFETY: destroying a queue waits for this acknowledgement, so `cq` is still alive.
            unsafe { (verbs.ibv_ack_cq_events)(cq, 1) };
        }
        Ok(taken)
    }
}

impl AsFd for CompletionChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open until the channel is destroyed.
        unsafe { BorrowedFd::borrow_raw((*self.0.handle.as_ptr()).fd) }
    }
}

impl AsRawFd for CompletionChannel {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

impl Drop for OwnedChannel {
    fn drop(&mut self) {
        // SAFETY: its queues held it, so none is in use.
        unsafe { (self.device.verbs().ibv_destroy_comp_channel)(self.handle.as_ptr()) };
    }
}

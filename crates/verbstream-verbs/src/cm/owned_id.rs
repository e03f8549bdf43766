//! The life of an `rdma_cm_id`, and the locking around it.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::{mem, ptr};

use super::channel::OwnedChannel;
use super::removal;
use crate::error::{Error, Result, errno};
use crate::key::Key;
use crate::sys::{self, Handle, RdmaCm};

/// Shared by the [`CmId`](crate::CmId), its queue pair and the devices that it lent.
#[derive(Debug)]
pub(crate) struct OwnedId {
    handle: Handle<sys::rdma_cm_id>,
    /// The id's `context` points to it.
    pub(crate) state: Arc<IdState>,
    /// Locked before the channel's own lock.
    channel: Mutex<Arc<OwnedChannel>>,
}

/// What an event can reach of its id.
#[derive(Debug)]
pub(crate) struct IdState {
    pub(super) key: Key,
    /// A listener's request brought the id.
    pub(super) is_passive: bool,
    /// The least initiator depth and responder resources that either end has named. Relaxed: each is
    /// only a number.
    read_depths: [AtomicU8; 2],
}

impl IdState {
    pub(super) fn limit_read_depths(&self, named: &sys::rdma_conn_param) {
        self.read_depths[0].fetch_min(named.initiator_depth, Relaxed);
        self.read_depths[1].fetch_min(named.responder_resources, Relaxed);
    }

    pub(crate) fn read_depths(&self) -> (u8, u8) {
        self.read_depths.each_ref().map(|depth| depth.load(Relaxed)).into()
    }
}

impl OwnedId {
    pub(super) fn create(channel: &Arc<OwnedChannel>, ports: sys::rdma_port_space) -> Result<Self> {
        let _turn = channel.lock();
        let create = channel.library.rdma_create_id;
        let mut id = ptr::null_mut();
        // SAFETY: the channel is alive. On failure `id` stays null.
        unsafe { create(channel.handle.as_ptr(), &mut id, ptr::null_mut(), ports) };
        let handle =
            Handle::created(id).map_err(|errno| Error::os("create an rdma_cm id", errno))?;
        // SAFETY: the id is new, and we hold the lock.
        Ok(unsafe { Self::adopt(handle, channel, false) })
    }

    /// # Safety
    ///
    /// Nothing else owns the id, and it is on `channel`, whose lock is held.
    pub(super) unsafe fn adopt(
        handle: Handle<sys::rdma_cm_id>,
        channel: &Arc<OwnedChannel>,
        is_passive: bool,
    ) -> Self {
        let read_depths = [u8::MAX; 2].map(AtomicU8::new);
        let state = Arc::new(IdState { key: Key::unique(), is_passive, read_depths });
        // SAFETY: the caller's promise.
        unsafe { (*handle.as_ptr()).context = Arc::as_ptr(&state).cast_mut().cast() };
        Self { handle, state, channel: Mutex::new(Arc::clone(channel)) }
    }

    /// Runs `use_id` on the live id, which nothing else reads or writes meanwhile.
    pub(crate) fn with<T>(&self, use_id: impl FnOnce(&RdmaCm, *mut sys::rdma_cm_id) -> T) -> T {
        let channel = self.channel.lock().unwrap_or_else(PoisonError::into_inner);
        let _turn = channel.lock();
        use_id(channel.library, self.handle.as_ptr())
    }

    /// Like [`with`](Self::with), for a call that returns 0 or sets `errno`.
    pub(crate) fn call(
        &self,
        call: impl FnOnce(&RdmaCm, *mut sys::rdma_cm_id) -> c_int,
    ) -> Result<(), i32> {
        self.with(|library, id| match call(library, id) {
            0 => Ok(()),
            _ => Err(errno()),
        })
    }

    pub(super) fn migrate(&self, to: &Arc<OwnedChannel>) -> Result<()> {
        let mut channel = self.channel.lock().unwrap_or_else(PoisonError::into_inner);
        if Arc::ptr_eq(&channel, to) {
            return Ok(());
        }
        {
            // In order of address, so that migrations in opposite directions cannot deadlock.
            let mut both = [&*channel, to];
            both.sort_by_key(|channel| Arc::as_ptr(channel));
            let _turns = both.map(|channel| channel.lock());
            // SAFETY: the id and both channels are alive, and we hold both locks.
            if unsafe { (to.library.rdma_migrate_id)(self.handle.as_ptr(), to.handle.as_ptr()) }
                != 0
            {
                return Err(Error::os("move a connection to another channel", errno()));
            }
        }
        *channel = Arc::clone(to);
        Ok(())
    }
}

impl Drop for OwnedId {
    fn drop(&mut self) {
        // SAFETY: the id is alive until this last use, and it keeps its context open.
        let (device, destroyed) = self.with(|library, id| unsafe {
            let device = Handle::new((*id).verbs).map(|context| (*context.as_ptr()).device);
            (device, (library.rdma_destroy_id)(id) == 0)
        });
        if !destroyed {
            // The id lives on, and points to its channel and its state.
            let channel = self.channel.get_mut().unwrap_or_else(PoisonError::into_inner);
            mem::forget((Arc::clone(channel), Arc::clone(&self.state)));
        }
        if let Some(device) = device {
            removal::release_if_removed(device);
        }
    }
}

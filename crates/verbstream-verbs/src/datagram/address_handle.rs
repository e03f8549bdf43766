//! Where a datagram goes.

#![allow(unsafe_code)]

use std::fmt;

use crate::cm::MAX_SERVICE_LEVEL;
use crate::sys::{self, Handle};
use crate::{Error, ProtectionDomain, Result};

/// The path to a remote queue pair or a multicast group, from a [`CmEvent`](crate::CmEvent) or a
/// [`Membership`](crate::Membership). It holds for the device that it was found on.
#[derive(Clone, Copy)]
pub struct Destination {
    pub(crate) path: sys::ibv_ah_attr,
    pub(crate) qp_num: u32,
    pub(crate) qkey: u32,
}

impl Destination {
    /// Replaces the traffic class of its IP or global route header.
    #[must_use]
    pub fn traffic_class(mut self, traffic_class: u8) -> Self {
        self.path.grh.traffic_class = traffic_class;
        self
    }

    /// Replaces its InfiniBand service level with the low four bits of `service_level`.
    #[must_use]
    pub fn service_level(mut self, service_level: u8) -> Self {
        self.path.sl = service_level & MAX_SERVICE_LEVEL;
        self
    }
}

impl fmt::Debug for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Destination").field("qp_num", &self.qp_num).finish_non_exhaustive()
    }
}

/// A [`Destination`] that the datagram queue pairs of one protection domain can send to.
#[derive(Debug)]
pub struct AddressHandle {
    handle: Handle<sys::ibv_ah>,
    destination: Destination,
    domain: ProtectionDomain,
}

impl AddressHandle {
    /// Creates the handle. On RoCE this looks up the neighbour, which can block for a second.
    ///
    /// # Errors
    ///
    /// If the destination was found on another device, or the neighbour does not answer.
    pub fn new(domain: &ProtectionDomain, destination: &Destination) -> Result<Self> {
        let mut path = destination.path;
        let create = domain.device().verbs().ibv_create_ah;
        // SAFETY: the domain is alive, and `path` outlives the call.
        let handle = Handle::created(unsafe { create(domain.as_ptr(), &mut path) })
            .map_err(|errno| Error::os("create an address handle", errno))?;
        Ok(Self { handle, destination: *destination, domain: domain.clone() })
    }

    /// Addresses `request`, which is for a queue pair of `domain`.
    #[inline]
    pub(crate) fn address(
        &self,
        request: &mut sys::ibv_send_wr,
        domain: &ProtectionDomain,
    ) -> Result<()> {
        if self.domain.as_ptr() != domain.as_ptr() {
            return Err(Error::invalid(
                "the address handle belongs to another protection domain; make it in the queue pair's",
            ));
        }
        request.wr.ud.ah = self.handle.as_ptr();
        request.wr.ud.remote_qpn = self.destination.qp_num;
        request.wr.ud.remote_qkey = self.destination.qkey;
        Ok(())
    }
}

impl Drop for AddressHandle {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and whoever posted with it has waited for the completions.
        unsafe { (self.domain.device().verbs().ibv_destroy_ah)(self.handle.as_ptr()) };
    }
}

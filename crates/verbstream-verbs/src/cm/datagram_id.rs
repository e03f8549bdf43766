//! Ids for datagrams, which look a queue pair up instead of connecting to it.

#![allow(unsafe_code)]

use super::params::private_data_len;
use super::{CmChannel, CmId, OwnedId};
use crate::{Error, QueuePairControl, Result, sys};

const MAX_ANSWER_DATA: u8 = 136;

impl CmId {
    /// Creates an id for [datagrams](crate::raw::DatagramPair), whose events go to `channel`. Its
    /// ports are apart from those of connections.
    ///
    /// - To receive: [`bind`](Self::bind) and [`listen`](Self::listen). Each lookup comes as a
    ///   request with a new id; [`answer`](Self::answer) it, and drop it.
    /// - To send: [`resolve_addr`](Self::resolve_addr), [`resolve_route`](Self::resolve_route) and
    ///   [`look_up`](Self::look_up).
    /// - For a multicast group: bind or resolve, and [join](crate::raw::DatagramPair::join).
    pub fn for_datagrams(channel: &CmChannel) -> Result<Self> {
        OwnedId::create(&channel.0, sys::RDMA_PS_UDP).map(Self::from_owned)
    }

    /// Asks the resolved address which queue pair takes its datagrams. The answer is
    /// [`CmEvent::Found`](crate::CmEvent::Found), `Rejected` or `Failed`.
    pub fn look_up(&self) -> Result<()> {
        self.require_datagram_device()?;
        let mut raw = sys::rdma_conn_param::default();
        self.0
            // SAFETY: the id is alive and locked, and has a device.
            .call(|library, id| unsafe { (library.rdma_connect)(id, &mut raw) })
            .map_err(|errno| Error::os("look up a receiver", errno))
    }

    /// Answers the lookup that brought this id with `queue_pair`, which must be on the same port of
    /// the same device, and with at most 136 bytes for the sender.
    pub fn answer(&self, queue_pair: &QueuePairControl, private_data: &[u8]) -> Result<()> {
        self.require_datagram_device()?;
        let mut raw = sys::rdma_conn_param {
            private_data: private_data.as_ptr().cast(),
            private_data_len: private_data_len(private_data, MAX_ANSWER_DATA)?,
            qp_num: queue_pair.number(),
            ..Default::default()
        };
        self.0
            // SAFETY: the id is alive and locked, and has a device. The data outlives the call.
            .call(|library, id| unsafe { (library.rdma_accept)(id, &mut raw) })
            .map_err(|errno| Error::os("answer a lookup", errno))
    }

    /// Fails unless the id is for `datagrams`, or else for connections.
    pub(crate) fn require_kind(&self, datagrams: bool) -> Result<()> {
        // SAFETY: the id is alive and locked.
        match (self.0.with(|_, id| unsafe { (*id).ps }) == sys::RDMA_PS_UDP, datagrams) {
            (false, true) => Err(Error::invalid(
                "the id is for connections; make one for datagrams with `CmId::for_datagrams`",
            )),
            (true, false) => Err(Error::invalid(
                "the id is for datagrams; make one for connections with `CmId::new`",
            )),
            _ => Ok(()),
        }
    }

    fn require_datagram_device(&self) -> Result<()> {
        self.require_kind(true)?;
        self.device().map(drop)
    }
}

//! Loans over shared memory. The receiver maps the sender's pool, so nothing has to move.

use std::sync::{Arc, Weak};

use verbstream_pages::Memory;
use verbstream_proto::PoolMessage;

use super::control::ControlSocket;
use super::pools::Pools;
use super::segment::Segment;
use crate::Result;
use crate::bulk::{Carrier, LoanStatuses};

pub(super) struct ShmCarrier {
    pub(super) pools: Arc<Pools>,
    /// What the peer receives through.
    pub(super) segment: Arc<Segment>,
    pub(super) control_socket: Weak<ControlSocket>,
}

impl Carrier for ShmCarrier {
    fn open(&self) -> Result<(Arc<Memory>, LoanStatuses)> {
        Ok((self.pools.take_outgoing()?, LoanStatuses(self.segment.clone())))
    }

    fn ask(&self, bytes: usize) {
        let ask = |it: &Arc<ControlSocket>| {
            it.say(|session| session.say_of_pool(PoolMessage::Request(bytes)))
        };
        self.control_socket.upgrade().inspect(ask);
    }
}

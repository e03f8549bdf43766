//! The reading side of a link's send contexts.

use verbstream_proto::Ending;

use super::packetizer::Packetizer;
use crate::send::FlushTicket;

#[derive(Default)]
pub(crate) struct SendContexts {
    /// In the order in which they were opened.
    pub(super) open: Vec<Packetizer>,
    /// What the end mark is to say, once a shutdown has begun.
    pub(crate) ending: Option<Ending>,
    /// A shutdown is to begin once the writers have sent what they have.
    pub(super) expects_end: bool,
}

impl SendContexts {
    #[inline]
    pub(super) fn iter(&self) -> impl Iterator<Item = &Packetizer> {
        self.open.iter()
    }

    /// Hurries all that is committed, and gives the positions that it ends at.
    pub(crate) fn start_flush(&mut self) -> FlushTicket {
        let mut ticket = FlushTicket::default();
        self.open.iter_mut().for_each(|it| ticket[it.context] = it.start_flush());
        ticket
    }

    #[inline]
    pub(super) fn any(&self, is_so: impl Fn(&Packetizer) -> bool) -> bool {
        self.open.iter().any(is_so)
    }

    /// Whether every packet of that flush has completed.
    pub(crate) fn have_completed(&self, ticket: &FlushTicket) -> bool {
        self.iter().all(|it| it.has_reached(ticket[it.context]))
    }
}

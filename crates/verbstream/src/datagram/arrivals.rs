//! How far each context has arrived, for a transmitter whose completions do not show it.

use super::Transmitter;
use crate::Result;
use crate::send::FlushTicket;

#[derive(Default)]
pub(super) struct Arrivals {
    pub(super) arrived: FlushTicket,
    /// How far the latest flush or the shutdown needs them to.
    pub(super) wanted: FlushTicket,
    /// The positions that will have arrived once this many datagrams have.
    awaited: Option<(FlushTicket, u64)>,
}

impl Arrivals {
    /// Asks for a receipt once all that is wanted has left. Returns whether more has arrived.
    pub(super) fn advance(
        &mut self,
        left: FlushTicket,
        transmitter: &mut impl Transmitter,
    ) -> Result<bool> {
        let (unconfirmed, before) = (transmitter.unconfirmed()?, self.arrived);
        if let Some((positions, _)) = self.awaited.take_if(|(_, count)| *count <= unconfirmed.start)
        {
            self.arrived = positions;
        }
        if unconfirmed.is_empty() {
            self.arrived = left;
        } else if reaches(&left, &self.wanted) && !reaches(&self.arrived, &self.wanted) {
            self.awaited.get_or_insert((left, unconfirmed.end));
        }
        if self.awaited.is_some() {
            transmitter.ask_for_receipt();
        }
        Ok(self.arrived != before)
    }
}

pub(super) fn reaches(positions: &FlushTicket, ticket: &FlushTicket) -> bool {
    positions.iter().zip(ticket).all(|(position, end)| position >= end)
}

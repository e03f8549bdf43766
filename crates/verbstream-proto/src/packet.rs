//! Packets on a verbs link. A data packet is records, as they lie in the send context; each starts
//! with room for the packet header, which only the first uses, and then its own header.

use crate::{
    BLOCK, Frame, Frames, LOAN_TAG, LoanFrame, MAX_CONTEXTS, Violation, lone_message_within,
    read_once,
};

pub(crate) const PACKET_HEADER_LEN: usize = 8;
/// The bytes that a writer leaves free before a record's body.
pub const HEADROOM: usize = PACKET_HEADER_LEN + 8;

const BLOCKS_SHIFT: u32 = 48;

pub(crate) const DATA: u8 = 1;
pub(crate) const CONTROL: u8 = 2;
/// A flag of data packets. The others need no search for loans.
pub(crate) const MAY_NAME_LOANS: u8 = 1;
/// Another: the packet has spent its sender's last credit.
pub(crate) const LAST_CREDIT: u8 = 1 << 1;

/// The start of every packet and control message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PacketHeader {
    pub(crate) kind: u8,
    pub(crate) flags: u8,
    pub(crate) context: u8,
    pub(crate) control_credits: u8,
    pub(crate) data_credits: u32,
}

impl PacketHeader {
    /// The bytes to put at the start of the packet.
    #[inline]
    pub fn encode(&self) -> [u8; PACKET_HEADER_LEN] {
        let [a, b, c, d] = self.data_credits.to_le_bytes();
        [self.kind, self.flags, self.context, self.control_credits, a, b, c, d]
    }

    #[inline]
    pub(crate) fn decode(packet: &[u8]) -> Result<Self, Violation> {
        let [kind, flags, context, control_credits, a, b, c, d] =
            read_once(packet, 0).ok_or(Violation("a packet is shorter than its header"))?;
        if !matches!(kind, DATA | CONTROL) || usize::from(context) >= MAX_CONTEXTS {
            return Err(Violation("a packet has an unknown kind or context"));
        }
        Ok(Self {
            kind,
            flags,
            context,
            control_credits,
            data_credits: u32::from_le_bytes([a, b, c, d]),
        })
    }
}

/// Fills the headroom of `record`, a whole number of blocks that was committed with `tag`.
#[inline]
pub fn write_record_header(record: &mut [u8], tag: u64) {
    let header = record_header(record.len(), tag);
    record[PACKET_HEADER_LEN..HEADROOM].copy_from_slice(&header);
}

#[inline]
fn record_header(len: usize, tag: u64) -> [u8; 8] {
    (((len / BLOCK) as u64) << BLOCKS_SHIFT | tag).to_le_bytes()
}

/// The message of a data packet that holds just one. Its credits still need [`Link::receive`](crate::Link::receive).
#[inline]
pub fn lone_message_of(packet: &[u8]) -> Option<&[u8]> {
    let (headers, body) = packet.split_first_chunk::<HEADROOM>()?;
    let header = u64::from_le_bytes(*headers.last_chunk()?);
    let is_whole = (header >> BLOCKS_SHIFT) as usize * BLOCK == packet.len();
    let len = lone_message_within(header & ((1 << BLOCKS_SHIFT) - 1), body.len())?;
    (headers[0] == DATA && is_whole).then(|| &body[..len])
}

/// The loans that the receiver of `packet` must fetch before it reads the packet.
pub fn loans_of(packet: &[u8]) -> impl Iterator<Item = LoanFrame> {
    let may_name = matches!(packet, [DATA, flags, ..] if flags & MAY_NAME_LOANS != 0);
    let records = Records(if may_name { packet } else { &[] });
    records.flatten().filter(|&(tag, _)| tag == LOAN_TAG).filter_map(|(tag, body)| {
        let Some(Ok(Frame::Loan(loan))) = Frames::new(tag, body).next() else { return None };
        Some(loan)
    })
}

/// The tag and body of each record in a data packet. It ends after the first violation.
#[derive(Debug)]
pub struct Records<'a>(pub(crate) &'a [u8]);

impl<'a> Iterator for Records<'a> {
    type Item = Result<(u64, &'a [u8]), Violation>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let packet = std::mem::take(&mut self.0);
        if packet.is_empty() {
            return None;
        }
        let header = read_once(packet, PACKET_HEADER_LEN).map_or(0, u64::from_le_bytes);
        let len = (header >> BLOCKS_SHIFT) as usize * BLOCK;
        let Some((record, rest)) = packet.split_at_checked(len).filter(|_| len > 0) else {
            return Some(Err(Violation("a record is empty, or runs past the end of its packet")));
        };
        self.0 = rest;
        Some(Ok((header & ((1 << BLOCKS_SHIFT) - 1), &record[HEADROOM..])))
    }
}

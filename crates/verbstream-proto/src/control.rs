//! Control messages, which need no data credit.

use crate::packet::{CONTROL, PACKET_HEADER_LEN};
use crate::{
    GRANULES, LoanStatus, PacketHeader, PoolAddress, PoolMessage, Violation, read_once, read_u32,
};

/// The bytes in a control message.
pub const CONTROL_LEN: usize = 24;

const END: u8 = 1;
const END_ACK: u8 = 1 << 1;
const GONE: u8 = 1 << 2;
const READ_ALL: u8 = 1 << 3;
const ABORT: u8 = 1 << 4;
const FLUSHING: u8 = 1 << 5;
const CLOSING: u8 = 1 << 6;
const RECALL: u8 = 1 << 7;

// No flag is left, so without `ABORT` the context says which `PoolMessage` this is.
const POOL_REQUEST: u8 = 1;
const POOL_REFUSED: u8 = 2;
const POOL_READY: u8 = 3;

/// Why a sender wants credit although the receiver's window is full.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    /// A flush waits for it.
    Flush,
    /// The end mark waits for it.
    Close,
}

/// The receiver was dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gone {
    /// It left nothing unread.
    pub read_all: bool,
    /// The data packets that had come by then, wrapping; 0 over shared memory.
    pub packets: u32,
}

/// One control message. It may say several things, or nothing but its credits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Control {
    /// The end mark: the sender has sent everything.
    pub end: bool,
    /// The peer's end mark has arrived.
    pub end_ack: bool,
    /// See [`Gone`].
    pub gone: Option<Gone>,
    /// The abort mark of a large message: its context and id.
    pub abort: Option<(usize, u32)>,
    /// News of loans that the peer has sent, each by its first granule.
    pub loans: [Option<(usize, LoanStatus)>; 2],
    /// It takes the bytes of `gone`, `abort` and `loans`, so it comes without them.
    pub pool: Option<PoolMessage>,
    pub(crate) urgency: Option<Urgency>,
    pub(crate) control_credits: u8,
    pub(crate) data_credits: u32,
    /// The sender wants its unused credit back.
    pub(crate) recall: bool,
    /// Credit that the sender gives up.
    pub(crate) returned: u32,
}

impl Control {
    /// Whether `packet` is a control message, and if so, whether its meaning depends on the data
    /// packets before it.
    pub fn follows_data(packet: &[u8]) -> Option<bool> {
        let header = PacketHeader::decode(packet).ok().filter(|header| header.kind == CONTROL)?;
        Some(header.flags & (END | FLUSHING | CLOSING) != 0)
    }

    /// The bytes to send.
    pub fn encode(&self) -> [u8; CONTROL_LEN] {
        let flag = |set: bool, bit: u8| if set { bit } else { 0 };
        let (context, id) = self.abort.unwrap_or_default();
        let header = PacketHeader {
            kind: CONTROL,
            flags: flag(self.end, END)
                | flag(self.end_ack, END_ACK)
                | flag(self.gone.is_some(), GONE)
                | flag(self.gone.is_some_and(|gone| gone.read_all), READ_ALL)
                | flag(self.abort.is_some(), ABORT)
                | flag(self.urgency == Some(Urgency::Flush), FLUSHING)
                | flag(self.urgency == Some(Urgency::Close), CLOSING)
                | flag(self.recall, RECALL),
            context: match self.pool {
                None => context as u8,
                Some(PoolMessage::Request) => POOL_REQUEST,
                Some(PoolMessage::Answer(None)) => POOL_REFUSED,
                Some(PoolMessage::Answer(Some(_))) => POOL_READY,
            },
            control_credits: self.control_credits,
            data_credits: self.data_credits,
        };
        let mut bytes = [0; CONTROL_LEN];
        bytes[..PACKET_HEADER_LEN].copy_from_slice(&header.encode());
        bytes[8..12].copy_from_slice(&id.to_le_bytes());
        bytes[12..16].copy_from_slice(&self.gone.map_or(0, |gone| gone.packets).to_le_bytes());
        bytes[16..20].copy_from_slice(&self.returned.to_le_bytes());
        for (field, loan) in bytes[20..].chunks_exact_mut(2).zip(self.loans) {
            let bits = loan.map_or(0, |(first, status)| (first as u16) << 2 | status as u16);
            field.copy_from_slice(&bits.to_le_bytes());
        }
        if let Some(PoolMessage::Answer(Some(PoolAddress { address, key }))) = self.pool {
            bytes[8..16].copy_from_slice(&address.to_le_bytes());
            bytes[20..].copy_from_slice(&key.to_le_bytes());
        }
        bytes
    }

    /// Reads a control message.
    pub fn decode(bytes: &[u8]) -> Result<Self, Violation> {
        let header = PacketHeader::decode(bytes)?;
        let (CONTROL, Some(id), Some(packets), Some(returned)) =
            (header.kind, read_u32(bytes, 8), read_u32(bytes, 12), read_u32(bytes, 16))
        else {
            return Err(Violation("a control message is malformed"));
        };
        let has = |bit: u8| header.flags & bit != 0;
        let news = read_u32(bytes, 20).unwrap_or(0);
        let pool = match header.context {
            _ if has(ABORT) => None,
            POOL_REQUEST => Some(PoolMessage::Request),
            POOL_REFUSED => Some(PoolMessage::Answer(None)),
            POOL_READY => {
                let address = read_once(bytes, 8).map_or(0, u64::from_le_bytes);
                Some(PoolMessage::Answer(Some(PoolAddress { address, key: news })))
            }
            _ => None,
        };
        let loans = [news as u16, (news >> 16) as u16].map(|bits| {
            (bits & 3 != 0 && pool.is_none())
                .then(|| (usize::from(bits >> 2) % GRANULES, LoanStatus::from_bits(bits as u8)))
        });
        Ok(Self {
            loans,
            pool,
            end: has(END),
            end_ack: has(END_ACK),
            gone: has(GONE).then_some(Gone { read_all: has(READ_ALL), packets }),
            abort: has(ABORT).then_some((header.context.into(), id)),
            urgency: has(CLOSING)
                .then_some(Urgency::Close)
                .or(has(FLUSHING).then_some(Urgency::Flush)),
            control_credits: header.control_credits,
            data_credits: header.data_credits,
            recall: has(RECALL),
            returned,
        })
    }
}

//! Control messages, which need no data credit.

use crate::packet::{CONTROL, PACKET_HEADER_LEN};
use crate::{LoanReport, PacketHeader, PoolMessage, Violation, read_once, read_u32};

/// The bytes in a control message.
pub const CONTROL_LEN: usize = 24;
/// The most bytes in a last word: a control message, and the reason of an abort with its padding.
pub const LAST_WORD_LEN: usize = CONTROL_LEN + 256;

const END: u8 = 1;
const END_ACK: u8 = 1 << 1;
const GONE: u8 = 1 << 2;
const READ_ALL: u8 = 1 << 3;
const ABORT: u8 = 1 << 4;
const FLUSHING: u8 = 1 << 5;
const CLOSING: u8 = 1 << 6;
const RECALL: u8 = 1 << 7;

// The flags of byte 18.
const DROPPED: u8 = 1;
const STOP: u8 = 1 << 1;
const LAST_WORD: u8 = 1 << 2;
const PING: u8 = 1 << 3;

// No flag is left, so without `ABORT` the context says which `PoolMessage` this is.
const POOL_REQUEST: u8 = 1;
const POOL_ANSWER: u8 = 2;
const POOL_UNLIMITED: u8 = 3;

/// Why a sender wants credit although the receiver's window is full.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    /// A flush waits for it.
    Flush,
    /// The end mark waits for it.
    Close,
}

/// What an end mark says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// The sending program said that it had finished.
    Finished,
    /// It dropped its queue without saying so.
    Dropped,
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
    /// The end mark: all that was accepted has been sent.
    pub end: Option<Ending>,
    /// The receiver wants what was accepted so far, and then the end mark.
    pub stop: bool,
    /// The peer is to answer, with any message.
    pub ping: bool,
    /// The connection is aborted, for a reason of so many bytes. They follow, padded to 8.
    pub reason_len: Option<u8>,
    /// The peer's end mark has arrived.
    pub end_ack: bool,
    /// See [`Gone`].
    pub gone: Option<Gone>,
    /// The abort mark of a large message: its context and id.
    pub abort: Option<(usize, u32)>,
    /// News of loans that the peer has sent. The second takes the bytes of `abort`.
    pub loans: [Option<LoanReport>; 2],
    /// It takes the bytes of `gone`, `abort` and `loans`, so it comes without them.
    pub pool: Option<PoolMessage>,
    pub(crate) urgency: Option<Urgency>,
    pub(crate) control_credits: u8,
    pub(crate) data_credits: u32,
    /// The sender wants its unused credit back.
    pub(crate) recall: bool,
    /// Credit that the sender gives up.
    pub(crate) returned: u16,
}

impl Control {
    /// Whether `packet` is a control message, and if so, whether its meaning depends on the data
    /// packets before it.
    pub fn follows_data(packet: &[u8]) -> Option<bool> {
        let header = PacketHeader::decode(packet).ok().filter(|header| header.kind == CONTROL)?;
        Some(header.flags & (END | FLUSHING | CLOSING) != 0)
    }

    /// The bytes of the whole message, with the reason that follows it.
    pub fn whole_len(&self) -> usize {
        CONTROL_LEN + usize::from(self.reason_len.unwrap_or(0)).next_multiple_of(8)
    }

    /// The reason of an abort, from the `message` that this was decoded from.
    pub fn reason<'a>(&self, message: &'a [u8]) -> Option<&'a [u8]> {
        self.reason_len.map(|len| message[CONTROL_LEN..].get(..len.into()).unwrap_or_default())
    }

    /// The bytes to send.
    pub fn encode(&self) -> [u8; CONTROL_LEN] {
        let flag = |set: bool, bit: u8| if set { bit } else { 0 };
        let (context, id) = self.abort.unwrap_or_default();
        let header = PacketHeader {
            kind: CONTROL,
            flags: flag(self.end.is_some(), END)
                | flag(self.end_ack, END_ACK)
                | flag(self.gone.is_some(), GONE)
                | flag(self.gone.is_some_and(|gone| gone.read_all), READ_ALL)
                | flag(self.abort.is_some(), ABORT)
                | flag(self.urgency == Some(Urgency::Flush), FLUSHING)
                | flag(self.urgency == Some(Urgency::Close), CLOSING)
                | flag(self.recall, RECALL),
            context: match self.pool {
                None => context as u8,
                Some(PoolMessage::Request(_)) => POOL_REQUEST,
                Some(PoolMessage::Answer(_)) => POOL_ANSWER,
                Some(PoolMessage::Unlimited) => POOL_UNLIMITED,
            },
            control_credits: self.control_credits,
            data_credits: self.data_credits,
        };
        let mut bytes = [0; CONTROL_LEN];
        bytes[..PACKET_HEADER_LEN].copy_from_slice(&header.encode());
        let [first, second] = self.loans.map(|report| report.map_or(0, LoanReport::encode));
        bytes[8..12].copy_from_slice(&if self.abort.is_some() { id } else { second }.to_le_bytes());
        bytes[12..16].copy_from_slice(&self.gone.map_or(0, |gone| gone.packets).to_le_bytes());
        bytes[16..18].copy_from_slice(&self.returned.to_le_bytes());
        bytes[18] = flag(self.end == Some(Ending::Dropped), DROPPED)
            | flag(self.stop, STOP)
            | flag(self.ping, PING)
            | flag(self.reason_len.is_some(), LAST_WORD);
        bytes[19] = self.reason_len.unwrap_or(0);
        bytes[20..].copy_from_slice(&first.to_le_bytes());
        if let Some(PoolMessage::Request(window) | PoolMessage::Answer(window)) = self.pool {
            bytes[8..16].copy_from_slice(&(window as u64).to_le_bytes());
        }
        bytes
    }

    /// Reads a control message.
    pub fn decode(bytes: &[u8]) -> Result<Self, Violation> {
        let header = PacketHeader::decode(bytes)?;
        let (CONTROL, Some(id), Some(packets), Some([low, high, more, reason_len]), Some(news)) = (
            header.kind,
            read_u32(bytes, 8),
            read_u32(bytes, 12),
            read_once(bytes, 16),
            read_u32(bytes, 20),
        ) else {
            return Err(Violation("a control message is malformed"));
        };
        let has = |bit: u8| header.flags & bit != 0;
        let ending = if more & DROPPED == 0 { Ending::Finished } else { Ending::Dropped };
        let window = (u64::from(packets) << 32 | u64::from(id)) as usize;
        let pool = match header.context {
            _ if has(ABORT) => None,
            POOL_REQUEST => Some(PoolMessage::Request(window)),
            POOL_ANSWER => Some(PoolMessage::Answer(window)),
            POOL_UNLIMITED => Some(PoolMessage::Unlimited),
            _ => None,
        };
        let loans = [news, if has(ABORT) { 0 } else { id }]
            .map(|bits| LoanReport::decode(bits).filter(|_| pool.is_none()));
        Ok(Self {
            loans,
            pool,
            end: has(END).then_some(ending),
            stop: more & STOP != 0,
            ping: more & PING != 0,
            reason_len: (more & LAST_WORD != 0).then_some(reason_len),
            end_ack: has(END_ACK),
            gone: has(GONE).then_some(Gone { read_all: has(READ_ALL), packets }),
            abort: has(ABORT).then_some((header.context.into(), id)),
            urgency: has(CLOSING)
                .then_some(Urgency::Close)
                .or(has(FLUSHING).then_some(Urgency::Flush)),
            control_credits: header.control_credits,
            data_credits: header.data_credits,
            recall: has(RECALL),
            returned: u16::from_le_bytes([low, high]),
        })
    }
}

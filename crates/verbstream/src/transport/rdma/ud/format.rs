//! The little that this transport adds to a plain datagram.

/// The largest MTU that verbs have.
pub(super) const MAX_PAYLOAD: usize = 4096;

const ANSWER_MAGIC: [u8; 4] = *b"VBUD";

/// Datagrams have no ports of their own, so these travel as immediate data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Ports {
    pub(super) source: u16,
    pub(super) destination: u16,
}

impl Ports {
    pub(super) fn encode(self) -> u32 {
        u32::from(self.source) << 16 | u32::from(self.destination)
    }

    pub(super) fn decode(immediate: u32) -> Self {
        Self { source: (immediate >> 16) as u16, destination: immediate as u16 }
    }
}

/// What a receiver that takes up to `max_len` bytes answers a lookup with.
pub(super) fn encode_answer(max_len: usize) -> [u8; 8] {
    let mut answer = [0; 8];
    answer[..4].copy_from_slice(&ANSWER_MAGIC);
    answer[4..].copy_from_slice(&(max_len as u32).to_le_bytes());
    answer
}

/// The receiver's limit. Another program's answer states none.
pub(super) fn decode_answer(answer: &[u8]) -> Option<usize> {
    Some(u32::from_le_bytes(*answer.strip_prefix(&ANSWER_MAGIC)?.first_chunk()?) as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_formats_are_as_documented() {
        let ports = Ports { source: 0x0102, destination: 0x0304 };
        assert_eq!((ports.encode(), Ports::decode(0x0102_0304)), (0x0102_0304, ports));
        assert_eq!(&encode_answer(0x1000), b"VBUD\0\x10\0\0");
        assert_eq!(decode_answer(b"VBUD\0\x10\0\0\0\0"), Some(0x1000));
        assert_eq!([&b""[..], b"VBUD\0", &[0; 136]].map(decode_answer), [None; 3]);
    }
}

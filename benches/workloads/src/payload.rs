//! Makes messages, and checks every byte of them.
//!
//! A message is 64-bit words: a tag with the writer and the message's number, a value and its
//! negation, then a fixed pattern. So the words add up to the tag plus a constant.

use anyhow::{Result, bail};

/// Messages are whole cache lines, which keeps the check to one short loop.
pub(crate) const LINE: usize = 64;
const WRITER_SHIFT: u32 = 56;
const HEADER_WORDS: usize = 3;
const PATTERN_STEP: u64 = 0x9e37_79b9_7f4a_7c15;

fn pattern(size: usize) -> impl Iterator<Item = u64> {
    (0..size / 8).map(|word| match word {
        ..HEADER_WORDS => 0,
        _ => (word as u64).wrapping_mul(PATTERN_STEP),
    })
}

#[inline]
fn word(message: &[u8], index: usize) -> u64 {
    u64::from_le_bytes(message.as_chunks().0[index])
}

#[inline]
fn set_word(message: &mut [u8], index: usize, value: u64) {
    message.as_chunks_mut().0[index] = value.to_le_bytes();
}

/// Has `message` carry `value`, without changing its sum.
#[inline]
pub(crate) fn set_value(message: &mut [u8], value: u64) {
    set_word(message, 1, value);
    set_word(message, 2, value.wrapping_neg());
}

/// The value that `set_value` put in.
#[inline]
pub(crate) fn value(message: &[u8]) -> u64 {
    word(message, 1)
}

/// Writes all of message `number` of the first writer.
pub(crate) fn write_whole(message: &mut [u8], number: u64) {
    let mut value = 0u64;
    for word in message.as_chunks_mut().0 {
        (*word, value) = (value.to_le_bytes(), value.wrapping_add(PATTERN_STEP));
    }
    set_word(message, 0, number);
    set_value(message, 0);
}

/// Checks only the first line of each message.
pub(crate) struct FirstLine(pub(crate) Checker);

impl Check for FirstLine {
    #[inline]
    fn check(&mut self, message: &[u8]) {
        self.0.check(message.get(..LINE).unwrap_or_default());
    }

    fn seen(&self) -> Result<u64> {
        self.0.seen()
    }
}

/// One writer's messages, side by side and aligned to a cache line.
pub(crate) struct Messages {
    bytes: Vec<u8>,
    start: usize,
    size: usize,
    writer: u64,
}

impl Messages {
    pub(crate) fn new(writer: u8, size: usize, capacity: usize) -> Self {
        let mut bytes = vec![0; size * capacity + LINE];
        let start = bytes.as_ptr().addr().wrapping_neg() % LINE;
        for message in bytes[start..].chunks_exact_mut(size) {
            for (index, value) in pattern(size).enumerate() {
                set_word(message, index, value);
            }
        }
        Self { bytes, start, size, writer: u64::from(writer) << WRITER_SHIFT }
    }

    /// The `count` messages numbered from `first`.
    #[inline]
    pub(crate) fn stamp(&mut self, first: u64, count: usize) -> &mut [u8] {
        let messages = &mut self.bytes[self.start..][..count * self.size];
        for (message, tag) in messages.chunks_exact_mut(self.size).zip((self.writer | first)..) {
            set_word(message, 0, tag);
        }
        messages
    }
}

/// Checks each message as it is received.
pub(crate) trait Check {
    fn check(&mut self, message: &[u8]);

    /// How many messages were checked, or the first fault among them.
    fn seen(&self) -> Result<u64>;
}

/// Checks the length, the order within each writer and the sum of every message.
pub(crate) struct Checker {
    size: usize,
    pattern_sum: u64,
    next_tags: [u64; 256],
    seen: u64,
    fault: Option<String>,
}

impl Checker {
    pub(crate) fn new(size: usize) -> Self {
        Self {
            size,
            pattern_sum: pattern(size).fold(0, u64::wrapping_add),
            next_tags: std::array::from_fn(|writer| (writer as u64) << WRITER_SHIFT),
            seen: 0,
            fault: None,
        }
    }

    #[cold]
    fn fail(&mut self, fault: &str) {
        self.fault.get_or_insert_with(|| format!("message {} {fault}", self.seen - 1));
    }
}

impl Check for Checker {
    #[inline]
    fn check(&mut self, message: &[u8]) {
        self.seen += 1;
        let (lines, _) = message.as_chunks::<LINE>();
        let Some((first, rest)) = lines.split_first().filter(|_| message.len() == self.size) else {
            return self.fail("has the wrong length");
        };
        let tag = word(first, 0);
        let next = &mut self.next_tags[(tag >> WRITER_SHIFT) as usize];
        if tag != *next {
            return self.fail("is out of order");
        }
        *next = tag + 1;
        let mut sum = (1..LINE / 8).map(|index| word(first, index)).fold(0, u64::wrapping_add);
        if !rest.is_empty() {
            sum = sum.wrapping_add(sum_of(rest));
        }
        if sum != self.pattern_sum {
            self.fail("is damaged");
        }
    }

    #[inline]
    fn seen(&self) -> Result<u64> {
        match &self.fault {
            None => Ok(self.seen),
            Some(fault) => bail!("{fault}"),
        }
    }
}

/// Out of line, so that a small message does not pay for the set-up of a vector loop.
#[inline(never)]
fn sum_of(lines: &[[u8; LINE]]) -> u64 {
    let (words, _) = lines.as_flattened().as_chunks();
    words.iter().map(|word| u64::from_le_bytes(*word)).fold(0, u64::wrapping_add)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SIZE: usize = 192;

    fn message(writer: u8, number: u64) -> Vec<u8> {
        Messages::new(writer, SIZE, 1).stamp(number, 1).to_vec()
    }

    fn verdict(messages: &[Vec<u8>]) -> Result<u64, String> {
        let mut checker = Checker::new(SIZE);
        messages.iter().for_each(|message| checker.check(message));
        checker.seen().map_err(|error| error.to_string())
    }

    #[test]
    fn writers_may_interleave() {
        assert_eq!(verdict(&[message(0, 0), message(7, 0), message(7, 1), message(0, 1)]), Ok(4));
    }

    #[test]
    fn a_lost_or_repeated_message_is_caught() {
        for second in [0, 2] {
            let fault = verdict(&[message(0, 0), message(0, second)]).unwrap_err();
            assert_eq!(fault, "message 1 is out of order");
        }
    }

    #[test]
    fn a_change_to_any_byte_but_the_writer_is_caught() {
        for byte in (0..SIZE).filter(|&byte| byte != WRITER_SHIFT as usize / 8) {
            let mut damaged = message(0, 0);
            damaged[byte] ^= 1;
            assert!(verdict(&[damaged]).is_err(), "byte {byte}");
        }
    }

    #[test]
    fn a_short_message_is_caught() {
        for length in [0, LINE, SIZE - 1] {
            assert!(verdict(&[message(0, 0)[..length].to_vec()]).is_err());
        }
    }

    #[test]
    fn a_value_travels_without_upsetting_the_check() {
        let mut stamped = message(0, 0);
        set_value(&mut stamped, 12_345);
        assert_eq!(value(&stamped), 12_345);
        assert_eq!(verdict(&[stamped]), Ok(1));
    }
}

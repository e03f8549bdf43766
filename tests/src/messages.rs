//! Messages whose loss, order or damage shows.

use std::ops::Range;

use verbstream::{Batch, RecvQueue, SendQueue};

/// 1,024 bytes.
pub const KIB: usize = 1 << 10;
/// 1,024 KiB.
pub const MIB: usize = 1 << 20;

/// The eight-byte message that stands for `n`.
pub fn numbered(n: u64) -> [u8; 8] {
    n.to_le_bytes()
}

/// The number that a [`numbered`] or [`patterned`] message starts with.
pub fn number(message: &[u8]) -> u64 {
    u64::from_le_bytes(*message.first_chunk().expect("the message is too short for a number"))
}

/// The numbers in a batch.
pub fn numbers(batch: &Batch<'_>) -> Vec<u64> {
    batch.into_iter().map(|message| number(&message)).collect()
}

/// `len` bytes that start with `n`, and whose every word depends on `n` and on its place.
pub fn patterned(n: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len.next_multiple_of(8)];
    let words = bytes.as_chunks_mut().0;
    // This makes gigabytes and is not optimised, so an iterator's calls would be most of its time.
    let (mut place, count) = (0, words.len());
    while place < count {
        words[place] = (n ^ (place as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)).to_le_bytes();
        place += 1;
    }
    bytes.truncate(len);
    bytes
}

/// Messages numbered from 0 that are far more than a [`narrow`](crate::narrow) connection holds.
pub fn overfill() -> impl ExactSizeIterator<Item = Vec<u8>> + Send {
    (0..512u32).map(|n| patterned(n.into(), 4 * KIB))
}

/// Sends numbered messages, and returns once they are in the peer's memory.
pub async fn queue(tx: &SendQueue, range: Range<u64>) {
    tx.send_batch(range.map(numbered)).await.unwrap();
    tx.flush().await.unwrap();
}

/// Receives exactly these numbers in order, each in an intact message.
pub async fn expect_numbers(rx: &mut RecvQueue, mut range: Range<u64>) {
    while !range.is_empty() {
        let left = (range.end - range.start) as usize;
        let batch = rx.next_batch(left.min(64)).await.unwrap().expect("the end came early");
        for message in &batch {
            let n = range.next().expect("the batch is larger than was asked for");
            assert_eq!(number(&message), n);
            assert!(*message == *patterned(n, message.len()), "message {n} is damaged");
        }
    }
}

/// Receives the end mark, with no message before it.
pub async fn expect_end(rx: &mut RecvQueue) {
    let stray = rx.recv().await.unwrap().map(|message| message.len());
    assert_eq!(stray, None, "a message of this length came before the end");
}

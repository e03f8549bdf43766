//! The bytes that the tests send.
//!
//! The tests make gigabytes of them. This is a package of its own so that it can be optimised while
//! the tests are not.

/// `len` bytes that start with `n`, and whose every word depends on `n` and on its place.
// Inlined, it would be compiled with the caller's settings.
#[inline(never)]
pub fn patterned(n: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len.next_multiple_of(8)];
    for (place, word) in (0u64..).zip(bytes.as_chunks_mut().0) {
        *word = (n ^ place.wrapping_mul(0x9e37_79b9_7f4a_7c15)).to_le_bytes();
    }
    bytes.truncate(len);
    bytes
}

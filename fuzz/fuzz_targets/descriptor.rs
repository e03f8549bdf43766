//! Any bytes, as the descriptor of remote memory.
#![no_main]

use verbstream::ErrorKind::{Incompatible, InvalidInput};
use verbstream::remote::Descriptor;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    match Descriptor::from_bytes(bytes) {
        Ok(descriptor) => {
            let again = descriptor.to_bytes();
            assert_eq!(again[4..], bytes[4..]);
            assert_eq!(Descriptor::from_bytes(&again).unwrap(), descriptor);
            let start = u64::from_le_bytes(*bytes[8..].first_chunk().unwrap());
            assert!(start.wrapping_add(descriptor.len()) > start);
        }
        Err(error) => assert!(matches!(error.kind(), Incompatible | InvalidInput)),
    }
});

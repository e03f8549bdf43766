//! Any bytes, as a hello.
#![no_main]

use verbstream_proto::{HandshakeError, Hello, MAX_DEPTH, MAX_MESSAGE_SIZE, PACKET_LEN};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    match Hello::decode(bytes) {
        Ok(hello) => {
            assert!((1..=MAX_DEPTH).contains(&hello.depth));
            assert!(hello.max_message_size <= MAX_MESSAGE_SIZE);
            assert!((1088..=PACKET_LEN).contains(&hello.packet_len));
            assert_eq!(Hello::decode(&hello.encode()), Ok(hello));
        }
        Err(error @ HandshakeError::Refused(refusal)) => {
            assert_eq!(Hello::decode(&refusal.encode()), Err(error));
        }
        Err(_) => {}
    }
});

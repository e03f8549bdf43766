//! Any text, as an address and after each scheme.
#![no_main]

use verbstream::{Addr, ErrorKind};

libfuzzer_sys::fuzz_target!(|text: &str| {
    for scheme in ["", "shm://", "rdma://", "rdma-ud://", "udp://", "pcap://"] {
        match format!("{scheme}{text}").parse::<Addr>() {
            Ok(addr) => assert_eq!(addr.to_string().parse::<Addr>().unwrap(), addr),
            Err(error) => assert_eq!(error.kind(), ErrorKind::InvalidAddress),
        }
    }
});

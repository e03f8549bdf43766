//! Any bytes, as what `rdma-ud://` reads: a network header, the ports, and a lookup's answer.
#![no_main]

#[allow(dead_code)]
#[path = "../../crates/verbstream/src/transport/rdma/ud/format.rs"]
mod format;

use std::net::IpAddr;

use verbstream_verbs::{DatagramHeader, WorkCompletion};

/// A successful receive that has a network header. Only a device makes one.
fn completion() -> WorkCompletion {
    const WC_FLAGS: usize = 9;
    const IBV_WC_GRH: u32 = 1;
    let mut fields = [0; 12];
    fields[WC_FLAGS] = IBV_WC_GRH;
    // SAFETY: it is a transparent `ibv_wc`, which is plain integers.
    unsafe { std::mem::transmute::<[u32; 12], WorkCompletion>(fields) }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Some(limit) = format::decode_answer(bytes) {
        assert!(bytes.starts_with(&format::encode_answer(limit)));
    }
    if let Some(immediate) = bytes.first_chunk().copied().map(u32::from_be_bytes) {
        assert_eq!(format::Ports::decode(immediate).encode(), immediate);
    }
    let Some(bytes) = bytes.first_chunk() else { return };
    let header = DatagramHeader::parse(&completion(), bytes);
    assert_eq!(header.is_some(), bytes[0] >> 4 == 6 || bytes[20] == 0x45);
    match header.map(|header| header.destination) {
        Some(IpAddr::V4(ip)) => assert!(bytes.ends_with(&ip.octets())),
        Some(IpAddr::V6(ip)) => assert!(bytes.ends_with(&ip.octets())),
        None => {}
    }
});

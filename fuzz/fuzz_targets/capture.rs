//! Any bytes, as a capture file and as the frames of a sound one.
#![no_main]

use std::time::UNIX_EPOCH;

use verbstream_udp::capture::{Error, Reader, Writer};

/// Whatever is read must come back the same from a capture that it is written to.
fn read(file: &[u8]) -> Result<(), Error> {
    let mut reader = Reader::new(file)?;
    while let Some(packet) = reader.next_packet()? {
        let mut writer = Writer::new(Vec::new()).unwrap();
        // Fragments can make up an IPv4 payload a little longer than one packet holds.
        let payload = &packet.payload[..packet.payload.len().min(65_507)];
        writer.write(payload, packet.source, packet.destination, UNIX_EPOCH).unwrap();
        let copy = writer.finish().unwrap();
        assert_eq!(
            Reader::new(&copy[..]).unwrap().next_packet().unwrap().unwrap().payload,
            payload
        );
    }
    Ok(())
}

/// Valid records, so that the search reaches the link headers and reassembly quickly. The first
/// byte picks the link type, and each frame follows a byte with its length.
fn framed(bytes: &[u8]) -> Option<Vec<u8>> {
    let (&link, mut rest) = bytes.split_first()?;
    let links = [0, 1, 9, 51, 101, 104, 113, 117, 192, 239, 242, 258, 276];
    let link = links[usize::from(link) % links.len()];
    let mut file = [0xa1b2_c3d4, 0x4_0002, 0, 0, 0, link].map(u32::to_le_bytes).concat();
    while let Some((&len, after)) = rest.split_first() {
        let frame;
        (frame, rest) = after.split_at(after.len().min(len.into()));
        let fields = [len.into(), 0, frame.len() as u32, len.into()].map(u32::to_le_bytes);
        file.extend(fields.as_flattened().iter().chain(frame));
    }
    Some(file)
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = read(bytes);
    if let Some(file) = framed(bytes) {
        // PPI and PKTAP name a link type of their own in each frame.
        assert!(matches!(read(&file), Ok(()) | Err(Error::LinkType(_))));
    }
});

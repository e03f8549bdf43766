//! Any bytes, as what a `tcp://` peer sends after its hello.
#![no_main]

use verbstream_proto::{
    Arrival, Frames, Granules, Link, PACKET_LEN, PREFIX_LEN, Role, first_chunk, first_packet,
};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (mut link, mut stream) = (Link::new(Role::Passive, 4, 4), bytes);
    let mut pool = Granules::new(1 << 16);
    loop {
        if let Some((offset, len)) = first_chunk(stream) {
            let (first, padded) = (pool.index(offset), len.next_multiple_of(PREFIX_LEN));
            let Ok(span) = pool.take_named(first, offset - pool.offset(first) + padded) else {
                return;
            };
            // The reader fills this much of the pool.
            assert!(offset + padded <= pool.offset(span.end).min(1 << 16));
            pool.free(span);
            stream = stream.get(PREFIX_LEN + padded..).unwrap_or_default();
            continue;
        }
        let packet = match first_packet(stream) {
            Ok(Some(packet)) => packet,
            // The reader leaves room for this much of an unfinished packet.
            Ok(None) => return assert!(stream.len() < PREFIX_LEN + PACKET_LEN),
            Err(_) => return,
        };
        let (whole, rest) = stream.split_at(PREFIX_LEN + packet.len());
        // Where a read ends makes no difference.
        assert_eq!(first_packet(whole), Ok(Some(packet)));
        assert_eq!(first_packet(&whole[..whole.len() - 1]), Ok(None));
        stream = rest;

        match (!packet.is_empty()).then(|| link.receive(packet)) {
            Some(Ok(Arrival::Data(_, records))) => {
                records.flatten().for_each(|(tag, body)| Frames::new(tag, body).for_each(drop));
                link.free_slot();
            }
            Some(Err(_)) => return,
            Some(Ok(Arrival::Control(_))) | None => {}
        }
        link.take_repost();
        while link.send_control().is_some() {}
    }
});

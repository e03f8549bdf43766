//! Any bytes, as what a `tcp://` peer sends after its hello.
#![no_main]

use verbstream_proto::{
    Arrival, Frames, Granules, Link, PACKET_LEN, PREFIX_LEN, Role, first_loan, first_packet,
    loans_of,
};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (mut link, mut stream) = (Link::new(Role::Passive, 4, 4), bytes);
    let mut pool = Granules::new(1 << 16);
    loop {
        if let Some((first, len)) = first_loan(stream) {
            let Ok(span) = pool.take_named(first, len) else { return };
            let padded = len.next_multiple_of(PREFIX_LEN);
            // The reader fills this much of the pool.
            assert!(pool.offset(span.start) + padded <= pool.offset(span.end).min(1 << 16));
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
        assert!(loans_of(packet).count() <= packet.len() / 64);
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

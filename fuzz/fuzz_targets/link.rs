//! Any packets of an `rdma://` peer, between any calls of this end. Whatever the peer says, a packet
//! that is accepted had a receive posted for it.
#![no_main]

use verbstream_proto::{Arrival, Control, Frames, Link, MAX_CONTEXTS, Role, Urgency};

struct End {
    link: Link,
    is_pooled: bool,
    posted: usize,
    free: usize,
    unread: usize,
}

impl End {
    fn receive(&mut self, packet: &[u8]) -> Option<()> {
        match self.link.receive(packet).ok()? {
            Arrival::Control(_) => self.free += 1,
            Arrival::Data(context, records) => {
                assert!(context < MAX_CONTEXTS);
                self.unread += 1;
                // A bad record would end the link, but going on reaches more of its states.
                for (tag, body) in records.flatten() {
                    assert!(body.len() < packet.len());
                    assert!(Frames::new(tag, body).count() <= 1 + body.len() / 8);
                }
            }
        }
        self.posted = self.posted.checked_sub(1).expect("no receive was posted");
        Some(())
    }

    fn transmit(&mut self) {
        if self.link.take_repost() {
            self.posted += std::mem::take(&mut self.free);
        }
        if self.is_pooled {
            let (spare, lent) = (self.link.take_spare(), self.link.take_demand().min(8));
            self.link.lend(lent);
            self.posted = (self.posted + lent).checked_sub(spare).expect("a used slot went back");
        }
        while let Some(control) = self.link.send_control() {
            assert_eq!(Control::decode(&control.encode()), Ok(control));
        }
    }

    fn step(&mut self, rest: &mut &[u8]) -> Option<()> {
        let &[call, value] = rest.split_off(..2)? else { return None };
        match call % 12 {
            0 => self.receive(rest.split_off(..usize::from(value))?)?,
            // Sound packets, so that the search gets far with few bytes.
            1 => self.receive(&[1, 0, 0, value & 1, value >> 6, 0, 0, 0])?,
            2 => {
                let mut packet = [0; 24];
                packet[..5].copy_from_slice(&[2, value, 0, call >> 7 << 1, call >> 6 & 1]);
                packet[16] = call >> 4 & 3;
                self.receive(&packet)?;
            }
            3 => {
                self.link.receive_immediate().ok()?;
                self.posted = self.posted.checked_sub(1).expect("no receive was posted");
                self.unread += 1;
            }
            4 if self.unread > 0 => {
                self.link.free_slot();
                (self.unread, self.free) = (self.unread - 1, self.free + 1);
            }
            5 => _ = self.link.send_data(0),
            6 => self.link.ask_for_credit([Urgency::Flush, Urgency::Close][usize::from(value & 1)]),
            7 => self.link.withhold_credit(value & 1 == 1),
            8 => self.link.session.end(verbstream_proto::Ending::Finished),
            9 if self.is_pooled => self.link.shrink_allotment(usize::from(value % 8)),
            _ => self.transmit(),
        }
        assert!(!self.link.is_over_window() || self.link.is_crowded());
        Some(())
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let [kind, depth, rest @ ..] = bytes else { return };
    let (depth, mut rest) = (1 + usize::from(depth % 8), rest);
    let (link, posted) = match kind % 3 {
        0 => (Link::pooled(depth), Link::POOLED_SLOTS),
        1 => (Link::new(Role::Active, depth, 2), Link::slots(depth)),
        _ => (Link::new(Role::Passive, depth, 2), Link::slots(depth)),
    };
    let mut end = End { link, is_pooled: kind % 3 == 0, posted, free: 0, unread: 0 };
    while end.step(&mut rest).is_some() {}
});

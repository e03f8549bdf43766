//! Two ends on a simulated link that is as strict as iWARP: a send that finds no receive is fatal,
//! and the passive end never sends first.

use std::collections::VecDeque;

use proptest::prelude::*;
use verbstream_proto::{Arrival, Gone, Keepalive, Link, Role, Tick, Urgency, Violation};

struct End {
    link: Link,
    role: Role,
    posted: usize,
    free: usize,
    /// Packets that the user has not read.
    unread: usize,
    to_send: usize,
    received: usize,
    heard: bool,
    urgency: Option<Urgency>,
    /// On their way to this end, each with a receive taken.
    incoming: VecDeque<Vec<u8>>,
    controls_sent: usize,
}

/// The second field is the pool that the passive end borrows from, if it does.
struct Pair([End; 2], Option<usize>);

impl Pair {
    fn new(depths: [usize; 2]) -> Self {
        Self(
            [(Role::Active, 0), (Role::Passive, 1)].map(|(role, side)| End {
                link: Link::new(role, depths[side], depths[1 - side]),
                role,
                posted: Link::slots(depths[side]),
                free: 0,
                unread: 0,
                to_send: 0,
                received: 0,
                heard: false,
                urgency: None,
                incoming: VecDeque::new(),
                controls_sent: 0,
            }),
            None,
        )
    }

    /// A slot counts as posted only while it is this link's.
    fn pooled(depth: usize, pool: usize) -> Self {
        let Self([active, passive], _) = Self::new([depth, Link::POOLED_DEPTH]);
        Self(
            [active, End { link: Link::pooled(depth), posted: Link::POOLED_SLOTS, ..passive }],
            Some(pool),
        )
    }

    /// Posts all that is due at one end, as the transport does. Returns whether anything left.
    fn transmit(&mut self, side: usize) -> bool {
        let end = &mut self.0[side];
        if end.link.take_repost() {
            end.posted += std::mem::take(&mut end.free);
        }
        if let (1, Some(pool)) = (side, &mut self.1) {
            let spare = end.link.take_spare();
            let lent = end.link.take_demand().min(*pool + spare);
            end.link.lend(lent);
            end.posted = (end.posted + lent).checked_sub(spare).expect("a used slot went back");
            *pool = *pool + spare - lent;
        }
        let mut packets = Vec::new();
        while let Some(header) = (end.to_send > 0).then(|| end.link.send_data(0)).flatten() {
            end.to_send -= 1;
            packets.push(header.encode().to_vec());
        }
        match (end.urgency, end.to_send) {
            (Some(Urgency::Close), 0) => end.link.session.end(verbstream_proto::Ending::Finished),
            (Some(urgency), 1..) => end.link.ask_for_credit(urgency),
            _ => {}
        }
        while let Some(control) = end.link.send_control() {
            end.controls_sent += 1;
            packets.push(control.encode().to_vec());
        }
        assert!(
            packets.is_empty() || end.role == Role::Active || end.heard,
            "the passive end sent first"
        );
        let (peer, sent) = (&mut self.0[1 - side], packets.len());
        peer.posted = peer.posted.checked_sub(sent).expect("a send found no receive");
        peer.incoming.extend(packets);
        sent > 0
    }

    fn deliver(&mut self, side: usize) -> bool {
        let end = &mut self.0[side];
        let Some(packet) = end.incoming.pop_front() else { return false };
        end.heard = true;
        match end.link.receive(&packet).unwrap() {
            Arrival::Control(_) => end.free += 1,
            Arrival::Data(..) => {
                end.received += 1;
                end.unread += 1;
                if end.link.is_over_window() {
                    self.read(side);
                }
            }
        }
        true
    }

    fn read(&mut self, side: usize) -> bool {
        let end = &mut self.0[side];
        let any = end.unread > 0;
        if any {
            end.unread -= 1;
            end.free += 1;
            end.link.free_slot();
        }
        any
    }

    /// Runs until nothing moves, which it must come to.
    fn settle(&mut self, reading: bool) {
        for _ in 0..100_000 {
            let step = |pair: &mut Self, side| {
                pair.deliver(side) | (reading && pair.read(side)) | pair.transmit(side)
            };
            if !(step(self, 0) | step(self, 1)) {
                return;
            }
        }
        panic!("the two ends answer each other for ever");
    }
}

#[test]
fn the_passive_end_holds_its_data_until_it_is_greeted() {
    let mut pair = Pair::new([8, 8]);
    pair.0[1].to_send = 3;
    assert!(!pair.transmit(1));
    pair.settle(true);
    assert_eq!(pair.0[0].received, 3);
}

#[test]
fn a_receiver_that_does_not_read_stops_the_sender_at_its_window() {
    let mut pair = Pair::new([8, 16]);
    pair.0[0].to_send = 100;
    pair.settle(false);
    assert_eq!(pair.0[1].received, 16);
    assert!(pair.0[1].link.is_crowded());
    pair.settle(true);
    assert_eq!(pair.0[1].received, 100);
}

#[test]
fn withheld_credit_stops_even_a_flush_until_it_is_given_again() {
    let mut pair = Pair::new([4, 4]);
    (pair.0[0].to_send, pair.0[0].urgency) = (20, Some(Urgency::Flush));
    pair.0[1].link.withhold_credit(true);
    pair.settle(true);
    assert_eq!(pair.0[1].received, 4);
    pair.0[1].link.withhold_credit(false);
    pair.settle(false);
    assert_eq!(pair.0[1].received, 20);
}

#[test]
fn replies_carry_the_credit_so_no_control_message_is_needed() {
    let mut pair = Pair::new([64, 64]);
    pair.settle(true);
    for side in (0..2).cycle().take(1000) {
        pair.0[side].to_send = 1;
        pair.settle(true);
    }
    assert_eq!(
        pair.0.each_ref().map(|end| (end.received, end.controls_sent)),
        [(500, 1), (500, 0)]
    );
}

#[test]
fn marks_need_no_data_credit() {
    let mut pair = Pair::new([2, 2]);
    pair.0[0].to_send = 10;
    pair.settle(false);
    pair.0[0].link.session.abort(3, 9);
    pair.0[0].link.session.drop_receiver(Gone { read_all: true, packets: 0 });
    let control = pair.0[0].link.send_control().unwrap().encode();
    let Ok(Arrival::Control(control)) = pair.0[1].link.receive(&control) else {
        panic!("not a control message")
    };
    assert_eq!(
        (control.abort, control.gone),
        (Some((3, 9)), Some(Gone { read_all: true, packets: 0 }))
    );
}

#[test]
fn a_peer_that_overspends_or_overgrants_is_caught() {
    let data = |credits_by_256: u8| [1, 0, 0, 0, 0, credits_by_256, 0, 0];
    let mut link = Link::new(Role::Passive, 1, 1);
    assert!(link.receive(&data(0)).is_ok());
    assert_eq!(link.receive(&data(0)).err(), Some(Violation("it sent without credit")));
    let overgrant = Link::new(Role::Passive, 1, 1).receive(&data(200)).err();
    assert_eq!(overgrant, Some(Violation("it granted more credit than any window holds")));
}

#[test]
fn immediate_data_spends_a_credit_at_both_ends() {
    let (mut sender, mut receiver) =
        (Link::new(Role::Active, 1, 1), Link::new(Role::Passive, 1, 1));
    assert_eq!([sender.send_immediate(), sender.send_immediate()], [true, false]);
    assert!(sender.send_data(0).is_none());
    assert_eq!(receiver.receive_immediate(), Ok(()));
    assert_eq!((sender.packets_sent(), receiver.packets_received()), (1, 1));
    assert_eq!(receiver.receive_immediate(), Err(Violation("it sent without credit")));
}

#[test]
fn held_data_waits_while_control_messages_go() {
    let mut link = Link::new(Role::Active, 1, 1);
    link.hold_data(true);
    assert!(link.send_data(0).is_none() && !link.send_immediate());
    assert!(link.send_control().is_some());
    link.hold_data(false);
    assert!(link.send_data(0).is_some());
}

#[test]
fn a_busy_peer_borrows_the_pool_and_gives_it_back_when_idle() {
    let mut pair = Pair::pooled(8, 31);
    pair.0[0].to_send = 500;
    pair.settle(false);
    assert_eq!((pair.0[1].received, pair.1), (32, Some(0)));
    pair.settle(true);
    pair.0[1].link.shrink_allotment(0);
    pair.settle(true);
    assert_eq!((pair.0[1].received, pair.1), (500, Some(31)));
    assert!(pair.0[0].link.can_send_data());
}

#[test]
fn a_silent_link_is_probed_and_then_given_up_within_the_timeout() {
    let mut keepalive = Keepalive::default();
    keepalive.heard();
    let ticks = [false, false, true, true, true].map(|awaiting| keepalive.tick(awaiting));
    assert_eq!(ticks, [Tick::Alive, Tick::Probe, Tick::Alive, Tick::Alive, Tick::Dead]);
    assert_eq!(ticks.len(), Keepalive::TICKS as usize);
    keepalive.heard();
    assert_eq!(keepalive.tick(true), Tick::Alive);
}

#[test]
fn an_echo_comes_only_after_all_that_was_sent_before_it() {
    let mut pair = Pair::new([8, 8]);
    pair.settle(false);
    // Each round leaves the control credits in another state.
    for round in 1..=8 {
        pair.0[0].to_send = 1;
        pair.transmit(0);
        pair.0[0].link.ask_for_echo();
        while pair.0[0].link.awaits_echo() {
            let moved = pair.transmit(0) || pair.deliver(0) || pair.transmit(1) || pair.deliver(1);
            assert!(moved, "the echo never came");
        }
        assert_eq!(pair.0[1].received, round);
        if round % 3 == 0 {
            pair.0[0].link.session.abort(0, 0);
        }
    }
    pair.settle(false);
}

proptest! {
    #[test]
    fn any_schedule_delivers_everything_and_closes(
        depths in [1..20usize, 1..20],
        steps in prop::collection::vec((0..2usize, 0..10u8), 0..600),
        reading: bool,
        pooled: bool,
    ) {
        let mut pair = if pooled { Pair::pooled(depths[0], depths[1]) } else { Pair::new(depths) };
        let mut sent = [0, 0];
        for (side, action) in steps {
            match action {
                0 => {
                    pair.0[side].to_send += 3;
                    sent[side] += 3;
                }
                1 => pair.0[side].urgency = pair.0[side].urgency.xor(Some(Urgency::Flush)),
                2 => pair.0[side].link.session.abort(0, 0),
                3 => _ = pair.read(side),
                4 | 5 => _ = pair.deliver(side),
                6 if pooled => pair.0[1].link.shrink_allotment(side * 3),
                9 => _ = pair.0[side].link.ask_for_echo(),
                _ => _ = pair.transmit(side),
            }
        }
        if reading {
            pair.0.iter_mut().for_each(|end| end.urgency = None);
            pair.settle(true);
            prop_assert_eq!([pair.0[1].received, pair.0[0].received], sent);
        }
        // A close needs no reader.
        pair.0.iter_mut().for_each(|end| end.urgency = Some(Urgency::Close));
        pair.settle(false);
        prop_assert_eq!([pair.0[1].received, pair.0[0].received], sent);
        prop_assert!(pair.0.iter().all(|end| end.link.session.is_finished()));
        prop_assert!(pair.0.iter().all(|end| !end.link.awaits_echo()));
    }
}

//! Puts fragmented IP packets together, within bounds, and keeps different packets apart.
//!
//! Identifiers recur, and a capture both loses and repeats frames, so the leftovers of one packet can
//! fill the holes of the next. Three things guard against that:
//!
//! - A whole packet is remembered, so that late copies of its pieces are known as copies.
//! - The UDP checksum decides, unless the sender's checksums prove to be always wrong.
//! - Otherwise a packet whose pieces came out of order is only *doubtful*. It is withdrawn if the
//!   next fragment shows that its latest pieces began another packet.

use std::collections::{HashMap, VecDeque};
use std::mem::take;
use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use super::partial::{Partial, Streak};
use super::tally::Tally;
use super::tunnel::Network;
use crate::checksum;
use crate::frame::{Fragment, UDP};

/// Packets in pieces or remembered, of up to 64 KiB each. A guess: one for each sender is usual.
const MAX_PACKETS: usize = 256;
/// What is known of more pairs of hosts than this is forgotten.
const MAX_FLOWS: usize = 4096;
/// In the capture's own time. Linux waits as long for IPv4.
const MAX_AGE: Duration = Duration::from_secs(30);
/// A fast sender reuses its 65,536 identifiers well within `MAX_AGE`. A packet that lost a piece
/// has to be gone by then.
const MAX_FRAGMENTS_SINCE: u64 = 32_768;
/// A sender emits the pieces of a packet closer together than this, even on a slow link. A guess.
const LONG_PAUSE: Duration = Duration::from_secs(1);

/// A source and a destination.
pub(super) type Ends = (IpAddr, IpAddr);

/// When a fragment came: its number among the capture's fragments, and its time.
#[derive(Clone, Copy)]
struct Moment(u64, Option<SystemTime>);

impl Moment {
    /// Time runs backwards where captures were joined.
    fn since(self, then: Self) -> Duration {
        let apart = then.1.zip(self.1).map(|(then, now)| now.duration_since(then));
        apart.map_or(Duration::ZERO, |apart| apart.unwrap_or_else(|back| back.duration()))
    }
}

/// What earlier packets between two hosts have shown.
#[derive(Default)]
struct Flow {
    has_good_checksums: bool,
    /// How many different packets came whole with a bad checksum.
    bad_checksums: u64,
    reuses_identifiers: bool,
    /// Some packet has come from its first piece to its last.
    sends_upwards: bool,
    /// The number of the fragment that began the newest whole packet.
    newest_whole: u64,
}

impl Flow {
    /// As after a capture was anonymised or edited. One bad checksum alone shows nothing.
    fn has_only_bad_checksums(&self) -> bool {
        !self.has_good_checksums && self.bad_checksums > 1
    }
}

struct Entry {
    id: u32,
    ends: Ends,
    /// IPv4 numbers the packets of each protocol apart.
    ipv4_protocol: Option<u8>,
    network: Network,
    started: Moment,
    latest: Moment,
    partial: Partial,
    /// It was whole, and `partial` has only had copies since.
    is_done: bool,
    /// The flow moved on between two of its pieces.
    is_split: bool,
    /// It displaced an unfinished packet, whose other pieces may still come.
    is_contested: bool,
    /// If it was given out as doubtful: its ticket, its pieces, and the latest of them.
    doubt: Option<(u64, u64, Streak)>,
    /// It was given out with a bad checksum.
    is_bad: bool,
}

/// A doubtful packet that has proved to be pieced from two.
#[derive(Clone, Copy)]
pub(super) struct Withdrawal {
    pub(super) ticket: u64,
    /// How many of its pieces belong to no other packet.
    pub(super) lost: u64,
}

/// What a fragment has led to.
#[derive(Default)]
pub(super) struct Progress<'a> {
    pub(super) withdrawn: Option<Withdrawal>,
    pub(super) whole: Option<Whole<'a>>,
}

pub(super) struct Whole<'a> {
    pub(super) protocol: u8,
    pub(super) bytes: &'a [u8],
    /// It has one if it is doubtful.
    pub(super) ticket: Option<u64>,
    /// How many pieces it has, if its checksum is bad.
    pub(super) bad_pieces: Option<u64>,
}

#[derive(Default)]
pub(super) struct Reassembly {
    /// Oldest first.
    entries: VecDeque<Entry>,
    flows: HashMap<Ends, Flow>,
    serial: u64,
}

impl Reassembly {
    pub(super) fn add(
        &mut self,
        fragment: &Fragment<'_>,
        network: Network,
        time: Option<SystemTime>,
        tally: &mut Tally,
    ) -> Progress<'_> {
        self.serial += 1;
        let now = Moment(self.serial, time);
        while let Some(oldest) = self.entries.front()
            && (now.0 - oldest.started.0 > MAX_FRAGMENTS_SINCE
                || now.since(oldest.started) > MAX_AGE)
        {
            self.give_up(0, tally);
        }
        let index = self.find(fragment, network);
        let index = index.unwrap_or_else(|| self.start(fragment, network, now, tally));
        if self.flows.len() > MAX_FLOWS {
            self.flows.clear();
        }
        let entry = &mut self.entries[index];
        let flow = self.flows.entry(entry.ends).or_default();

        let pause = now.since(entry.latest);
        let is_late = flow.newest_whole > entry.latest.0 || pause > LONG_PAUSE;
        if is_late {
            entry.partial.streak = Streak::default();
        }
        let mut progress = Progress::default();
        if entry.accepts(fragment) {
            entry.is_split |= is_late && entry.partial.pieces > 0;
        } else {
            flow.reuses_identifiers = true;
            let pause = (!is_late).then_some(pause);
            progress.withdrawn = entry.start_again(fragment, pause, flow, tally);
            entry.started = now;
        }
        entry.latest = now;
        entry.partial.insert(fragment, if is_late { Duration::MAX } else { pause });
        let is_whole = entry.partial.is_whole() && entry.finish(flow, tally);

        let mut index = index;
        if entry.started.0 == now.0 {
            let entry = self.entries.remove(index);
            index = self.entries.len();
            self.entries.extend(entry);
        }
        let Entry { partial, doubt, is_bad, .. } = &self.entries[index];
        progress.whole = partial.protocol.filter(|_| is_whole).map(|protocol| Whole {
            protocol,
            bytes: &partial.bytes,
            ticket: doubt.as_ref().map(|doubt| doubt.0),
            bad_pieces: doubt.as_ref().filter(|_| *is_bad).map(|doubt| doubt.1),
        });
        progress
    }

    /// Whether the capture has so far shown that the checksums between `ends` are always wrong.
    pub(super) fn excuses(&self, ends: Ends) -> bool {
        self.flows.get(&ends).is_some_and(Flow::has_only_bad_checksums)
    }

    /// A packet may be seen on two networks, but pieces that disagree there are of two packets.
    fn find(&self, fragment: &Fragment<'_>, network: Network) -> Option<usize> {
        let key = ((fragment.source, fragment.destination), ipv4_protocol(fragment));
        let mut elsewhere = None;
        for (index, entry) in self.entries.iter().enumerate().rev() {
            if entry.id == fragment.id && (entry.ends, entry.ipv4_protocol) == key {
                if entry.network == network {
                    return Some(index);
                }
                elsewhere = elsewhere.or_else(|| entry.accepts(fragment).then_some(index));
            }
        }
        elsewhere
    }

    fn start(
        &mut self,
        first: &Fragment<'_>,
        network: Network,
        now: Moment,
        tally: &mut Tally,
    ) -> usize {
        let mut partial = Partial::default();
        if self.entries.len() == MAX_PACKETS {
            let done = self.entries.iter().position(|entry| entry.is_done);
            partial = self.give_up(done.unwrap_or(0), tally);
            partial.keep_only(Streak::default());
        }
        self.entries.push_back(Entry {
            id: first.id,
            ends: (first.source, first.destination),
            ipv4_protocol: ipv4_protocol(first),
            network,
            started: now,
            latest: now,
            partial,
            is_done: false,
            is_split: false,
            is_contested: false,
            doubt: None,
            is_bad: false,
        });
        self.entries.len() - 1
    }

    pub(super) fn give_up_all(&mut self, tally: &mut Tally) {
        while !self.entries.is_empty() {
            self.give_up(0, tally);
        }
    }

    /// Returns its memory, to use again.
    fn give_up(&mut self, index: usize, tally: &mut Tally) -> Partial {
        let entry = self.entries.remove(index).expect("the caller found it");
        if !entry.is_done {
            tally.lose_fragments(entry.partial.port(), entry.partial.pieces);
        }
        entry.partial
    }
}

fn ipv4_protocol(fragment: &Fragment<'_>) -> Option<u8> {
    fragment.source.is_ipv4().then_some(fragment.protocol)
}

impl Entry {
    fn accepts(&self, fragment: &Fragment<'_>) -> bool {
        if self.is_done { self.partial.had(fragment) } else { self.partial.agrees_with(fragment) }
    }

    /// Makes way for the packet of `fragment`, and keeps the pieces that were its own. There is a
    /// `pause` if it followed them directly. Returns a doubtful packet that had some of them.
    fn start_again(
        &mut self,
        fragment: &Fragment<'_>,
        pause: Option<Duration>,
        flow: &Flow,
        tally: &mut Tally,
    ) -> Option<Withdrawal> {
        let partial = &mut self.partial;
        let mut kept = Some(take(&mut partial.streak)).filter(|streak| streak.leads_to(fragment));
        let (pieces, mut withdrawn) = (if self.is_done { 0 } else { partial.pieces }, None);
        if self.is_done {
            // What seemed to be copies are a new packet's only if they began as a packet does.
            kept = kept.filter(|streak| streak.began_at == partial.began_at);
        }
        if let Some(((ticket, count, streak), pause)) = self.doubt.take().zip(pause) {
            // Tail, head, tail is also how a sender looks that emits pairs backwards.
            let is_usual = flow.sends_upwards && fragment.position > streak.began_at;
            let is_clear = count > 2 || is_usual || pause < streak.pause_before / 2;
            if streak.leads_to(fragment) && is_clear {
                withdrawn = Some(Withdrawal { ticket, lost: count.saturating_sub(streak.pieces) });
                kept = Some(streak);
            } else if self.is_contested && kept.is_none() && fragment.position != partial.began_at {
                withdrawn = Some(Withdrawal { ticket, lost: count });
            }
        }
        self.is_contested = !self.is_done && kept.is_none() && pause.is_some();
        self.keep_only(kept.unwrap_or_default(), pieces, tally);
        withdrawn
    }

    /// The rest of its `pieces` are lost.
    fn keep_only(&mut self, streak: Streak, pieces: u64, tally: &mut Tally) {
        tally.lose_fragments(self.partial.port(), pieces.saturating_sub(streak.pieces));
        self.partial.keep_only(streak);
        (self.is_done, self.is_split) = (false, false);
    }

    /// Every byte has come. Returns false if they are, or may well be, of two packets.
    fn finish(&mut self, flow: &mut Flow, tally: &mut Tally) -> bool {
        let (pieces, streak) = (self.partial.pieces, take(&mut self.partial.streak));
        let is_udp = self.partial.protocol == Some(UDP);
        let checksum = is_udp.then(|| checksum::verify(self.ends, &self.partial.bytes)).flatten();
        let is_suspect = self.is_split || self.is_contested;
        let is_mixed = match checksum {
            _ if self.is_done => false,
            Some(true) => false,
            Some(false) if !flow.has_only_bad_checksums() => flow.has_good_checksums || is_suspect,
            _ => self.is_split && flow.reuses_identifiers,
        };
        if is_mixed {
            let kept = Some(streak).filter(|streak| streak.pieces < pieces);
            self.keep_only(kept.unwrap_or_default(), pieces, tally);
            self.is_contested = false;
            return false;
        }
        self.is_bad = checksum == Some(false);
        flow.has_good_checksums |= checksum == Some(true);
        flow.bad_checksums += u64::from(self.is_bad && !self.is_done);
        flow.sends_upwards |= !is_suspect && !self.is_done && !self.partial.is_out_of_order;
        flow.newest_whole = flow.newest_whole.max(self.started.0);
        let is_doubtful =
            checksum != Some(true) && (is_suspect || self.partial.is_out_of_order || self.is_bad);
        self.doubt = is_doubtful.then_some((self.latest.0, pieces, streak));
        self.partial.rewind();
        (self.is_done, self.is_split, self.started) = (true, false, self.latest);
        true
    }
}

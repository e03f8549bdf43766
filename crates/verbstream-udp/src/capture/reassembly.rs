//! Puts fragmented IP packets together, within bounds.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::ops::Range;
use std::time::{Duration, SystemTime};

use crate::frame::{Fragment, UDP};

/// Packets in pieces at once, of up to 64 KiB each. A guess: one for each sender is usual.
const MAX_PARTIAL: usize = 256;
/// In the capture's own time. Linux waits as long for IPv4.
const MAX_AGE: Duration = Duration::from_secs(30);
/// A fast sender reuses its 65,536 identifiers well within `MAX_AGE`. A packet that lost a piece
/// has to be gone by then, or it would be completed with another's.
const MAX_FRAGMENTS_SINCE: u64 = 32_768;
/// Fragments start at multiples of this.
const UNIT: usize = 8;

/// A packet of which some pieces have come.
#[derive(Default)]
struct Partial {
    key: Option<(IpAddr, IpAddr, u32)>,
    started: Option<SystemTime>,
    /// How many fragments the capture had before the first of these.
    serial: u64,
    /// As the piece at position 0 gives it.
    protocol: Option<u8>,
    bytes: Vec<u8>,
    /// For each unit of `bytes`, whether it has come.
    present: Vec<bool>,
    received: usize,
    pieces: u64,
    /// The last piece has come, so `bytes` has its full length.
    sized: bool,
}

fn span(fragment: &Fragment<'_>) -> (Range<usize>, Range<usize>) {
    let (start, end) = (fragment.position, fragment.position + fragment.data.len());
    (start..end, start / UNIT..end.div_ceil(UNIT))
}

impl Partial {
    fn repeats(&self, fragment: &Fragment<'_>) -> bool {
        let (bytes, units) = span(fragment);
        self.present.get(units).is_some_and(|units| !units.contains(&false))
            && self.bytes.get(bytes) == Some(fragment.data)
    }

    fn has_place_for(&self, fragment: &Fragment<'_>) -> bool {
        let (bytes, units) = span(fragment);
        let inside = match fragment.last {
            true => !self.sized && bytes.end >= self.bytes.len(),
            false => !self.sized || bytes.end <= self.bytes.len(),
        };
        inside && !self.present.iter().take(units.end).skip(units.start).any(|&present| present)
    }

    fn insert(&mut self, fragment: &Fragment<'_>) {
        let (bytes, units) = span(fragment);
        if bytes.end > self.bytes.len() {
            // Doubling could pass the 64 KiB that the stated bound counts on.
            self.bytes.reserve_exact(bytes.end.next_power_of_two() - self.bytes.len());
            self.bytes.resize(bytes.end, 0);
            self.present.resize(units.end, false);
        }
        self.bytes[bytes].copy_from_slice(fragment.data);
        self.present[units].fill(true);
        self.received += fragment.data.len();
        self.pieces += 1;
        self.sized |= fragment.last;
        if fragment.position == 0 {
            self.protocol = Some(fragment.protocol);
        }
    }

    fn is_stale(&self, serial: u64, now: Option<SystemTime>) -> bool {
        // Time runs backwards where captures were joined.
        let age = self.started.zip(now).map(|(then, now)| {
            now.duration_since(then).unwrap_or_else(|backwards| backwards.duration())
        });
        serial - self.serial > MAX_FRAGMENTS_SINCE || age > Some(MAX_AGE)
    }

    fn port(&self) -> Option<u16> {
        let port = self.bytes.get(2..)?.first_chunk().filter(|_| self.protocol == Some(UDP))?;
        Some(u16::from_be_bytes(*port))
    }
}

/// `lost` is told of each packet that is given up: its destination port if known, and its pieces.
#[derive(Default)]
pub(super) struct Reassembly {
    /// Oldest first.
    partial: VecDeque<Partial>,
    /// The packet that was completed last, whose memory the next one takes over.
    done: Partial,
    serial: u64,
}

impl Reassembly {
    /// If `fragment` completes its packet, gives the protocol of [`whole`](Self::whole).
    pub(super) fn add(
        &mut self,
        fragment: &Fragment<'_>,
        now: Option<SystemTime>,
        mut lost: impl FnMut(Option<u16>, u64),
    ) -> Option<u8> {
        self.serial += 1;
        while self.partial.front().is_some_and(|oldest| oldest.is_stale(self.serial, now)) {
            self.give_up(0, &mut lost);
        }
        let key = Some((fragment.source, fragment.destination, fragment.id));
        if let Some(index) = self.partial.iter().rposition(|partial| partial.key == key) {
            let partial = &mut self.partial[index];
            if partial.repeats(fragment) {
                return None;
            }
            if partial.has_place_for(fragment) {
                partial.insert(fragment);
                if !partial.sized || partial.received < partial.bytes.len() {
                    return None;
                }
                self.done = self.partial.remove(index)?;
                return self.done.protocol;
            }
            // Pieces that disagree are never mixed. This one may be of a new packet.
            self.give_up(index, &mut lost);
        }
        if self.partial.len() == MAX_PARTIAL {
            self.give_up(0, &mut lost);
        }
        let Partial { mut bytes, mut present, .. } = std::mem::take(&mut self.done);
        bytes.clear();
        present.clear();
        let (started, serial) = (now, self.serial);
        let mut partial = Partial { key, started, serial, bytes, present, ..Partial::default() };
        partial.insert(fragment);
        self.partial.push_back(partial);
        None
    }

    /// The fragmented bytes of the packet that was just completed.
    pub(super) fn whole(&self) -> &[u8] {
        &self.done.bytes
    }

    pub(super) fn give_up_all(&mut self, mut lost: impl FnMut(Option<u16>, u64)) {
        while !self.partial.is_empty() {
            self.give_up(0, &mut lost);
        }
    }

    fn give_up(&mut self, index: usize, lost: &mut impl FnMut(Option<u16>, u64)) {
        if let Some(partial) = self.partial.remove(index) {
            lost(partial.port(), partial.pieces);
        }
    }
}

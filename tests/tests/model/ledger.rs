//! The model: for each sending handle, the messages that have not come yet, in order.

use std::collections::VecDeque;

use verbstream_tests::{number, patterned};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fate {
    /// It must come.
    Sent,
    /// It is in the unfinished batch that starts with this id, of which any prefix may come.
    InBatch(u64),
    /// It is an open permit, which nothing may pass.
    Reserved,
}

/// Stands for the bytes of a message.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Entry {
    pub(crate) id: u64,
    pub(crate) len: usize,
}

impl Entry {
    pub(crate) fn bytes(&self) -> Vec<u8> {
        patterned(self.id, self.len)
    }
}

#[derive(Default)]
pub(crate) struct Ledger {
    lanes: Vec<VecDeque<(Entry, Fate)>>,
    entries: u64,
}

fn lane_of(id: u64) -> usize {
    (id >> 32) as usize
}

impl Ledger {
    pub(crate) fn open_lane(&mut self) -> usize {
        self.lanes.push(VecDeque::new());
        self.lanes.len() - 1
    }

    /// A new message. Only in lane 0 may it be too short for its id.
    pub(crate) fn draft(&mut self, lane: usize, len: usize) -> Entry {
        self.entries += 1;
        Entry {
            id: (lane as u64) << 32 | self.entries,
            len: if lane == 0 { len } else { len.max(8) },
        }
    }

    pub(crate) fn add(&mut self, entry: Entry, fate: Fate) {
        self.lanes[lane_of(entry.id)].push_back((entry, fate));
    }

    /// The messages of this batch must all come.
    pub(crate) fn finish_batch(&mut self, first: u64) {
        let lane = self.lanes[lane_of(first)].iter_mut();
        lane.filter(|(_, fate)| *fate == Fate::InBatch(first)).for_each(|item| item.1 = Fate::Sent);
    }

    /// A permit was committed as `entry`, or given up.
    pub(crate) fn settle(&mut self, entry: Entry, committed: bool) {
        let lane = &mut self.lanes[lane_of(entry.id)];
        let index = lane.iter().position(|(open, _)| open.id == entry.id).unwrap();
        if committed {
            lane[index] = (entry, Fate::Sent);
        } else {
            lane.remove(index);
        }
    }

    /// How many must come with no further call of a sender.
    pub(crate) fn due(&self) -> usize {
        self.unblocked().filter(|(_, fate)| *fate == Fate::Sent).count()
    }

    /// How many may.
    pub(crate) fn possible(&self) -> usize {
        self.unblocked().count()
    }

    /// Strikes out all that may come, and gives its bytes.
    pub(crate) fn discard(&mut self) -> usize {
        let bytes = self.unblocked().map(|(entry, _)| entry.len).sum();
        for lane in &mut self.lanes {
            let open = lane.iter().position(|(_, fate)| *fate == Fate::Reserved);
            lane.drain(..open.unwrap_or(lane.len()));
        }
        bytes
    }

    /// Strikes out `message`, which must be the next of its lane.
    pub(crate) fn receive(&mut self, message: &[u8]) -> Entry {
        let id = (message.len() >= 8).then(|| number(message));
        let came = format!("message {id:x?} of {} bytes", message.len());
        let lane = self.lanes.get_mut(id.map_or(0, lane_of)).expect(&came);
        loop {
            let (entry, fate) = lane.pop_front().unwrap_or_else(|| panic!("{came} was not sent"));
            if matches!(fate, Fate::InBatch(_)) && id != Some(entry.id) {
                lane.retain(|(_, other)| *other != fate);
                continue;
            }
            assert_ne!(fate, Fate::Reserved, "{came} passed an open permit");
            assert!(message == entry.bytes(), "{came} came in place of {entry:x?}");
            return entry;
        }
    }

    fn unblocked(&self) -> impl Iterator<Item = &(Entry, Fate)> {
        self.lanes.iter().flat_map(|lane| lane.iter().take_while(|item| item.1 != Fate::Reserved))
    }
}

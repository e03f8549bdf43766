//! One queue's memory for large messages, from their first byte until they are read.
//!
//! Bytes are charged as they arrive. At the limit, each peer waits after its next piece, but one at
//! a time may overdraw to finish a message, so that the messages under way can never all be stuck.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::{Arc, Mutex};

use crate::recv::{LargeBytes, Membership};
use crate::{PeerId, lock};

/// Audits in a row without progress, after which a peer counts as stalled.
pub(super) const STRIKES: u32 = 2;

#[derive(Debug)]
struct Account {
    index: usize,
    membership: Arc<Membership>,
    bytes: LargeBytes,
    /// Its bytes do not count against the others, and it gets no more.
    paused: bool,
    /// We have kept it waiting since the last audit.
    was_blocked: bool,
    audited: LargeBytes,
    strikes: u32,
}

impl Account {
    fn counted(&self) -> LargeBytes {
        if self.paused { LargeBytes::default() } else { self.bytes }
    }

    fn set_blocked(&mut self, blocked: bool) {
        self.was_blocked |= blocked || self.membership.is_blocked();
        self.membership.set_blocked(blocked);
    }
}

#[derive(Debug, Default)]
struct Accounts {
    limit: usize,
    by_peer: HashMap<PeerId, Account>,
    /// The sums of what is counted, and the peers that have part of a message.
    unread: usize,
    unfinished: usize,
    holders: HashSet<PeerId>,
    /// The peers that wait, oldest first.
    line: VecDeque<PeerId>,
    overdrawn_by: Option<PeerId>,
}

#[derive(Debug)]
pub(super) struct Budget(Mutex<Accounts>);

impl Budget {
    pub(super) fn new(limit: usize) -> Self {
        Self(Mutex::new(Accounts { limit, ..Accounts::default() }))
    }

    pub(super) fn open(&self, peer: PeerId, index: usize, membership: Arc<Membership>) {
        let (bytes, audited) = Default::default();
        let account = Account {
            index,
            membership,
            bytes,
            paused: false,
            was_blocked: false,
            audited,
            strikes: 0,
        };
        lock(&self.0).by_peer.insert(peer, account);
    }

    pub(super) fn close(&self, peer: PeerId) {
        let mut accounts = lock(&self.0);
        accounts.change(peer, |account| account.bytes = LargeBytes::default());
        // It gets no more, for however long its connection still lasts.
        accounts.by_peer.remove(&peer).inspect(|account| account.membership.block_for_good());
    }

    pub(super) fn charge(&self, peer: PeerId, bytes: LargeBytes) {
        lock(&self.0).change(peer, |account| account.bytes = bytes);
    }

    pub(super) fn set_paused(&self, peer: PeerId, paused: bool) {
        lock(&self.0).change(peer, |account| account.paused = paused);
    }

    pub(super) fn has_line(&self) -> bool {
        !lock(&self.0).line.is_empty()
    }

    /// Whether those who wait can go on only after some messages are read.
    pub(super) fn awaits_reading(&self) -> bool {
        let accounts = lock(&self.0);
        !accounts.line.is_empty() && accounts.overdrawn_by.is_none()
    }

    /// The members that have part of a message.
    pub(super) fn holders(&self) -> Vec<usize> {
        let accounts = lock(&self.0);
        accounts.holders.iter().map(|peer| accounts.by_peer[peer].index).collect()
    }

    /// The members that hold the others up: those whose largest message has grown by less than
    /// `progress` bytes in each of the last audits, although they `had_room` and were not waiting.
    pub(super) fn audit(
        &self,
        progress: usize,
        mut had_room: impl FnMut(usize) -> bool,
    ) -> Vec<usize> {
        let accounts = &mut *lock(&self.0);
        let (mut stalled, mut held, mut has_overdraft) = (Vec::new(), 0, false);
        for peer in &accounts.holders {
            let Some(account) = accounts.by_peer.get_mut(peer) else { continue };
            let (now, last) =
                (account.bytes, std::mem::replace(&mut account.audited, account.bytes));
            let is_slow =
                now.largest_id == last.largest_id && now.largest < last.largest + progress;
            let waited =
                std::mem::take(&mut account.was_blocked) || account.membership.is_blocked();
            let is_idle = had_room(account.index) && is_slow && !waited;
            account.strikes = if is_idle { account.strikes + 1 } else { 0 };
            if account.strikes >= STRIKES {
                stalled.push(account.index);
                held += now.unfinished;
                has_overdraft |= accounts.overdrawn_by == Some(*peer);
            }
        }
        let hold_up = !accounts.line.is_empty() && (has_overdraft || held >= accounts.limit);
        if hold_up { stalled } else { Vec::new() }
    }
}

impl Accounts {
    fn change(&mut self, peer: PeerId, change: impl FnOnce(&mut Account)) {
        let Some(account) = self.by_peer.get_mut(&peer) else { return };
        let (before, was_in_line) =
            (account.counted(), account.membership.is_blocked() && !account.paused);
        change(account);
        let after = account.counted();
        self.unread = self.unread + after.unread - before.unread;
        self.unfinished = self.unfinished + after.unfinished - before.unfinished;
        if (before.unfinished > 0) != (after.unfinished > 0) && !self.holders.remove(&peer) {
            self.holders.insert(peer);
        }
        let is_over = self.unread + self.unfinished >= self.limit;
        // An overdraft is for one message, and ends when that is whole or is given up.
        let is_spent = after.unread > before.unread || after.unfinished < before.unfinished;
        self.overdrawn_by.take_if(|by| !is_over || (*by == peer && is_spent));
        let has_grown = was_in_line || after.unfinished > before.unfinished;
        let waits = is_over && has_grown && after.unfinished > 0 && self.overdrawn_by != Some(peer);
        account.set_blocked(waits || (account.paused && account.bytes.unfinished > 0));
        match (was_in_line, waits) {
            (false, true) => self.line.push_back(peer),
            (true, false) => self.line.retain(|waiting| *waiting != peer),
            _ => {}
        }
        self.serve_line(is_over);
    }

    fn serve_line(&mut self, is_over: bool) {
        // What is unread will free memory by itself, and may be the last overdraft.
        while (!is_over || (self.unread == 0 && self.overdrawn_by.is_none()))
            && let Some(next) = self.line.pop_front()
        {
            self.overdrawn_by = is_over.then_some(next);
            self.by_peer.get_mut(&next).into_iter().for_each(|account| account.set_blocked(false));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Bank<const N: usize>(Budget, [(PeerId, Arc<Membership>); N]);

    impl<const N: usize> Bank<N> {
        fn new(limit: usize) -> Self {
            let bank = Self(Budget::new(limit), [(); N].map(|()| (PeerId::next(), Arc::default())));
            for (index, (peer, membership)) in bank.1.iter().enumerate() {
                bank.0.open(*peer, index, membership.clone());
            }
            bank
        }

        /// Gives who is blocked afterwards.
        fn charge(&self, who: usize, unread: usize, unfinished: usize) -> [bool; N] {
            let bytes = LargeBytes { unread, unfinished, largest: unfinished, largest_id: (0, 0) };
            self.0.charge(self.1[who].0, bytes);
            self.1.each_ref().map(|(_, membership)| membership.is_blocked())
        }

        /// The verdict after enough audits to condemn anybody.
        fn stalled(&self, had_room: bool) -> Vec<usize> {
            (0..STRIKES).for_each(|_| _ = self.0.audit(1, |_| had_room));
            let mut stalled = self.0.audit(1, |_| had_room);
            stalled.sort_unstable();
            stalled
        }
    }

    #[test]
    fn below_the_limit_nobody_waits_or_fails() {
        let bank = Bank::new(10);
        bank.charge(0, 0, 4);
        assert_eq!(bank.charge(1, 0, 5), [false, false]);
        assert_eq!(bank.stalled(true), []);
    }

    #[test]
    fn one_message_at_a_time_overdraws_in_turn_once_the_last_is_read() {
        let bank = Bank::new(10);
        bank.charge(1, 0, 4);
        bank.charge(2, 0, 5);
        assert_eq!(bank.charge(0, 0, 2), [false, false, false]);
        bank.charge(1, 0, 5);
        assert_eq!(bank.charge(2, 0, 6), [false, true, true]);
        assert!(!bank.0.awaits_reading());
        bank.charge(0, 50, 0);
        assert_eq!(bank.charge(0, 50, 1), [true, true, true]);
        assert!(bank.0.awaits_reading());
        assert_eq!(bank.charge(0, 0, 1), [true, false, true]);
        assert_eq!(bank.charge(1, 0, 0), [false, false, false]);
    }

    #[test]
    fn only_peers_that_had_room_and_hold_others_up_are_stalled() {
        let bank = Bank::new(10);
        bank.charge(0, 0, 6);
        bank.charge(1, 0, 6);
        assert_eq!(bank.stalled(true), [], "nobody waits");
        assert_eq!(bank.charge(2, 0, 1), [false, false, true]);
        assert_eq!(bank.stalled(false), []);
        assert_eq!(bank.stalled(true), [0, 1]);
        bank.0.close(bank.1[1].0);
        assert!(!bank.1[2].1.is_blocked());
    }

    #[test]
    fn waiting_for_the_receiver_fails_nobody() {
        let bank = Bank::new(10);
        bank.charge(1, 0, 1);
        bank.charge(0, 10, 0);
        assert_eq!(bank.charge(2, 0, 1), [false, false, true]);
        assert_eq!(bank.stalled(true), []);
    }

    #[test]
    fn a_paused_peer_gets_no_more_and_holds_up_nobody() {
        let bank = Bank::new(10);
        bank.charge(0, 10, 1);
        assert_eq!(bank.charge(1, 0, 1), [true, true]);
        bank.0.set_paused(bank.1[0].0, true);
        assert_eq!(bank.charge(1, 0, 2), [true, false]);
        bank.0.set_paused(bank.1[0].0, false);
        assert_eq!(bank.charge(0, 0, 1), [false, false]);
    }
}

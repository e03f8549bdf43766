//! One queue's memory for large messages, from their first piece until they are read.
//!
//! A message gets its whole length or waits its turn, so the messages under way can always finish.
//! A peer that has one under way and begins another on a second context cannot wait, since that
//! would stop both. One such peer at a time may overdraw.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};

use crate::recv::Membership;
use crate::{PeerId, lock};

/// The whole lengths of one peer's large messages.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Need {
    pub(super) unread: usize,
    pub(super) unfinished: usize,
}

impl Need {
    fn total(self) -> usize {
        self.unread + self.unfinished
    }
}

#[derive(Debug)]
struct Account {
    need: Need,
    granted: usize,
    membership: Arc<Membership>,
}

impl Account {
    fn lack(&self) -> usize {
        self.need.total() - self.granted
    }

    /// Whether it holds memory that only its peer can free, by sending.
    fn is_under_way(&self) -> bool {
        self.granted > self.need.unread
    }

    fn is_free_to_send(&self) -> bool {
        self.is_under_way() && self.lack() == 0
    }
}

#[derive(Debug, Default)]
struct BudgetState {
    limit: usize,
    granted: usize,
    accounts: HashMap<PeerId, Account>,
    /// Every account that lacks something, oldest first.
    line: VecDeque<PeerId>,
    /// While the limit is exceeded, the one peer whose part does not count against the others.
    overdrawn_by: Option<PeerId>,
}

#[derive(Debug)]
pub(super) struct Budget(Mutex<BudgetState>);

impl Budget {
    pub(super) fn new(limit: usize) -> Self {
        Self(Mutex::new(BudgetState { limit, ..BudgetState::default() }))
    }

    pub(super) fn open(&self, peer: PeerId, membership: Arc<Membership>) {
        lock(&self.0)
            .accounts
            .insert(peer, Account { need: Need::default(), granted: 0, membership });
    }

    pub(super) fn close(&self, peer: PeerId) {
        let mut state = lock(&self.0);
        state.settle(peer, Need::default());
        state.overdrawn_by.take_if(|by| *by == peer);
        state.accounts.remove(&peer);
    }

    pub(super) fn settle(&self, peer: PeerId, need: Need) {
        lock(&self.0).settle(peer, need);
    }

    pub(super) fn has_line(&self) -> bool {
        !lock(&self.0).line.is_empty()
    }

    /// Whether the next in line can go on only after some messages are read.
    pub(super) fn awaits_reading(&self) -> bool {
        let state = lock(&self.0);
        state.line.front().is_some_and(|next| {
            let unread: usize = state.accounts.values().map(|account| account.need.unread).sum();
            let never_fits = unread + state.accounts[next].need.unfinished > state.limit;
            unread > 0 && (never_fits || !state.accounts.values().any(Account::is_free_to_send))
        })
    }

    /// Whether others wait while `peer` is free to send the rest of a message.
    pub(super) fn is_held_up_by(&self, peer: PeerId) -> bool {
        let state = lock(&self.0);

        !state.line.is_empty() && state.accounts.get(&peer).is_some_and(Account::is_free_to_send)
    }
}

impl BudgetState {
    fn settle(&mut self, peer: PeerId, need: Need) {
        let Some(account) = self.accounts.get_mut(&peer) else { return };
        let was_in_line = account.lack() > 0;
        // What was read goes back, so that a peer's next message does not pass the line.
        let read = account.need.unread.saturating_sub(need.unread);
        let kept = account.granted.saturating_sub(read).min(need.total());
        self.granted -= account.granted - kept;
        (account.need, account.granted) = (need, kept);
        match (was_in_line, account.lack() > 0) {
            (false, true) => self.line.push_back(peer),
            (true, false) => self.line.retain(|waiting| *waiting != peer),
            _ => {}
        }
        while let Some(next) = self.next_to_serve().and_then(|place| self.line.remove(place)) {
            self.grant(next);
        }
        let account = &self.accounts[&peer];
        account.membership.set_blocked(account.lack() > 0);
    }

    fn next_to_serve(&mut self) -> Option<usize> {
        self.overdrawn_by.take_if(|_| self.granted <= self.limit);
        let first = self.line.front()?;
        let other = self.overdrawn_by.filter(|peer| peer != first);
        let counted = self.granted - other.map_or(0, |peer| self.accounts[&peer].granted);
        if counted + self.accounts[first].lack() <= self.limit || self.granted == 0 {
            return Some(0);
        }
        self.line.iter().position(|peer| {
            self.accounts[peer].is_under_way() && self.overdrawn_by.is_none_or(|by| by == *peer)
        })
    }

    fn grant(&mut self, peer: PeerId) {
        let Some(account) = self.accounts.get_mut(&peer) else { return };
        self.granted += account.lack();
        account.granted = account.need.total();
        account.membership.set_blocked(false);
        if self.granted > self.limit {
            self.overdrawn_by.get_or_insert(peer);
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
            bank.1.iter().for_each(|(peer, membership)| bank.0.open(*peer, membership.clone()));
            bank
        }

        /// Gives who is blocked afterwards.
        fn need(&self, who: usize, unread: usize, unfinished: usize) -> [bool; N] {
            self.0.settle(self.1[who].0, Need { unread, unfinished });
            self.1.each_ref().map(|(_, membership)| membership.is_blocked())
        }
    }

    #[test]
    fn messages_are_served_in_turn_as_memory_is_read() {
        let bank = Bank::new(10);
        assert_eq!(bank.need(0, 0, 8), [false, false, false]);
        assert_eq!(bank.need(1, 0, 8), [false, true, false]);
        assert_eq!(bank.need(2, 0, 1), [false, true, true], "a small one passed the line");
        assert!(!bank.0.awaits_reading());
        bank.need(0, 8, 0);
        assert!(bank.0.awaits_reading());
        assert_eq!(bank.need(0, 8, 8), [true, true, true]);
        assert_eq!(bank.need(0, 0, 8), [true, false, false], "a flood passed the line");
    }

    #[test]
    fn one_peer_at_a_time_overdraws_for_a_second_context() {
        let bank = Bank::new(10);
        bank.need(0, 0, 5);
        bank.need(1, 0, 5);
        assert_eq!(bank.need(0, 0, 10), [false, false]);
        assert_eq!(bank.need(1, 0, 15), [false, true]);
        assert_eq!(bank.need(0, 10, 0), [false, true]);
        assert_eq!(bank.need(0, 5, 0), [false, false]);
    }

    #[test]
    fn a_peer_that_keeps_overdrawing_does_not_starve_the_line() {
        let bank = Bank::new(10);
        bank.need(0, 0, 10);
        assert_eq!(bank.need(1, 0, 10), [false, true]);
        assert_eq!(bank.need(0, 0, 20), [false, false]);
    }

    #[test]
    fn cancelling_a_waiting_message_frees_nothing_that_is_unread() {
        let bank = Bank::new(10);
        bank.need(0, 10, 0);
        bank.need(0, 10, 10);
        bank.need(1, 0, 10);
        assert_eq!(bank.need(0, 10, 0), [false, true]);
    }

    #[test]
    fn a_line_in_which_nobody_can_send_awaits_reading() {
        let bank = Bank::<4>::new(10);
        (0..4).for_each(|who| _ = bank.need(who, 0, 2));
        bank.need(0, 0, 5);
        (1..4).for_each(|who| _ = bank.need(who, 0, 5));
        assert!(!bank.0.awaits_reading());
        let blocked = bank.need(0, 5, 0);
        assert_eq!(blocked, [false, false, true, true]);
        assert_eq!(bank.need(1, 5, 0), blocked);
        assert!(bank.0.awaits_reading());
    }

    #[test]
    fn a_peer_that_leaves_frees_its_part() {
        let bank = Bank::<2>::new(10);
        bank.need(0, 0, 10);
        assert!(!bank.0.is_held_up_by(bank.1[0].0));
        bank.need(1, 0, 10);
        assert!(bank.0.is_held_up_by(bank.1[0].0) && !bank.0.is_held_up_by(bank.1[1].0));
        bank.0.close(bank.1[0].0);
        assert!(!bank.1[1].1.is_blocked());
    }
}

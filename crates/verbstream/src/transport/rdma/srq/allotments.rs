//! Which member has borrowed how many of the shared receive slots.

#[derive(Debug)]
pub(super) struct Allotments {
    by_member: Vec<usize>,
    total: usize,
    free: usize,
    borrowers: usize,
    max_allotment: usize,
    /// `max_allotment`, or an equal share since a borrower last found too few.
    ceiling: usize,
}

impl Allotments {
    pub(super) fn new(members: usize, total: usize, max_allotment: usize) -> Self {
        Self {
            by_member: vec![0; members],
            total,
            free: total,
            borrowers: 0,
            max_allotment,
            ceiling: max_allotment,
        }
    }

    /// Lends up to `wanted`. If that leaves `member` below an equal share, `squeeze` gets each member
    /// that has more, and the share.
    pub(super) fn borrow(
        &mut self,
        member: usize,
        wanted: usize,
        mut squeeze: impl FnMut(usize, usize),
    ) -> usize {
        let held = self.by_member[member];
        let wanted = wanted.min(self.ceiling.saturating_sub(held));
        let lent = wanted.min(self.free);
        let share = self.total / (self.borrowers + usize::from(held == 0));
        self.set(member, held + lent);
        if lent < wanted && held + lent < share && share < self.ceiling {
            self.ceiling = share;
            let above =
                self.by_member.iter().enumerate().filter(|&(_, &allotment)| allotment > share);
            above.for_each(|(member, _)| squeeze(member, share));
        }
        lent
    }

    /// Takes back `slots`, or the whole allotment if that is less.
    pub(super) fn repay(&mut self, member: usize, slots: usize) {
        self.set(member, self.by_member[member].saturating_sub(slots));
    }

    fn set(&mut self, member: usize, allotment: usize) {
        let before = std::mem::replace(&mut self.by_member[member], allotment);
        self.free = self.free + before - allotment;
        match (before, allotment) {
            (0, 1..) => self.borrowers += 1,
            (1.., 0) => (self.borrowers, self.ceiling) = (self.borrowers - 1, self.max_allotment),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_latecomer_gets_an_equal_share_and_the_ceiling_lifts_when_one_goes() {
        let (mut allotments, mut squeezed) = (Allotments::new(3, 12, 6), Vec::new());
        let mut borrow = |allotments: &mut Allotments, member| {
            allotments.borrow(member, 100, |member, to| squeezed.push((member, to)))
        };
        assert_eq!([0, 1, 2].map(|member| borrow(&mut allotments, member)), [6, 6, 0]);
        allotments.repay(0, 2);
        allotments.repay(1, 2);
        assert_eq!([0, 2].map(|member| borrow(&mut allotments, member)), [0, 4]);
        allotments.repay(1, usize::MAX);
        assert_eq!(borrow(&mut allotments, 2), 2);
        assert_eq!(squeezed, [(0, 4), (1, 4)]);
    }
}

//! A queue of members in which none stands twice.

use std::collections::VecDeque;

/// Indices of members, oldest first. One may outlast its member, and then stands for the next.
#[derive(Debug, Default)]
pub(super) struct WorkList {
    order: VecDeque<usize>,
    listed: Vec<bool>,
}

impl WorkList {
    #[inline]
    pub(super) fn push(&mut self, index: usize) {
        if index >= self.listed.len() {
            self.listed.resize(index + 1, false);
        }
        if !std::mem::replace(&mut self.listed[index], true) {
            self.order.push_back(index);
        }
    }

    #[inline]
    pub(super) fn pop(&mut self) -> Option<usize> {
        self.order.pop_front().inspect(|&index| self.listed[index] = false)
    }

    #[inline]
    pub(super) fn front(&self) -> Option<usize> {
        self.order.front().copied()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = usize> {
        self.order.iter().copied()
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.order.len()
    }
}

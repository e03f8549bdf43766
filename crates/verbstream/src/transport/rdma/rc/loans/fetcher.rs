//! Reads the loans that the peer names, and holds back what must not be seen before them.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ops::{Range, RangeInclusive};
use std::time::{Duration, Instant};

use verbstream_proto::{Control, LoanFrame, LoanReport, LoanStatus, loans_of};
use verbstream_verbs::raw::{SendQueue, SendRequest};
use verbstream_verbs::{MemoryRegion, RemoteAddress};

use crate::bulk::{News, PeerPool};
use crate::error::{Error, Result};
use crate::link::{Completion, PeerLoans};
use crate::nic::post_error;
use crate::transport::rdma::requests::LOAN_READ;

/// Reads in flight. At their longest they cover 400 Gb/s at 20 µs.
pub(super) const MAX_READS: usize = 4;
const READ_LENS: RangeInclusive<usize> = 8 << 10..=256 << 10;
const FIRST_READ_LEN: usize = 32 << 10;
/// Reads grow while they take less than this, and shrink if they take more. On a slow link their
/// answers queue ahead of the peer's own packets, which would time out behind too many.
const READ_TIMES: RangeInclusive<Duration> = Duration::from_millis(40)..=Duration::from_millis(160);
const READS_PER_REPORT: u32 = 16;

struct Fetch {
    loan: LoanFrame,
    offset: usize,
    /// Its granules, once they are reserved.
    span: Range<usize>,
    /// The bytes whose reads are posted, and those that have come.
    posted: usize,
    landed: usize,
    /// The reads that have completed.
    reads: u32,
}

pub(crate) struct Fetcher {
    peer: PeerLoans,
    /// Made when the peer asks for it.
    pub(crate) landing: Option<MemoryRegion>,
    /// Oldest first. Their reads complete in this order.
    fetches: VecDeque<Fetch>,
    /// The length of each read in flight, and when it was posted.
    reads: VecDeque<(usize, Instant)>,
    read_len: usize,
    /// Running totals of loans.
    named: u64,
    landed: u64,
    /// Receives, each with the count of loans that must land first.
    held: VecDeque<(u64, Completion<'static>)>,
    /// The count for the latest control message that was held, which later ones must not pass.
    controls_wait_for: u64,
}

impl Fetcher {
    pub(super) fn new(peer: PeerLoans) -> Self {
        Self {
            peer,
            landing: None,
            fetches: VecDeque::new(),
            reads: VecDeque::new(),
            read_len: FIRST_READ_LEN,
            named: 0,
            landed: 0,
            held: VecDeque::new(),
            controls_wait_for: 0,
        }
    }

    #[inline]
    pub(crate) fn is_busy(&self) -> bool {
        !self.held.is_empty()
    }

    /// Gives `take` this completion, unless it must wait for a loan, and then those that need not.
    #[inline]
    pub(crate) fn pass(
        &mut self,
        completion: Completion<'static>,
        take: &mut impl FnMut(Completion<'_>),
    ) {
        let must_wait = match completion {
            Completion::Packet { bytes, .. } => self.note_packet(bytes),
            Completion::Immediate { .. } => self.is_busy(),
            _ => false,
        };
        if must_wait {
            self.held.push_back((self.named, completion));
            // So that the link advances, and the reads are posted.
            return take(Completion::Other { answered: true });
        }
        take(completion);
        while self.held.front().is_some_and(|&(loans, _)| loans <= self.landed) {
            self.held.pop_front().into_iter().for_each(|(_, completion)| take(completion));
        }
    }

    /// Queues the loans that `packet` names. Returns whether it must wait.
    #[inline]
    fn note_packet(&mut self, packet: &[u8]) -> bool {
        for loan in loans_of(packet) {
            self.fetches.push_back(Fetch {
                loan,
                offset: 0,
                span: 0..0,
                posted: 0,
                landed: 0,
                reads: 0,
            });
            self.named += 1;
        }
        if self.named == self.landed {
            return false;
        }
        // Credit for the other direction need not wait for this one's data.
        let Some(follows_data) = Control::follows_data(packet) else { return true };
        let must_wait = follows_data || self.controls_wait_for > self.landed;
        if must_wait {
            self.controls_wait_for = self.named;
        }
        must_wait
    }

    #[inline]
    pub(super) fn post(&mut self, sends: &mut SendQueue) -> Result<()> {
        if self.fetches.is_empty() {
            return Ok(());
        }
        let (pool, landing) = (&self.peer.pool, self.landing.as_ref());
        let landing = landing.ok_or_else(|| Error::violation(PeerPool::MISSING))?;
        for Fetch { loan, offset, span, posted, .. } in &mut self.fetches {
            if self.reads.len() == MAX_READS {
                break;
            }
            if *posted == 0 {
                *offset = pool.offset(loan.first);
                *span = pool.reserve(*offset, loan.len).map_err(Error::violation)?;
            }
            while *posted < loan.len && self.reads.len() < MAX_READS {
                let len = self.read_len.min(loan.len - *posted);
                let from = RemoteAddress {
                    address: loan.address.wrapping_add(*posted as u64),
                    key: loan.key,
                };
                let read = SendRequest::read(LOAN_READ, landing, *offset + *posted, len, from);
                // SAFETY: nothing uses a reserved range until it has landed, and the region outlives
                // the queue pair.
                unsafe { sends.post_one(read.signalled(true)) }.map_err(post_error)?;
                *posted += len;
                self.reads.push_back((len, Instant::now()));
            }
        }
        Ok(())
    }

    pub(super) fn complete_read(&mut self) {
        let Some(((len, posted_at), fetch)) = self.reads.pop_front().zip(self.fetches.front_mut())
        else {
            return;
        };
        self.read_len = match posted_at.elapsed() {
            time if time < *READ_TIMES.start() => self.read_len.max(2 * len),
            time if time > *READ_TIMES.end() => self.read_len.min(len / 2),
            _ => self.read_len,
        }
        .clamp(*READ_LENS.start(), *READ_LENS.end());
        (fetch.landed, fetch.reads) = (fetch.landed + len, fetch.reads + 1);
        if fetch.landed >= fetch.loan.len {
            self.peer.pool.mark_landed(fetch.span.clone());
            self.peer.tell(news(fetch.loan.first, LoanStatus::InFlight));
            self.fetches.pop_front();
            self.landed += 1;
        } else if fetch.reads.is_multiple_of(READS_PER_REPORT) {
            // It says nothing new, but a sender that is closing learns that its link works.
            self.peer.tell(news(fetch.loan.first, LoanStatus::Unfetched));
        }
    }

    /// Gives up the slots of the receives that are held, since their loans will never land.
    pub(crate) fn abandon(&mut self) -> Vec<usize> {
        let slot = |(_, completion)| match completion {
            Completion::Packet { slot, .. } | Completion::Immediate { slot, .. } => Some(slot),
            _ => None,
        };
        self.held.drain(..).filter_map(slot).collect()
    }
}

fn news(first: usize, status: LoanStatus) -> News {
    News::Loan(LoanReport { first, end: first + 1, status })
}

//! What this end has exposed, and the answers that it owes. It believes nothing in a request.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use verbstream_pages::Memory;
use verbstream_proto::{MAX_REQUESTS, RemoteHead, RemoteKind, Violation};

use super::frames::{Body, Chunk};
use crate::remote::direct::{Gate, change_word};
use crate::remote::{Access, racy};
use crate::{Error, Result};

pub(super) struct Opening {
    pub(super) region: Arc<Memory>,
    /// Exactly the range that was exposed.
    pub(super) memory: Arc<Memory>,
    /// What the peer calls its first byte. It is random, and so cannot be guessed or outlive the exposure.
    pub(super) address: u64,
    pub(super) access: Access,
    pub(super) gate: Option<Arc<Gate>>,
}

impl Opening {
    /// Its region, if nothing else holds that.
    pub(super) fn into_last_of_region(self) -> Option<Memory> {
        drop(self.memory);
        Arc::into_inner(self.region)
    }
    pub(super) fn close(&self) {
        self.gate.iter().for_each(|gate| gate.close());
    }
}

enum Answer {
    /// It is looked up only as it is sent, so that a revocation needs to find nothing.
    Read(RemoteHead),
    Done(u64),
    Refused,
}

#[derive(Default)]
pub(super) struct Serving {
    pub(super) openings: HashMap<u32, Opening>,
    answers: VecDeque<Answer>,
    /// Every later request is ignored.
    pub(super) has_refused: bool,
}

impl Serving {
    fn locate(&self, head: &RemoteHead, right: Access) -> Option<Body> {
        let opening =
            self.openings.get(&head.key).filter(|opening| opening.access.contains(right))?;
        let range = |&(address, len): &(u64, u32)| {
            let (start, len) = (address.wrapping_sub(opening.address) as usize, len as usize);
            (start <= opening.memory.len().checked_sub(len)?).then(|| start..start + len)
        };
        Some(Body {
            memory: Some(opening.memory.clone()),
            ranges: head.ranges.iter().map(range).collect::<Option<_>>()?,
        })
    }

    /// Gives where the bytes that follow go. After those of a write, [`finish_write`](Self::finish_write) is due.
    pub(super) fn take_request(&mut self, head: RemoteHead) -> Result<Body> {
        if self.answers.len() >= MAX_REQUESTS {
            return Err(Error::violation(Violation("it has too many requests for remote memory")));
        }
        let atomic = |expected, operand| {
            let Body { memory, ranges } =
                self.locate(&head, Access::ATOMIC).filter(|_| !self.has_refused)?;
            Some(Answer::Done(change_word(
                racy::word(&*memory?, ranges[0].start)?,
                expected,
                operand,
            )))
        };
        let answer = match head.kind {
            RemoteKind::Write => {
                let discard = || Body {
                    memory: None,
                    ranges: head.ranges.iter().map(|range| 0..range.1 as usize).collect(),
                };
                return Ok(self
                    .locate(&head, Access::WRITE)
                    .filter(|_| !self.has_refused)
                    .unwrap_or_else(discard));
            }
            RemoteKind::CompareAndSwap(expected, new) => atomic(Some(expected), new),
            RemoteKind::FetchAdd(addend) => atomic(None, addend),
            _ => self.locate(&head, Access::READ).map(|_| Answer::Read(head)),
        };
        self.owe(answer);
        Ok(Body::default())
    }

    pub(super) fn finish_write(&mut self, has_landed: bool) {
        self.owe(has_landed.then_some(Answer::Done(0)));
    }

    fn owe(&mut self, answer: Option<Answer>) {
        if !self.has_refused {
            self.has_refused = answer.is_none();
            self.answers.push_back(answer.unwrap_or(Answer::Refused));
        }
    }

    pub(super) fn has_answer(&self) -> bool {
        !self.answers.is_empty()
    }

    /// Adds the next answer, if there is one.
    pub(super) fn answer(&mut self, chunk: &mut Chunk) -> bool {
        let done = match self.answers.pop_front() {
            None => return false,
            Some(Answer::Read(head)) => {
                self.locate(&head, Access::READ).map(|body| (RemoteKind::Done(0), body))
            }
            Some(Answer::Done(old)) => Some((RemoteKind::Done(old), Body::default())),
            Some(Answer::Refused) => None,
        };
        let (kind, body) = done.unwrap_or_else(|| {
            self.has_refused = true;
            self.answers.clear();
            (RemoteKind::Refused, Body::default())
        });
        chunk.push(&RemoteHead { kind, key: 0, ranges: Vec::new() }, body);
        true
    }
}

//! Finds the idle peers that have sent, without waiting for the runtime to poll their descriptors.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use crate::connection::Watch;

/// Events taken in one system call.
const EVENTS: usize = 256;

#[derive(Debug, Default)]
pub(super) struct IdlePeers {
    epoll: Option<OwnedFd>,
    descriptors: usize,
    /// Members that every look must drain.
    unwatched: Vec<usize>,
}

impl IdlePeers {
    /// If the system refuses a descriptor, `watch` becomes [`Watch::Itself`].
    pub(super) fn add(&mut self, index: usize, watch: &mut Watch) {
        match watch {
            Watch::Descriptor(descriptor) if self.register(index, descriptor).is_ok() => {
                self.descriptors += 1;
            }
            Watch::SharedQueue => {}
            _ => {
                *watch = Watch::Itself;
                self.unwatched.push(index);
            }
        }
    }

    fn register(&mut self, index: usize, descriptor: &impl AsFd) -> rustix::io::Result<()> {
        let epoll = match &self.epoll {
            Some(epoll) => epoll,
            None => self.epoll.insert(epoll::create(CreateFlags::CLOEXEC)?),
        };
        epoll::add(
            epoll,
            descriptor,
            EventData::new_u64(index as u64),
            EventFlags::IN | EventFlags::ET,
        )
    }

    pub(super) fn remove(&mut self, index: usize, watch: &Watch) {
        if let (Watch::Descriptor(descriptor), Some(epoll)) = (watch, &self.epoll) {
            let _ = epoll::delete(epoll, descriptor);
            self.descriptors -= 1;
        }
        self.unwatched.retain(|unwatched| *unwatched != index);
    }

    /// Calls `found` for each member that may have something.
    pub(super) fn look(&self, mut found: impl FnMut(usize)) {
        self.unwatched.iter().copied().for_each(&mut found);
        let Some(epoll) = &self.epoll else { return };
        let mut space = [MaybeUninit::uninit(); EVENTS];
        for _ in 0..self.descriptors.div_ceil(EVENTS) {
            // On a failure the members' own wakers still report them.
            let Ok((events, rest)) = epoll::wait(epoll, &mut space, Some(&Timespec::default()))
            else {
                return;
            };
            events.iter().for_each(|event| found(event.data.u64() as usize));
            if !rest.is_empty() {
                return;
            }
        }
    }
}

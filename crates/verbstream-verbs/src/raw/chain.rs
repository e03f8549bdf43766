//! Linking work requests, and making sense of a post that failed.

use std::ffi::c_int;
use std::{fmt, ptr};

use crate::{Error, Result, sys};

/// A chain that was not posted in full.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PostError {
    /// How many requests, from the front of the chain, count as posted. The device has not seen the
    /// rest.
    ///
    /// If the driver cannot tell, this counts them all and the queue pair is failed; they may then
    /// never complete, and are the device's until the queue pair is destroyed.
    pub posted: usize,
    /// Why.
    pub error: Error,
}

impl fmt::Display for PostError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl std::error::Error for PostError {}

impl From<PostError> for Error {
    fn from(error: PostError) -> Self {
        error.error
    }
}

/// What a chain is posted to.
pub(super) trait Target {
    /// Fails if it takes no more work.
    fn admit(&self) -> Result<()>;

    /// The driver cannot tell what it took.
    fn give_up(&self);
}

/// What send and receive requests have in common.
pub(super) trait WorkRequest {
    fn link(&mut self, next: *mut Self, element: *mut sys::ibv_sge, elements: c_int);
}

impl WorkRequest for sys::ibv_send_wr {
    #[inline]
    fn link(&mut self, next: *mut Self, element: *mut sys::ibv_sge, elements: c_int) {
        // A request that needs its element even when empty has said so.
        (self.next, self.sg_list, self.num_sge) = (next, element, self.num_sge | elements);
    }
}

impl WorkRequest for sys::ibv_recv_wr {
    #[inline]
    fn link(&mut self, next: *mut Self, element: *mut sys::ibv_sge, elements: c_int) {
        (self.next, self.sg_list, self.num_sge) = (next, element, elements);
    }
}

/// Space for the longest chain that a queue can take, allocated once.
pub(super) struct Chain<R> {
    links: Vec<(R, sys::ibv_sge)>,
    max_per_call: usize,
}

// SAFETY: the pointers in the links are set and followed within one exclusive borrow.
#[allow(unsafe_code)]
unsafe impl<R> Send for Chain<R> where R: WorkRequest {}
// SAFETY: as above.
#[allow(unsafe_code)]
unsafe impl<R> Sync for Chain<R> where R: WorkRequest {}

#[derive(Debug, PartialEq)]
enum Outcome {
    Posted,
    RefusedAt { index: usize, errno: c_int },
    Unknown { errno: c_int },
}

impl<R: WorkRequest> Chain<R> {
    pub(super) fn new(depth: u32) -> Self {
        Self { links: Vec::with_capacity(depth as usize), max_per_call: usize::MAX }
    }

    /// Has longer chains posted in several calls.
    pub(super) fn in_calls_of(self, max_per_call: usize) -> Self {
        Self { max_per_call, ..self }
    }

    /// Posts `requests` up to the first invalid one. `post` is given the head and `bad_wr`.
    #[inline]
    pub(super) fn post(
        &mut self,
        target: &impl Target,
        mut requests: impl Iterator<Item = Result<(R, sys::ibv_sge)>>,
        mut post: impl FnMut(*mut R, *mut *mut R) -> c_int,
    ) -> Result<usize, PostError> {
        self.links.clear();
        let valid = target
            .admit()
            .and_then(|()| requests.try_for_each(|link| link.map(|link| self.links.push(link))));
        let mut posted = 0;
        for links in self.links.chunks_mut(self.max_per_call) {
            posted += post_links(links, target, &mut post)
                .map_err(|error| PostError { posted: posted + error.posted, ..error })?;
        }
        valid.map(|()| posted).map_err(|error| PostError { posted, error })
    }

    /// The requests of the latest chain.
    #[inline]
    pub(super) fn requests(&self) -> impl Iterator<Item = &R> {
        self.links.iter().map(|(request, _)| request)
    }
}

/// Posts `links` as one chain. `post` is given the head and `bad_wr`.
#[inline(always)]
pub(super) fn post_links<R: WorkRequest>(
    links: &mut [(R, sys::ibv_sge)],
    target: &impl Target,
    post: impl FnOnce(*mut R, *mut *mut R) -> c_int,
) -> Result<usize, PostError> {
    let (posted, errno) = match submit(links, post) {
        Outcome::Posted => return Ok(links.len()),
        Outcome::RefusedAt { index, errno } => (index, errno),
        Outcome::Unknown { errno } => {
            target.give_up();
            (links.len(), errno)
        }
    };
    Err(PostError { posted, error: Error::os("post a work request", errno) })
}

#[inline(always)]
fn submit<R: WorkRequest>(
    links: &mut [(R, sys::ibv_sge)],
    post: impl FnOnce(*mut R, *mut *mut R) -> c_int,
) -> Outcome {
    let mut head = ptr::null_mut();
    for (request, element) in links.iter_mut().rev() {
        // Some cards read an element of length 0 as 2 GiB, so an empty request has none.
        let elements = c_int::from(element.length != 0);
        request.link(head, element, elements);
        head = request;
    }
    if head.is_null() {
        return Outcome::Posted;
    }
    let mut bad = ptr::null_mut();
    let code = post(head, &mut bad);
    if bad.is_null() && code == 0 {
        return Outcome::Posted;
    }
    // siw passes on the result of its doorbell's system call.
    let errno = if code == -1 { crate::error::errno() } else { code };
    match links.iter().position(|(request, _)| ptr::eq(request, bad)) {
        // siw loses the error if its doorbell then succeeds.
        Some(index) if errno == 0 => Outcome::RefusedAt { index, errno: libc::EINVAL },
        Some(index) => Outcome::RefusedAt { index, errno },
        None => Outcome::Unknown { errno },
    }
}

impl<R> fmt::Debug for Chain<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Chain").finish_non_exhaustive()
    }
}

#[cfg(test)]
#[allow(unsafe_code)]
mod tests {
    use super::*;

    /// Submits requests of 0, 1 and 2 bytes to a driver that blames one of them and returns `code`.
    fn submit(blamed: Option<u64>, code: c_int) -> Outcome {
        let mut chain = Chain::<sys::ibv_recv_wr>::new(3);
        chain.links.extend((0..3).map(|length| {
            let request = sys::ibv_recv_wr { wr_id: length.into(), ..Default::default() };
            (request, sys::ibv_sge { length, ..Default::default() })
        }));
        super::submit(&mut chain.links, |mut request, bad| {
            let mut seen = Vec::new();
            // SAFETY: the chain is linked, and ends in null.
            unsafe {
                while !request.is_null() {
                    if Some((*request).wr_id) == blamed {
                        *bad = request;
                    }
                    seen.push(((*request).num_sge, (*(*request).sg_list).length));
                    request = (*request).next;
                }
            }
            assert_eq!(seen, [(0, 0), (1, 1), (1, 2)]);
            code
        })
    }

    #[test]
    fn a_chain_is_posted_in_order_with_one_call() {
        assert_eq!(submit(None, 0), Outcome::Posted);
    }

    #[test]
    fn a_blamed_request_ends_the_chain_whatever_the_call_returns() {
        let errno = libc::ENOMEM;
        assert_eq!(submit(Some(1), errno), Outcome::RefusedAt { index: 1, errno });
        assert!(matches!(submit(Some(2), 0), Outcome::RefusedAt { index: 2, .. }));
    }

    #[test]
    fn a_failure_that_blames_no_request_leaves_all_in_doubt() {
        assert_eq!(submit(None, libc::EIO), Outcome::Unknown { errno: libc::EIO });
    }
}

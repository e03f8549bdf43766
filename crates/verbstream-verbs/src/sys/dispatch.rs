//! The verbs that `verbs.h` defines inline, as calls through the provider's table.
//!
//! Each requires a live object and arguments that are valid for the C function of the same name.

use std::ffi::c_int;

use super::{Handle, ibv_mw, ibv_mw_type, ibv_pd};
use super::{ibv_cq, ibv_qp, ibv_recv_wr, ibv_send_wr, ibv_srq, ibv_wc};

#[inline]
pub(crate) unsafe fn ibv_poll_cq(cq: *mut ibv_cq, entries: c_int, wc: *mut ibv_wc) -> c_int {
    // SAFETY: the caller's promise; a context outlives its queues.
    unsafe {
        match (*(*cq).context).ops.poll_cq {
            Some(poll_cq) => poll_cq(cq, entries, wc),
            None => -libc::EOPNOTSUPP,
        }
    }
}

#[inline]
pub(crate) unsafe fn ibv_req_notify_cq(cq: *mut ibv_cq, solicited_only: c_int) -> c_int {
    // SAFETY: as in `ibv_poll_cq`.
    unsafe {
        match (*(*cq).context).ops.req_notify_cq {
            Some(req_notify_cq) => req_notify_cq(cq, solicited_only),
            None => libc::EOPNOTSUPP,
        }
    }
}

#[inline]
pub(crate) unsafe fn ibv_post_send(
    qp: *mut ibv_qp,
    wr: *mut ibv_send_wr,
    bad_wr: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: as in `ibv_poll_cq`.
    unsafe {
        match (*(*qp).context).ops.post_send {
            Some(post_send) => post_send(qp, wr, bad_wr),
            None => libc::EOPNOTSUPP,
        }
    }
}

#[inline]
pub(crate) unsafe fn ibv_post_srq_recv(
    srq: *mut ibv_srq,
    wr: *mut ibv_recv_wr,
    bad_wr: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: as in `ibv_poll_cq`.
    unsafe {
        match (*(*srq).context).ops.post_srq_recv {
            Some(post_srq_recv) => post_srq_recv(srq, wr, bad_wr),
            None => libc::EOPNOTSUPP,
        }
    }
}

#[inline]
pub(crate) unsafe fn ibv_post_recv(
    qp: *mut ibv_qp,
    wr: *mut ibv_recv_wr,
    bad_wr: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: as in `ibv_poll_cq`.
    unsafe {
        match (*(*qp).context).ops.post_recv {
            Some(post_recv) => post_recv(qp, wr, bad_wr),
            None => libc::EOPNOTSUPP,
        }
    }
}

/// Gives the window, or an `errno`.
pub(crate) unsafe fn ibv_alloc_mw(
    pd: *mut ibv_pd,
    kind: ibv_mw_type,
) -> Result<Handle<ibv_mw>, c_int> {
    // SAFETY: as in `ibv_poll_cq`.
    unsafe {
        match (*(*pd).context).ops.alloc_mw {
            Some(alloc_mw) => Handle::created(alloc_mw(pd, kind)),
            None => Err(libc::EOPNOTSUPP),
        }
    }
}

pub(crate) unsafe fn ibv_dealloc_mw(mw: *mut ibv_mw) -> c_int {
    // SAFETY: as in `ibv_poll_cq`.
    unsafe {
        match (*(*mw).context).ops.dealloc_mw {
            Some(dealloc_mw) => dealloc_mw(mw),
            None => libc::EOPNOTSUPP,
        }
    }
}

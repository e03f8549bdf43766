//! The verbs that `verbs.h` defines inline, as calls through the provider's table.
//!
//! Each requires a live object and arguments that are valid for the C function of the same name.

use std::ffi::c_int;
use std::mem::offset_of;

use super::{Handle, ibv_mw, ibv_mw_type, ibv_pd};
use super::{ibv_context, ibv_flow, ibv_flow_attr, verbs_context};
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

/// Gives the rule, or an `errno`. The specifications follow `attr` in memory.
pub(crate) unsafe fn ibv_create_flow(
    qp: *mut ibv_qp,
    attr: *mut ibv_flow_attr,
) -> Result<Handle<ibv_flow>, c_int> {
    // SAFETY: as in `ibv_poll_cq`, and the type is the field's.
    unsafe {
        type Create = unsafe extern "C" fn(*mut ibv_qp, *mut ibv_flow_attr) -> *mut ibv_flow;
        match extended::<Create>((*qp).context, offset_of!(verbs_context, ibv_create_flow)) {
            Some(create_flow) => Handle::created(create_flow(qp, attr)),
            None => Err(libc::EOPNOTSUPP),
        }
    }
}

pub(crate) unsafe fn ibv_destroy_flow(flow: *mut ibv_flow) -> c_int {
    // SAFETY: as in `ibv_create_flow`.
    unsafe {
        type Destroy = unsafe extern "C" fn(*mut ibv_flow) -> c_int;
        match extended::<Destroy>((*flow).context, offset_of!(verbs_context, ibv_destroy_flow)) {
            Some(destroy_flow) => destroy_flow(flow),
            None => libc::EOPNOTSUPP,
        }
    }
}

/// The function of type `F` at `offset` in the `verbs_context` that ends with `context`.
///
/// That structure grows at its front, so an older library's may start after ours would.
unsafe fn extended<F>(context: *mut ibv_context, offset: usize) -> Option<F> {
    let before = |offset| context.wrapping_byte_sub(offset_of!(verbs_context, context) - offset);
    // SAFETY: the context is open. The mark says that the size precedes it, and the size says how
    // much else does.
    unsafe {
        if (*context).abi_compat.addr() != usize::MAX {
            return None;
        }
        let size = before(offset_of!(verbs_context, sz)).cast::<usize>().read();
        if size < size_of::<verbs_context>() - offset {
            return None;
        }
        before(offset).cast::<Option<F>>().read()
    }
}

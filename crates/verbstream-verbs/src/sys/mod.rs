//! The C interface: generated types, the symbol tables and the header's inline functions.

#![allow(unsafe_code)]

// Generated for aarch64, the bindings differ only in two opaque types that are never held by value.
#[cfg(not(all(
    target_os = "linux",
    target_pointer_width = "64",
    any(target_arch = "x86_64", target_arch = "aarch64")
)))]
compile_error!(
    "the verbs bindings are checked only for 64-bit Linux on x86_64 and aarch64; to add a target, \
     list it in src/sys/mod.rs and run the layout test on it"
);

// Written by the `generate` script beside it.
#[rustfmt::skip]
#[allow(dead_code, unreachable_pub, nonstandard_style, unsafe_op_in_unsafe_fn)]
#[allow(clippy::all, clippy::undocumented_unsafe_blocks)]
mod bindings;
mod by_hand;
mod descriptor;
mod dispatch;
mod handle;
#[cfg(test)]
mod layout;
mod library;

pub(crate) use bindings::*;
pub(crate) use by_hand::*;
pub(crate) use descriptor::{set_nonblocking, take_event};
pub(crate) use dispatch::{ibv_alloc_mw, ibv_create_flow, ibv_dealloc_mw, ibv_destroy_flow};
pub(crate) use dispatch::{
    ibv_poll_cq, ibv_post_recv, ibv_post_send, ibv_post_srq_recv, ibv_req_notify_cq,
};
pub(crate) use handle::Handle;
pub(crate) use library::{RdmaCm, Verbs};

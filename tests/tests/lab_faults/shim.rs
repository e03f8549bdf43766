//! Calls the controls of `lab/shim.c`, which `lab/test` preloads.
#![allow(unsafe_code)]

use std::ffi::{CString, c_char, c_int};

use libloading::os::unix::Library;

/// The shim keeps the pointer, so the string is never freed.
fn name(device: &str) -> *const c_char {
    CString::new(device).unwrap().into_raw()
}

macro_rules! call {
    ($name:ident($($value:expr => $kind:ty),*) $(-> $result:ty)?) => {
        // SAFETY: the signature is the shim's, and the strings are static.
        unsafe {
            let function = Library::this().get::<unsafe extern "C" fn($($kind),*) $(-> $result)?>(stringify!($name));
            function.expect("the shim is not loaded; run this with lab/test")($($value),*)
        }
    };
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Posts {
    Sends,
    /// To a queue pair or to a shared queue.
    Receives,
}

/// How a driver tells of a chain that it could not post.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Refusal {
    /// It takes the first request, names the second, and returns an error.
    Named,
    /// The same, but it returns 0, as siw may.
    Silent,
    /// It takes them all, names none, and returns an error.
    Vague,
}

/// Applies to the next chain of two or more on `device`.
pub(crate) fn refuse(device: &str, posts: Posts, how: Refusal) {
    call!(shim_refuse(name(device) => *const c_char, posts as c_int => c_int, how as c_int => c_int));
}

/// Lets the kernel overrun each queue that takes the receive completions of `device`.
pub(crate) fn overrun(device: &str) {
    assert_eq!(call!(shim_overrun(name(device) => *const c_char) -> c_int), 0);
}

/// Turns the next change of the addresses of `device` into its fatal event.
pub(crate) fn doom(device: &str) {
    call!(shim_doom(name(device) => *const c_char));
}

/// Stops this process when it next makes a queue pair ready to receive.
pub(crate) fn stop_in_handshake() {
    call!(shim_stop_in_handshake());
}

/// The most slots that one send queue has had taken.
pub(crate) fn most_slots() -> u32 {
    call!(shim_most_slots() -> u32)
}

/// The longest regions that were registered for peers to read, and to write.
pub(crate) fn longest_open() -> [usize; 2] {
    [0, 1].map(|is_write| call!(shim_longest_open(is_write => c_int) -> usize))
}

/// Has the devices behave as the card of that name, in `lab/profiles.c`. Call it before any is used.
pub(crate) fn impose(profile: &str) {
    call!(shim_impose(name(profile) => *const c_char));
}

/// How often this thread has made a call that can take a card milliseconds: opened a device, resolved a
/// route, made a queue pair ready to receive, or set its timer for that.
pub(crate) fn blocked_here() -> u32 {
    call!(shim_blocked_here() -> u32)
}

/// The service level and the exponent of the ack timeout that a queue pair was last given.
pub(crate) fn last_path() -> (u8, u8) {
    (call!(shim_service_level() -> u8), call!(shim_ack_timeout() -> u8))
}

/// Has the kernel seem too old to set an ack timeout, or to fork safely. Call it before any device is used.
pub(crate) fn age_kernel() {
    call!(shim_age_kernel());
}

/// Makes longer registrations fail, whatever the process may lock.
pub(crate) fn limit_regions(len: usize) {
    call!(shim_limit_regions(len => usize));
}

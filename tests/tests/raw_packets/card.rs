//! The controls of the test device, which `test-device/controls.h` describes.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_uint};

use libloading::Library;

/// What became of a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Arrival {
    Unmatched,
    Received,
    Lost,
}

#[derive(Clone, Copy)]
pub(crate) struct Card(&'static Library);

macro_rules! call {
    ($card:ident.$name:ident($($value:expr => $kind:ty),*) $(-> $result:ty)?) => {
        // SAFETY: the signature is the header's, and the pointers outlive the call.
        unsafe {
            let function = $card.0.get::<unsafe extern "C" fn($($kind),*) $(-> $result)?>(stringify!($name));
            function.expect("the library should be the test device")($($value),*)
        }
    };
}

impl Card {
    pub(crate) fn load() -> Self {
        // SAFETY: its initialiser requires nothing.
        Self(Box::leak(Box::new(unsafe { Library::new("libibverbs.so.1") }.unwrap())))
    }

    /// The device leaves the frame's checksums to the receiver.
    pub(crate) fn inject(self, frame: &[u8]) -> Arrival {
        self.inject_vouching(frame, false)
    }

    pub(crate) fn inject_vouching(self, frame: &[u8], vouch: bool) -> Arrival {
        let (start, len) = (frame.as_ptr(), frame.len());
        let arrival = call!(self.test_device_inject(start => *const u8, len => usize, vouch => bool) -> c_uint);
        [Arrival::Unmatched, Arrival::Received, Arrival::Lost][arrival as usize]
    }

    pub(crate) fn refuse(self, verb: &CStr, skip: u32, errno: i32) {
        call!(self.test_device_refuse(verb.as_ptr() => *const c_char, skip => c_uint, errno => c_int));
    }

    pub(crate) fn overrun(self) {
        call!(self.test_device_overrun());
    }

    pub(crate) fn die(self) {
        call!(self.test_device_die());
    }

    pub(crate) fn set(self, name: &CStr, value: u64) {
        call!(self.test_device_set(name.as_ptr() => *const c_char, value => u64));
    }

    pub(crate) fn count(self, kind: &CStr) -> u32 {
        call!(self.test_device_count(kind.as_ptr() => *const c_char) -> c_uint)
    }

    /// Waits until nothing is left on the device.
    pub(crate) async fn idle(self) {
        tokio::task::spawn_blocking(move || call!(self.test_device_await_idle())).await.unwrap();
    }
}

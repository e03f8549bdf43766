//! Builds `shim.c`, and calls its controls.
#![allow(unsafe_code)]

use std::ffi::{CString, c_char, c_int};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::{env, fs};

use libloading::os::unix::Library;

/// Set by the shim itself, to its own path.
const LOADED: &str = "LAB_FAULTS_SHIM";

pub(crate) fn built() -> &'static Path {
    static PATH: OnceLock<PathBuf> = OnceLock::new();
    PATH.get_or_init(|| env::var_os(LOADED).map_or_else(build, PathBuf::from))
}

fn build() -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR"));
    fs::create_dir_all(folder).unwrap();
    let path = folder.join("lab-faults-shim.so");
    let status = Command::new("cc")
        .args(["-std=gnu11", "-Wall", "-Wextra", "-shared", "-fPIC", "-o"])
        .arg(&path)
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/lab_faults/shim.c"))
        .args(["-Wl,--no-as-needed", "-libverbs", "-lrdmacm"])
        .status();
    assert!(status.unwrap().success(), "the shim needs gcc, libibverbs-dev and librdmacm-dev");
    path
}

/// The shim keeps the pointer, so the string is never freed.
fn name(device: &str) -> *const c_char {
    CString::new(device).unwrap().into_raw()
}

macro_rules! call {
    ($name:ident($($value:expr => $kind:ty),*) $(-> $result:ty)?) => {
        // SAFETY: the signature is the shim's, and the strings are static.
        unsafe {
            let function = Library::this().get::<unsafe extern "C" fn($($kind),*) $(-> $result)?>(stringify!($name));
            function.expect("the shim should be loaded")($($value),*)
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

/// Makes every peer from now on seem to offer no features, as one of wire version 1 does.
pub(crate) fn hide_features() {
    call!(shim_hide_features(u64::MAX => u64));
}

/// The same for `FETCH` alone.
pub(crate) fn hide_fetch() {
    call!(shim_hide_features(1 << 3 => u64));
}

/// The most slots that one send queue has had taken.
pub(crate) fn most_slots() -> u32 {
    call!(shim_most_slots() -> u32)
}

/// The longest regions that were registered for peers to read, and to write.
pub(crate) fn longest_open() -> [usize; 2] {
    [0, 1].map(|is_write| call!(shim_longest_open(is_write => c_int) -> usize))
}

/// Has the devices behave as the card of that name, in `profiles.c`. Call it before any is used.
pub(crate) fn impose(profile: &str) {
    call!(shim_impose(name(profile) => *const c_char));
}

/// How often this thread has made a queue pair ready to receive, or set its timer for that.
pub(crate) fn modified_here() -> u32 {
    call!(shim_modified_here() -> u32)
}

/// The service level and the exponent of the ack timeout that a queue pair was last given.
pub(crate) fn last_path() -> (u8, u8) {
    (call!(shim_service_level() -> u8), call!(shim_ack_timeout() -> u8))
}

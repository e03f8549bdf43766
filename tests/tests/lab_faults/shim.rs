//! Builds `shim.c`, and calls its controls.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int};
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
        .args(["-Wl,--no-as-needed", "-libverbs"])
        .status();
    assert!(status.unwrap().success(), "the shim needs gcc and libibverbs-dev");
    path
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
pub(crate) fn refuse(device: &'static CStr, posts: Posts, how: Refusal) {
    call!(shim_refuse(device.as_ptr() => *const c_char, posts as c_int => c_int, how as c_int => c_int));
}

/// Lets the kernel overrun each queue that takes the receive completions of `device`.
pub(crate) fn overrun(device: &'static CStr) {
    assert_eq!(call!(shim_overrun(device.as_ptr() => *const c_char) -> c_int), 0);
}

/// Turns the next change of the addresses of `device` into its fatal event.
pub(crate) fn doom(device: &'static CStr) {
    call!(shim_doom(device.as_ptr() => *const c_char));
}

/// Stops this process when it next makes a queue pair ready to receive.
pub(crate) fn stop_in_handshake() {
    call!(shim_stop_in_handshake());
}

/// The most slots that one send queue has had taken.
pub(crate) fn most_slots() -> u32 {
    call!(shim_most_slots() -> u32)
}

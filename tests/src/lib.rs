//! What the tests share. They are in `tests/`, and `lab/test` runs those that need a device.
//!
//! A conformance test is an `async fn(Transport)` named in a [`conformance!`] list. One that is
//! left out of the list is dead code, which the lints refuse. A new transport adds a variant to
//! [`Transport`] and two lines to that macro.

mod errors;
mod gvisor;
pub mod lab;
mod memory;
mod messages;
mod netem;
mod parked;
mod peer;
mod runner;
pub mod shm_socket;
pub mod tls;
mod transport;

pub use errors::assert_error;
pub use memory::{bytes_in, locked_bytes, status_bytes, unlocked, unlocked_to};
pub use messages::{
    KIB, MIB, expect_end, expect_numbers, number, numbered, numbers, overfill, patterned, queue,
};
pub use netem::Netem;
pub use parked::{Parked, poll_once};
pub use peer::Peer;
pub use runner::{Flavor, run};
pub use transport::{End, Transport, narrow, usual};

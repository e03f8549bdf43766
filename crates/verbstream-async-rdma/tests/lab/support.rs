//! async-rdma's side of the tests.

use std::alloc::Layout;
use std::time::Duration;

use async_rdma::{LocalMr, LocalMrWriteAccess, Rdma, RdmaBuilder};

/// The device of `lab::client_ip`.
pub(crate) const CLIENT_DEVICE: &str = "rxe0";
/// The device of `lab::server_ip`.
pub(crate) const SERVER_DEVICE: &str = "rxe1";

/// Its sends wait for a receive for ever. The default of 30 ms would race with the emulator. It never reads a
/// completion event, so the shim ignores its later arms, and it finds completions only at its timeouts.
pub(crate) fn builder(device: &str) -> RdmaBuilder {
    RdmaBuilder::default()
        .set_dev(device)
        .set_rnr_retry(7)
        .set_cc_evnet_timeout(Duration::from_millis(2))
}

pub(crate) fn layout(len: usize) -> Layout {
    Layout::array::<u8>(len).unwrap()
}

pub(crate) fn registered(rdma: &Rdma, bytes: &[u8]) -> LocalMr {
    let mut memory = rdma.alloc_local_mr(layout(bytes.len())).unwrap();
    memory.as_mut_slice().copy_from_slice(bytes);
    memory
}

pub(crate) async fn send_raw(rdma: &Rdma, bytes: &[u8]) {
    rdma.send_raw(&registered(rdma, bytes)).await.unwrap();
}

/// Makes a device test of each named `async fn()`.
macro_rules! device_tests {
    ($flavor:ident: $($test:ident),+ $(,)?) => {$(
        mod $test {
            #[test]
            #[ignore = "needs an RDMA device"]
            fn in_the_lab() {
                verbstream_tests::run(verbstream_tests::Flavor::$flavor, super::$test());
            }
        }
    )+};
}
pub(crate) use device_tests;

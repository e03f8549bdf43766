//! `rdma-ud://`, in the lab. Its link loses nothing, so a datagram that finds a slot arrives.

/// Makes a device test of each named `async fn()`, on each runtime.
macro_rules! lab_tests {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            use verbstream_tests::{Flavor, run};

            #[test]
            #[ignore = "needs an RDMA device"]
            fn current_thread() {
                run(Flavor::CurrentThread, super::$test());
            }

            #[test]
            #[ignore = "needs an RDMA device"]
            fn multi_thread() {
                run(Flavor::MultiThread, super::$test());
            }
        }
    )+};
}

mod addressing;
mod faults;
mod multicast;
mod receiving;
mod sending;
mod support;

//! `udp://` on the kernel path: on loopback, and in network namespaces of the tests' own.

/// Makes a test of each named `async fn()`, on each runtime.
macro_rules! on_each_runtime {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            use verbstream_tests::{Flavor, run};

            #[test]
            fn current_thread() {
                run(Flavor::CurrentThread, super::$test());
            }

            #[test]
            fn multi_thread() {
                run(Flavor::MultiThread, super::$test());
            }
        }
    )+};
}

mod absence;
mod binding;
mod interfaces;
mod mishaps;
mod namespace;
mod receiving;
mod sending;
mod slots;
mod support;

//! `udp://` on the verbs path, which runs unchanged on the test device in `tests/test-device`.
//!
//! `cargo test -p verbstream-tests --test raw_packets -- --ignored on_test_device`

/// Makes a test of each named `async fn(Card)`.
macro_rules! on_test_device {
    ($($test:ident),+ $(,)?) => {
        mod on_test_device {$(
            #[test]
            #[ignore = "needs a C compiler, the rdma-core headers and a network namespace"]
            fn $test() {
                crate::rig::run(concat!(module_path!(), "::", stringify!($test)), super::$test);
            }
        )+}
    };
}

mod agreement;
mod binding;
mod card;
mod faults;
mod frames;
mod handles;
mod log;
mod packets;
mod receiving;
mod rig;
mod soft_roce;
mod strictness;
mod support;
mod wire;

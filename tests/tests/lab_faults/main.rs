//! Faults of the network, the device, the peer and the machine, on every verbs transport.
//! `docs/faults.md` says what each must look like.
//!
//! `lab/test -p verbstream-tests --test lab_faults`

/// Makes a device test of an `async fn(Kind)` for each kind that is named after its runtime.
macro_rules! faults {
    ($($test:ident: $flavor:ident $kinds:tt),+ $(,)?) => {$(
        mod $test {
            faults!(@cases $test $flavor $kinds);
        }
    )+};
    (@cases $test:ident $flavor:ident [$($kind:ident),+]) => {$(
        #[test]
        #[ignore = "needs an RDMA device"]
        fn $kind() {
            crate::isolation::run(
                concat!(module_path!(), "::", stringify!($kind)),
                verbstream_tests::Flavor::$flavor,
                crate::ends::Kind::named(stringify!($kind)),
                super::$test,
            );
        }
    )+};
}

mod cards;
mod census;
mod child;
mod ends;
mod isolation;
mod leaks;
mod limits;
mod network;
mod peers;
mod removal;
mod shim;

//! Faults of the network, the device, the peer and the machine, on every verbs transport.
//! `docs/operations/faults.md` says what each must look like.
//!
//! `lab/test -p verbstream-tests --test lab_faults`

/// Makes a device test of an `async fn(Kind)` for each kind that is named after its runtime. A list
/// that starts with `roce;` or `iwarp;` runs only on that kind of device, and datagrams only on RoCE.
macro_rules! faults {
    (roce; $($list:tt)+) => { faults!(@list "needs a RoCE device" $($list)+); };
    (iwarp; $($list:tt)+) => { faults!(@list "needs an iWARP device" $($list)+); };
    (@list $reason:literal $($test:ident: $flavor:ident [$($kind:ident),+]),+ $(,)?) => {$(
        mod $test {
            $(faults!(@pick $reason $test $flavor $kind);)+
        }
    )+};
    (@pick $reason:literal $test:ident $flavor:ident datagrams) => {
        faults!(@case "needs a RoCE device" $test $flavor datagrams);
    };
    (@pick $($case:tt)+) => { faults!(@case $($case)+); };
    (@case $reason:literal $test:ident $flavor:ident $kind:ident) => {
        #[test]
        #[ignore = $reason]
        fn $kind() {
            crate::isolation::run(
                concat!(module_path!(), "::", stringify!($kind)),
                verbstream_tests::Flavor::$flavor,
                crate::ends::Kind::named(stringify!($kind)),
                super::$test,
            );
        }
    };
    ($($list:tt)+) => { faults!(@list "needs an RDMA device" $($list)+); };
}

mod cards;
mod census;
mod child;
mod classes;
mod dialing;
mod ends;
mod isolation;
mod leaks;
mod limits;
mod loans;
mod network;
mod peers;
mod profiles;
mod removal;
mod shim;

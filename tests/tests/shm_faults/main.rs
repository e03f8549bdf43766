//! `shm://` peers that die, lie or stall, each met on a connection and in a queue of many peers
//! (promises 5 and 8).

/// Makes two tests of each named `async fn(Shape)`.
macro_rules! in_both_shapes {
    ($($(#[$attribute:meta])* $test:ident),+ $(,)?) => {$(
        mod $test {
            use verbstream_tests::{Flavor, run};

            #[test]
            $(#[$attribute])*
            fn on_a_connection() {
                run(Flavor::CurrentThread, super::$test(crate::host::Shape::Connection));
            }

            #[test]
            $(#[$attribute])*
            fn in_a_queue() {
                run(Flavor::CurrentThread, super::$test(crate::host::Shape::Queue));
            }
        }
    )+};
}

mod deaths;
mod descriptors;
mod floods;
mod forks;
mod handshakes;
mod host;
mod lies;
mod limits;
mod loans;
mod rogue;

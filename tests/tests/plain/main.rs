//! Plain mode, against itself and against programs of rdma-core.

mod connections;
mod endpoints;
mod programs;

use verbstream::Config;

fn plain() -> Config {
    Config::new().plain()
}

/// Makes a lab test of each named `async fn()`, on both runtimes.
macro_rules! in_lab {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            #[test]
            #[ignore = "needs an RDMA device"]
            fn on_each_runtime() {
                use verbstream_tests::{Flavor, run};
                run(Flavor::CurrentThread, super::$test());
                run(Flavor::MultiThread, super::$test());
            }
        }
    )+};
}
use in_lab;

//! Plain mode, against itself and against programs of rdma-core.

mod connections;
mod endpoints;
mod foreign;
mod losses;
mod programs;

use verbstream::Config;

fn plain() -> Config {
    Config::new().plain()
}

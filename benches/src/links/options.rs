//! A worker's settings for the links that use verbstream.

use std::net::IpAddr;

use clap::{Args, ValueEnum};

#[derive(Clone, Copy, Debug, ValueEnum)]
pub(crate) enum Wait {
    Sleep,
    Adaptive,
    Busy,
}

/// Where a worker differs from verbstream's defaults.
#[derive(Args, Clone, Copy, Debug)]
#[command(next_help_heading = "verbstream")]
pub(crate) struct LinkOptions {
    /// How both ends wait
    #[arg(long)]
    pub(crate) wait: Option<Wait>,
    /// Messages to pre-fetch; 0 turns it off
    #[arg(long)]
    pub(crate) prefetch: Option<usize>,
    /// The bytes of the pool for large messages
    #[arg(long)]
    pub(crate) loan_pool: Option<usize>,
    /// Plain mode, with receives of this size
    #[arg(long)]
    pub(crate) plain: Option<usize>,
    /// Runs a link over TCP under TLS
    #[arg(long)]
    pub(crate) tls: bool,
    /// Gives each writer a send context of its own
    #[arg(long)]
    pub(crate) own_contexts: bool,
    /// Has the server receive through `into_stream()`
    #[arg(long)]
    pub(crate) stream: bool,
    /// The peers of a fan-in, of which one is busy, or the pipelining clients of a key-value server
    #[arg(long, default_value_t = 1)]
    pub(crate) peers: u32,
    /// The bytes of the region that spans are read from, a power of two
    #[arg(long, default_value_t = 1 << 30)]
    pub(crate) region: usize,
    /// Has a UDP sender write each packet by itself
    #[arg(long)]
    pub(crate) no_gso: bool,
    /// The address that the client connects from
    #[arg(long)]
    pub(crate) client_ip: Option<IpAddr>,
}

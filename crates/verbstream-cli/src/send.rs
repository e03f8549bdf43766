//! `verbstream send`.

use anyhow::Result;
use clap::Args;
use verbstream::Addr;

use crate::input::Messages;
use crate::interrupt::Interrupt;
use crate::link::{Dialling, finish, open_sender};

/// Connect, and send stdin as messages
///
/// Over a connection, it succeeds only once the receiver has everything, and `recv` has written it.
/// Datagrams have no backpressure, so limit them with --rate.
#[derive(Args, Debug)]
pub(crate) struct Send {
    /// The receiver, such as shm://demo or rdma://192.0.2.2:7471
    addr: Addr,
    #[command(flatten)]
    messages: Messages,
    #[command(flatten)]
    route: Dialling,
}

impl Send {
    pub(crate) async fn run(self) -> Result<()> {
        Interrupt::exit_at_once()?;
        let sender = open_sender(&self.route.config()?, &self.addr).await?;
        let outcome = self.messages.send(&self.addr, &sender.tx).await;
        finish(sender, outcome).await
    }
}

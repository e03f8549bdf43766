//! `verbstream publish`.

use anyhow::{Context, Result};
use clap::Args;
use verbstream::{Addr, Lag, PeerEvent, Peers};

use crate::input::Messages;
use crate::interrupt::Interrupt;
use crate::link::Route;
use crate::report::{note, with_flags};
use crate::units;

/// Listen, and publish stdin as messages to every subscriber
///
/// Each subscribes with `recv --connect`, and gets what is published from then on. One that fails is
/// noted, and is no failure of the publisher.
#[derive(Args, Debug)]
pub(crate) struct Publish {
    /// Where to listen, such as shm://ticks or auto://0.0.0.0:7471
    addr: Addr,
    /// Begin only once there are so many subscribers
    #[arg(long, value_name = "COUNT", default_value_t = 0, value_parser = units::count::<usize>)]
    subscribers: usize,
    /// For a subscriber that is a window behind: wait, skip its oldest messages, or evict it after a time such as 5s
    #[arg(long, value_name = "wait|skip|TIME", default_value = "wait", value_parser = parse_lag)]
    on_lag: Lag,
    #[command(flatten)]
    messages: Messages,
    #[command(flatten)]
    route: Route,
}

fn parse_lag(text: &str) -> Result<Lag, &'static str> {
    match text.trim().to_lowercase().as_str() {
        "wait" => Ok(Lag::Wait),
        "skip" => Ok(Lag::Skip),
        time => units::duration(time)
            .map(Lag::Evict)
            .or(Err("give wait, skip, or a time above 0 such as 5s")),
    }
}

impl Publish {
    pub(crate) async fn run(self) -> Result<()> {
        Interrupt::exit_at_once()?;
        let listener = self.route.config()?.on_lag(self.on_lag).listen(&self.addr).await?;
        note(format_args!("listening on {}", listener.local_addr()));
        let tx = listener.into_send_queue();
        let peers = tx.peers().context("it is no feed")?;
        while peers.count() < self.subscribers && note_next(&peers).await {}
        let noting = tokio::spawn(async move { while note_next(&peers).await {} });
        let outcome = self.messages.send(&self.addr, &tx).await;
        if outcome.is_ok() {
            tx.shutdown().await?;
        } else {
            // The first failure is the one to report.
            let _ = tx.flush().await;
            tx.abort();
        }
        noting.await?;
        outcome
    }
}

/// Returns whether there was an event.
async fn note_next(peers: &Peers) -> bool {
    let event = peers.next_event().await;
    if let Some(PeerEvent::Failed { error, .. }) = &event {
        note(format_args!("lost a subscriber: {}", with_flags(&error.to_string())));
    }
    event.is_some()
}

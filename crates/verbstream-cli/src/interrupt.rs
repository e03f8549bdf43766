//! Ctrl-C and `SIGTERM`.

use std::process;
use std::time::Duration;

use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

use crate::exit::INTERRUPTED;

/// How long a command has to finish, which one that is stuck in a write never will.
const GRACE: Duration = Duration::from_secs(3);

/// Says whether the user has asked for the end.
#[derive(Clone, Debug)]
pub(crate) struct Interrupt(watch::Receiver<bool>);

impl Interrupt {
    /// For a command that a signal ends in good order. A second one ends it at once.
    pub(crate) fn catch() -> Result<Self> {
        Self::with_grace(GRACE)
    }

    /// For a command that a signal leaves unfinished. No end mark is sent, so its peer can tell.
    pub(crate) fn exit_at_once() -> Result<()> {
        Self::with_grace(Duration::ZERO).map(drop)
    }

    fn with_grace(grace: Duration) -> Result<Self> {
        let (mut interrupt, mut terminate) =
            (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        let (tell, told) = watch::channel(false);
        tokio::spawn(async move {
            tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} }
            tell.send_replace(true);
            let _ = tokio::time::timeout(grace, interrupt.recv()).await;
            process::exit(INTERRUPTED.into());
        });
        Ok(Self(told))
    }

    pub(crate) async fn wait(&mut self) {
        let _ = self.0.wait_for(|&interrupted| interrupted).await;
    }
}

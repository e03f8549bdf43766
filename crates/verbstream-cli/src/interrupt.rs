//! Ctrl-C, `SIGTERM` and `SIGHUP`.

use std::time::Duration;
use std::{fs, process};

use anyhow::Result;
use futures::future::OptionFuture;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::watch;

use crate::exit::INTERRUPTED;
use crate::report::note;

/// How long a command has to finish, which one that is stuck in a write never will.
const GRACE: Duration = Duration::from_secs(3);
const LAST_WORD: Duration = Duration::from_millis(100);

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
        let hangup = (!is_ignored(SignalKind::hangup())).then(|| signal(SignalKind::hangup()));
        let mut hangup = hangup.transpose()?;
        let (tell, told) = watch::channel(false);
        tokio::spawn(async move {
            let name = tokio::select! {
                _ = interrupt.recv() => "Ctrl-C",
                _ = terminate.recv() => "SIGTERM",
                Some(_) = OptionFuture::from(hangup.as_mut().map(Signal::recv)) => "SIGHUP",
            };
            tell.send_replace(true);
            let _ = tokio::time::timeout(grace, interrupt.recv()).await;
            // The standard error may be a full pipe, which must not keep us alive.
            let said = tokio::task::spawn_blocking(move || note(format_args!("stopped by {name}")));
            let _ = tokio::time::timeout(LAST_WORD, said).await;
            process::exit(INTERRUPTED.into());
        });
        Ok(Self(told))
    }

    pub(crate) async fn wait(&mut self) {
        let _ = self.0.wait_for(|&interrupted| interrupted).await;
    }
}

/// Whether our parent chose to ignore the signal, as `nohup` does. A handler would undo that.
fn is_ignored(signal: SignalKind) -> bool {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let mask = mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok());
    mask.is_some_and(|mask| mask >> (signal.as_raw_value() - 1) & 1 == 1)
}

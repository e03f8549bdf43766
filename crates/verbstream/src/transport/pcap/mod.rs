//! `pcap://`: the UDP packets of a capture file.
//!
//! A thread reads the file into chunks, which go to the receive queue and come back when their
//! packets are read. It is not one of the runtime's blocking threads, since a runtime waits for
//! those when it shuts down, and a pipe may stay silent for ever. It ends with the file or the queue.

mod chunks;
mod file;
mod reading;
mod source;

use std::sync::Arc;

use tokio::sync::oneshot;

use self::chunks::ChunkQueue;
use self::source::CaptureSource;
use crate::addr::AddrKind;
use crate::{Addr, Config, Error, ErrorKind, RecvQueue, Result};

pub(crate) async fn bind(config: &Config, path: &str) -> Result<RecvQueue> {
    let addr = Addr(AddrKind::Pcap(path.to_owned()));
    let chunks = Arc::new(ChunkQueue::new(addr.clone(), config.window_bytes())?);
    // Made first, so that cancelling this call stops the thread.
    let mut queue = RecvQueue::new(CaptureSource::new(chunks.clone(), config), config);
    queue.local_addr = Some(addr);
    queue.extension = Some(Box::new(chunks.clone()));

    let (opened, is_open) = oneshot::channel();
    let (config, path, span) = (config.clone(), path.to_owned(), tracing::Span::current());
    std::thread::Builder::new()
        .name("verbstream-pcap".to_owned())
        .spawn(move || span.in_scope(|| reading::run(&chunks, &config, &path, opened)))
        .map_err(|error| Error::io("cannot start the thread that reads the capture", error))?;
    let gone = |_| Error::new(ErrorKind::Io, "the thread that reads the capture died; bind again");
    is_open.await.map_err(gone)?.map(|()| queue)
}

impl RecvQueue {
    /// The frames of a `pcap://` capture that held no wanted UDP, counted by what they held, such as
    /// `("TCP", 20)`. With the [drops](crate::Stats::drops), they account for all that gave no packet.
    ///
    /// The counts are final at the end of the capture. Other transports have none.
    pub fn skipped(&self) -> Vec<(String, u64)> {
        let chunks = self.extension.as_ref().and_then(|any| any.downcast_ref::<Arc<ChunkQueue>>());
        let skipped = chunks.map(|chunks| chunks.lock().skipped.clone()).unwrap_or_default();
        skipped.into_iter().map(|(protocol, frames)| (protocol.to_string(), frames)).collect()
    }
}

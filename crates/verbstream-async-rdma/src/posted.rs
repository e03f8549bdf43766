//! The receives that are kept posted in raw mode.

use std::alloc::Layout;
use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use async_rdma::{LocalMr, Rdma};
use futures::FutureExt;
use futures::future::BoxFuture;

pub(crate) struct Posted {
    rdma: Arc<Rdma>,
    layout: Layout,
    /// In the order of posting, which is that of the messages. async-rdma wakes them in another.
    receives: VecDeque<BoxFuture<'static, io::Result<LocalMr>>>,
    /// Why no more are posted. It is reported after the messages that the others take.
    refusal: Option<io::Error>,
}

impl Posted {
    /// Posts `depth` receives, which must be at least one.
    pub(crate) fn new(rdma: Arc<Rdma>, layout: Layout, depth: usize) -> Self {
        let mut posted = Self { rdma, layout, receives: VecDeque::new(), refusal: None };
        (0..depth).for_each(|_| posted.post());
        posted
    }

    fn post(&mut self) {
        if self.refusal.is_some() {
            return;
        }
        let (rdma, layout) = (self.rdma.clone(), self.layout);
        let mut receive = async move { rdma.receive_raw(layout).await }.boxed();
        // The first poll posts it.
        match receive.as_mut().now_or_never() {
            None => self.receives.push_back(receive),
            Some(Ok(message)) => self.receives.push_back(async { Ok(message) }.boxed()),
            Some(Err(error)) => self.refusal = Some(error),
        }
    }

    /// Waits for the oldest receive, and posts another. Cancelling it loses that message.
    pub(crate) async fn next(&mut self) -> io::Result<LocalMr> {
        let Some(oldest) = self.receives.pop_front() else {
            let error = self.refusal.take().unwrap_or_else(|| io::ErrorKind::NotConnected.into());
            return Err(explain(
                &error,
                "async-rdma refused a receive",
                "keep the depth within `set_qp_max_recv_wr`, and the buffers within `ulimit -l`",
            ));
        };
        let message = oldest.await.map_err(|error| {
            let remedy = format!(
                "connect again, and check that no message is over {} bytes",
                self.layout.size()
            );
            explain(&error, "a raw receive failed", &remedy)
        })?;
        self.post();
        Ok(message)
    }
}

pub(crate) fn explain(error: &io::Error, what: &str, remedy: &str) -> io::Error {
    io::Error::new(error.kind(), format!("{what} ({error}): {remedy}"))
}

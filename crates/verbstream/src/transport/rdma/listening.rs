//! A listener's id, and the requests that wait for a place in its backlog.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use verbstream_verbs::{CmEvent, CmId};

use super::plain;
use super::rc::{self, refuse};
use super::removals::Removals;
use super::srq::{MAX_PEERS, SrqRegistry};
use crate::listener::Admission;
use crate::listener::{Acceptor, BACKLOG, Handshake, Refresh};
use crate::nic::Cm;
use crate::nic::device_removed;
use crate::{Config, Error, ErrorKind, Result};

pub(super) struct Listening {
    /// Each with its private data. They were read only to reach the events behind them.
    waiting: VecDeque<(CmId, Vec<u8>)>,
    cm: Cm,
    srqs: Arc<SrqRegistry>,
    /// A wildcard's id is on no device, so it hears of no removal.
    removals: Option<Removals>,
}

impl Listening {
    pub(super) fn new(cm: Cm, address: SocketAddr) -> Self {
        let removals = address.ip().is_unspecified().then(Removals::open).flatten();
        Self { waiting: VecDeque::new(), cm, srqs: Arc::default(), removals }
    }

    /// Deals with one event.
    fn poll_event(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.removals.iter().for_each(|removals| removals.watch(cx));
        let (key, event) = ready!(self.cm.poll_slow_event(cx))?;
        match event {
            CmEvent::ConnectRequest { id, private_data } if self.waiting.len() < BACKLOG => {
                self.waiting.push_back((id, private_data));
            }
            CmEvent::ConnectRequest { id, .. } => {
                refuse(&id, Error::new(ErrorKind::Overflow, "the backlog is full"));
            }
            CmEvent::Other(_) => {}
            // Its peer has given up, or its device has gone.
            _ if key != self.cm.id.key() => self.waiting.retain(|(id, _)| id.key() != key),
            CmEvent::DeviceRemoved => return Poll::Ready(Err(device_removed())),
            _ => {}
        }
        Poll::Ready(Ok(()))
    }
}

impl Acceptor for Listening {
    fn poll_request(
        &mut self,
        cx: &mut Context<'_>,
        config: &Config,
        admission: &Arc<Admission>,
    ) -> Poll<Result<Handshake>> {
        loop {
            if let Some((id, private_data)) = self.waiting.pop_front() {
                // Moved at once, so that it keeps nothing of the listener alive.
                let cm = Cm::adopt(id)?;
                let (config, admission, srqs) =
                    (config.clone(), admission.clone(), self.srqs.clone());
                return Poll::Ready(Ok(Box::pin(async move {
                    if !config.plain.is_on {
                        return rc::accept(config, &admission, srqs, cm, &private_data).await;
                    }
                    let place = admission
                        .admit(&config, &super::cm::peer_info(&cm.id))
                        .await
                        .map_err(|error| refuse(&cm.id, error))?;
                    plain::accept(&config, cm, private_data, place).await
                })));
            }
            ready!(self.poll_event(cx))?;
        }
    }

    fn max_peers(&self) -> usize {
        MAX_PEERS
    }

    fn shared_completions(&self) -> Option<Refresh> {
        let srqs = self.srqs.clone();
        Some(Arc::new(move || srqs.refresh()))
    }

    fn poll_fault(&mut self, cx: &mut Context<'_>) -> Poll<Error> {
        loop {
            if let Err(error) = ready!(self.poll_event(cx)) {
                return Poll::Ready(error);
            }
        }
    }
}

//! Binding, and the receiver's driver.
//!
//! The driver answers senders' lookups and watches the devices; datagrams never pass through it. It
//! ends when the queue is dropped or at the first fault, and then destroys the verbs objects.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use tokio::task::coop;
use tracing::Instrument;
use verbstream_cq::Watcher;
use verbstream_verbs::{CmEvent, CmId, Participation};

use super::setup::{bound, open, towards, ud_addr};
use super::source::{Receiver, UdSource};
use super::station::{self, Station};
use crate::addr::Endpoint;
use crate::blocking;
use crate::datagram::Spill;
use crate::listener::BACKLOG;
use crate::rdma::{device_removed, verbs_error};
use crate::recv::AnySource;
use crate::{Config, Error, ErrorKind, RecvQueue, Result, lock};

pub(crate) async fn bind(config: &Config, endpoint: &Endpoint) -> Result<RecvQueue> {
    let (receiver, local) = open(config, endpoint, |address| async move {
        let config = config.clone();
        if address.ip().is_multicast() {
            join(config, address).await
        } else {
            blocking(move || listen(&config, address)).await
        }
    })
    .await?;
    let receiver = Arc::new(Mutex::new(receiver));
    let (spill, slots) = (Spill::new(config), station::slots(config));
    let mut queue = RecvQueue::new(UdSource { receiver: receiver.clone(), spill, slots }, config);
    queue.1.local_addr = Some(ud_addr(local));
    let driver = Driver { receiver, queue: queue.0.watcher(), config: config.clone(), local };
    tokio::spawn(driver.run().in_current_span());
    Ok(queue)
}

/// A wildcard address has no device, so it gets a station on each that a lookup comes through.
fn listen(config: &Config, address: SocketAddr) -> Result<(Receiver, SocketAddr)> {
    let listener = bound(address)?;
    let local = listener.id.local_addr().unwrap_or(address);
    let mut receiver = Receiver::default();
    if !address.ip().is_unspecified() {
        receiver.stations.push(station_at(local, 0, config)?);
    }
    listener.id.listen(BACKLOG as u32).map_err(verbs_error)?;
    receiver.listener = Some(listener);
    Ok((receiver, local))
}

/// A station for `local`, on an id of its own so that it does not hold the port. This blocks.
fn station_at(local: SocketAddr, index: usize, config: &Config) -> Result<Station> {
    let mut any_port = local;
    any_port.set_port(0);
    Station::new(bound(any_port)?, local.port(), index, config)
}

async fn join(config: Config, mut group: SocketAddr) -> Result<(Receiver, SocketAddr)> {
    let cm = towards(&config, group).await?;
    if group.port() == 0 {
        group.set_port(cm.id.local_addr().map_or(0, |local| local.port()));
    }
    let mut station = blocking(move || {
        let mut station = Station::new(cm, group.port(), 0, &config)?;
        station.adapter.join(group.ip(), Participation::Full).map(|()| station)
    })
    .await?;
    station.adapter.joined().await?;
    Ok((Receiver { stations: vec![station], ..Receiver::default() }, group))
}

struct Driver {
    receiver: Arc<Mutex<Receiver>>,
    queue: Watcher<AnySource>,
    config: Config,
    local: SocketAddr,
}

impl Driver {
    async fn run(self) {
        let attention = lock(&self.receiver).attention.clone();
        let error = loop {
            tokio::select! {
                biased;
                () = attention.notified() => {}
                lookup = poll_fn(|cx| self.poll_lookup(cx)) => match lookup {
                    // Dropping a request that was not answered refuses it.
                    Ok(request) => if let Err(error) = self.answer(request).await {
                        tracing::warn!(%error, "cannot take a sender");
                    },
                    Err(error) => break error,
                },
            }
            if let Some(fault) = lock(&self.receiver).fault.clone() {
                break fault;
            }
            coop::consume_budget().await;
        };
        match error.kind() {
            ErrorKind::Closed => tracing::debug!("closed"),
            _ => tracing::warn!(%error, "failed"),
        }
        let stations = self.stop(error);
        // Destroying a queue pair and its region can take milliseconds.
        tokio::task::spawn_blocking(move || drop(stations));
    }

    /// The next sender's lookup, or a fault.
    fn poll_lookup(&self, cx: &mut Context<'_>) -> Poll<Result<CmId>> {
        let mut receiver = lock(&self.receiver);
        for station in &mut receiver.stations {
            if let Poll::Ready(fault) = station.adapter.poll_fault(cx) {
                return Poll::Ready(Err(fault));
            }
        }
        let Some(listener) = &mut receiver.listener else { return Poll::Pending };
        loop {
            return Poll::Ready(match std::task::ready!(listener.poll_event(cx))? {
                CmEvent::ConnectRequest { id, .. } => Ok(id),
                CmEvent::DeviceRemoved => Err(device_removed()),
                _ => continue,
            });
        }
    }

    async fn answer(&self, request: CmId) -> Result<()> {
        let index = {
            let stations = &lock(&self.receiver).stations;
            match stations.iter().find(|station| station.serves(&request)) {
                Some(station) => return station.answer(&request),
                None => stations.len(),
            }
        };
        let (config, mut local) = (self.config.clone(), request.local_addr().unwrap_or(self.local));
        local.set_port(self.local.port());
        let station = blocking(move || station_at(local, index, &config)).await?;
        let mut receiver = lock(&self.receiver);
        receiver.stations.push(station);
        let answered = receiver.stations[index].answer(&request);
        let grown = receiver.grown.clone();
        drop(receiver);
        grown.notify();
        answered
    }

    /// Gives every waiter what has arrived and then the error, and takes the stations away.
    fn stop(&self, error: Error) -> Vec<Station> {
        lock(&self.receiver).fail(error);
        self.queue.drain();
        let mut receiver = lock(&self.receiver);
        receiver.listener = None;
        std::mem::take(&mut receiver.stations)
    }
}

/// Fails every waiter if the task is dropped with its runtime.
impl Drop for Driver {
    fn drop(&mut self) {
        self.stop(Error::runtime_gone());
    }
}

//! Binding, and the receiver's driver, which answers senders' lookups and watches the devices.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::task::{Context, Poll, ready};

use verbstream_cq::Watcher;
use verbstream_verbs::{CmEvent, CmId, Participation};

use super::device::UdDevice;
use super::setup::{bound, open, towards, ud_addr};
use super::slots::{UdReceiveSlots, slot_count};
use crate::addr::HostPort;
use crate::driver::{self, Driver, Lifecycle};
use crate::error::Error;
use crate::listener::BACKLOG;
use crate::nic::device_removed;
use crate::recv::{AnySource, SharedDevice, SlotSource};
use crate::{Config, RecvQueue, Result, blocking, lock};

pub(crate) async fn bind(config: &Config, endpoint: &HostPort) -> Result<RecvQueue> {
    let (device, local) = open(config, endpoint, |address| async move {
        let config = config.clone();
        if address.ip().is_multicast() {
            join(config, address).await
        } else {
            blocking(move || listen(&config, address)).await
        }
    })
    .await?;
    let lifecycle = Lifecycle::new();
    let source = SlotSource::new(device, slot_count(config), lifecycle.clone(), config);
    let (device, mut queue) = (source.device(), RecvQueue::new(source, config));
    queue.local_addr = Some(ud_addr(local));
    let (watcher, config) = (queue.stream.watcher(), config.clone());
    driver::spawn(lifecycle, UdDriver { device, queue: watcher, config, local });
    Ok(queue)
}

/// A wildcard address has no device, so it gets slots on each that a lookup comes through.
fn listen(config: &Config, address: SocketAddr) -> Result<(UdDevice, SocketAddr)> {
    let listener = bound(address)?;
    let local = listener.id.local_addr().unwrap_or(address);
    let mut device = UdDevice::default();
    if !address.ip().is_unspecified() {
        device.ports.push(slots_at(local, config)?);
    }
    listener.id.listen(BACKLOG as u32).map_err(Error::verbs)?;
    device.listener = Some(listener);
    Ok((device, local))
}

/// Slots for `local`, on an id of their own so that they do not hold the address. This blocks.
fn slots_at(local: SocketAddr, config: &Config) -> Result<UdReceiveSlots> {
    let mut any_port = local;
    any_port.set_port(0);
    UdReceiveSlots::new(bound(any_port)?, local.port(), config)
}

async fn join(config: Config, mut group: SocketAddr) -> Result<(UdDevice, SocketAddr)> {
    let cm = towards(&config, group).await?;
    if group.port() == 0 {
        group.set_port(cm.id.local_addr().map_or(0, |local| local.port()));
    }
    let mut port = blocking(move || {
        let mut port = UdReceiveSlots::new(cm, group.port(), &config)?;
        port.pair.join(group.ip(), Participation::Full).map(|()| port)
    })
    .await?;
    port.pair.joined().await?;
    Ok((UdDevice { ports: vec![port], ..UdDevice::default() }, group))
}

struct UdDriver {
    device: SharedDevice<UdDevice>,
    queue: Watcher<AnySource>,
    config: Config,
    local: SocketAddr,
}

impl Driver for UdDriver {
    async fn step(&mut self) -> Result<()> {
        let request = poll_fn(|cx| self.poll_lookup(cx)).await?;
        // Dropping a request that was not answered refuses it.
        if let Err(error) = self.answer(request).await {
            tracing::warn!(%error, "cannot take a sender");
        }
        Ok(())
    }

    fn stop(&mut self, _: &Result<()>) {
        self.queue.drain();
    }
}

impl UdDriver {
    /// The next sender's lookup, or a fault.
    fn poll_lookup(&self, cx: &mut Context<'_>) -> Poll<Result<CmId>> {
        let Some(device) = &mut *lock(&self.device) else { return Poll::Pending };
        for port in &mut device.ports {
            if let Poll::Ready(fault) = port.pair.poll_fault(cx) {
                return Poll::Ready(Err(fault));
            }
        }
        let Some(listener) = &mut device.listener else { return Poll::Pending };
        loop {
            return Poll::Ready(match ready!(listener.poll_event(cx))? {
                CmEvent::ConnectRequest { id, .. } => Ok(id),
                CmEvent::DeviceRemoved => Err(device_removed()),
                _ => continue,
            });
        }
    }

    async fn answer(&self, request: CmId) -> Result<()> {
        if let Some(device) = &*lock(&self.device)
            && let Some(port) = device.ports.iter().find(|port| port.serves(&request))
        {
            return port.answer(&request);
        }
        let (config, mut local) = (self.config.clone(), request.local_addr().unwrap_or(self.local));
        local.set_port(self.local.port());
        let port = blocking(move || slots_at(local, &config)).await?;
        let Some(device) = &mut *lock(&self.device) else { return Ok(()) };
        let answered = port.answer(&request);
        device.ports.push(port);
        device.grown.notify();
        answered
    }
}

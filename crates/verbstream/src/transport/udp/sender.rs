//! Sends datagrams through a socket, at a pace if one is set.
//!
//! The kernel has copied a packet when the call returns, but it is reported complete only at the
//! next look. So what a task sends before it yields piles up, and leaves together.
#![allow(unsafe_code)]

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tokio::net::UdpSocket;
use tokio::time::{Instant, Sleep};
use verbstream_cq::Signal;
use verbstream_pages::Memory;
use verbstream_udp::socket::{Interface, Losses, SendSocket};

use super::errors::socket_error;
use super::interface::{chosen_interface, warn_unless_up};
use super::pacer::SendPacer;
use super::peer_addresses::{MAX_ADDRESSES, PeerAddresses};
use crate::UdpPath;
use crate::addr::{AddrKind, Target, Targets, first_success};
use crate::datagram::{self, CONTEXT_LEN, Datagram, Transmitter};
use crate::{Config, Error, ErrorKind, Result, SendQueue, blocking};

pub(crate) async fn connect(config: &Config, targets: &Targets) -> Result<SendQueue> {
    let [Target { endpoint, source: None }] = &targets.0[..] else {
        let text = format!(
            "udp://{targets}: a sender has one destination and no source; write udp://HOST:PORT, \
             and choose the source with `Config::local_addr`"
        );
        return Err(Error::new(ErrorKind::InvalidAddress, text));
    };
    if config.udp.path == Some(UdpPath::Verbs) {
        let text = "udp:// sends only through the kernel; leave `Config::udp_path` unset";
        return Err(Error::new(ErrorKind::Unsupported, text));
    }
    let open = |peer| {
        let config = config.clone();
        blocking(move || open(&config, peer))
    };
    let addresses = endpoint.resolve(config.handshake_timeout).await?;
    let (first, interface) =
        first_success(&addresses, config.local_addr, AddrKind::udp, open).await?;
    let (max_len, mut sockets) = (first.max_payload(), vec![first]);
    for address in addresses {
        if sockets.len() < MAX_ADDRESSES && sockets.iter().all(|each| each.peer_addr() != address) {
            sockets.extend(open(address).await.map(|(socket, _)| socket));
        }
    }
    let transmitter = SocketTransmitter {
        writer: PeerAddresses::new(sockets, config.udp.offload),
        interface,
        pacer: SendPacer::new(&config.udp, Instant::now()),
        unreported: 0,
        obstacle: None,
        changed: Signal::default(),
        timer: Box::pin(tokio::time::sleep_until(Instant::now())),
        registration: None,
    };
    datagram::send_queue(transmitter, max_len, config, None)
}

/// A socket, and the interface that the settings or the address tie it to. This blocks.
fn open(config: &Config, peer: SocketAddr) -> Result<(SendSocket, Option<Interface>)> {
    if peer.port() == 0 || peer.ip().is_unspecified() {
        return Err(datagram::wildcard_peer());
    }
    let (interface, udp) = (chosen_interface(config, peer)?, &config.udp);
    let socket = SendSocket::connect(
        peer,
        config.local_addr,
        interface.as_ref(),
        udp.buffer(),
        udp.multicast_hops,
    )
    .and_then(|socket| config.network.mark(&socket, peer.is_ipv6()).map(|()| socket));
    let interface = interface.or_else(|| match peer {
        SocketAddr::V6(peer) if peer.scope_id() != 0 => Interface::with_index(peer.scope_id()),
        _ => None,
    });
    let socket =
        socket.map_err(|error| socket_error("cannot connect", error, interface.as_ref()))?;
    if let Some(interface) = &interface
        && let Ok(state) = interface.state()
    {
        warn_unless_up(interface, state);
    }
    Ok((socket, interface))
}

/// Why the last datagrams on offer were not taken.
#[derive(Clone, Copy, PartialEq)]
enum Obstacle {
    NotDueUntil(Instant),
    FullBuffer,
}

struct SocketTransmitter {
    writer: PeerAddresses,
    interface: Option<Interface>,
    pacer: Option<SendPacer>,
    unreported: usize,
    obstacle: Option<Obstacle>,
    /// Has the driver look again: for completions, or at a new obstacle.
    changed: Signal,
    timer: Pin<Box<Sleep>>,
    /// Only while the buffer is full, or every packet that left would wake the runtime.
    registration: Option<UdpSocket>,
}

impl SocketTransmitter {
    fn write<'a>(&mut self, payloads: impl Iterator<Item = &'a [u8]> + Clone) -> io::Result<usize> {
        let Some(pacer) = &mut self.pacer else { return self.writer.write(payloads) };
        let mut trial = *pacer;
        let sent =
            self.writer.write(payloads.clone().take_while(move |due| trial.admit(due.len())))?;
        payloads.take(sent).for_each(|sent| _ = pacer.admit(sent.len()));
        Ok(sent)
    }

    fn poll_writable(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let registration = match &mut self.registration {
            Some(registration) => registration,
            place => {
                let descriptor = self.writer.socket().as_fd().try_clone_to_owned()?;
                place.insert(UdpSocket::from_std(descriptor.into())?)
            }
        };
        let writable = ready!(registration.poll_send_ready(cx));
        self.registration = None;
        Poll::Ready(writable)
    }
}

// SAFETY: each context is a zeroed mapping of its own, which is read only during `transmit`.
unsafe impl Transmitter for SocketTransmitter {
    fn open_context(&mut self, _: usize) -> Result<Arc<Memory>> {
        Memory::new(CONTEXT_LEN).map(Arc::new).map_err(Error::mapping)
    }

    fn transmit<'a>(
        &mut self,
        datagrams: impl Iterator<Item = Datagram<'a>> + Clone,
    ) -> Result<usize> {
        let not_due = self.pacer.as_mut().and_then(|pacer| {
            pacer.set_time(Instant::now());
            pacer.next_due()
        });
        let (sent, obstacle) = match not_due {
            Some(due) => (0, Some(Obstacle::NotDueUntil(due))),
            None => match self.write(datagrams.map(|datagram| datagram.bytes)) {
                Ok(sent) => (sent, None),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    (0, Some(Obstacle::FullBuffer))
                }
                Err(error) => {
                    return Err(socket_error("cannot send", error, self.interface.as_ref()));
                }
            },
        };
        self.unreported += sent;
        if std::mem::replace(&mut self.obstacle, obstacle) != obstacle || obstacle.is_none() {
            self.changed.notify();
        }
        Ok(sent)
    }

    fn completed(&mut self) -> Result<usize> {
        Ok(std::mem::take(&mut self.unreported))
    }

    fn losses(&self) -> Losses {
        self.writer.losses()
    }

    fn arm(&mut self) -> Result<()> {
        Ok(())
    }

    fn poll_notified(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        if self.changed.poll_notified(cx).is_ready() {
            return Poll::Ready(Ok(()));
        }
        match self.obstacle {
            None => return Poll::Pending,
            Some(Obstacle::NotDueUntil(due)) => {
                self.timer.as_mut().reset(due);
                ready!(self.timer.as_mut().poll(cx));
            }
            Some(Obstacle::FullBuffer) => ready!(self.poll_writable(cx))
                .map_err(|error| Error::io("cannot wait on a UDP socket", error))?,
        }
        self.obstacle = None;
        Poll::Ready(Ok(()))
    }
}

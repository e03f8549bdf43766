//! A listener on every address of a name.

use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Context, Poll};

use super::acceptor::{Acceptor, Handshake, Refresh};
use super::admission::Admission;
use crate::addr::{AddrKind, HostPort};
use crate::{Addr, Config, Error, ErrorKind, Result};

/// A port that was free at one address may be taken at the next.
const PORT_TRIES: usize = 8;

/// A listening socket, and its address with the port that was picked.
pub(crate) type Bound = (Box<dyn Acceptor>, SocketAddr);

/// Binds every address of `endpoint` that this host has, at one port, and gives the first.
pub(crate) async fn bind_all<F: Future<Output = Result<Bound>>>(
    config: &Config,
    endpoint: &HostPort,
    kind: fn(HostPort) -> AddrKind,
    bind: impl Fn(SocketAddr) -> F,
) -> Result<(Box<dyn Acceptor>, Addr)> {
    let (addresses, addr) = (endpoint.resolve(config.handshake_timeout).await?, |address| {
        Addr(kind(HostPort::Ip(address)))
    });
    let mut tries = if endpoint.port() == 0 { PORT_TRIES } else { 1 };
    'again: loop {
        tries -= 1;
        let (mut acceptors, mut first) = (Vec::new(), None::<Result<SocketAddr>>);
        for mut address in addresses.iter().copied() {
            if let Some(Ok(first)) = &first {
                address.set_port(first.port());
            }
            match bind(address).await.map_err(|error| error.at(addr(address))) {
                Ok((acceptor, bound)) => {
                    first = first.filter(Result::is_ok).or(Some(Ok(bound)));
                    acceptors.push(acceptor);
                }
                Err(error) if is_elsewhere(&error) => _ = first.get_or_insert(Err(error)),
                Err(error) if error.kind() == ErrorKind::AddrInUse && tries > 0 => continue 'again,
                Err(error) => return Err(error),
            }
        }
        return Ok((Box::new(Several(acceptors)), addr(first.expect("a host has an address")?)));
    }
}

/// Whether it says that this host, or its devices, lack the address.
fn is_elsewhere(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::InvalidAddress | ErrorKind::NoDevice)
        || error.raw_os_error() == Some(libc::EAFNOSUPPORT)
}

struct Several(Vec<Box<dyn Acceptor>>);

impl Acceptor for Several {
    fn poll_request(
        &mut self,
        cx: &mut Context<'_>,
        config: &Config,
        admission: &Arc<Admission>,
    ) -> Poll<Result<Handshake>> {
        // So that a busy one hides no other.
        self.0.rotate_left(1);
        self.0
            .iter_mut()
            .map(|it| it.poll_request(cx, config, admission))
            .find(Poll::is_ready)
            .unwrap_or(Poll::Pending)
    }

    fn max_peers(&self) -> usize {
        self.0[0].max_peers()
    }

    fn shared_completions(&self) -> Option<Refresh> {
        let all = Vec::from_iter(self.0.iter().filter_map(|it| it.shared_completions()));
        (!all.is_empty()).then(|| Arc::new(move || all.iter().for_each(|refresh| refresh())) as _)
    }

    fn poll_fault(&mut self, cx: &mut Context<'_>) -> Poll<Error> {
        self.0.iter_mut().map(|it| it.poll_fault(cx)).find(Poll::is_ready).unwrap_or(Poll::Pending)
    }
}

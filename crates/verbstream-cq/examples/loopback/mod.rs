//! Connects two queue pairs of this process to each other, through rdma_cm.

use std::error::Error;
use std::future::poll_fn;
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::time::Duration;

use verbstream_cq::Notifier;
use verbstream_verbs::{CmChannel, CmEvent, CmId, ConnectParams};

pub(crate) type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Short, because resolving an address for the first time may take all of it.
const RESOLVE_TIMEOUT: Duration = Duration::from_secs(2);
/// A step takes milliseconds, or the timeout above.
const STEP_DEADLINE: Duration = Duration::from_secs(20);

/// Connects from one local address to another, and returns the client's end and the server's.
/// `make_end` must create a queue pair on the id that it is given.
pub(crate) async fn connect<E>(
    from: IpAddr,
    to: IpAddr,
    make_end: impl Fn(&CmId) -> Result<E>,
) -> Result<(E, E)> {
    let channel = CmChannel::new()?;
    let notifier = Notifier::new(channel.as_fd().try_clone_to_owned()?)?;
    let listener = CmId::new(&channel)?;
    listener.bind((to, 0).into())?;
    listener.listen(1)?;
    let address = listener.local_addr().ok_or("the listener has no address")?;

    let id = CmId::new(&channel)?;
    id.resolve_addr(Some((from, 0).into()), address, RESOLVE_TIMEOUT)?;
    let (mut client, mut server, mut established) = (None, None, 0);
    while established < 2 {
        match tokio::time::timeout(STEP_DEADLINE, next_event(&channel, &notifier)).await?? {
            CmEvent::AddressResolved => id.resolve_route(RESOLVE_TIMEOUT)?,
            CmEvent::RouteResolved => {
                client = Some(make_end(&id)?);
                id.connect(&ConnectParams::new())?;
            }
            CmEvent::ConnectRequest { id, .. } => {
                server = Some(make_end(&id)?);
                id.accept(&ConnectParams::new())?;
            }
            CmEvent::Established { .. } => established += 1,
            CmEvent::Failed(error) | CmEvent::Rejected { error, .. } => return Err(error.into()),
            other => return Err(format!("connecting was cut short by {other:?}").into()),
        }
    }
    Ok(client.zip(server).ok_or("one end was established twice")?)
}

async fn next_event(channel: &CmChannel, notifier: &Notifier) -> Result<CmEvent> {
    loop {
        if let Some((_, event)) = channel.next_event()? {
            return Ok(event);
        }
        // The next turn of the loop reads on until the channel is empty.
        poll_fn(|cx| notifier.poll_notified(cx, || Ok(()))).await?;
    }
}

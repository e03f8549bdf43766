//! Plain connections through rdma_cm.

use verbstream_verbs::{CmId, ConnectParams, raw};

use super::RNR_TIMER;
use super::driver::Prepared;
use crate::connection::PeerPermit;
use crate::nic::{Cm, Events, dial};
use crate::transport::rdma::cm::{RETRY_FOR_EVER, ack_timeout, reject};
use crate::{Config, Connection, Error, Result, blocking};

/// `cm` has a route to the peer.
pub(crate) async fn connect(config: &Config, cm: Cm) -> Result<Connection> {
    let (end, events) = prepare(config, cm, |_, error| error).await?;
    let (end, mut events) = dial(end, events, config.plain.private_data.to_vec(), params).await?;
    let private_data = events.established(|error, _| Error::verbs(error)).await?;
    finish(config, end, events, private_data, None)
}

pub(crate) async fn accept(
    config: &Config,
    cm: Cm,
    private_data: Vec<u8>,
    ticket: Option<PeerPermit>,
) -> Result<Connection> {
    let (end, mut events) = prepare(config, cm, refuse).await?;
    let id = &events.cm.id;
    id.accept(&params(&config.plain.private_data))
        .map_err(|error| refuse(id, Error::verbs(error)))?;
    events.established(|error, _| Error::verbs(error)).await?;
    finish(config, end, events, private_data, ticket)
}

/// A peer may ask for reads although it is given nothing to read, and must not be refused for that.
fn params(private_data: &[u8]) -> ConnectParams<'_> {
    ConnectParams::new()
        .initiator_depth(u8::MAX)
        .responder_resources(u8::MAX)
        .rnr_retry_count(RETRY_FOR_EVER)
        .private_data(private_data)
}

/// `failed` has the last word on an error.
async fn prepare(
    config: &Config,
    cm: Cm,
    failed: fn(&CmId, Error) -> Error,
) -> Result<(Prepared, Events)> {
    let config = config.clone();
    blocking(move || {
        let build = || {
            cm.id.set_ack_timeout(ack_timeout(&config)).map_err(Error::verbs)?;
            let device = cm.id.device().map_err(Error::verbs)?;
            Prepared::new(&config, &device, |domain, [sent, received], capacity| {
                raw::QueuePair::new(&cm.id, domain, sent, received, capacity)
            })
        };
        let end = build().map_err(|error| failed(&cm.id, error))?;
        Events::new(&end.control, cm).map(|events| (end, events))
    })
    .await
}

fn refuse(id: &CmId, error: Error) -> Error {
    reject(id, &[], error)
}

fn finish(
    config: &Config,
    end: Prepared,
    events: Events,
    private_data: Vec<u8>,
    ticket: Option<PeerPermit>,
) -> Result<Connection> {
    // iWARP has no such timer.
    let _ = end.control.set_min_rnr_timer(RNR_TIMER);
    Ok(Connection { private_data, ..end.start(config, events, ticket)? })
}

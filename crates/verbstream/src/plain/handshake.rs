//! Plain connections through rdma_cm.

use verbstream_verbs::{CmId, ConnectParams, raw};

use super::RNR_TIMER;
use super::driver::Prepared;
use crate::fan_in::Ticket;
use crate::rdma::{Cm, Events, RETRY_FOR_EVER, ack_timeout, dial, rdma_addr, reject, verbs_error};
use crate::{Config, Connection, Error, Result, blocking};

/// `cm` has a route to the peer.
pub(crate) async fn connect(config: &Config, cm: Cm) -> Result<Connection> {
    let (end, events) = prepare(config, cm, |_, error| error).await?;
    let (end, mut events) = dial(end, events, config.plain.private_data.to_vec(), params).await?;
    let private_data = events.established(|error, _| verbs_error(error)).await?;
    finish(config, end, events, private_data, None)
}

pub(crate) async fn accept(
    config: &Config,
    cm: Cm,
    private_data: Vec<u8>,
    ticket: Option<Ticket>,
) -> Result<Connection> {
    let (end, mut events) = prepare(config, cm, refuse).await?;
    let id = &events.cm.id;
    id.accept(&params(&config.plain.private_data))
        .map_err(|error| refuse(id, verbs_error(error)))?;
    events.established(|error, _| verbs_error(error)).await?;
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
            cm.id.set_ack_timeout(ack_timeout(&config)).map_err(verbs_error)?;
            let device = cm.id.device().map_err(verbs_error)?;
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
    ticket: Option<Ticket>,
) -> Result<Connection> {
    // iWARP has no such timer.
    let _ = end.control.set_min_rnr_timer(RNR_TIMER);
    let peer_addr = events.cm.id.peer_addr().map(rdma_addr);
    Ok(Connection { peer_addr, private_data, ..end.start(config, events, ticket)? })
}

//! Plain connections through rdma_cm.

use verbstream_verbs::{CmId, ConnectParams, raw};

use super::RNR_TIMER;
use super::driver::Prepared;
use crate::connection::Place;
use crate::nic::{Cm, Events, dial};
use crate::transport::rdma::cm::{
    READ_DEPTH, RETRY_FOR_EVER, check_path, explain_rejection, negotiate, reject,
};
use crate::{Config, Connection, Error, Result, blocking};

/// `cm` has a route to the peer.
pub(crate) async fn connect(config: &Config, cm: Cm) -> Result<Connection> {
    let settings = config.clone();
    let prepared = blocking(move || {
        let (end, params) = prepare(&settings, &cm.id)?;
        Events::new(&end.control, cm).map(|events| (end, events, params))
    });
    let (end, events, params) = prepared.await?;
    let (end, mut events) = dial(end, events, config.plain.private_data.to_vec(), params).await?;
    let private_data = events.established(explain_rejection).await?;
    finish(config, end, events, private_data, Place::default()).await
}

pub(crate) async fn accept(
    config: &Config,
    cm: Cm,
    private_data: Vec<u8>,
    place: Place,
) -> Result<Connection> {
    let settings = config.clone();
    let accepted = blocking(move || {
        check_path(&cm.id, &settings, &[])?;
        let (end, params) = prepare(&settings, &cm.id).map_err(|error| refuse(&cm.id, error))?;
        let events = Events::new(&end.control, cm)?;
        // A peer may ask for reads although it is given nothing to read, and must not be refused for that.
        let params = params.responder_resources(u8::MAX).private_data(&settings.plain.private_data);
        let id = &events.cm.id;
        id.accept(&params).map_err(|error| refuse(id, Error::verbs(error)))?;
        Ok((end, events))
    });
    let (end, mut events) = accepted.await?;
    events.established(|error, _| Error::verbs(error)).await?;
    finish(config, end, events, private_data, place).await
}

/// This blocks.
fn prepare(config: &Config, id: &CmId) -> Result<(Prepared, ConnectParams<'static>)> {
    let params = negotiate(id, config, READ_DEPTH)?.rnr_retry_count(RETRY_FOR_EVER);
    let device = id.device().map_err(Error::verbs)?;
    let end = Prepared::new(config, &device, |domain, [sent, received], capacity| {
        raw::QueuePair::new(id, domain, sent, received, capacity)
    });
    Ok((end?, params))
}

fn refuse(id: &CmId, error: Error) -> Error {
    reject(id, &[], error)
}

async fn finish(
    config: &Config,
    end: Prepared,
    events: Events,
    private_data: Vec<u8>,
    place: Place,
) -> Result<Connection> {
    let timed = blocking(move || {
        // iWARP has no such timer.
        let _ = end.control.set_min_rnr_timer(RNR_TIMER);
        Ok((end, events))
    });
    let (end, events) = timed.await?;
    Ok(Connection { private_data, ..end.start(config, events, place)? })
}

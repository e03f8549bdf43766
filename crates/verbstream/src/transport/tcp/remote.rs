//! Remote memory over TCP: its chunks share the stream with packets.

use std::sync::Arc;

use tokio::runtime::Handle;

use super::fabric::TcpFabric;
use crate::error::{Error, Result};
use crate::link::SharedEngine;
use crate::remote::{Channel, RemoteDevice};

pub(super) fn open(engine: &SharedEngine<TcpFabric>, _: &Handle) -> Result<Arc<dyn RemoteDevice>> {
    let served = engine.lock().fabric()?.inbound.served().clone();
    Ok(served.device(Arc::new(engine.clone())))
}

impl Channel for SharedEngine<TcpFabric> {
    fn flush(&self) {
        // A failure has ended the connection, which tells every waiter.
        let _ = self.lock().write(TcpFabric::write_remote);
    }

    fn fault(&self) -> Option<Error> {
        self.lock().fabric().err()
    }
}

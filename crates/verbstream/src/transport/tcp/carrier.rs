//! Loans over TCP: their bytes are written in chunks, ahead of the record that names them.
#![allow(unsafe_code)]

use std::sync::Arc;

use verbstream_pages::Memory;

use super::fabric::TcpFabric;
use crate::bulk::{Carrier, LoanStatuses, Outgoing};
use crate::error::{Error, Result};
use crate::link::SharedEngine;

struct TcpCarrier {
    engine: SharedEngine<TcpFabric>,
    pool_len: usize,
}

pub(super) fn new(engine: SharedEngine<TcpFabric>, pool_len: usize) -> Arc<dyn Carrier> {
    Arc::new(TcpCarrier { engine, pool_len })
}

impl Carrier for TcpCarrier {
    fn open(&self) -> Result<(Arc<Memory>, LoanStatuses)> {
        Ok((Memory::new(self.pool_len).map_err(Error::mapping)?.into(), LoanStatuses::on_heap()))
    }

    fn ask(&self, bytes: usize) {
        self.engine.lock().ask_for_loan_window(bytes);
    }

    fn stream(&self, offset: usize, bytes: &[u8]) -> Result<usize> {
        self.engine.lock().write(|fabric| fabric.stream(offset, bytes))
    }

    fn carry(&self, loan: &mut Outgoing<'_>) -> Result<bool> {
        if !loan.is_streamed {
            let place = loan.offset..loan.offset + loan.frame.len;
            let queue = |fabric: &mut TcpFabric| {
                // SAFETY: nothing writes a range that was sent until the peer has returned it.
                fabric.send(|it| unsafe { it.push_loan(loan.memory, place) })
            };
            self.engine.lock().write(queue)?;
        }
        Ok(true)
    }
}

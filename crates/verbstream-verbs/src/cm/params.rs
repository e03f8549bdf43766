//! What the two ends tell each other while connecting.

use crate::{Error, Result, sys};

/// Soft-RoCE takes 7 to mean for ever, which would turn a dead peer into a hang.
pub(crate) const MAX_RETRY_COUNT: u8 = 6;
/// The field has three bits.
pub(crate) const MAX_RNR_RETRY_COUNT: u8 = 7;

/// Settings for [`CmId::connect`](crate::CmId::connect) and [`CmId::accept`](crate::CmId::accept),
/// which refuse values that are out of range.
#[derive(Clone, Copy, Debug)]
pub struct ConnectParams<'a> {
    private_data: &'a [u8],
    retry_count: u8,
    rnr_retry_count: u8,
    initiator_depth: u8,
    responder_resources: u8,
}

impl<'a> ConnectParams<'a> {
    /// No private data, six retries of each kind, and no reads or atomics.
    pub fn new() -> Self {
        Self {
            private_data: &[],
            retry_count: 6,
            rnr_retry_count: 6,
            initiator_depth: 0,
            responder_resources: 0,
        }
    }

    /// Bytes for the peer's event: at most 56 when connecting and 196 when accepting. These are
    /// InfiniBand's limits, and are enforced on every transport.
    #[must_use]
    pub fn private_data(mut self, bytes: &'a [u8]) -> Self {
        self.private_data = bytes;
        self
    }

    /// How often an unacknowledged packet is sent again, up to 6. Each retry delays noticing a dead
    /// peer by one [ack timeout](crate::CmId::set_ack_timeout). The side that connects sets it for
    /// both.
    #[must_use]
    pub fn retry_count(mut self, count: u8) -> Self {
        self.retry_count = count;
        self
    }

    /// How often the *peer* repeats a send that finds no receive here, up to 7, which means for ever.
    /// Each retry stalls it for 655 ms. iWARP never retries.
    #[must_use]
    pub fn rnr_retry_count(mut self, count: u8) -> Self {
        self.rnr_retry_count = count;
        self
    }

    /// How many reads and atomics this end may have under way at once, up to the device's limit.
    /// 255 asks for the most that the device, and when accepting the request, allows.
    /// [`QueuePairControl::initiator_depth`](crate::QueuePairControl::initiator_depth) has the outcome.
    #[must_use]
    pub fn initiator_depth(mut self, depth: u8) -> Self {
        self.initiator_depth = depth;
        self
    }

    /// How many of the peer's reads and atomics this end serves at once. The bounds are those of
    /// [`initiator_depth`](Self::initiator_depth).
    #[must_use]
    pub fn responder_resources(mut self, count: u8) -> Self {
        self.responder_resources = count;
        self
    }

    /// The result points to the private data.
    pub(super) fn to_raw(self, max_private_data: u8) -> Result<sys::rdma_conn_param> {
        if self.retry_count > MAX_RETRY_COUNT || self.rnr_retry_count > MAX_RNR_RETRY_COUNT {
            return Err(Error::invalid(format!(
                "retry counts of {} and {} (receiver not ready) are out of range; use at most \
                 {MAX_RETRY_COUNT} and {MAX_RNR_RETRY_COUNT}",
                self.retry_count, self.rnr_retry_count
            )));
        }
        Ok(sys::rdma_conn_param {
            private_data: self.private_data.as_ptr().cast(),
            private_data_len: private_data_len(self.private_data, max_private_data)?,
            retry_count: self.retry_count,
            rnr_retry_count: self.rnr_retry_count,
            initiator_depth: self.initiator_depth,
            responder_resources: self.responder_resources,
            ..Default::default()
        })
    }
}

impl Default for ConnectParams<'_> {
    fn default() -> Self {
        Self::new()
    }
}

pub(super) fn private_data_len(bytes: &[u8], max: u8) -> Result<u8> {
    u8::try_from(bytes.len()).ok().filter(|&len| len <= max).ok_or_else(|| {
        Error::invalid(format!(
            "{} bytes of private data are too many; pass at most {max}, and send the rest once \
             connected",
            bytes.len()
        ))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_out_of_range_are_refused() {
        let params = ConnectParams::new();
        assert!(params.private_data(&[0; 56]).to_raw(56).is_ok());
        assert!(params.private_data(&[0; 57]).to_raw(56).is_err());
        assert!(params.private_data(&[0; 256]).to_raw(56).is_err());
        assert!(params.retry_count(7).to_raw(56).is_err());
        assert!(params.rnr_retry_count(7).to_raw(56).is_ok());
        assert!(params.rnr_retry_count(8).to_raw(56).is_err());
    }
}

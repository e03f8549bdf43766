//! The settings of plain mode.

use super::check::check;
use crate::error::{Error, ErrorKind, Result};

/// The size of a receive, unless `max_message_size` is set.
const DEFAULT_MESSAGE_LEN: usize = 16 << 10;
/// What InfiniBand carries in an acceptance. Connecting has a lower limit, which is checked then.
const MAX_PRIVATE_DATA: usize = 196;
/// Unless `queue_depth` is set, the receives take about this much locked memory.
const DEFAULT_WINDOW: usize = 2 << 20;
const DEFAULT_SLOTS: std::ops::RangeInclusive<usize> = 2..=512;

#[derive(Clone, Debug, Default)]
pub(crate) struct PlainSettings {
    pub(crate) is_on: bool,
    /// `max_message_size` if it was set.
    pub(crate) message_size: Option<usize>,
    pub(crate) private_data: Vec<u8>,
    pub(crate) device: Option<String>,
    pub(crate) gid_index: Option<u8>,
}

impl PlainSettings {
    pub(crate) fn check(&self) -> Result<()> {
        if !self.is_on && !self.private_data.is_empty() {
            let text = "verbstream's own handshake fills the private data; call `Config::plain`, or send yours as a message";
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        check("the length of private_data", self.private_data.len(), 0..=MAX_PRIVATE_DATA)
    }

    /// The size of the largest message, and the number of receives, given any `queue_depth`. iWARP
    /// gets a spare one, since only a receive that stays empty shows that no message was lost.
    pub(crate) fn sizes(&self, queue_depth: Option<usize>, is_iwarp: bool) -> (usize, usize) {
        let len = self.message_size.unwrap_or(DEFAULT_MESSAGE_LEN);
        let fitting =
            (DEFAULT_WINDOW / len.max(1)).clamp(*DEFAULT_SLOTS.start(), *DEFAULT_SLOTS.end());
        (len, queue_depth.unwrap_or(fitting) + usize::from(is_iwarp))
    }

    /// For a transport that has no plain mode.
    pub(crate) fn refuse(&self) -> Result<()> {
        let text =
            "only RDMA has a plain mode; use an rdma:// address, or leave out `Config::plain`";
        if self.is_on { Err(Error::new(ErrorKind::Unsupported, text)) } else { Ok(()) }
    }
}

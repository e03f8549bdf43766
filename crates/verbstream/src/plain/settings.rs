//! The settings of plain mode.

use super::{Endpoint, endpoint};
use crate::config::check;
use crate::{Config, Error, ErrorKind, Result};

/// The size of a receive, unless `max_message_size` is set.
const DEFAULT_MESSAGE_LEN: usize = 16 << 10;
/// What InfiniBand carries in an acceptance. Connecting has a lower limit, which is checked then.
const MAX_PRIVATE_DATA: usize = 196;
/// Unless `queue_depth` is set, the receives take about this much locked memory.
const DEFAULT_WINDOW: usize = 2 << 20;
const DEFAULT_SLOTS: std::ops::RangeInclusive<usize> = 2..=512;

#[derive(Clone, Debug, Default)]
pub(crate) struct Settings {
    pub(crate) is_on: bool,
    /// `max_message_size` if it was set.
    pub(crate) message_size: Option<usize>,
    pub(super) private_data: Vec<u8>,
    pub(super) device: Option<String>,
    pub(super) gid_index: Option<u8>,
}

impl Settings {
    pub(crate) fn check(&self) -> Result<()> {
        if !self.is_on && !self.private_data.is_empty() {
            let text = "verbstream's own handshake fills the private data; call `Config::plain`, or send yours as a message";
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        check("the length of private_data", self.private_data.len(), 0..=MAX_PRIVATE_DATA)
    }

    /// For a transport that has no plain mode.
    pub(crate) fn refuse(&self) -> Result<()> {
        let text =
            "shared memory has no plain mode; use an rdma:// address, or leave out `Config::plain`";
        if self.is_on { Err(Error::new(ErrorKind::Unsupported, text)) } else { Ok(()) }
    }
}

impl Config {
    /// Speaks [plain verbs](crate::plain) over `rdma://`: one message is one SEND, with no header,
    /// hello, credit or end mark.
    ///
    /// [`max_message_size`](Self::max_message_size) is then the size of each receive, 16 KiB by
    /// default, and [`queue_depth`](Self::queue_depth) their number: by default as many as fit in
    /// 2 MiB, from 2 to 512. A message of up to 1 MiB less 64 bytes can be sent.
    ///
    /// On iWARP a message that finds no receive ends the connection, so the depth must cover all
    /// that the peer sends ahead of the reader.
    pub fn plain(mut self) -> Self {
        self.plain.is_on = true;
        self
    }

    /// What a plain end tells its peer through rdma_cm: up to 56 bytes when connecting, and 196
    /// when accepting. The peer's is [`Connection::private_data`](crate::Connection::private_data).
    pub fn private_data(mut self, bytes: impl Into<Vec<u8>>) -> Self {
        self.plain.private_data = bytes.into();
        self
    }

    /// The device of an [`endpoint`](Self::endpoint), such as `mlx5_0`. By default any will do.
    pub fn device(mut self, name: impl Into<String>) -> Self {
        self.plain.device = Some(name.into());
        self
    }

    /// The index of an [`endpoint`](Self::endpoint)'s GID, for when the choice must be exact.
    pub fn gid_index(mut self, index: u8) -> Self {
        self.plain.gid_index = Some(index);
        self
    }

    /// A [plain](Self::plain) queue pair, for a peer that does not use rdma_cm.
    ///
    /// It takes the best GID of an active port that [`device`](Self::device),
    /// [`gid_index`](Self::gid_index) and [`local_addr`](Self::local_addr) allow: one that is not
    /// link-local, then RoCE v2 before v1, then IPv4 before IPv6, then the first.
    ///
    /// # Errors
    ///
    /// A missing library, no such GID, or too little locked memory.
    pub fn endpoint(&self) -> impl Future<Output = Result<Endpoint>> + Send + use<> {
        let config = self.clone().plain();
        async move { endpoint::open(config.checked()?).await }
    }
}

/// The size of the largest message, and the number of receives. iWARP gets a spare one, since only
/// a receive that stays empty shows that no message was lost.
pub(super) fn sizes(config: &Config, is_iwarp: bool) -> (usize, usize) {
    let len = config.plain.message_size.unwrap_or(DEFAULT_MESSAGE_LEN);
    let fitting = (DEFAULT_WINDOW / len.max(1)).clamp(*DEFAULT_SLOTS.start(), *DEFAULT_SLOTS.end());
    (len, config.datagram_slots.unwrap_or(fitting) + usize::from(is_iwarp))
}

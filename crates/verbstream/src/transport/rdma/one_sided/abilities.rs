//! What a connection's device can do, and the error for what it cannot.

use verbstream_verbs::{MemoryWindow, ProtectionDomain, QueuePairControl, Transport};

use crate::remote::{Access, Terms, Verb};
use crate::{Error, ErrorKind, Result};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Abilities {
    pub(crate) has_windows: bool,
    pub(crate) max_window_len: usize,
    pub(crate) has_atomics: bool,
    /// The two ends agreed on at least one read or atomic at a time.
    pub(crate) has_reads: bool,
    /// It gets no immediate data, fills a read's buffer by a write from the peer, and completes a
    /// write before the peer has seen it.
    pub(crate) is_iwarp: bool,
    pub(crate) domain_is_shared: bool,
    /// The faults that `DeviceLimits` describes.
    pub(crate) repeats_binds: bool,
    pub(crate) cuts_reads_short: bool,
}

impl Abilities {
    pub(crate) fn of(
        domain: &ProtectionDomain,
        queue_pair: &QueuePairControl,
        domain_is_shared: bool,
    ) -> Result<Self> {
        let device = domain.device();
        let limits = device.limits().map_err(Error::verbs)?;
        let is_iwarp = device.transport() == Transport::Iwarp;
        Ok(Self {
            has_windows: domain.has_windows().map_err(Error::verbs)?,
            max_window_len: MemoryWindow::MAX_PORTABLE_LEN,
            has_atomics: limits.has_atomics,
            has_reads: queue_pair.initiator_depth().map_err(Error::verbs)? > 0,
            is_iwarp,
            domain_is_shared,
            repeats_binds: limits.repeats_binds,
            cuts_reads_short: limits.cuts_reads_short,
        })
    }

    /// Whether `len` bytes are exposed through a window, and not as a region.
    pub(crate) fn takes_window(self, len: usize) -> bool {
        self.has_windows && len <= self.max_window_len
    }

    pub(crate) fn terms(self) -> Terms {
        Terms {
            reads_need_landing: self.is_iwarp,
            takes_immediates: true,
            part_len: (self.has_windows && self.domain_is_shared).then_some(self.max_window_len),
        }
    }

    pub(crate) fn check_exposure(self, access: Access) -> Result<()> {
        if access.contains(Access::ATOMIC) && !self.has_atomics {
            return unsupported("the device has no atomics; expose without `Access::ATOMIC`");
        }
        if !self.has_windows && self.domain_is_shared {
            return unsupported(
                "the device has no type-2 memory windows, so other peers of this queue could reach \
                 the region; accept this peer as a connection of its own",
            );
        }

        Ok(())
    }

    pub(crate) fn check_landing(self) -> Result<()> {
        if self.domain_is_shared {
            return unsupported(
                "on iWARP, other peers of this queue could write to a read's buffer; accept this \
                 peer as a connection of its own",
            );
        }
        Ok(())
    }

    pub(crate) fn check_work(self, verb: Verb) -> Result<()> {
        match verb {
            Verb::Write(Some(_)) if self.is_iwarp => unsupported(
                "immediate data is not used on iWARP, where only some cards have it; `write`, and then `send` a message",
            ),
            Verb::Write(..) => Ok(()),
            Verb::CompareAndSwap { .. } | Verb::FetchAdd(_) if !self.has_atomics => {
                unsupported("the device has no atomics; ask the peer in a message instead")
            }
            _ if !self.has_reads => unsupported(
                "this device or the peer's allows no reads or atomics; have the peer write instead",
            ),
            _ => Ok(()),
        }
    }
}

fn unsupported(text: &str) -> Result<()> {
    Err(Error::new(ErrorKind::Unsupported, text))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn above_two_gibibytes_a_connection_of_its_own_exposes_a_plain_region() {
        let own = Abilities {
            has_windows: true,
            max_window_len: MemoryWindow::MAX_PORTABLE_LEN,
            has_atomics: true,
            has_reads: true,
            is_iwarp: false,
            domain_is_shared: false,
            repeats_binds: false,
            cuts_reads_short: false,
        };
        assert_eq!([2 << 30, (2 << 30) + 1].map(|len| own.takes_window(len)), [true, false]);
        assert!(own.check_exposure(Access::READ).is_ok());
    }
}

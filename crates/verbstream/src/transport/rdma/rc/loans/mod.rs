//! Loans over verbs. A device moves each to the same place in a pool of the receiver's.
//!
//! Where both ends have sound memory windows and reads, the receiver fetches it, and no peer can
//! write to a pool. Elsewhere the sender writes it, and no peer can read one.

mod fetcher;
mod fetching;
mod lender;

use std::sync::{Arc, OnceLock};

use verbstream_proto::PoolAddress;
use verbstream_verbs::raw::SendRequest;
use verbstream_verbs::{CmId, MemoryRegion, ProtectionDomain, RemoteAddress, Transport};

pub(super) use self::fetching::Fetching;
use crate::driver::destroy;
use crate::link::PoolOpener;
use crate::nic::{or_lower, register};

/// Whether this end could fetch loans and have its own fetched. It blocks.
pub(super) fn can_fetch(domain: &ProtectionDomain, id: &CmId) -> verbstream_verbs::Result<bool> {
    let (limits, (initiator, responder)) = (domain.device().limits()?, id.max_read_depths()?);
    // On iWARP the answer to a read is a write, so fetching would close no pool.
    Ok(domain.device().transport() != Transport::Iwarp
        && initiator.min(responder) > 0
        && !(limits.repeats_binds || limits.cuts_reads_short)
        && domain.has_windows()?)
}

pub(super) enum Loans {
    Fetched(Box<Fetching>),
    Written {
        /// Filled by the thread that registers it.
        pool: Arc<OnceLock<MemoryRegion>>,
        landing: Option<MemoryRegion>,
    },
}

impl Default for Loans {
    fn default() -> Self {
        Self::Written { pool: Arc::default(), landing: None }
    }
}

impl Loans {
    #[inline]
    pub(super) fn fetching(&self) -> Option<&Fetching> {
        match self {
            Self::Fetched(fetching) => Some(fetching),
            Self::Written { .. } => None,
        }
    }

    #[inline]
    pub(super) fn fetching_mut(&mut self) -> Option<&mut Fetching> {
        match self {
            Self::Fetched(fetching) => Some(fetching),
            Self::Written { .. } => None,
        }
    }

    pub(super) fn pool_opener(&self, domain: &ProtectionDomain) -> PoolOpener {
        let (domain, pool) = match self {
            Self::Fetched(fetching) => return fetching.lender.pool_opener(domain),
            Self::Written { pool, .. } => (domain.clone(), pool.clone()),
        };
        Box::new(move |len| {
            let region = register(&domain, len).map_err(|error| or_lower(error, "loan_pool"))?;
            Ok(pool.get_or_init(|| region).memory().clone())
        })
    }

    /// No loan was sent from it.
    pub(super) fn deregister_pool(&mut self) {
        match self {
            Self::Fetched(fetching) => destroy(std::mem::take(&mut fetching.lender)),
            Self::Written { pool, .. } => destroy(std::mem::take(pool)),
        }
    }

    pub(super) fn keep_landing(&mut self, region: MemoryRegion) {
        match self {
            Self::Fetched(fetching) => fetching.fetcher.landing = Some(region),
            Self::Written { landing, .. } => *landing = Some(region),
        }
    }

    /// The request that writes `len` bytes of our pool.
    pub(super) fn write(
        &self,
        id: u64,
        (offset, len): (usize, usize),
        to: PoolAddress,
    ) -> SendRequest<'_> {
        let Self::Written { pool, .. } = self else {
            unreachable!("fetched loans are not written")
        };
        let pool = pool.get().expect("a loan comes of a registered pool");
        let to = RemoteAddress { address: to.address.wrapping_add(offset as u64), key: to.key };
        SendRequest::new(id, pool, offset, len).write_to(to, None)
    }
}

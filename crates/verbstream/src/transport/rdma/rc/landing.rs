//! Makes the pool that the peer's loans land in, when it asks for one.
#![allow(unsafe_code)]

use std::sync::Arc;

use tokio::runtime::Handle;
use verbstream_proto::PoolAddress;
use verbstream_verbs::{Memory, RemoteAccess, RemoteAddress};

use super::fabric::RcFabric;
use super::remote::RcRemote;
use crate::link::{PeerLoans, SharedEngine};
use crate::nic::{if_spare, or_lower};
use crate::remote::Access;
use crate::{Error, ErrorKind, Result, blocking};

pub(super) async fn open(engine: SharedEngine<RcFabric>, peer: PeerLoans) -> Result<PoolAddress> {
    let (is_fetched, offers_fetch, is_shared, is_default, domain) = {
        let mut engine = engine.lock();
        let RcFabric { fetches_loans, offers_fetch, has_default_pool, queues, domain, .. } =
            engine.fabric()?;
        (
            *fetches_loans,
            *offers_fetch,
            queues.member().is_some(),
            *has_default_pool,
            domain.clone(),
        )
    };
    // Or any peer could get leave to write, by saying that it cannot lend in the safer way.
    if offers_fetch && !is_fetched {
        return Err(unsupported("its device lacks sound memory windows or reads"));
    }
    let memory = Arc::new(Memory::new(peer.pool_len).map_err(Error::mapping)?);
    let pool = memory.clone();
    let start = if is_shared && !is_fetched {
        // Every peer of the queue could write to a plain region.
        let remote = blocking(move || match domain.has_windows().map_err(Error::verbs)? {
            true => RcRemote::new(&engine, &Handle::current()),
            false => Err(unsupported("a queue of many peers needs memory windows to take loans")),
        });
        remote.await?.grant(memory, Access::WRITE, |_, _, start, _| start).await
    } else {
        blocking(move || {
            let access = if is_fetched { RemoteAccess::NONE } else { RemoteAccess::WRITE };
            let len = memory.len();
            let register = || domain.register_remote(memory, access).map_err(Error::verbs);
            let region = if is_default { if_spare(len, register) } else { register() }?;
            let start = region.remote_address();
            engine.lock().fabric()?.loans.keep_landing(region);
            Ok(start)
        })
        .await
    };
    let RemoteAddress { address, key } = start.map_err(|error| or_lower(error, "loan_pool"))?;
    // SAFETY: only the fetcher's reads write to it, or else the peer. That is trusted not to rewrite
    // a message unless `copy_payloads` is on, which offers no pool.
    unsafe { peer.pool.open(pool, peer.pool_len, !is_fetched) };
    Ok(if is_fetched { PoolAddress::default() } else { PoolAddress { address, key } })
}

fn unsupported(text: &str) -> Error {
    Error::new(ErrorKind::Unsupported, text)
}

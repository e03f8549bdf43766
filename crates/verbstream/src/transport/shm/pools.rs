//! The loan pools of both directions, which follow the listener's segment in its file.
//!
//! The handshake maps one page of them, and the first loan grows that mapping. So a connection with
//! no large messages spends no address space on them, and no loan ever needs a free descriptor.

use std::sync::{Arc, Mutex};

use verbstream_pages::Memory;
use verbstream_proto::Role;

use crate::{Error, Result, lock};

/// Each pool starts at a multiple of the largest page.
const ALIGN: usize = 64 << 10;

/// Where the pools are in a file.
#[derive(Clone, Copy, Debug)]
pub(super) struct PoolLayout {
    pub(super) segment_len: usize,
    pub(super) pool_len: usize,
}

impl PoolLayout {
    fn start(self) -> usize {
        self.segment_len.next_multiple_of(ALIGN)
    }

    fn stride(self) -> usize {
        self.pool_len.next_multiple_of(ALIGN)
    }

    pub(super) fn file_len(self) -> usize {
        if self.pool_len == 0 { self.segment_len } else { self.start() + 2 * self.stride() }
    }

    /// The bytes that the handshake maps.
    pub(super) fn mapped_len(self) -> usize {
        if self.pool_len == 0 { self.segment_len } else { self.start() + ALIGN }
    }
}

#[derive(Debug)]
pub(super) struct Pools {
    layout: PoolLayout,
    /// The client sends from the first pool, and the listener from the second.
    role: Role,
    state: Mutex<PoolMappings>,
}

#[derive(Debug)]
struct PoolMappings {
    /// The start of the pools, until it has grown into them.
    seed: Option<Memory>,
    /// Each until it is taken.
    outgoing: Option<Memory>,
    incoming: Option<Memory>,
}

impl Pools {
    /// Takes the pools, if there are any, from the end of `mapping`.
    /// That is the mapped part of a file with this `layout`.
    pub(super) fn split_from(
        mapping: &mut Memory,
        layout: PoolLayout,
        role: Role,
    ) -> Option<Arc<Self>> {
        let seed = (layout.pool_len > 0).then(|| mapping.split_off(layout.start()))?;
        let state = Mutex::new(PoolMappings { seed: Some(seed), outgoing: None, incoming: None });
        Some(Arc::new(Self { layout, role, state }))
    }

    pub(super) fn pool_len(&self) -> usize {
        self.layout.pool_len
    }

    /// The pool that this end sends from. It is given once.
    pub(super) fn take_outgoing(&self) -> Result<Arc<Memory>> {
        self.take(|state| state.outgoing.take().ok_or_else(Error::closed))
    }

    /// The peer's pool, which is read-only. It is given once.
    pub(super) fn take_incoming(&self) -> Result<Arc<Memory>> {
        self.take(|state| {
            let mut pool = state.incoming.take().ok_or_else(Error::closed)?;
            pool.make_read_only().map(|()| pool).map_err(Error::mapping)
        })
    }

    fn take(
        &self,
        choose: impl FnOnce(&mut PoolMappings) -> Result<Memory>,
    ) -> Result<Arc<Memory>> {
        let state = &mut *lock(&self.state);
        if let Some(seed) = &mut state.seed {
            seed.grow(2 * self.layout.stride()).map_err(Error::mapping)?;
            let (second, first) = (Some(seed.split_off(self.layout.stride())), state.seed.take());
            (state.outgoing, state.incoming) =
                if self.role == Role::Active { (first, second) } else { (second, first) };
        }
        choose(state).map(Arc::new)
    }
}

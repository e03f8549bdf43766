//! The path of a connection, and its class of service.

#![allow(unsafe_code)]

use super::CmId;
use crate::{Error, Result, sys};

pub(crate) const MAX_SERVICE_LEVEL: u8 = 15;
/// Of a `struct ibv_path_data`: flags, and a path record as the subnet manager sends it.
pub(crate) const PATH_DATA_LEN: usize = 72;

/// The way to a peer over InfiniBand or RoCE, from [`CmId::path`].
#[derive(Clone, Copy, Debug)]
pub struct Path(sys::path_rec);

impl Path {
    /// The most payload in one packet, in bytes.
    pub fn mtu(&self) -> u32 {
        128 << self.0.mtu.clamp(1, 5)
    }

    /// The traffic class of its IP or global route header.
    pub fn traffic_class(&self) -> u8 {
        self.0.traffic_class
    }

    /// Its InfiniBand service level.
    pub fn service_level(&self) -> u8 {
        self.0.sl
    }

    /// The same path, with the low four bits of `level` as its service level.
    #[must_use]
    pub fn with_service_level(mut self, level: u8) -> Self {
        self.0.sl = level & MAX_SERVICE_LEVEL;
        self
    }

    fn encode(&self) -> Vec<u8> {
        // A selector of 2 means "exactly".
        let (path, exactly) = (&self.0, |value: u8| 2 << 6 | value);
        let flow = u32::from_be_bytes(path.flow_label) << 8 | u32::from(path.hop_limit);
        let limits = [path.mtu, path.rate, path.packet_life_time].map(exactly);
        let parts: [&[u8]; 12] = [
            &sys::PRIMARY_PATH_FLAGS.to_ne_bytes(),
            &[0; 12],
            &path.dgid,
            &path.sgid,
            &path.dlid,
            &path.slid,
            &flow.to_be_bytes(),
            &[path.traffic_class, u8::from(path.reversible != 0) << 7 | 1],
            &path.pkey,
            &[0, path.sl],
            &limits,
            &[path.preference, 0, 0, 0, 0, 0, 0],
        ];
        parts.concat()
    }
}

impl CmId {
    /// Sets the traffic class byte. Call it before [`resolve_route`](Self::resolve_route), or on iWARP
    /// also before [`listen`](Self::listen).
    ///
    /// On RoCE the side that connects sets it for both. On InfiniBand it is the QoS class from which
    /// the subnet manager picks the path.
    pub fn set_traffic_class(&self, class: u8) -> Result<()> {
        self.set_option(sys::RDMA_OPTION_ID, sys::RDMA_OPTION_ID_TOS, &mut [class])
            .map_err(|errno| Error::os("set the traffic class", errno))
    }

    /// The path that was resolved, or that a request came with. iWARP has none.
    pub fn path(&self) -> Option<Path> {
        // SAFETY: the id is alive and locked, and has that many records, whose fields are integers.
        self.0.with(|_, id| unsafe {
            let route = &(*id).route;
            (route.num_paths > 0).then(|| Path(route.path_rec.cast::<sys::path_rec>().read()))
        })
    }

    /// Takes `path` in place of [`resolve_route`](Self::resolve_route), and gives the same event. It
    /// must come from another id with the same addresses.
    pub fn set_path(&self, path: &Path) -> Result<()> {
        self.device()?;
        self.set_option(
            sys::RDMA_OPTION_IB,
            sys::RDMA_OPTION_IB_PATH,
            &mut path.encode()[..PATH_DATA_LEN],
        )
        .map_err(|errno| Error::os("set the path to the peer", errno))
    }
}

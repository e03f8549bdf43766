//! Connecting a queue pair without the connection manager.

use std::net::Ipv6Addr;
use std::time::Duration;

use super::control::{OwnedQueuePair, QueuePairControl};
use super::rnr_timer;
use crate::cm::{MAX_RETRY_COUNT, MAX_RNR_RETRY_COUNT, MAX_SERVICE_LEVEL, ack_timeout_exponent};
use crate::{Error, Gid, GidKind, Port, Result, sys};

/// Queue-pair numbers and sequence numbers have 24 bits.
const NUMBER_LIMIT: u32 = 1 << 24;
/// Linux's usual time to live.
const HOP_LIMIT: u8 = 64;

/// The way from one queue pair to another, for [`QueuePairControl::connect`].
///
/// Our packets are numbered from 0, and a send that finds no receive is repeated for ever.
#[derive(Clone, Copy, Debug)]
pub struct Route {
    port: Port,
    source: Gid,
    qp_num: u32,
    lid: u16,
    gid: Ipv6Addr,
    psn: u32,
    mtu: u32,
    ack_timeout: Duration,
    rnr_timer: Duration,
    traffic_class: u8,
    service_level: u8,
}

impl Route {
    /// From `source` on `port` to the peer's queue pair. InfiniBand goes by `lid`, and RoCE by `gid`.
    pub fn new(port: &Port, source: &Gid, qp_num: u32, lid: u16, gid: Ipv6Addr) -> Self {
        let (ack_timeout, rnr_timer) = (Duration::from_millis(500), Duration::from_millis(1));
        Self {
            port: *port,
            source: *source,
            qp_num,
            lid,
            gid,
            psn: 0,
            mtu: port.mtu,
            ack_timeout,
            rnr_timer,
            traffic_class: 0,
            service_level: 0,
        }
    }

    /// The number of the peer's first packet: 0 by default.
    #[must_use]
    pub fn peer_psn(self, psn: u32) -> Self {
        Self { psn, ..self }
    }

    /// The path's MTU, which both ends must agree on: by default the port's.
    #[must_use]
    pub fn mtu(self, bytes: u32) -> Self {
        Self { mtu: bytes, ..self }
    }

    /// As for [`CmId::set_ack_timeout`](crate::CmId::set_ack_timeout) and
    /// [`QueuePairControl::set_min_rnr_timer`]: 500 ms and 1 ms by default.
    #[must_use]
    pub fn timeouts(self, ack_timeout: Duration, rnr_timer: Duration) -> Self {
        Self { ack_timeout, rnr_timer, ..self }
    }

    /// The traffic class of its IP or global route header: 0 by default.
    #[must_use]
    pub fn traffic_class(self, traffic_class: u8) -> Self {
        Self { traffic_class, ..self }
    }

    /// Its InfiniBand service level, from 0 to 15: 0 by default.
    #[must_use]
    pub fn service_level(self, service_level: u8) -> Self {
        Self { service_level, ..self }
    }

    fn check(&self) -> Result<()> {
        let Self { source, qp_num, lid, gid, psn, mtu, .. } = *self;
        let is_roce = source.kind != GidKind::InfiniBand;
        let why = if qp_num >= NUMBER_LIMIT || psn >= NUMBER_LIMIT {
            format!(
                "queue pair {qp_num:#x} or sequence number {psn:#x} has more than 24 bits; check their byte order"
            )
        } else if !mtu.is_power_of_two() || !(256..=self.port.mtu).contains(&mtu) {
            format!(
                "an MTU of {mtu} cannot be used; choose a power of two from 256 to {}",
                self.port.mtu
            )
        } else if !is_roce && lid == 0 {
            "the peer has no LID, and this port is InfiniBand; check that the peer's is too"
                .to_owned()
        } else if self.service_level > MAX_SERVICE_LEVEL {
            format!("there is no service level {}; choose from 0 to 15", self.service_level)
        } else if self.port.needs_global_header && !is_roce && gid.is_unspecified() {
            "the peer gave no GID, and this port needs one; have it choose a GID index".to_owned()
        } else if is_roce && gid.is_unspecified() {
            "the peer gave no GID, and RoCE needs one; have it choose a GID index".to_owned()
        } else if is_roce
            && gid.to_ipv4_mapped().is_some() != source.address.to_ipv4_mapped().is_some()
        {
            format!(
                "the peer's GID {gid} and ours, {}, differ in IP version; choose another at one end",
                source.address
            )
        } else {
            return Ok(());
        };
        Err(Error::invalid(why))
    }

    fn path(&self) -> sys::ibv_ah_attr {
        // Within one InfiniBand subnet a packet usually needs no global header.
        let same_subnet = self.gid.is_unspecified()
            || self.gid.segments()[..4] == self.source.address.segments()[..4];
        sys::ibv_ah_attr {
            grh: sys::ibv_global_route {
                dgid: sys::ibv_gid { raw: self.gid.octets() },
                sgid_index: self.source.index,
                hop_limit: HOP_LIMIT,
                traffic_class: self.traffic_class,
                ..Default::default()
            },
            dlid: self.lid,
            sl: self.service_level,
            is_global: (self.source.kind != GidKind::InfiniBand
                || !same_subnet
                || self.port.needs_global_header)
                .into(),
            port_num: self.port.number,
            ..Default::default()
        }
    }
}

impl OwnedQueuePair {
    /// Makes it ready for receives to be posted.
    pub(super) fn initialise(&self, port: &Port) -> Result<()> {
        let attr = sys::ibv_qp_attr {
            qp_state: sys::IBV_QPS_INIT,
            port_num: port.number,
            ..Default::default()
        };
        let mask = sys::IBV_QP_STATE
            | sys::IBV_QP_PKEY_INDEX
            | sys::IBV_QP_PORT
            | sys::IBV_QP_ACCESS_FLAGS;
        self.modify(attr, mask, "initialise a queue pair")
    }
}

impl QueuePairControl {
    /// Connects a queue pair that was made [unconnected](super::QueuePair::unconnected). It sends
    /// nothing, and on RoCE it blocks while the kernel finds the peer's Ethernet address.
    ///
    /// # Errors
    ///
    /// A route that is out of range, or that leads nowhere. iWARP cannot connect this way.
    pub fn connect(&self, route: &Route) -> Result<()> {
        route.check()?;
        let receiving = sys::ibv_qp_attr {
            qp_state: sys::IBV_QPS_RTR,
            path_mtu: (route.mtu / 128).ilog2(),
            dest_qp_num: route.qp_num,
            rq_psn: route.psn,
            max_dest_rd_atomic: 1,
            min_rnr_timer: rnr_timer::code(route.rnr_timer),
            ah_attr: route.path(),
            ..Default::default()
        };
        let mask = sys::IBV_QP_STATE
            | sys::IBV_QP_AV
            | sys::IBV_QP_PATH_MTU
            | sys::IBV_QP_DEST_QPN
            | sys::IBV_QP_RQ_PSN
            | sys::IBV_QP_MAX_DEST_RD_ATOMIC
            | sys::IBV_QP_MIN_RNR_TIMER;
        self.0.modify(
            receiving,
            mask,
            &format!("reach {} from {}", route.gid, route.source.address),
        )?;
        let sending = sys::ibv_qp_attr {
            qp_state: sys::IBV_QPS_RTS,
            timeout: ack_timeout_exponent(route.ack_timeout),
            retry_cnt: MAX_RETRY_COUNT,
            rnr_retry: MAX_RNR_RETRY_COUNT,
            max_rd_atomic: 1,
            ..Default::default()
        };
        let mask = sys::IBV_QP_STATE
            | sys::IBV_QP_TIMEOUT
            | sys::IBV_QP_RETRY_CNT
            | sys::IBV_QP_RNR_RETRY
            | sys::IBV_QP_SQ_PSN
            | sys::IBV_QP_MAX_QP_RD_ATOMIC;
        self.0.modify(sending, mask, "make a queue pair ready to send")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn within_a_subnet_only_a_port_that_demands_it_gets_a_global_header() {
        let address = "fe80::1".parse().unwrap();
        let source = Gid { index: 0, address, kind: GidKind::InfiniBand, interface: None };
        for needs_global_header in [false, true] {
            let (mtu, max_message_size) = (4096, 1 << 30);
            let port = Port {
                number: 1,
                lid: 1,
                is_active: true,
                mtu,
                max_message_size,
                needs_global_header,
            };
            let to = |gid: &str| Route::new(&port, &source, 7, 2, gid.parse().unwrap());
            let path = to("fe80::2").traffic_class(104).service_level(3).path();
            assert_eq!(
                (path.is_global == 1, path.grh.traffic_class, path.sl),
                (needs_global_header, 104, 3)
            );
            assert_eq!(to("::").check().is_err(), needs_global_header);
        }
    }
}

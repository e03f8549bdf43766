//! What the generated bindings leave out or keep opaque. The layout check covers these too.

#![allow(non_camel_case_types)]

use std::ffi::{c_int, c_uint};

pub(crate) const IBV_QPF_GRH_REQUIRED: u8 = 1;
pub(crate) const RDMA_OPTION_IB_PATH: c_uint = 1;
/// `IBV_PATH_FLAG_GMP`, `IBV_PATH_FLAG_PRIMARY` and `IBV_PATH_FLAG_BIDIRECTIONAL`.
pub(crate) const PRIMARY_PATH_FLAGS: u32 = 1 | 2 | 40;

/// `struct ibv_sa_path_rec`. Its byte arrays are in network order.
#[derive(Clone, Copy, Debug)]
#[repr(C, align(8))]
pub(crate) struct path_rec {
    pub(crate) dgid: [u8; 16],
    pub(crate) sgid: [u8; 16],
    pub(crate) dlid: [u8; 2],
    pub(crate) slid: [u8; 2],
    pub(crate) raw_traffic: c_int,
    pub(crate) flow_label: [u8; 4],
    pub(crate) hop_limit: u8,
    pub(crate) traffic_class: u8,
    pub(crate) reversible: c_int,
    pub(crate) numb_path: u8,
    _padding: u8,
    pub(crate) pkey: [u8; 2],
    pub(crate) sl: u8,
    pub(crate) mtu_selector: u8,
    pub(crate) mtu: u8,
    pub(crate) rate_selector: u8,
    pub(crate) rate: u8,
    pub(crate) packet_life_time_selector: u8,
    pub(crate) packet_life_time: u8,
    pub(crate) preference: u8,
}

//! Tests against async-rdma as it is published. Each needs a device.

mod adapter;
mod jemalloc;
mod plain;
mod support;

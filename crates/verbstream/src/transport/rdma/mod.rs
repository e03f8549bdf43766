//! Everything that runs on an RDMA device: `rdma://` in both its modes, and `rdma-ud://`.

mod cm;
mod listening;
mod one_sided;
mod open;
pub mod plain;
mod rc;
mod removals;
mod requests;
mod srq;
pub(crate) mod ud;

pub(crate) use open::{connect, listen};

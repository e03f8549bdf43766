//! Remote memory on one connection: what is registered, what is exposed, and what is under way.
//!
//! The connection owns every verbs object, and a user's handles only name them. So all of them go
//! when it does, and a future that is dropped or forgotten frees nothing that the device still has.
//! Requests share the send queue with messages, in slots of their own, and the last of each chain is signalled.

mod abilities;
mod grants;
mod operation;
mod receipts;
mod sharing;
mod state;

pub(super) use abilities::Abilities;
pub(super) use grants::Grant;
pub(super) use state::OneSided;

//! Large messages, and the memory that a listener's peers share.
//!
//! A large message is a loan: a range of the sender's [`pool`], which a transport's [`Carrier`] takes
//! to the same place in the receiver's. Where that cannot be had it goes in pieces. Both ways draw on
//! one [`Budget`].

mod account;
mod arrivals;
mod budget;
mod carrier;
mod lender;
mod peer_pool;
mod pool;
mod stall;
mod window;

pub(crate) use account::{Account, Charge};
pub(crate) use arrivals::Usage;
pub(crate) use budget::Budget;
pub(crate) use carrier::{Carrier, LoanStatuses, Outgoing, Paging, Terms};
pub(crate) use lender::{Found, Lender, Want};
pub(crate) use peer_pool::{News, PeerLoan, PeerPool};
pub(crate) use pool::PoolRange;
pub(crate) use stall::Stall;

//! `rdma-ud://`, in the lab. Its link loses nothing, so a datagram that finds a slot arrives.

mod addressing;
mod faults;
mod multicast;
mod receiving;
mod sending;
mod support;

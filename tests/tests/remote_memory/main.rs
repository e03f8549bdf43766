//! Remote memory. All but the descriptor's bytes and the refusal over `shm://` need the lab.

mod cancellation;
mod descriptors;
mod faults;
mod handles;
mod immediates;
mod operations;
mod ranges;
mod slow_link;
mod support;

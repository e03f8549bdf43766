//! Remote memory, by every way that a connection has.

#[macro_use]
mod support;

mod cancellation;
mod descriptors;
mod faults;
mod handles;
mod immediates;
mod operations;
mod ranges;
mod served;
mod shared;
mod slow_link;
mod spans;

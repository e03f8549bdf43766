//! One publisher and many subscribers, on every transport.

mod delivery;
mod endings;
mod lagging;
mod mapping;
mod support;

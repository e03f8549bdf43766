//! Tests against the two devices of the lab. Run them with `lab/test -p verbstream-verbs`.

#![allow(unsafe_code)]

mod buffers;
mod connections;
mod datagrams;
mod events;
mod raw_layer;
mod remote_memory;
mod resources;
mod shared_receives;
mod support;

//! Many peers in one queue, above the transports.
//!
//! Each peer is a source, which the queue drains under its own lock. It polls the peers that are busy and
//! leaves the others armed, so an idle peer costs nothing. It chooses among their messages only as it
//! hands them over, so that it can be fair, and can pause one.

mod idle_peers;
mod mailbox;
mod member;
mod members;
mod polling;
mod source;
mod task;
mod turns;
mod work_list;

//! `tcp://`: a link over one TCP connection.
//!
//! It keeps the link's credits, so that control messages never wait behind data that nobody reads.

mod carrier;
mod fabric;
mod handshake;
mod inbound;
mod landing;
mod listening;
mod liveness;
mod outbound;
mod window;

pub(crate) use handshake::{accept, connect, dial, receive, receive_hello, refuse, send, start};
pub(crate) use listening::{MAX_PEERS, TcpAcceptor, listen};

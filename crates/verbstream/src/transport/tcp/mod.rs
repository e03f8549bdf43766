//! `tcp://`: a link over one TCP connection.
//!
//! It keeps the link's credits, so that control messages never wait behind data that nobody reads.

mod carrier;
mod crowd;
mod fabric;
mod handshake;
mod inbound;
mod landing;
mod listening;
mod liveness;
mod outbound;
mod remote;
mod socket;
mod stream;
#[cfg(feature = "tls")]
mod tls;
mod window;

pub(crate) use crowd::Patience;
pub(crate) use handshake::{accept, connect, greet, receive_hello, start};
pub(crate) use listening::{MAX_PEERS, TcpAcceptor, listen};
pub(crate) use stream::Stream;

//! The transports that this binary runs itself.

pub(crate) mod byte_stream;
pub(crate) mod cache_line;
pub(crate) mod echo;
pub(crate) mod eventfd;
pub(crate) mod fan_in;
pub(crate) mod framed;
pub(crate) mod key_value;
pub(crate) mod long_path;
mod mapping;
pub(crate) mod options;
pub(crate) mod remote_memory;
mod rendezvous;
pub(crate) mod ring;
pub(crate) mod spans;
mod tls;
pub(crate) mod udp;
pub(crate) mod verbstream;
pub(crate) mod zmq;

//! Reading and writing a peer's memory, with no help from its program, on any connection.
//!
//! One end [exposes](RemoteMemory::expose_shared) a region and sends its [`Descriptor`] in a message.
//! The other then reads and writes it through [`Buffer`]s, and changes its words atomically.
//!
//! ```
//! use verbstream::remote::{Access, Descriptor, SharedRegion, Span};
//!
//! # #[tokio::main]
//! # async fn main() -> verbstream::Result<()> {
//! let (owner, peer) = verbstream::Connection::pair()?;
//! let ((_, tx), (mut rx, peer_tx)) = (owner.into_split(), peer.into_split());
//! let region = SharedRegion::from_bytes("world, hello".into())?;
//! let exposure = tx.remote_memory()?.expose_shared(&region, 0..region.len(), Access::READ).await?;
//! tx.send(&exposure.descriptor().to_bytes()).await?;
//!
//! let from = Descriptor::from_bytes(&rx.recv().await?.unwrap())?;
//! let memory = peer_tx.remote_memory()?;
//! let buffer = memory.pool(1, 11).await?.acquire().await;
//! let buffer = memory.read_spans(from, &[Span::new(7, 0, 5), Span::new(6, 5, 1), Span::new(0, 6, 5)], buffer).await?;
//! assert_eq!(&buffer[..], b"hello world");
//! # Ok(()) }
//! ```

mod access;
mod buffer;
mod descriptor;
mod device;
mod direct;
mod exposure;
mod memory;
mod operations;
mod racy;
mod region;
mod served;
mod shared;
mod work;

pub use access::Access;
pub(crate) use buffer::Registration;
pub use buffer::{Buffer, BufferPool};
pub use descriptor::Descriptor;
pub(crate) use device::{Exposed, Grant, RemoteDevice, SlowCall, Terms, unique_id};
pub use exposure::{Exposure, SharedExposure};
pub use memory::RemoteMemory;
pub(crate) use operations::MessageQueue;
pub use region::Region;
pub(crate) use served::{Channel, Served};
pub use shared::SharedRegion;
pub use work::Span;
pub(crate) use work::{Outcome, Verb, Work};

//! Reading and writing a peer's memory over `rdma://`, with no copy and no help from its program.
//!
//! One end [exposes](RemoteMemory::expose) a [`Region`] and sends its [`Descriptor`] in a message.
//! The other then reads and writes it through [`Buffer`]s, and changes its words atomically.
//!
//! ```no_run
//! use verbstream::remote::{Access, Descriptor, Region};
//! use verbstream::{RecvQueue, Result, SendQueue};
//!
//! async fn offer(tx: SendQueue, mut rx: RecvQueue) -> Result<()> {
//!     let mut region = Region::new(5)?;
//!     region.copy_from_slice(b"hello");
//!     let exposure = tx.remote_memory()?.expose(region, Access::READ).await?;
//!     tx.send(&exposure.descriptor().to_bytes()).await?;
//!     rx.recv().await?; // The peer is done, and dropping `exposure` revokes it.
//!     Ok(())
//! }
//!
//! async fn fetch(tx: SendQueue, message: &[u8]) -> Result<()> {
//!     let memory = tx.remote_memory()?;
//!     let pool = memory.pool(8, 5).await?;
//!     let buffer = memory.read(Descriptor::from_bytes(message)?, 0, pool.acquire().await).await?;
//!     assert_eq!(&buffer[..], b"hello");
//!     tx.send(b"done").await
//! }
//! ```

mod access;
mod buffer;
mod descriptor;
mod device;
mod exposure;
mod memory;
mod region;
mod volatile;
mod work;

pub use access::Access;
pub(crate) use buffer::Registration;
pub use buffer::{Buffer, BufferPool};
pub use descriptor::Descriptor;
pub(crate) use device::{Granted, RemoteDevice, SlowCall};
pub use exposure::Exposure;
pub use memory::RemoteMemory;
pub use region::Region;
pub(crate) use work::{Outcome, Work};

//! Owned libibverbs and rdma_cm objects, for any runtime or none.
//!
//! The two libraries are loaded on first use, so building needs only Rust, and a program starts on
//! a machine without them. Every handle is `Send + Sync` and keeps what it was made from alive, so
//! handles may be dropped in any order. If a device refuses to let go of memory, that memory is
//! leaked rather than freed.
//!
//! No call waits for the network. [`CompletionChannel`] and [`CmChannel`] are non-blocking
//! descriptors to give to a reactor, and [`DeviceEvents`] wakes a [`Waker`](std::task::Waker).
//!
//! Work is posted through one of two layers. [`QueuePair`] is safe: it owns each [`Buffer`] for as
//! long as the device does. Beneath it, [`raw`] leaves that to a caller who manages a
//! [`MemoryRegion`] itself. Reads, writes, atomics and the binding of a [`MemoryWindow`] are posted
//! there too.
//!
//! A child of `fork` must neither use nor drop the handles that it inherits.
//!
//! # Example
//!
//! Accepting a connection request, with receives in place before the peer can send:
//!
//! ```no_run
//! use std::sync::Arc;
//! use verbstream_verbs::{
//!     Capacity, CmId, CompletionQueue, ConnectParams, Memory, ProtectionDomain, QueuePair, Result,
//! };
//!
//! fn accept(request: &CmId) -> Result<(QueuePair, CompletionQueue)> {
//!     let device = request.device()?;
//!     let domain = ProtectionDomain::new(&device)?;
//!     let cq = CompletionQueue::new(&device, 32)?;
//!     let mut qp = QueuePair::new(request, &domain, &cq, &cq, Capacity::new(16, 16))?;
//!
//!     let region = domain.register(Arc::new(Memory::new(16 * 4096)?))?;
//!     qp.post_receives(&mut region.into_buffers(16)?)?;
//!     request.accept(&ConnectParams::new())?;
//!     Ok((qp, cq))
//! }
//! ```

mod buffer;
mod cm;
mod completion_channel;
mod completion_queue;
mod datagram;
mod device;
mod device_events;
mod error;
mod gid;
mod key;
mod lock_budget;

mod memory_region;
mod memory_window;
mod packet;
mod placement;
mod protection_domain;
mod queue_pair;
pub mod raw;
mod remote_access;
mod sys;
mod work_completion;

pub use buffer::Buffer;
pub use cm::{CmChannel, CmEvent, CmId, CmIdKey, ConnectParams, Path, release_removed_devices};
pub use completion_channel::CompletionChannel;
pub use completion_queue::CompletionQueue;
pub use datagram::{AddressHandle, DatagramHeader, Destination, Membership, Participation};
pub use device::{Device, DeviceLimits, Port, Transport};
pub use device_events::{DeviceEvent, DeviceEvents};
pub use error::{Error, ErrorKind, Result};
pub use gid::{Gid, GidKind};
pub use lock_budget::LockBudget;
pub use memory_region::MemoryRegion;
pub use memory_window::MemoryWindow;
pub use packet::{EthernetPort, FlowRule};
pub use placement::Placement;
pub use protection_domain::ProtectionDomain;
pub use queue_pair::{QueuePair, Signal};
pub use raw::control::{Capacity, QueuePairControl};
pub use raw::probe::Abilities;
pub use raw::route::Route;
pub use remote_access::{RemoteAccess, RemoteAddress};
#[doc(inline)]
pub use verbstream_pages::Memory;
pub use work_completion::{Opcode, Status, WorkCompletion};

//! Capture files: the UDP packets of pcap and pcapng in, and pcapng out.
//!
//! ```
//! use std::time::SystemTime;
//! use verbstream_udp::capture::{Reader, Writer};
//!
//! let (from, to) = ("192.0.2.1:5000".parse()?, "239.1.1.1:7148".parse()?);
//! let mut writer = Writer::new(Vec::new())?;
//! writer.write(b"hello", from, to, SystemTime::now())?;
//! let file = writer.finish()?;
//!
//! let mut reader = Reader::new(&file[..])?;
//! while let Some(packet) = reader.next_packet()? {
//!     assert_eq!((packet.payload, packet.destination), (&b"hello"[..], to));
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod compression;
mod error;
mod held;
mod input;
mod link;
mod partial;
mod pcap;
mod pcapng;
mod reader;
mod reassembly;
mod tally;
mod tunnel;
mod writer;

pub use error::Error;
pub use reader::{Packet, Reader};
pub use tally::{Drops, Protocol};
pub use writer::Writer;

use std::time::SystemTime;

/// What a file says about one frame, whose bytes are in the input's `kept`.
struct Record {
    interface: u32,
    link_type: u16,
    timestamp: Option<SystemTime>,
    /// The capture kept fewer bytes than were on the wire.
    snapped: bool,
}

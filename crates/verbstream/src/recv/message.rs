//! Messages, borrowed and owned.

use std::fmt;
use std::ops::{Deref, Range};

use bytes::Bytes;

use super::Run;

/// A message of a [`Batch`](crate::Batch), read in place. It derefs to its payload.
#[derive(Clone, Copy)]
pub struct MessageRef<'a> {
    payload: &'a [u8],
    run: &'a Run,
}

impl<'a> MessageRef<'a> {
    #[inline]
    pub(super) fn new(run: &'a Run, index: usize) -> Option<Self> {
        run.message(index).map(|payload| Self { payload, run })
    }

    /// The payload, for as long as the batch is borrowed.
    #[inline]
    pub fn payload(&self) -> &'a [u8] {
        self.payload
    }

    /// An owned message: a copy, unless the message is on the heap already.
    pub fn to_message(&self) -> Message {
        Message(
            self.run.shareable().cloned().unwrap_or_else(|| Bytes::copy_from_slice(self.payload)),
        )
    }
}

/// An owned message. It may be kept for ever, and never stalls its queue. It derefs to its payload.
#[derive(Clone)]
pub struct Message(Bytes);

impl Message {
    /// The payload.
    pub fn payload(&self) -> &[u8] {
        &self.0
    }

    /// The payload, without a copy.
    pub fn into_bytes(self) -> Bytes {
        self.0
    }

    pub(super) fn from_run(run: &Run, indices: Range<usize>) -> impl Iterator<Item = Self> {
        indices.filter_map(|index| MessageRef::new(run, index)).map(|message| message.to_message())
    }
}

impl From<Message> for Bytes {
    fn from(message: Message) -> Self {
        message.0
    }
}

impl From<Message> for Vec<u8> {
    fn from(message: Message) -> Self {
        message.0.into()
    }
}

macro_rules! act_as_payload {
    ($type:ty, $name:literal) => {
        impl Deref for $type {
            type Target = [u8];

            #[inline]
            fn deref(&self) -> &[u8] {
                self.payload()
            }
        }

        impl AsRef<[u8]> for $type {
            #[inline]
            fn as_ref(&self) -> &[u8] {
                self.payload()
            }
        }

        /// Compares payloads.
        impl<T: AsRef<[u8]> + ?Sized> PartialEq<T> for $type {
            fn eq(&self, other: &T) -> bool {
                self.payload() == other.as_ref()
            }
        }

        impl Eq for $type {}

        impl fmt::Debug for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                let start = self[..self.len().min(32)].escape_ascii();
                write!(f, "{}({} bytes, starting \"{start}\")", $name, self.len())
            }
        }
    };
}

act_as_payload!(MessageRef<'_>, "MessageRef");
act_as_payload!(Message, "Message");

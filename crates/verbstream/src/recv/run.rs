//! The entry of the pre-fetch buffer: messages of one length at even distances.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Arc;

use bytes::Bytes;

use super::Details;

/// A run's claim on its transport's window, which the transport gets back when the run is read.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Lease {
    /// A send context, or a receive slot.
    pub(crate) place: usize,
    /// In a ring, the position below which nothing is needed after this run.
    pub(crate) mark: u64,
}

#[derive(Debug)]
enum Backing {
    Window(Lease),
    Heap(Bytes),
}

/// Where the messages of a run lie in its bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shape {
    pub(crate) len: usize,
    pub(crate) stride: u32,
    pub(crate) count: u32,
}

impl Shape {
    #[inline]
    fn extent(self) -> usize {
        (self.count as usize - 1) * self.stride as usize + self.len
    }
}

#[derive(Debug)]
pub(crate) struct Run {
    start: NonNull<u8>,
    shape: Shape,
    backing: Backing,
    pub(crate) details: Option<Arc<Details>>,
}

// SAFETY: a run only reads bytes that nobody writes while it lives.
unsafe impl Send for Run {}
// SAFETY: as above.
unsafe impl Sync for Run {}

impl Run {
    /// # Safety
    ///
    /// `start` must be valid for the whole `shape`, which holds at least one message. The bytes
    /// must stay so, and unchanged, until the source gets `lease` back or is dropped.
    #[inline]
    pub(crate) unsafe fn in_window(start: NonNull<u8>, shape: Shape, lease: Lease) -> Self {
        Self { start, shape, backing: Backing::Window(lease), details: None }
    }

    pub(crate) fn on_heap(bytes: Bytes, shape: Shape) -> Self {
        assert!(shape.count > 0 && shape.extent() <= bytes.len());
        let start = NonNull::from(&bytes[..]).cast();
        Self { start, shape, backing: Backing::Heap(bytes), details: None }
    }

    pub(crate) fn lone(message: Bytes) -> Self {
        let shape = Shape { len: message.len(), stride: 0, count: 1 };
        Self::on_heap(message, shape)
    }

    #[inline]
    #[allow(dead_code)]
    pub(crate) fn with_details(self, details: Arc<Details>) -> Self {
        Self { details: Some(details), ..self }
    }

    #[inline]
    pub(crate) fn count(&self) -> usize {
        self.shape.count as usize
    }

    #[inline]
    pub(crate) fn len_each(&self) -> usize {
        self.shape.len
    }

    #[inline]
    pub(crate) fn lease(&self) -> Option<Lease> {
        match self.backing {
            Backing::Window(lease) => Some(lease),
            Backing::Heap(_) => None,
        }
    }

    /// What the run costs on the heap, itself included, so that empty messages have a bound too.
    pub(crate) fn heap_cost(&self) -> usize {
        self.count() * self.len_each() + size_of::<Self>()
    }

    #[inline]
    pub(crate) fn message(&self, index: usize) -> Option<&[u8]> {
        // SAFETY: the message is inside the shape, which both constructors vouch for. A run in a
        // window is reachable only through its queue, which keeps the source alive.
        (index < self.count()).then(|| unsafe {
            std::slice::from_raw_parts(
                self.start.as_ptr().add(index * self.shape.stride as usize),
                self.shape.len,
            )
        })
    }

    /// The run's only message, if it can be shared without a copy.
    pub(crate) fn shareable(&self) -> Option<&Bytes> {
        match &self.backing {
            Backing::Heap(bytes) if self.shape.count == 1 => Some(bytes),
            _ => None,
        }
    }

    pub(crate) fn copied_to_heap(&self) -> Self {
        let mut packed = Vec::with_capacity(self.count() * self.len_each());
        (0..)
            .map_while(|index| self.message(index))
            .for_each(|message| packed.extend_from_slice(message));
        let shape = Shape { stride: self.shape.len as u32, ..self.shape };
        Self { details: self.details.clone(), ..Self::on_heap(packed.into(), shape) }
    }
}

//! The entry of the pre-fetch buffer: messages of one length at even distances.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Arc;

use bytes::Bytes;

use super::lender::LentSlot;
use super::peer::Peer;
use super::{Metadata, SlotLender};

/// A run's claim on its transport's window, which the transport gets back when the run is read.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Lease {
    /// A send context, or a receive slot.
    pub(crate) index: usize,
    /// In a ring, the position below which nothing is needed after this run.
    pub(crate) mark: u64,
}

#[derive(Debug)]
enum Backing {
    Window(Lease),
    /// A window whose slots may be lent.
    Slot(Lease, Arc<SlotLender>),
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
    pub(crate) metadata: Option<Arc<Metadata>>,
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
        Self { start, shape, backing: Backing::Window(lease), metadata: None }
    }

    /// Messages in slot `lease.index` of the memory of `lender`.
    ///
    /// # Safety
    ///
    /// As for [`in_window`](Self::in_window), and after that until `lender` has let go of the slot.
    #[inline]
    pub(crate) unsafe fn in_slot(
        start: NonNull<u8>,
        shape: Shape,
        lease: Lease,
        lender: Arc<SlotLender>,
    ) -> Self {
        Self { start, shape, backing: Backing::Slot(lease, lender), metadata: None }
    }

    pub(crate) fn on_heap(bytes: Bytes, shape: Shape) -> Self {
        assert!(shape.count > 0 && shape.extent() <= bytes.len());
        let start = NonNull::from(&bytes[..]).cast();
        Self { start, shape, backing: Backing::Heap(bytes), metadata: None }
    }

    pub(crate) fn lone(message: Bytes) -> Self {
        let shape = Shape { len: message.len(), stride: 0, count: 1 };
        Self::on_heap(message, shape)
    }

    #[inline]
    pub(crate) fn with_details(self, metadata: Arc<Metadata>) -> Self {
        Self { metadata: Some(metadata), ..self }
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
            Backing::Window(lease) | Backing::Slot(lease, _) => Some(lease),
            Backing::Heap(_) => None,
        }
    }

    #[inline]
    pub(crate) fn peer(&self) -> Option<&Peer> {
        self.metadata.as_ref()?.peer.as_ref()
    }

    /// The length of a message that was put together from pieces; 0 for any other run.
    #[inline]
    pub(crate) fn assembled_len(&self) -> usize {
        if self.shape.stride == 0 { self.shape.len } else { 0 }
    }

    /// What the run costs on the heap, itself included, so that empty messages have a bound too.
    pub(crate) fn heap_cost(&self) -> usize {
        self.count() * self.len_each() + size_of::<Self>()
    }

    #[inline]
    pub(crate) fn message(&self, index: usize) -> Option<&[u8]> {
        // SAFETY: the message is inside the shape, which the constructors vouch for. A run in a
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

    /// One of the run's messages where it lies, if its slot can be spared.
    #[inline]
    pub(super) fn lend(&self, message: &[u8]) -> Option<LentSlot> {
        let Backing::Slot(lease, lender) = &self.backing else { return None };
        let offset = message.as_ptr().addr().checked_sub(self.start.addr().get())?;
        assert!(offset + message.len() <= self.shape.extent());
        // SAFETY: the message is in that slot, and a run that can be borrowed is not released.
        unsafe { lender.lend(lease.index, message) }
    }

    /// `None` if there is no memory for the copy.
    pub(crate) fn try_copy_to_heap(&self) -> Option<Self> {
        let mut packed = Vec::new();
        packed.try_reserve_exact(self.count() * self.len_each()).ok()?;
        // Eight bytes of a peer's can hold thousands of empty messages, so those take no step each.
        if self.len_each() > 0 {
            (0..)
                .map_while(|index| self.message(index))
                .for_each(|message| packed.extend_from_slice(message));
        }
        let shape = Shape { stride: self.shape.len as u32, ..self.shape };
        Some(Self { metadata: self.metadata.clone(), ..Self::on_heap(packed.into(), shape) })
    }
}

//! The tables that say where messages of mixed lengths lie, kept for use again.

use verbstream_proto::Span;

/// The most messages in a run of mixed lengths. What a run costs is then small beside theirs.
pub(crate) const MAX_SPANS: usize = 64;
/// A run of this few takes a small table, so that no peer can make tables much larger than its data.
const FEW_SPANS: usize = 8;

/// The open table, and those that runs have given back. They are as many as once waited together.
#[derive(Debug)]
pub(super) struct SpanTables {
    open: Box<[Span]>,
    /// The small ones, and then the large.
    spare: [Vec<Box<[Span]>>; 2],
}

impl SpanTables {
    /// Traffic of one length uses only the open table, so it never allocates.
    pub(super) fn new() -> Self {
        Self { open: Box::new([Span::default(); MAX_SPANS]), spare: Default::default() }
    }

    /// The table to fill, of [`MAX_SPANS`].
    #[inline]
    pub(super) fn open(&mut self) -> &mut [Span] {
        if self.open.is_empty() {
            self.open = self.spare_of(MAX_SPANS);
        }
        &mut self.open
    }

    /// A table that starts with the first `count` of the open one.
    #[inline]
    pub(super) fn take(&mut self, count: usize) -> Box<[Span]> {
        if count > FEW_SPANS {
            return std::mem::take(&mut self.open);
        }
        let mut table = self.spare_of(FEW_SPANS);
        table.copy_from_slice(&self.open[..FEW_SPANS]);
        table
    }

    pub(super) fn give_back(&mut self, table: Box<[Span]>) {
        self.spare[usize::from(table.len() > FEW_SPANS)].push(table);
    }

    pub(super) fn shrink(&mut self) {
        self.spare = Default::default();
    }

    fn spare_of(&mut self, len: usize) -> Box<[Span]> {
        let spare = self.spare[usize::from(len > FEW_SPANS)].pop();
        spare.unwrap_or_else(|| vec![Span::default(); len].into())
    }
}

//! A right factor that is read where it lies. Each layer of a panel is packed into the cache just before it is used, so
//! the factor passes through memory once, and not three times.

use std::ops::Range;

use crate::copy::{Block, copy};
use crate::simd::Isa;
use crate::{F32, Layout};

/// The strides of a factor `[batch.., depth, columns]`, in bytes.
#[derive(Clone, Copy)]
pub(super) struct Unpacked {
    pub depth: isize,
    pub column: isize,
}

impl Unpacked {
    pub fn new(right: &Layout) -> Self {
        assert_eq!(right.dtype.size() as isize, F32);
        Self { depth: right.stride_from_end(2), column: right.stride_from_end(1) }
    }

    /// Whether each column is contiguous, as in the weight of a linear layer of PyTorch.
    pub fn lies_along_depth(self) -> bool {
        self.depth == F32
    }

    /// Writes the rows `span` of the first `columns` columns at `from` into a `panel` of `width`.
    ///
    /// # Safety
    /// The factor must have these elements, and the panel room for `width` floats in each of these rows.
    pub unsafe fn pack(
        self,
        isa: Isa,
        panel: *mut u8,
        width: usize,
        from: *mut u8,
        span: Range<usize>,
        columns: usize,
    ) {
        let to = Block { start: panel, row: width as isize * F32, column: F32 };
        let from = Block { start: from, row: self.depth, column: self.column }.from(span.start, 0);
        // SAFETY: the caller vouches for both blocks.
        unsafe { copy(isa, to, from, [span.len(), columns], F32 as usize) };
    }
}

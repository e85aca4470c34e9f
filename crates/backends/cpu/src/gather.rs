//! Gather: embedding lookups and other reads by index.

use std::ops::Range;

use schwann_ir::{DType, EvalError};

use crate::copy::{Matrix, copy};
use crate::loop_nest::{Axis, Pointers, Space};
use crate::simd::Isa;
use crate::{Context, Job, Kernel, Layout, Split, Work};

/// Looks elements up by index.
///
/// The operands are the output, the table and the `int64` indices, all in the output's shape. The
/// table has one more axis at the end: the one that the indices select from.
#[derive(Debug)]
pub struct Gather;

impl Kernel for Gather {
    fn bind(&self, operands: &[Layout], context: Context) -> Box<dyn Job> {
        let [output, table, indices] = operands else {
            panic!("a gather has three operands")
        };
        assert!(
            table.dtype == output.dtype
                && indices.dtype == DType::I64
                && table.rank() == output.rank() + 1
        );
        let all = Space::of(operands, 0..output.rank());
        // Where one index serves a whole row, the row is copied at once.
        let (lookups, row) = if all.inner.strides[2] == 0 {
            (Space::new(all.outer), all.inner)
        } else {
            (all, Axis::UNIT)
        };
        let chunks = Split::for_threads(lookups.len(), 8 + row.len / 2, context.threads);
        let entries = Axis::only(operands, 1, output.rank());
        Box::new(GatherJob {
            isa: context.isa,
            lookups,
            row,
            entries,
            chunks,
            size: output.dtype.size(),
        })
    }
}

struct GatherJob {
    isa: Isa,
    lookups: Space,
    row: Axis,
    entries: Axis,
    chunks: Split,
    size: usize,
}

impl Job for GatherJob {
    fn work(&self) -> Work {
        Work {
            chunks: self.chunks.parts,
            scratch: 0,
            flops: 0,
        }
    }

    unsafe fn run(&self, chunk: usize, operands: &Pointers, _: *mut u8) -> Result<(), EvalError> {
        let points = self.chunks.range(chunk);
        if self.row.len == 1 {
            // SAFETY: the type has the size of an element, and no other chunk has these points.
            return unsafe {
                match self.size {
                    1 => self.elements::<u8>(operands, points),
                    2 => self.elements::<u16>(operands, points),
                    4 => self.elements::<u32>(operands, points),
                    _ => self.elements::<u64>(operands, points),
                }
            };
        }
        let mut cursor = self.lookups.cursor(*operands, points.start);
        for _ in points {
            let at = cursor.step();
            // SAFETY: the cursor is at an element of the indices.
            let index = unsafe { at.0[2].cast::<i64>().read_unaligned() };
            let at = at.advance(
                &self.entries.strides,
                resolve_index(index, self.entries.len)?,
            );
            let block = |operand: usize| Matrix {
                start: at.0[operand],
                row_stride: 0,
                column_stride: self.row.strides[operand],
            };
            // SAFETY: the index was checked, so both rows lie within their operands.
            unsafe { copy(self.isa, block(0), block(1), [1, self.row.len], self.size) };
        }
        Ok(())
    }
}

impl GatherJob {
    unsafe fn elements<T>(
        &self,
        operands: &Pointers,
        points: Range<usize>,
    ) -> Result<(), EvalError> {
        let strides = self.lookups.inner.strides;
        let entries = self.entries;
        for (at, len) in self.lookups.runs(*operands, points) {
            for step in 0..len as isize {
                let [output, table, index] =
                    [0, 1, 2].map(|operand| at.0[operand].wrapping_offset(step * strides[operand]));
                // SAFETY: the run has this point, and once the index is checked the table has its
                // entry.
                unsafe {
                    let entry =
                        resolve_index(index.cast::<i64>().read_unaligned(), entries.len)? as isize;
                    let element = table.offset(entry * entries.strides[1]).cast::<T>();
                    output.cast::<T>().write_unaligned(element.read_unaligned());
                }
            }
        }
        Ok(())
    }
}

/// The entry that `index` names in an axis of `size`. A negative index counts from the end.
#[inline]
pub(crate) fn resolve_index(index: i64, size: usize) -> Result<usize, EvalError> {
    let entry = if index < 0 {
        index + size as i64
    } else {
        index
    };
    if (0..size as i64).contains(&entry) {
        Ok(entry as usize)
    } else {
        Err(EvalError::IndexOutOfRange { index, size })
    }
}

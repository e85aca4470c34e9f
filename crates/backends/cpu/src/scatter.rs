//! Writes or accumulates rows at given indices, in the order of the indices.

use schwann_ir::ops::Reduction;
use schwann_ir::{DType, EvalError};

use crate::copy::{Matrix, copy};
use crate::gather::resolve_index;
use crate::loop_nest::{Axis, Pointers, Space};
use crate::sequential::{Number, Sequential, typed};
use crate::simd::Isa;
use crate::{Context, Job, Kernel, Layout, Split, Work};

/// So many consecutive entries belong to one chunk.
const RUN: usize = 4;
/// The fewest elements of an entry for which a scatter is shared among threads.
const MIN_SHARED_ENTRY: usize = 64;

/// Writes updates `[m, ..]`, operand 2, into the output `[n, ..]`, at the entries that operand 1,
/// `int64[m]`, names. It replaces what is there, or else combines with it by the step of a
/// reduction.
#[derive(Debug)]
pub struct Scatter(pub Option<Reduction>);

impl Kernel for Scatter {
    fn bind(&self, operands: &[Layout], context: Context) -> Box<dyn Job> {
        let [output, indices, updates] = operands else {
            panic!("a scatter has three operands")
        };
        assert!(self.0.is_none() || Sequential::supports(output.dtype));
        assert!(updates.dtype == output.dtype && indices.dtype == DType::I64);
        assert_eq!(indices.shape[..], [updates.shape[0]]);
        let mut writes = Axis::only(operands, 1, 0);
        writes.strides[2] = updates.strides[0];
        let entry = Space::new(
            (1..output.rank()).map(|axis| Axis::of(operands, axis, |operand| operand == 2)),
        );
        // Every chunk reads all indices, so an entry has to be worth more than that.
        let cycles = if entry.len() < MIN_SHARED_ENTRY {
            0
        } else {
            entry.len() / 4
        };
        let runs = writes.len.div_ceil(RUN).min(context.threads);
        let chunks = Split::for_threads(runs, cycles * writes.len / runs.max(1), context.threads);
        Box::new(ScatterJob {
            chunks: chunks.parts,
            isa: context.isa,
            reduction: self.0,
            dtype: output.dtype,
            entries: Axis::only(operands, 0, 0),
            writes,
            entry,
        })
    }
}

/// The chunks divide the entries and not the writes, since indices may repeat, and then the order of
/// the writes matters.
struct ScatterJob {
    chunks: usize,
    isa: Isa,
    reduction: Option<Reduction>,
    dtype: DType,
    entries: Axis,
    writes: Axis,
    entry: Space,
}

impl Job for ScatterJob {
    fn work(&self) -> Work {
        Work {
            chunks: self.chunks,
            scratch: 0,
            flops: 0,
        }
    }

    unsafe fn run(&self, chunk: usize, operands: &Pointers, _: *mut u8) -> Result<(), EvalError> {
        for write in 0..self.writes.len {
            let at = operands.advance(&self.writes.strides, write);
            // SAFETY: the index exists, and once it is checked, so does the entry that it names.
            unsafe {
                let entry =
                    resolve_index(at.0[1].cast::<i64>().read_unaligned(), self.entries.len)?;
                if entry / RUN % self.chunks != chunk {
                    continue;
                }
                let at = at.advance(&self.entries.strides, entry);
                match self.reduction {
                    Some(how) => typed!(self.dtype, |T| self.combine::<T>(at, how)),
                    None => self.replace(at),
                }
            }
        }
        Ok(())
    }
}

impl ScatterJob {
    unsafe fn replace(&self, entry: Pointers) {
        for (at, len) in self.entry.runs(entry, 0..self.entry.len()) {
            let [to, from] = [0, 2].map(|operand| Matrix {
                start: at.0[operand],
                row_stride: 0,
                column_stride: self.entry.inner.strides[operand],
            });
            // SAFETY: the run lies within the entry and within its update.
            unsafe { copy(self.isa, to, from, [1, len], self.dtype.size()) };
        }
    }

    unsafe fn combine<T: Number>(&self, entry: Pointers, how: Reduction) {
        let mut cursor = self.entry.cursor(entry, 0);
        for _ in 0..self.entry.len() {
            let at = cursor.step();
            // SAFETY: the cursor is at an element of the entry and of its update.
            unsafe {
                let target = at.0[0].cast::<T>();
                let update = at.0[2].cast::<T>().read_unaligned();
                target.write_unaligned(T::narrow(T::combine(
                    how.combiner(),
                    target.read_unaligned().widen(),
                    update,
                )));
            }
        }
    }
}

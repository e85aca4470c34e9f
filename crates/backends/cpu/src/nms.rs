//! Non-maximum suppression.

use schwann_ir::{DType, EvalError};

use crate::loop_nest::{Axis, Pointers, Space};
use crate::simd::{Isa, MAX_LANES, Simd, Vector, dispatch};
use crate::{Context, F32, Job, Kernel, Layout, Split, Work};

const BOXES: usize = 1;
const CANDIDATES: usize = 2;
const THRESHOLD: usize = 3;
const LIMIT: usize = 4;

/// Computes [`ops::NonMaxSuppression`](schwann_ir::ops::NonMaxSuppression) for boxes of `f32` whose
/// corners are contiguous. The operands are the output, the boxes, the mask of candidates, the IoU
/// threshold and the most boxes to keep.
#[derive(Debug)]
pub struct NonMaxSuppression;

impl Kernel for NonMaxSuppression {
    fn bind(&self, operands: &[Layout], context: Context) -> Box<dyn Job> {
        let dtypes = [DType::Bool, DType::F32, DType::Bool, DType::F32, DType::I64];
        assert!(
            operands.iter().map(|operand| operand.dtype).eq(dtypes)
                && operands[BOXES].size_from_end(1) == 4
        );
        operands[BOXES].assert_f32_rows();
        let axis = |axis| Axis::of(operands, axis, |operand| operand <= CANDIDATES);
        let last = operands[0].rank() - 1;
        let lists = Space::new((0..last).map(axis));
        let list = axis(last);
        let chunks = Split::for_threads(lists.len(), 10 + 10 * list.len, context.threads);
        Box::new(NonMaxSuppressionJob {
            isa: context.isa,
            capacity: list.len.next_multiple_of(MAX_LANES),
            lists,
            list,
            chunks,
        })
    }
}

struct NonMaxSuppressionJob {
    isa: Isa,
    lists: Space,
    list: Axis,
    /// The scratch has four rows this long, for the sides of the boxes that were kept.
    capacity: usize,
    chunks: Split,
}

impl Job for NonMaxSuppressionJob {
    fn work(&self) -> Work {
        Work {
            chunks: self.chunks.parts,
            scratch: 4 * self.capacity * F32 as usize,
            flops: 0,
        }
    }

    unsafe fn run(
        &self,
        chunk: usize,
        operands: &Pointers,
        scratch: *mut u8,
    ) -> Result<(), EvalError> {
        for list in self.chunks.range(chunk) {
            // SAFETY: the list exists, and no other chunk has it.
            dispatch!(self.isa, |simd| unsafe {
                self.suppress(simd, self.lists.at(operands, list), scratch.cast())
            });
        }
        Ok(())
    }
}

impl NonMaxSuppressionJob {
    #[inline(always)]
    unsafe fn suppress<S: Simd>(&self, simd: S, list: Pointers, scratch: *mut f32) {
        let sides = [0, 1, 2, 3].map(|side| scratch.wrapping_add(side * self.capacity));
        let mut kept = 0;
        // SAFETY: each index lies within the list, and no more boxes are kept than it has.
        unsafe {
            let threshold = simd.splat(list.f32(THRESHOLD).read_unaligned());
            let limit = list.0[LIMIT].cast::<i64>().read_unaligned();
            for index in 0..self.list.len {
                let at = list.advance(&self.list.strides, index);
                let mut keeps = *at.0[CANDIDATES] != 0 && (kept as i64) < limit;
                if keeps {
                    let [a, b, c, d] = at.f32(BOXES).cast::<[f32; 4]>().read_unaligned();
                    let own = [a.min(c), b.min(d), a.max(c), b.max(d)];
                    for first in (0..kept).step_by(S::LANES) {
                        let mut others = [simd.splat(0.0); 4];
                        for (other, side) in others.iter_mut().zip(sides) {
                            *other = simd.load_first(
                                side.add(first),
                                S::LANES.min(kept - first),
                                simd.splat(f32::NAN),
                            );
                        }
                        let overlaps =
                            threshold.if_less(iou(own, others), simd.splat(1.0), simd.splat(0.0));
                        if simd.max_lane(overlaps) > 0.0 {
                            keeps = false;
                            break;
                        }
                    }
                    for (side, value) in sides.into_iter().zip(own) {
                        side.add(kept).write(value);
                    }
                }
                kept += usize::from(keeps);
                at.0[0].write(u8::from(keeps));
            }
        }
    }
}

/// The intersection over the union, of boxes that are given by their lower corner and their upper
/// one.
#[inline(always)]
fn iou<V: Vector>(own: [f32; 4], [top, left, bottom, right]: [V; 4]) -> V {
    let zero = top.splat(0.0);
    let height =
        (bottom.at_most(zero.splat(own[2])) - top.at_least(zero.splat(own[0]))).at_least(zero);
    let width =
        (right.at_most(zero.splat(own[3])) - left.at_least(zero.splat(own[1]))).at_least(zero);
    let areas = (bottom - top) * (right - left) + zero.splat((own[2] - own[0]) * (own[3] - own[1]));
    height * width / (areas - height * width)
}

//! Weights that stay narrow in memory. Each layer of a panel becomes `f32` in the cache, just before it is used.

use std::ops::Range;

use schwann_ir::DType;

use super::RIGHT;
use crate::simd::{LINE, Simd, prefetch_far};
use crate::space::Pointers;
use crate::{F32, Layout};

/// The zeros follow.
const SCALES: usize = RIGHT + 1;

/// How the right factor of a product of `f32` is stored.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Compression {
    /// The panels hold `bfloat16`.
    Bf16,
    /// The panels hold bytes, each with the codes of neighbours along the depth, as for
    /// [`ops::Dequantize`](schwann_ir::ops::Dequantize). The scales and the zeros follow as two more operands,
    /// `[batch.., panels, blocks, width]`.
    Codes {
        /// In each code.
        bits: usize,
        /// The codes that share a scale.
        block: usize,
    },
}

impl Compression {
    /// The operands that follow the panels.
    pub fn extra_operands(self) -> usize {
        if self == Self::Bf16 { 0 } else { 2 }
    }

    /// In each weight.
    pub(super) fn bits(self) -> usize {
        match self {
            Self::Bf16 => 16,
            Self::Codes { bits, .. } => bits,
        }
    }
}

/// A compression that is bound to its operands.
pub(super) struct Expander {
    compression: Compression,
    width: usize,
    /// The bytes between the blocks of the scales, and of the zeros.
    strides: [isize; 2],
}

impl Expander {
    pub fn new(compression: Compression, operands: &[Layout], depth: usize) -> Self {
        let (right, mut strides) = (&operands[RIGHT], [0; 2]);
        let (width, size) = (right.size_from_end(1), right.dtype.size());
        assert!(right.count() == 0 || right.stride_from_end(1) == size as isize);
        assert!(right.size_from_end(2) <= 1 || right.stride_from_end(2) == (width * size) as isize);
        match compression {
            Compression::Bf16 => assert!(right.dtype == DType::BF16 && right.size_from_end(2) == depth),
            Compression::Codes { bits, block } => {
                assert!(right.dtype == DType::U8 && right.size_from_end(2) * 8 >= depth * bits);
                for (stride, operand) in strides.iter_mut().zip(&operands[SCALES..]) {
                    operand.assert_f32_rows();
                    assert!(operand.size_from_end(1) == width && operand.size_from_end(2) * block >= depth);
                    *stride = operand.stride_from_end(2);
                }
            }
        }
        Self { compression, width, strides }
    }

    pub fn scratch(&self, depth: usize) -> usize {
        depth * self.width * F32 as usize
    }

    /// Writes the rows `span` of the panel at `at` to `to`, and fetches as much from `next` on, if given.
    ///
    /// # Safety
    /// The panel must have these rows, and `to` room for them.
    #[inline(always)]
    pub unsafe fn expand<S: Simd>(
        &self,
        simd: S,
        at: &Pointers,
        span: Range<usize>,
        to: *mut f32,
        next: Option<*const u8>,
    ) {
        let ahead = next.map(|next| next.wrapping_sub(span.start * self.compression.bits() / 8 * self.width));
        let to = to.wrapping_sub(span.start * self.width);
        // SAFETY: each form touches only the rows that the caller vouches for, whose width is whole vectors.
        unsafe {
            match self.compression {
                Compression::Bf16 => {
                    for element in (span.start * self.width..span.end * self.width).step_by(S::LANES) {
                        ahead.inspect(|ahead| prefetch_far(ahead.wrapping_add(2 * element)));
                        simd.store(to.wrapping_add(element), simd.load_bf16(at.0[RIGHT].add(2 * element)));
                    }
                }
                Compression::Codes { bits: 2, block } => self.decode::<S, 2>(simd, at, span, block, to, ahead),
                Compression::Codes { bits: 4, block } => self.decode::<S, 4>(simd, at, span, block, to, ahead),
                Compression::Codes { block, .. } => self.decode::<S, 8>(simd, at, span, block, to, ahead),
            }
        }
    }

    /// `to` and `ahead` correspond to the start of the panel.
    #[inline(always)]
    unsafe fn decode<S: Simd, const BITS: usize>(
        &self,
        simd: S,
        at: &Pointers,
        span: Range<usize>,
        block: usize,
        to: *mut f32,
        ahead: Option<*const u8>,
    ) {
        let (width, panel) = (self.width, at.0[RIGHT]);
        for index in span.start / block..span.end.div_ceil(block) {
            let rows = span.start.max(index * block)..span.end.min((index + 1) * block);
            if let Some(ahead) = ahead {
                let bytes = rows.start * BITS / 8 * width..rows.end * BITS / 8 * width;
                bytes.step_by(LINE).for_each(|byte| prefetch_far(ahead.wrapping_add(byte)));
            }
            for column in (0..width).step_by(S::LANES) {
                // SAFETY: the block and its rows exist.
                unsafe {
                    let [scales, zeros] = [0, 1].map(|which| {
                        at.f32(SCALES + which).byte_offset(index as isize * self.strides[which]).add(column)
                    });
                    let (scales, zeros) = (simd.load(scales), simd.load(zeros));
                    for depth in rows.clone() {
                        let byte = panel.add(depth * BITS / 8 * width + column);
                        let codes = simd.load_codes(byte, (depth * BITS % 8) as u32, (1 << BITS) - 1);
                        simd.store(to.wrapping_add(depth * width + column), (codes - zeros) * scales);
                    }
                }
            }
        }
    }
}

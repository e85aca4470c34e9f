//! Weights that stay narrow in memory. Each layer of a panel becomes whole words in the cache, just before it is used.

use std::ops::Range;

use super::RIGHT;
use crate::simd::{LINE, Simd, prefetch_far};
use crate::space::Pointers;
use crate::{F32, Factors, Layout};

/// The zeros or offsets follow.
const SCALES: usize = RIGHT + 1;
const MAX_TILE_VECTORS: usize = 4;

/// How the right factor of a product is stored.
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
    /// For a product of [`Factors::I16`]. Each entry of a panel holds the codes of a word, which stand for
    /// `(code / 2^(bits - 1) - 1) * scale + offset`. The scales and any offsets follow, as for `Codes` but in `int16`.
    Pairs {
        /// In each code: 4 or 8.
        bits: usize,
        /// The words that share a scale.
        block: usize,
        /// Whether there are offsets.
        has_offsets: bool,
    },
}

impl Compression {
    /// The operands that follow the panels.
    pub fn extra_operands(self) -> usize {
        match self {
            Self::Bf16 => 0,
            Self::Codes { .. } => 2,
            Self::Pairs { has_offsets, .. } => 1 + usize::from(has_offsets),
        }
    }

    pub(super) fn factors(self) -> Factors {
        if let Self::Pairs { .. } = self { Factors::I16 } else { Factors::F32 }
    }

    /// What is stored for each word.
    pub(super) fn bits(self) -> usize {
        match self {
            Self::Bf16 => 16,
            Self::Codes { bits, .. } => bits,
            Self::Pairs { bits, .. } => 2 * bits,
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
        assert!(
            right.size_from_end(2) * size * 8 >= depth * compression.bits() && size * 8 == compression.bits().max(8)
        );
        if let Compression::Codes { block, .. } | Compression::Pairs { block, .. } = compression {
            let size = F32 / compression.factors().per_word() as isize;
            for (stride, operand) in strides.iter_mut().zip(&operands[SCALES..][..compression.extra_operands()]) {
                assert!(operand.dtype.size() as isize == size && operand.stride_from_end(1) == size);
                assert!(operand.size_from_end(1) == width && operand.size_from_end(2) * block >= depth);
                *stride = operand.stride_from_end(2);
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
                Compression::Pairs { bits, block, has_offsets } => match (bits, has_offsets) {
                    (4, false) => self.decode_pairs::<S, 4, false>(simd, at, span, block, to, ahead),
                    (4, true) => self.decode_pairs::<S, 4, true>(simd, at, span, block, to, ahead),
                    (_, false) => self.decode_pairs::<S, 8, false>(simd, at, span, block, to, ahead),
                    (_, true) => self.decode_pairs::<S, 8, true>(simd, at, span, block, to, ahead),
                },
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

    /// As [`Self::decode`]. This is what a language model spends its time in, so it reads the panel in order.
    #[inline(always)]
    unsafe fn decode_pairs<S: Simd, const BITS: usize, const HAS_OFFSETS: bool>(
        &self,
        simd: S,
        at: &Pointers,
        span: Range<usize>,
        block: usize,
        to: *mut f32,
        ahead: Option<*const u8>,
    ) {
        /// In blocks.
        const LOOKAHEAD: isize = 8;
        let (width, panel) = (self.width, at.0[RIGHT]);
        for index in span.start / block..span.end.div_ceil(block) {
            let mut factors = [[simd.splat(0.0); MAX_TILE_VECTORS]; 2];
            // SAFETY: the block and its rows exist.
            unsafe {
                for (which, vectors) in factors[..1 + usize::from(HAS_OFFSETS)].iter_mut().enumerate() {
                    let row = at.0[SCALES + which].offset(index as isize * self.strides[which]);
                    for (vector, column) in vectors[..S::TILE_VECTORS].iter_mut().zip((0..).step_by(S::LANES)) {
                        prefetch_far(row.wrapping_offset(LOOKAHEAD * self.strides[which]).wrapping_add(2 * column));
                        *vector = simd.load_twice(row.add(2 * column.min(width - S::LANES)));
                    }
                }
                for depth in span.start.max(index * block)..span.end.min((index + 1) * block) {
                    for (vector, (&scales, &offsets)) in
                        factors[0][..S::TILE_VECTORS].iter().zip(&factors[1]).enumerate()
                    {
                        let word = depth * width + vector * S::LANES;
                        if vector * S::LANES >= width {
                            break;
                        }
                        if let (Some(ahead), 0) = (ahead, vector * S::LANES * BITS / 4 % LINE) {
                            prefetch_far(ahead.wrapping_add(word * BITS / 4));
                        }
                        let offsets = if HAS_OFFSETS { Some(offsets) } else { None };
                        simd.store(
                            to.wrapping_add(word),
                            simd.load_pairs(panel.add(word * BITS / 4), BITS, scales, offsets),
                        );
                    }
                }
            }
        }
    }
}

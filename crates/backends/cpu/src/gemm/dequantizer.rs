//! Weight-only quantization: weights stay narrow in memory. A GEMM dequantizes each K-block of a
//! panel into the cache just before it is used, and a GEMV dequantizes in registers.

use std::ops::Range;

use super::microkernel::{LEFT, OUTPUT, Rows};
use super::{RIGHT, int16};
use crate::loop_nest::Pointers;
use crate::simd::{CACHE_LINE, Dot, Simd, Vector, prefetch_l1, prefetch_l2};
use crate::{F32, Layout, WeightEncoding};

/// The index of the operand with the scales. The zero points or offsets are the next one.
const SCALES: usize = RIGHT + 1;
/// The vectors across the widest panel.
pub(super) const MAX_TILE_VECTORS: usize = 4;
/// How many bytes ahead a GEMV prefetches the weights.
pub(super) const GEMV_LOOKAHEAD: usize = 4096;

/// A weight format that is bound to its operands.
pub(super) struct Dequantizer {
    format: WeightEncoding,
    nr: usize,
    scales: Scales,
}

/// The bytes between the quantization blocks of the scales, and of the zero points or offsets.
#[derive(Clone, Copy)]
pub(super) struct Scales {
    strides: [isize; 2],
}

/// The left operand, in the form that [`Dequantizer::gemv`] reads.
#[derive(Clone, Copy)]
pub(super) struct GemvLeft {
    pub words: *const f32,
    /// The words in each row.
    pub k: usize,
}

/// The bytes that [`Dequantizer::rearrange_left`] needs for `rows` of `k` words.
#[inline(always)]
pub(super) fn gemv_scratch(rows: usize, k: usize) -> usize {
    rows * (k * F32 as usize).next_multiple_of(CACHE_LINE)
}

/// Compiles a body once for each weight format. `$floats` serves the formats that become `f32`,
/// with `$format` as a constant. `$int16` serves the others, with the panel at `$at` as `$panel`.
macro_rules! specialize_format {
    ($this:expr, $at:expr, |$format:ident| $floats:expr, |$panel:ident| $int16:expr) => {
        specialize_format!(
            @match $this, $at,
            |$format| $floats, [2, 4, 8],
            |$panel| $int16, [4 false, 4 true, 8 false, 8 true]
        )
    };
    (
        @match $this:expr, $at:expr,
        |$format:ident| $floats:expr, [$($float_bits:literal),*],
        |$panel:ident| $int16:expr, [$($bits:literal $has_offsets:literal),*]
    ) => {
        match $this.format {
            WeightEncoding::Bf16 => {
                let $format = WeightEncoding::Bf16;
                $floats
            }
            WeightEncoding::F16 => {
                let $format = WeightEncoding::F16;
                $floats
            }
            $(WeightEncoding::Codes { bits: $float_bits, block } => {
                let $format = WeightEncoding::Codes { bits: $float_bits, block };
                $floats
            })*
            $(WeightEncoding::Pairs { bits: $bits, block, has_offsets: $has_offsets } => {
                let $panel = int16::Int16Panel::<$bits, $has_offsets> {
                    at: $at,
                    scales: $this.scales,
                    block,
                };
                $int16
            })*
            _ => unreachable!("no such weight format"),
        }
    };
}

impl Dequantizer {
    /// Checks the layouts of the weights and of their scales, for `k` words of K.
    pub fn new(format: WeightEncoding, operands: &[Layout], k: usize) -> Self {
        let right = &operands[RIGHT];
        let nr = right.size_from_end(1);
        let size = right.dtype.size();
        assert!(right.count() == 0 || right.stride_from_end(1) == size as isize);
        assert!(right.size_from_end(2) <= 1 || right.stride_from_end(2) == (nr * size) as isize);
        assert!(right.size_from_end(2) * size * 8 >= k * format.bits_per_word());
        match format {
            WeightEncoding::Bf16 | WeightEncoding::F16 => assert_eq!(size, 2),
            WeightEncoding::Codes { .. } => assert_eq!(size, 1),
            WeightEncoding::Pairs { bits, block, .. } => {
                assert!(size == 4 && (block * bits).is_multiple_of(16));
            }
        }
        let mut strides = [0; 2];
        if let WeightEncoding::Codes { block, .. } | WeightEncoding::Pairs { block, .. } = format {
            let size = F32 / format.dot_type().per_word() as isize;
            let extra = &operands[SCALES..][..format.extra_operands()];
            for (stride, operand) in strides.iter_mut().zip(extra) {
                assert_eq!(operand.dtype.size() as isize, size);
                assert_eq!(operand.stride_from_end(1), size);
                assert_eq!(operand.size_from_end(1), nr);
                assert!(operand.size_from_end(2) * block >= k);
                *stride = operand.stride_from_end(2);
            }
        }
        Self {
            format,
            nr,
            scales: Scales { strides },
        }
    }

    pub fn bits_per_word(&self) -> usize {
        self.format.bits_per_word()
    }

    /// The bytes that [`Self::dequantize`] needs for a K-block of `kc`.
    pub fn k_block_scratch(&self, kc: usize) -> usize {
        (kc + 2 * int16::MAX_WORDS) * self.nr * F32 as usize
    }

    /// The most rows for [`Self::gemv`]. More rows repay dequantizing into the cache for the
    /// microkernel.
    pub fn max_gemv_rows(&self) -> usize {
        match self.format {
            WeightEncoding::Pairs { .. } => 16,
            _ => 1,
        }
    }

    /// Dequantizes the rows `span` of the panel at `at` into `scratch`, and returns where the first
    /// of them is.
    ///
    /// # Safety
    /// The panel must have these rows, and the scratch be [`Self::k_block_scratch`] for them.
    #[inline(always)]
    pub unsafe fn dequantize<S: Simd>(
        &self,
        simd: S,
        at: &Pointers,
        span: Range<usize>,
        scratch: *mut f32,
    ) -> *mut f32 {
        // SAFETY: the caller vouches for the rows on both sides.
        unsafe {
            specialize_format!(
                self,
                at,
                |format| self.dequantize_floats(simd, format, at, span, scratch),
                |panel| panel.dequantize(simd, span, scratch)
            )
        }
    }

    #[inline(always)]
    unsafe fn dequantize_floats<S: Simd>(
        &self,
        simd: S,
        format: WeightEncoding,
        at: &Pointers,
        span: Range<usize>,
        scratch: *mut f32,
    ) -> *mut f32 {
        let origin = scratch.wrapping_sub(span.start * self.nr);
        // SAFETY: the caller vouches for the rows on both sides.
        unsafe {
            self.visit_floats(
                simd,
                format,
                at,
                span,
                false,
                #[inline(always)]
                |k, vector, weights| {
                    let offset = (k * S::TILE_VECTORS + vector) * S::LANES;
                    simd.store(origin.wrapping_add(offset), weights);
                },
            );
        }
        scratch
    }

    /// Copies `rows` into `scratch` in the order that [`Self::gemv`] reads, if the format needs it.
    ///
    /// # Safety
    /// Each row must have `k` contiguous words, and the scratch be [`gemv_scratch`] for them.
    #[inline(always)]
    pub unsafe fn rearrange_left(&self, rows: Rows, k: usize, scratch: *mut u8) {
        let WeightEncoding::Pairs { bits, .. } = self.format else {
            return;
        };
        let len = gemv_scratch(rows.count, k) / 2;
        // SAFETY: a word is two `i16`, and the scratch is this thread's own.
        unsafe {
            let to = std::slice::from_raw_parts_mut(scratch.cast(), len);
            for index in 0..rows.count {
                let row = std::slice::from_raw_parts(rows.start(LEFT, index).cast(), 2 * k);
                if bits == 4 {
                    int16::rearrange_row::<8>(row, index, rows.count, to);
                } else {
                    int16::rearrange_row::<4>(row, index, rows.count, to);
                }
            }
        }
    }

    /// Where the left operand is after [`Self::rearrange_left`]: in `scratch`, or still in place.
    ///
    /// # Safety
    /// There must be a row.
    #[inline(always)]
    pub unsafe fn gemv_left(&self, rows: Rows, k: usize, scratch: *mut u8) -> GemvLeft {
        let words = match self.format {
            WeightEncoding::Pairs { .. } => scratch.cast(),
            // SAFETY: the caller vouches for the row.
            _ => unsafe { rows.start(LEFT, 0) },
        };
        GemvLeft { words, k }
    }

    /// Multiplies `left` by the panel at `at`, and writes `columns` sums to each of `rows`, of
    /// which there are at most [`Self::max_gemv_rows`].
    ///
    /// # Safety
    /// The panel must have the K of `left`, the output have these columns, and the CPU have `dot`.
    #[inline(always)]
    pub unsafe fn gemv<S: Simd>(
        &self,
        simd: S,
        dot: Dot,
        left: GemvLeft,
        rows: Rows,
        at: &Pointers,
        columns: usize,
    ) {
        // SAFETY: the caller vouches for the rows and the panel.
        unsafe {
            specialize_format!(
                self,
                at,
                |format| self.gemv_floats(simd, format, left, rows, at, columns),
                |panel| if dot == Dot::I16Vnni && S::DOTS.contains(&Dot::I16Vnni) {
                    panel.gemv::<S, true>(simd, left, rows, columns);
                } else {
                    panel.gemv::<S, false>(simd, left, rows, columns);
                }
            );
        }
    }

    /// The GEMV of one row with weights that become `f32`.
    #[inline(always)]
    unsafe fn gemv_floats<S: Simd>(
        &self,
        simd: S,
        format: WeightEncoding,
        left: GemvLeft,
        rows: Rows,
        at: &Pointers,
        columns: usize,
    ) {
        let mut sums = [simd.splat(0.0); MAX_TILE_VECTORS];
        let row = left.words;
        // SAFETY: the caller vouches for the row and the panel, and only `columns` sums are
        // written.
        unsafe {
            self.visit_floats(
                simd,
                format,
                at,
                0..left.k,
                true,
                #[inline(always)]
                |k, vector, weights| {
                    let activation = simd.splat(row.add(k).read_unaligned());
                    sums[vector] = activation.mul_add(weights, sums[vector]);
                },
            );
            for (sum, column) in sums.into_iter().zip((0..columns).step_by(S::LANES)) {
                simd.store_upto(rows.start(OUTPUT, 0).add(column), columns - column, sum);
            }
        }
    }

    /// Calls `visit(k, vector, weights)` for each dequantized vector in the rows `span` of the
    /// panel at `at`. `format` should be a constant but for its block size.
    #[inline(always)]
    unsafe fn visit_floats<S: Simd>(
        &self,
        simd: S,
        format: WeightEncoding,
        at: &Pointers,
        span: Range<usize>,
        prefetches: bool,
        mut visit: impl FnMut(usize, usize, S::F32),
    ) {
        let nr = S::TILE_VECTORS * S::LANES;
        let strip = Strip::whole::<S>();
        let bits = format.bits_per_word();
        let block = match format {
            WeightEncoding::Codes { block, .. } => block,
            _ => span.end.max(1),
        };
        for index in span.start / block..span.end.div_ceil(block) {
            // SAFETY: the block and its rows exist, and the panel has the full width.
            unsafe {
                let operands = format.extra_operands();
                let [scales, zeros] = self.scales.load(simd, at, index, strip, operands, 4);
                for k in span.start.max(index * block)..span.end.min((index + 1) * block) {
                    for vector in 0..S::TILE_VECTORS {
                        let offset = vector * S::LANES * bits.div_ceil(8);
                        let from = at.0[RIGHT].add(k * bits / 8 * nr + offset);
                        if prefetches && offset.is_multiple_of(CACHE_LINE) {
                            prefetch_l1(from.wrapping_add(GEMV_LOOKAHEAD));
                        }
                        let weights = if format == WeightEncoding::Bf16 {
                            simd.load_bf16(from)
                        } else if format == WeightEncoding::F16 {
                            simd.load_f16(from)
                        } else {
                            let shift = (k * bits % 8) as u32;
                            let codes = simd.load_codes(from, shift, (1 << bits) - 1);
                            (codes - zeros[vector]) * scales[vector]
                        };
                        visit(k, vector, weights);
                    }
                }
            }
        }
    }
}

/// Adjacent columns of a panel, counted in vectors. `len` should be a constant.
#[derive(Clone, Copy)]
pub(super) struct Strip {
    pub first: usize,
    pub len: usize,
}

impl Strip {
    #[inline(always)]
    pub fn whole<S: Simd>() -> Self {
        Self {
            first: 0,
            len: S::TILE_VECTORS,
        }
    }
}

impl Scales {
    /// Loads the scales, and the zero points or offsets, of quantization block `index` for a
    /// `strip` of the panel at `at`. Only the first `operands` of the two exist. Their elements
    /// have `size` bytes; those of 2 bytes fill both halves of their lane.
    ///
    /// # Safety
    /// The panel must have that block and that strip.
    #[inline(always)]
    pub unsafe fn load<S: Simd>(
        self,
        simd: S,
        at: &Pointers,
        index: usize,
        strip: Strip,
        operands: usize,
        size: usize,
    ) -> [[S::F32; MAX_TILE_VECTORS]; 2] {
        const BLOCKS_AHEAD: isize = 16;
        let mut loaded = [[simd.splat(0.0); MAX_TILE_VECTORS]; 2];
        for (operand, vectors) in loaded[..operands].iter_mut().enumerate() {
            let stride = self.strides[operand];
            for (vector, values) in vectors[..strip.len].iter_mut().enumerate() {
                let offset = vector * S::LANES * size;
                // SAFETY: the caller vouches for the block, which has the full width.
                unsafe {
                    let block = at.0[SCALES + operand].offset(index as isize * stride);
                    let from = block.add(strip.first * S::LANES * size + offset);
                    if offset.is_multiple_of(CACHE_LINE) {
                        prefetch_l2(from.wrapping_offset(BLOCKS_AHEAD * stride));
                    }
                    *values = if size == 2 {
                        simd.load_i16_duplicated(from)
                    } else {
                        simd.load(from.cast())
                    };
                }
            }
        }
        loaded
    }
}

//! Weights that stay narrow in memory. Each layer of a panel becomes whole words in the cache, just
//! before it is used.

use std::ops::Range;

use super::tile::{LEFT, OUTPUT, Rows};
use super::{RIGHT, pairs};
use crate::simd::{Dot, LINE, Simd, Vector, prefetch_far, prefetch_near};
use crate::space::Pointers;
use crate::{F32, Factors, Layout};

/// The zeros or offsets follow.
const SCALES: usize = RIGHT + 1;
pub(super) const MAX_TILE_VECTORS: usize = 4;
/// The bytes of a panel that are fetched ahead of a few rows, for which no tile does it.
pub(super) const LOOKAHEAD: usize = 8192;

/// How the right factor of a product is stored. Its panels are as wide as the target allows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Compression {
    /// The panels hold `bfloat16`.
    Bf16,
    /// The panels hold `float16`.
    F16,
    /// The panels hold bytes, each with the codes of neighbours along the depth, as for
    /// [`ops::Dequantize`](schwann_ir::ops::Dequantize). The scales and the zeros follow as two
    /// more operands, `[batch.., panels, blocks, width]`.
    Codes {
        /// In each code.
        bits: usize,
        /// The codes that share a scale.
        block: usize,
    },
    /// For a product of [`Factors::I16`]. Each entry of a panel is 32 bits of neighbouring codes,
    /// which stand for `(code / 2^(bits - 1) - 1) * scale + offset`. The scales and any offsets
    /// follow, as for `Codes` but in `int16`.
    Pairs {
        /// In each code: 4 or 8.
        bits: usize,
        /// The words that share a scale: those of whole entries.
        block: usize,
        /// Whether there are offsets.
        has_offsets: bool,
    },
}

impl Compression {
    /// The operands that follow the panels.
    #[inline(always)]
    pub fn extra_operands(self) -> usize {
        match self {
            Self::Bf16 | Self::F16 => 0,
            Self::Codes { .. } => 2,
            Self::Pairs { has_offsets, .. } => 1 + usize::from(has_offsets),
        }
    }

    #[inline(always)]
    pub(super) fn factors(self) -> Factors {
        if let Self::Pairs { .. } = self {
            Factors::I16
        } else {
            Factors::F32
        }
    }

    /// What is stored for each word.
    #[inline(always)]
    pub(super) fn bits(self) -> usize {
        match self {
            Self::Bf16 | Self::F16 => 16,
            Self::Codes { bits, .. } => bits,
            Self::Pairs { bits, .. } => 2 * bits,
        }
    }
}

/// A compression that is bound to its operands.
pub(super) struct Expander {
    compression: Compression,
    width: usize,
    scales: Scales,
}

/// The bytes between the blocks of the scales, and of the zeros or offsets.
#[derive(Clone, Copy)]
pub(super) struct Scales([isize; 2]);

/// Rows in the form that [`Expander::multiply`] takes.
#[derive(Clone, Copy)]
pub(super) struct Prepared {
    pub words: *const f32,
    /// Those of each row.
    pub depth: usize,
}

/// Evaluates `$floats` or `$pairs` for the panel at `$at`, in code of its own for each form.
macro_rules! each_form {
    ($expander:expr, $at:expr, |$form:ident| $floats:expr, |$panel:ident| $pairs:expr) => {
        each_form!(@match $expander, $at, |$form| $floats, [2, 4, 8], |$panel| $pairs, [4 false, 4 true, 8 false, 8 true])
    };
    (@match $expander:expr, $at:expr, |$form:ident| $floats:expr, [$($code:literal),*], |$panel:ident| $pairs:expr,
     [$($bits:literal $has_offsets:literal),*]) => {
        match $expander.compression {
            Compression::Bf16 => {
                let $form = Compression::Bf16;
                $floats
            }
            Compression::F16 => {
                let $form = Compression::F16;
                $floats
            }
            $(Compression::Codes { bits: $code, block } => {
                let $form = Compression::Codes { bits: $code, block };
                $floats
            })*
            $(Compression::Pairs { bits: $bits, block, has_offsets: $has_offsets } => {
                let $panel = pairs::Panel::<$bits, $has_offsets> { at: $at, scales: $expander.scales, block };
                $pairs
            })*
            _ => unreachable!("no such compression"),
        }
    };
}

impl Expander {
    pub fn new(compression: Compression, operands: &[Layout], depth: usize) -> Self {
        let right = &operands[RIGHT];
        let mut strides = [0; 2];
        let width = right.size_from_end(1);
        let size = right.dtype.size();
        assert!(right.count() == 0 || right.stride_from_end(1) == size as isize);
        assert!(right.size_from_end(2) <= 1 || right.stride_from_end(2) == (width * size) as isize);
        assert!(right.size_from_end(2) * size * 8 >= depth * compression.bits());
        assert!(match compression {
            Compression::Bf16 | Compression::F16 => size == 2,
            Compression::Codes { .. } => size == 1,
            Compression::Pairs { bits, block, .. } =>
                size == 4 && (block * bits).is_multiple_of(16),
        });
        if let Compression::Codes { block, .. } | Compression::Pairs { block, .. } = compression {
            let size = F32 / compression.factors().per_word() as isize;
            for (stride, operand) in strides
                .iter_mut()
                .zip(&operands[SCALES..][..compression.extra_operands()])
            {
                assert!(
                    operand.dtype.size() as isize == size && operand.stride_from_end(1) == size
                );
                assert!(
                    operand.size_from_end(1) == width && operand.size_from_end(2) * block >= depth
                );
                *stride = operand.stride_from_end(2);
            }
        }
        Self {
            compression,
            width,
            scales: Scales(strides),
        }
    }

    /// The bytes for a layer of `depth`.
    pub fn layer_scratch(&self, depth: usize) -> usize {
        (depth + 2 * pairs::MAX_WORDS) * self.width * F32 as usize
    }

    /// The most rows that it is worth to [`Self::multiply`] itself. More repay expanding a layer
    /// for the tile.
    pub fn most_rows(&self) -> usize {
        if let Compression::Pairs { .. } = self.compression {
            16
        } else {
            1
        }
    }

    /// The bytes for preparing `rows` of `depth`.
    #[inline(always)]
    pub fn row_scratch(&self, rows: usize, depth: usize) -> usize {
        rows * (depth * F32 as usize).next_multiple_of(LINE)
    }

    /// Writes the rows `span` of the panel at `at` into `scratch`, and gives the place of the
    /// first.
    ///
    /// # Safety
    /// The panel must have these rows, and the scratch be [`Self::layer_scratch`] for them.
    #[inline(always)]
    pub unsafe fn expand<S: Simd>(
        &self,
        simd: S,
        at: &Pointers,
        span: Range<usize>,
        scratch: *mut f32,
    ) -> *mut f32 {
        let origin = scratch.wrapping_sub(span.start * self.width);
        // SAFETY: the caller vouches for the rows on both sides.
        unsafe {
            each_form!(
                self,
                at,
                |form| {
                    self.visit_floats(
                        simd,
                        form,
                        at,
                        span,
                        false,
                        #[inline(always)]
                        |depth, vector, floats| {
                            simd.store(
                                origin.wrapping_add((depth * S::TILE_VECTORS + vector) * S::LANES),
                                floats,
                            );
                        },
                    );
                    scratch
                },
                |panel| panel.expand(simd, span, scratch)
            )
        }
    }

    /// Brings `rows`, of which there are [`Self::most_rows`] at most, into the form that
    /// [`Self::multiply`] takes.
    ///
    /// # Safety
    /// Each must have `depth` contiguous words, and the scratch be [`Self::row_scratch`] for them.
    #[inline(always)]
    pub unsafe fn prepare(&self, rows: Rows, depth: usize, scratch: *mut u8) {
        let Compression::Pairs { bits, .. } = self.compression else {
            return;
        };
        // SAFETY: a word is two halves, and the scratch is this thread's own.
        unsafe {
            let crossed = std::slice::from_raw_parts_mut(
                scratch.cast(),
                self.row_scratch(rows.count, depth) / 2,
            );
            for index in 0..rows.count {
                let row = std::slice::from_raw_parts(rows.start(LEFT, index).cast(), 2 * depth);
                let turn = [index, rows.count];
                if bits == 4 {
                    pairs::cross::<8>(row, turn, crossed)
                } else {
                    pairs::cross::<4>(row, turn, crossed)
                }
            }
        }
    }

    /// Where [`Self::prepare`] leaves them.
    ///
    /// # Safety
    /// There must be a row.
    #[inline(always)]
    pub unsafe fn prepared(&self, rows: Rows, depth: usize, scratch: *mut u8) -> Prepared {
        let is_crossed = matches!(self.compression, Compression::Pairs { .. });
        // SAFETY: the caller vouches for the row.
        Prepared {
            words: if is_crossed {
                scratch.cast()
            } else {
                unsafe { rows.start(LEFT, 0) }
            },
            depth,
        }
    }

    /// Writes the first `columns` sums of `rows`, whose words `left` has, times the panel at `at`.
    /// The weights go straight from memory into the sums, which is how a language model reads all
    /// of them for each token.
    ///
    /// # Safety
    /// The panel must be as deep as the rows, the output have these columns, and the CPU have
    /// `dot`.
    #[inline(always)]
    pub unsafe fn multiply<S: Simd>(
        &self,
        simd: S,
        dot: Dot,
        left: Prepared,
        rows: Rows,
        at: &Pointers,
        columns: usize,
    ) {
        // SAFETY: the caller vouches for the rows and the panel, and only `columns` sums are
        // written.
        unsafe {
            each_form!(
                self,
                at,
                |form| {
                    let mut sums = [simd.splat(0.0); MAX_TILE_VECTORS];
                    let row = left.words;
                    self.visit_floats(
                        simd,
                        form,
                        at,
                        0..left.depth,
                        true,
                        #[inline(always)]
                        |depth, vector, floats| {
                            sums[vector] = simd
                                .splat(row.add(depth).read_unaligned())
                                .mul_add(floats, sums[vector]);
                        },
                    );
                    for (sum, column) in sums.into_iter().zip((0..columns).step_by(S::LANES)) {
                        simd.store_upto(rows.start(OUTPUT, 0).add(column), columns - column, sum);
                    }
                },
                |panel| if dot == Dot::FusedPairs && S::DOTS.contains(&Dot::FusedPairs) {
                    panel.multiply::<S, true>(simd, left, rows, columns);
                } else {
                    panel.multiply::<S, false>(simd, left, rows, columns);
                }
            );
        }
    }

    /// Gives `take` each vector of the rows `span`, after its two indices. `form` should be a
    /// constant but for its block.
    #[inline(always)]
    unsafe fn visit_floats<S: Simd>(
        &self,
        simd: S,
        form: Compression,
        at: &Pointers,
        span: Range<usize>,
        fetches: bool,
        mut take: impl FnMut(usize, usize, S::F32),
    ) {
        let width = S::TILE_VECTORS * S::LANES;
        let bits = form.bits();
        let block = if let Compression::Codes { block, .. } = form {
            block
        } else {
            span.end.max(1)
        };
        for index in span.start / block..span.end.div_ceil(block) {
            // SAFETY: the block and its rows exist, and the panel has the full width.
            unsafe {
                let [scales, zeros] = self.scales.load(
                    simd,
                    at,
                    index,
                    [0, S::TILE_VECTORS],
                    form.extra_operands(),
                    4,
                );
                for depth in span.start.max(index * block)..span.end.min((index + 1) * block) {
                    for vector in 0..S::TILE_VECTORS {
                        let offset = vector * S::LANES * bits.div_ceil(8);
                        let from = at.0[RIGHT].add(depth * bits / 8 * width + offset);
                        if fetches && offset.is_multiple_of(LINE) {
                            prefetch_near(from.wrapping_add(LOOKAHEAD));
                        }
                        let floats = if form == Compression::Bf16 {
                            simd.load_bf16(from)
                        } else if form == Compression::F16 {
                            simd.load_f16(from)
                        } else {
                            let codes =
                                simd.load_codes(from, (depth * bits % 8) as u32, (1 << bits) - 1);
                            (codes - zeros[vector]) * scales[vector]
                        };
                        take(depth, vector, floats);
                    }
                }
            }
        }
    }
}

impl Scales {
    /// The first `count` of the two operands, for block `index` of the panel at `at`: `len` vectors
    /// from `first`. Elements of `size` 2 fill both halves of their lane.
    ///
    /// # Safety
    /// They must exist.
    #[inline(always)]
    pub unsafe fn load<S: Simd>(
        self,
        simd: S,
        at: &Pointers,
        index: usize,
        [first, len]: [usize; 2],
        count: usize,
        size: usize,
    ) -> [[S::F32; MAX_TILE_VECTORS]; 2] {
        const BLOCKS_AHEAD: isize = 16;
        let mut operands = [[simd.splat(0.0); MAX_TILE_VECTORS]; 2];
        for (which, vectors) in operands[..count].iter_mut().enumerate() {
            for (vector, factor) in vectors[..len].iter_mut().enumerate() {
                let offset = vector * S::LANES * size;
                // SAFETY: the caller vouches for the block, which has the full width.
                unsafe {
                    let from = at.0[SCALES + which]
                        .offset(index as isize * self.0[which])
                        .add(first * S::LANES * size + offset);
                    if offset.is_multiple_of(LINE) {
                        prefetch_far(from.wrapping_offset(BLOCKS_AHEAD * self.0[which]));
                    }
                    *factor = if size == 2 {
                        simd.load_twice(from)
                    } else {
                        simd.load(from.cast())
                    };
                }
            }
        }
        operands
    }
}

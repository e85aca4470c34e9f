//! Weights that stay narrow in memory. Each layer of a panel becomes whole words in the cache, just before it is used.

use std::ops::Range;

use super::RIGHT;
use super::tile::{LEFT, OUTPUT};
use crate::simd::{Dot, LINE, Simd, prefetch_far, prefetch_near};
use crate::space::Pointers;
use crate::{F32, Factors, Layout};

/// The zeros or offsets follow.
const SCALES: usize = RIGHT + 1;
const MAX_TILE_VECTORS: usize = 4;

/// How the right factor of a product is stored. Its panels are as wide as the target allows.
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
    #[inline(always)]
    pub fn extra_operands(self) -> usize {
        match self {
            Self::Bf16 => 0,
            Self::Codes { .. } => 2,
            Self::Pairs { has_offsets, .. } => 1 + usize::from(has_offsets),
        }
    }

    #[inline(always)]
    pub(super) fn factors(self) -> Factors {
        if let Self::Pairs { .. } = self { Factors::I16 } else { Factors::F32 }
    }

    /// What is stored for each word.
    #[inline(always)]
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

    /// Writes the rows `span` of the panel at `at` to `to`.
    ///
    /// # Safety
    /// The panel must have these rows, and `to` room for them.
    #[inline(always)]
    pub unsafe fn expand<S: Simd>(&self, simd: S, at: &Pointers, span: Range<usize>, to: *mut f32) {
        let mut store = Store { to: to.wrapping_sub(span.start * self.width) };
        // SAFETY: the caller vouches for the rows on both sides.
        unsafe { self.read(simd, at, span, &mut store) };
    }

    /// Writes the first `columns` sums of the row at `at` times its panel. The weights go straight from
    /// memory into the sums, which is how a language model reads all of them for each token.
    ///
    /// # Safety
    /// The row and the panel must have `depth` words, and the CPU must have `dot`.
    #[inline(always)]
    pub unsafe fn multiply_row<S: Simd>(&self, simd: S, dot: Dot, at: &Pointers, [depth, columns]: [usize; 2]) {
        macro_rules! sums_by {
            ($($dot:ident),*) => {
                match dot {
                    $(Dot::$dot if S::DOTS.contains(&Dot::$dot) => {
                        let mut sink = Sums { dot: Dot::$dot, left: at.f32(LEFT), sums: [simd.splat(0.0); MAX_TILE_VECTORS] };
                        self.read(simd, at, 0..depth, &mut sink);
                        sink.sums
                    })*
                    _ => unreachable!("no compression has this product"),
                }
            };
        }
        // SAFETY: the caller vouches for the row and the panel, and only `columns` sums are written.
        unsafe {
            for (sum, column) in sums_by!(Floats, Pairs, FusedPairs).into_iter().zip((0..columns).step_by(S::LANES)) {
                simd.store_upto(at.f32(OUTPUT).add(column), columns - column, sum);
            }
        }
    }

    /// Gives the rows `span` to `sink`, in code of its own for each form.
    #[inline(always)]
    unsafe fn read<S: Simd>(&self, simd: S, at: &Pointers, span: Range<usize>, sink: &mut impl Sink<S>) {
        macro_rules! each_form {
            ($($variant:ident { $($field:ident: $value:literal),* }),*) => {
                match self.compression {
                    Compression::Bf16 if sink.takes(Factors::F32) => self.read_as(simd, Compression::Bf16, at, span, sink),
                    $(Compression::$variant { $($field: $value,)* block } if sink.takes(Compression::$variant { $($field: $value,)* block }.factors()) => {
                        self.read_as(simd, Compression::$variant { $($field: $value,)* block }, at, span, sink)
                    })*
                    _ => unreachable!("no such compression"),
                }
            };
        }
        // SAFETY: the form is that of the operands.
        unsafe {
            each_form!(
                Codes { bits: 2 },
                Codes { bits: 4 },
                Codes { bits: 8 },
                Pairs { bits: 4, has_offsets: false },
                Pairs { bits: 4, has_offsets: true },
                Pairs { bits: 8, has_offsets: false },
                Pairs { bits: 8, has_offsets: true }
            )
        }
    }

    /// `form` should be a constant, but for its block.
    #[inline(always)]
    unsafe fn read_as<S: Simd, K: Sink<S>>(
        &self,
        simd: S,
        form: Compression,
        at: &Pointers,
        span: Range<usize>,
        sink: &mut K,
    ) {
        /// In bytes of a panel, and in blocks of its scales.
        const LOOKAHEAD: (usize, isize) = (8192, 16);
        let (width, panel, size) = (S::TILE_VECTORS * S::LANES, at.0[RIGHT], 4 / form.factors().per_word());
        let block = match form {
            Compression::Bf16 => span.end.max(1),
            Compression::Codes { block, .. } | Compression::Pairs { block, .. } => block,
        };
        for index in span.start / block..span.end.div_ceil(block) {
            let mut factors = [[simd.splat(0.0); MAX_TILE_VECTORS]; 2];
            // SAFETY: the block and its rows exist, and the panel has the full width.
            unsafe {
                for (which, vectors) in factors[..form.extra_operands()].iter_mut().enumerate() {
                    let row = at.0[SCALES + which].offset(index as isize * self.strides[which]);
                    for (vector, factor) in vectors[..S::TILE_VECTORS].iter_mut().enumerate() {
                        let from = row.add(size * vector * S::LANES);
                        if (vector * S::LANES * size).is_multiple_of(LINE) {
                            prefetch_far(from.wrapping_offset(LOOKAHEAD.1 * self.strides[which]));
                        }
                        *factor = if size == 2 { simd.load_twice(from) } else { simd.load(from.cast()) };
                    }
                }
                for depth in span.start.max(index * block)..span.end.min((index + 1) * block) {
                    let row = panel.add(depth * form.bits() / 8 * width);
                    for (vector, (&scales, &other)) in factors[0][..S::TILE_VECTORS].iter().zip(&factors[1]).enumerate()
                    {
                        let offset = vector * S::LANES * form.bits().div_ceil(8);
                        if K::FETCHES && offset.is_multiple_of(LINE) {
                            prefetch_near(row.wrapping_add(offset + LOOKAHEAD.0));
                        }
                        let from = row.add(offset);
                        let words = match form {
                            Compression::Bf16 => simd.load_bf16(from),
                            Compression::Codes { bits, .. } => {
                                (simd.load_codes(from, (depth * bits % 8) as u32, (1 << bits) - 1) - other) * scales
                            }
                            Compression::Pairs { bits, has_offsets, .. } => {
                                simd.load_pairs(from, bits, scales, if has_offsets { Some(other) } else { None })
                            }
                        };
                        sink.take(simd, depth, vector, words);
                    }
                }
            }
        }
    }
}

/// What becomes of the vectors of a panel.
trait Sink<S: Simd> {
    /// Whether the reader should fetch ahead, since no tile does.
    const FETCHES: bool;

    fn takes(&self, factors: Factors) -> bool;
    unsafe fn take(&mut self, simd: S, depth: usize, vector: usize, words: S::F32);
}

struct Store {
    /// Where the first row of the panel would go.
    to: *mut f32,
}

impl<S: Simd> Sink<S> for Store {
    const FETCHES: bool = false;

    #[inline(always)]
    fn takes(&self, _: Factors) -> bool {
        true
    }

    #[inline(always)]
    unsafe fn take(&mut self, simd: S, depth: usize, vector: usize, words: S::F32) {
        // SAFETY: there is room for each row that is read.
        unsafe { simd.store(self.to.wrapping_add((depth * S::TILE_VECTORS + vector) * S::LANES), words) };
    }
}

struct Sums<V> {
    dot: Dot,
    left: *const f32,
    sums: [V; MAX_TILE_VECTORS],
}

impl<S: Simd> Sink<S> for Sums<S::F32> {
    const FETCHES: bool = true;

    #[inline(always)]
    fn takes(&self, factors: Factors) -> bool {
        (self.dot == Dot::Floats) == (factors == Factors::F32)
    }

    #[inline(always)]
    unsafe fn take(&mut self, simd: S, depth: usize, vector: usize, words: S::F32) {
        // SAFETY: the row has a word for each of the panel's, and the CPU has the product.
        self.sums[vector] =
            unsafe { simd.dot(self.dot, self.sums[vector], simd.splat(self.left.add(depth).read_unaligned()), words) };
    }
}

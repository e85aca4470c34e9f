//! The CPU back end: its kernels, each written once over a small SIMD layer, and its lowering.
//!
//! A [`Target`] is the compiler's back end for a family of CPUs (`backend.rs`, `lower/`). An
//! [`Isa`] is the runtime's library of kernels for an instruction set that this CPU has
//! (`library.rs`).
//!
//! The order of a sum depends only on its length and the instruction set, so results do not change
//! with the number of threads or with the other rows of a batch.
#![allow(unsafe_code)]

mod attention;
mod backend;
mod copy;
mod cross_entropy;
mod dequantize;
mod epilogue;
mod fused;
mod gather;
mod gemm;
mod integers;
mod kv_cache;
mod library;
mod loop_nest;
mod lower;
mod map;
mod math;
mod nms;
mod norm;
mod peak;
mod quantize;
mod random;
mod reduce;
mod reference;
mod rows;
mod scatter;
mod sequential;
mod simd;
mod softmax;
mod stencil;
mod weight_rounding;
mod winograd;

use std::ops::Range;

use attention::{Attention, AttentionBackward};
use cross_entropy::CrossEntropy;
use dequantize::Dequantize;
use fused::FusedExpression;
use gather::Gather;
use gemm::Gemm;
use integers::Integers;
use map::Map;
use nms::NonMaxSuppression;
use norm::{Norm, NormBackward};
pub use peak::peak_flops;
use quantize::{Quantize, QuantizeBlocks, QuantizeColumns};
use random::Random;
use reduce::Reduce;
use reference::Reference;
use scatter::Scatter;
use schwann_ir::Sizes;
use schwann_plan::{DotType, Grid, Instruction, MAX_OPERANDS, Source, WeightEncoding};
use schwann_runtime::kernel::{Axes, Job, Layout, Work};
use sequential::Sequential;
pub use simd::{Isa, Target};
use softmax::Softmax;
use stencil::{Stencil, Taps};
pub use weight_rounding::quantize_weights;
use winograd::Winograd;

/// The bytes in an `f32`, as a stride.
const F32: isize = 4;

/// What a kernel is bound for, besides its operands.
#[derive(Clone, Copy)]
struct Context<'a> {
    /// The instruction set to use.
    isa: Isa,
    /// The number of threads to make chunks for.
    threads: usize,
    /// The values of the symbols.
    sizes: &'a Sizes,
}

/// The code for one computation, for any sizes and any instruction set.
trait Kernel: Send + Sync {
    /// Prepares to run on operands with these layouts. The output is not empty.
    ///
    /// # Panics
    /// If the layouts are not of the form that the kernel documents, which is a fault in the
    /// lowering.
    fn bind(&self, operands: &[Layout], context: Context) -> Box<dyn Job>;
}

/// Splits `0..len` into `parts` ranges whose lengths differ by at most one, the longer ones spread
/// evenly.
#[derive(Clone, Copy, Debug)]
struct Split {
    parts: usize,
    short: usize,
    /// The number of parts that have one more.
    long: usize,
}

impl Split {
    fn new(len: usize, parts: usize) -> Self {
        let parts = parts.clamp(1, len.max(1));
        Self {
            parts,
            short: len / parts,
            long: len % parts,
        }
    }

    /// As few parts as keep each within `most`.
    fn at_most(len: usize, most: usize) -> Self {
        Self::new(len, len.div_ceil(most.max(1)))
    }

    /// Chunks for `len` items that each take about `cycles`: a few for each thread, unless handing
    /// them to another core would cost more than it saves.
    fn for_threads(len: usize, cycles: usize, threads: usize) -> Self {
        const MIN_CYCLES: usize = 8_000;
        const CHUNKS_PER_THREAD: usize = 4;
        let worthwhile = len.saturating_mul(cycles.max(1)) / MIN_CYCLES;
        let parts = if threads == 1 {
            1
        } else {
            worthwhile.min(threads * CHUNKS_PER_THREAD)
        };
        Self::new(
            len,
            if parts > threads {
                parts - parts % threads
            } else {
                parts
            },
        )
    }

    #[inline(always)]
    fn range(self, part: usize) -> Range<usize> {
        let start = |part: usize| part * self.short + part * self.long / self.parts;
        start(part)..start(part + 1)
    }

    #[inline(always)]
    fn ranges(self) -> impl Iterator<Item = Range<usize>> {
        (0..self.parts).map(move |part| self.range(part))
    }
}

//! CPU kernels, each written once over a small SIMD layer.
//!
//! A [`Kernel`] is chosen at compile time. Once sizes are known it is bound to the [`Layout`]s of
//! its operands and becomes a [`Job`]: a number of independent chunks that any threads may run in
//! any order. Operand 0 is the output. A kernel touches only the elements that its layouts
//! describe, and needs no alignment.
//!
//! The order of a sum depends only on its length and the instruction set, so results do not change
//! with the number of threads or with the other rows of a batch.
#![allow(unsafe_code)]

mod attention;
mod copy;
mod cross_entropy;
mod dequantize;
mod epilogue;
mod formula;
mod gather;
mod gemm;
mod integers;
mod map;
mod math;
mod message;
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
mod space;
mod stencil;
mod winograd;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

pub use attention::{Attention, AttentionBackward};
pub use cross_entropy::CrossEntropy;
pub use dequantize::Dequantize;
pub use formula::{Formula, Instruction, Source};
pub use gather::Gather;
pub use gemm::{Compression, Product};
pub use integers::Integers;
pub use map::Map;
pub use message::Transfer;
pub use nms::NonMaxSuppression;
pub use norm::{Norm, NormBackward};
pub use peak::peak_flops;
pub use quantize::{Grid, Quantize, QuantizeColumns};
pub use random::Random;
pub use reduce::Reduce;
pub use reference::Reference;
pub use scatter::Scatter;
use schwann_comm::Rank;
use schwann_ir::{DType, EvalError, Sizes};
pub use sequential::Sequential;
pub use simd::{Factors, Isa, Target, second_cache_bytes, with_ieee_floats};
pub use softmax::Softmax;
pub use space::{MAX_OPERANDS, Pointers};
pub use stencil::{Stencil, Taps};
pub use winograd::Winograd;

/// One number for each axis.
pub type Axes<T> = smallvec::SmallVec<[T; 6]>;

/// Where the elements of an operand lie, relative to its first.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    /// The element type.
    pub dtype: DType,
    /// The size of each axis.
    pub shape: Axes<usize>,
    /// For each axis, the distance between its entries in bytes.
    pub strides: Axes<isize>,
}

impl Layout {
    /// The number of elements.
    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    fn rank(&self) -> usize {
        self.shape.len()
    }

    /// The size of the `back`th axis from the end, counting from 1.
    fn size_from_end(&self, back: usize) -> usize {
        self.shape[self.rank() - back]
    }

    fn stride_from_end(&self, back: usize) -> isize {
        self.strides[self.rank() - back]
    }

    /// Kernels that read whole vectors check this, since they would otherwise leave the operand.
    fn assert_word_rows(&self) {
        let contiguous =
            self.stride_from_end(1) == F32 || self.size_from_end(1) <= 1 || self.count() == 0;
        assert!(
            self.dtype.size() == 4 && contiguous,
            "expected contiguous rows of 32 bits, found {self:?}"
        );
    }

    fn assert_f32_rows(&self) {
        assert_eq!(self.dtype, DType::F32);
        self.assert_word_rows();
    }
}

/// The bytes in an `f32`, as a stride.
const F32: isize = 4;

/// What a kernel is bound for.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    /// The instruction set to use.
    pub isa: Isa,
    /// The number of threads to make chunks for.
    pub threads: usize,
    /// The values of the symbols.
    pub sizes: &'a Sizes,
    /// Its end of the job, if it is one of several ranks.
    pub rank: Option<&'a Arc<Rank>>,
}

/// A computation with everything but the sizes decided. Its type and its `Debug` form identify what
/// it computes.
pub trait Kernel: fmt::Debug + Send + Sync {
    /// A short description for profiles, such as `matmul+add+gelu`.
    fn name(&self) -> String;

    /// Whether it only copies its one input.
    fn is_copy(&self) -> bool {
        false
    }

    /// Whether an input may be the very elements of the output.
    fn works_in_place(&self) -> bool {
        false
    }

    /// Whether some values of its operands make it fail.
    fn can_fail(&self) -> bool {
        false
    }

    /// Whether its result depends on the values of symbols other than through its operands.
    fn reads_sizes(&self) -> bool {
        false
    }

    /// Whether it sends or receives, so that it must happen in each run.
    fn communicates(&self) -> bool {
        false
    }

    /// Prepares to run on operands with these layouts. The output is not empty.
    ///
    /// # Panics
    /// If the layouts are not of the form that the kernel documents, which is a fault in the
    /// compiler.
    fn bind(&self, operands: &[Layout], context: Context) -> Box<dyn Job>;
}

/// The size of a job.
#[derive(Clone, Copy, Debug)]
pub struct Work {
    /// The number of chunks. Neighbouring ones share data, so a thread should take them in order.
    pub chunks: usize,
    /// The bytes of private memory that a chunk needs.
    pub scratch: usize,
    /// The arithmetic in matrix products, where a multiply-add counts as two.
    pub flops: u64,
}

/// A kernel that is ready to run.
pub trait Job: Send + Sync {
    /// How much there is to do.
    fn work(&self) -> Work;

    /// The bytes that it sends to other ranks.
    fn sent(&self) -> usize {
        0
    }

    /// An operand of which `chunks` read a long stretch from front to back, and that stretch in
    /// bytes.
    fn streamed(&self, _chunks: Range<usize>) -> Option<(usize, Range<usize>)> {
        None
    }

    /// Computes one chunk of the output.
    ///
    /// # Safety
    /// Each pointer must be the first element of an operand with the layout given to
    /// [`Kernel::bind`]. The output must not overlap itself, nor an input but as
    /// [`Kernel::works_in_place`] allows, and only other chunks of this job may access it
    /// meanwhile. `chunk` is below [`Work::chunks`], and `scratch` is [`Work::scratch`] initialized
    /// bytes, on a cache line, for this call alone.
    unsafe fn run(
        &self,
        chunk: usize,
        operands: &Pointers,
        scratch: *mut u8,
    ) -> Result<(), EvalError>;

    /// Computes another chunk, perhaps with what an earlier one has prepared.
    ///
    /// # Safety
    /// As for [`Job::run`]. The scratch must be as a chunk of this job left it, and the inputs
    /// unchanged since.
    unsafe fn resume(
        &self,
        chunk: usize,
        operands: &Pointers,
        scratch: *mut u8,
    ) -> Result<(), EvalError> {
        // SAFETY: the conditions include those of `run`.
        unsafe { self.run(chunk, operands, scratch) }
    }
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

//! GEMM, GEMV and, through them, convolutions: a convolution is a GEMM whose left operand is a
//! strided view of overlapping windows.
//!
//! The output is M x N, and each element sums over K. As in BLIS, the right operand is packed into
//! panels of NR columns, K is cut into blocks of at most `KC`, M into blocks of at most `MC`, and a
//! microkernel computes MR x NR outputs in registers. Unlike in BLIS, the left operand is never
//! packed. A K-block of a panel stays in L2 while a block of rows passes over it, and meanwhile the
//! next one is prefetched, so weights stream from memory without a stall.
//!
//! This file checks the layouts and chooses the algorithm. `blocking` sizes the blocks and the
//! chunks, `job` has the loop nests, and `microkernel` and `byte_blocks` the innermost loops.

mod blocking;
mod byte_blocks;
mod dequantizer;
mod grouped;
mod int16;
mod job;
pub(crate) mod microkernel;
mod unpacked;

use blocking::{Blocking, GemmSize, KBlock, KC};
use byte_blocks::BlockPanels;
use dequantizer::Dequantizer;
pub use grouped::GroupedGemm;
use job::{GemmJob, Loops};
use microkernel::{LEFT, MR};
use schwann_plan::RightLayout;
use unpacked::Unpacked;

use crate::epilogue::{EpilogueSplits, PostOp};
use crate::loop_nest::{Axis, Space};
use crate::{Axes, Context, DotType, F32, FusedExpression, Job, Kernel, Layout, Target};

const RIGHT: usize = 2;

/// Multiplies matrices of 32-bit words. The operands are:
///
/// - the output, `[batch.., M.., N]`, of `f32` or `i32` with contiguous rows;
/// - the left operand, `[batch.., M.., K..]`, with any strides;
/// - the right operand in panels, `[batch.., panels, K, NR]`, each dense. NR is a
///   whole number of vectors, at most [`Target::panel_width`](crate::Target::panel_width); the last
///   panel's spare columns may hold anything. Or, for [`RightLayout::Strided`], as
///   `[batch.., K, N]` with any strides;
/// - the scales and zero points of a [`WeightEncoding`](schwann_plan::WeightEncoding) of the right
///   operand, or the scales and offsets of its [`ByteBlocks`](schwann_plan::ByteBlocks);
/// - the operands of the epilogue, in the shape of the output.
///
/// Subnormal floats may count as zero in the sums, but not in the epilogue.
#[derive(Debug)]
pub struct Gemm {
    right: RightLayout,
    epilogue: EpilogueSplits,
}

impl Gemm {
    /// A GEMM that applies `epilogue` to its result.
    pub fn new(right: RightLayout, epilogue: &FusedExpression) -> Self {
        Self {
            right,
            epilogue: EpilogueSplits::new(epilogue),
        }
    }

    fn dot_type(&self) -> DotType {
        match self.right {
            RightLayout::Panels(dot_type) => dot_type,
            // Only its post-ops run in the microkernel for words, and any integer type serves them.
            RightLayout::Blocks { .. } => DotType::I16,
            RightLayout::Encoded(encoding) => encoding.dot_type(),
            RightLayout::Strided => DotType::F32,
        }
    }
}

impl Kernel for Gemm {
    fn bind(&self, operands: &[Layout], context: Context) -> Box<dyn Job> {
        Box::new(self.job(operands, context, usize::MAX))
    }
}

impl Gemm {
    /// The job for `operands`, with the algorithm that suits up to `max_rows` rows at a time.
    fn job(&self, operands: &[Layout], context: Context, max_rows: usize) -> GemmJob {
        let [output, left, right, ..] = operands else {
            panic!("a GEMM has at least three operands")
        };
        let target = context.isa.target();
        let nr = match self.right {
            RightLayout::Panels(_) => right.size_from_end(1),
            _ => target.panel_width(),
        };
        output.assert_word_rows();
        assert_eq!(left.dtype.size(), 4);
        assert!(nr.is_multiple_of(target.lanes()) && nr <= target.panel_width());

        let k_axes = output.rank() - 1..left.rank();
        let k = Space::new(k_axes.map(|axis| Axis::only(operands, LEFT, axis)));
        let loops = self.loops(operands, nr);
        let size = GemmSize {
            batches: loops.batches.len(),
            m: loops.rows.len().min(max_rows),
            panels: loops.panels.len,
            k: k.len(),
            nr,
        };
        let algorithm = self.algorithm(operands, &k, size, target);
        let epilogue = self.epilogue.best_for(operands);
        let prefetched = operands_that_vary_by_row(&epilogue.post_ops, &loops.rows);
        let kc = algorithm.kc(size.m);
        let (k_blocks, k_elements) = match &algorithm {
            Algorithm::ByteBlocks(panels) => (KBlock::spans(panels.blocks, kc), panels.k_len()),
            _ => (
                KBlock::cover(&k, kc, &prefetched),
                size.k * self.dot_type().per_word(),
            ),
        };
        GemmJob {
            isa: context.isa,
            dot: target
                .dot(self.dot_type())
                .expect("the plan was made for this target"),
            operands: operands.len(),
            k_blocks,
            blocking: Blocking::new(
                size,
                algorithm.mr(),
                algorithm.min_chunk_columns(),
                context.threads,
            ),
            buffer_bytes: algorithm.buffer_bytes(size),
            flops: 2 * (output.count() as u64).saturating_mul(k_elements as u64),
            algorithm,
            epilogue,
            loops,
            size,
            reverses_next: Default::default(),
            has_met_subnormals: Default::default(),
        }
    }

    /// Checks the layout of the right operand, and chooses the algorithm for it.
    fn algorithm(
        &self,
        operands: &[Layout],
        k_axes: &Space,
        size: GemmSize,
        target: Target,
    ) -> Algorithm {
        let GemmSize { m, k, nr, .. } = size;
        let right = &operands[RIGHT];
        let stored = match self.right {
            RightLayout::Blocks {
                format,
                has_offsets,
                codes,
            } => {
                assert_eq!(right.size_from_end(1), nr);
                let panels = BlockPanels::new(format, codes, has_offsets, operands, m, target);
                return Algorithm::ByteBlocks(panels);
            }
            RightLayout::Panels(_) => {
                right.assert_word_rows();
                assert_eq!(right.size_from_end(2), k);
                assert!(k <= 1 || right.stride_from_end(2) == nr as isize * F32);
                RightOperand::Packed
            }
            RightLayout::Encoded(encoding) => {
                assert_eq!(right.size_from_end(1), nr);
                RightOperand::Quantized(Dequantizer::new(encoding, operands, k))
            }
            RightLayout::Strided => {
                assert_eq!(right.size_from_end(2), k);
                assert_eq!(right.size_from_end(1), operands[0].size_from_end(1));
                RightOperand::Unpacked(Unpacked::new(right))
            }
        };
        let has_contiguous_k = k_axes.outer.is_empty() && k_axes.inner.strides[LEFT] == F32;
        Algorithm::choose(stored, m, has_contiguous_k)
    }

    /// The loops over the batch, M and N, with the strides of every operand.
    fn loops(&self, operands: &[Layout], nr: usize) -> Loops {
        let (matrix_axes, extra_operands) = match self.right {
            RightLayout::Panels(_) => (3, 0),
            RightLayout::Encoded(encoding) => (3, encoding.extra_operands()),
            RightLayout::Blocks { has_offsets, .. } => (3, 1 + usize::from(has_offsets)),
            RightLayout::Strided => (2, 0),
        };
        // The right operand, with its scales and zero points.
        let rights = RIGHT..=RIGHT + extra_operands;
        let batch_axes = operands[RIGHT].rank() - matrix_axes;
        let column_axis = operands[0].rank() - 1;
        let columns = Axis::of(operands, column_axis, |operand| operand > *rights.end());
        let mut panels = Axis {
            len: columns.len.div_ceil(nr),
            strides: columns.strides.map(|stride| stride * nr as isize),
        };
        if self.right == RightLayout::Strided {
            panels.strides[RIGHT] = Unpacked::new(&operands[RIGHT]).n_stride * nr as isize;
        } else {
            for operand in rights.clone() {
                assert_eq!(operands[operand].shape[batch_axes], panels.len);
                panels.strides[operand] = operands[operand].strides[batch_axes];
            }
        }
        let row_axis = |axis| Axis::of(operands, axis, |operand| !rights.contains(&operand));
        Loops {
            batches: Space::of(operands, 0..batch_axes),
            rows: Space::new((batch_axes..column_axis).map(row_axis)),
            columns,
            panels,
        }
    }
}

/// The operands of post-ops that are worth prefetching: residuals, say, but not a bias.
fn operands_that_vary_by_row(post_ops: &[PostOp], rows: &Space) -> Axes<usize> {
    let mut operands = Axes::new();
    for &post_op in post_ops {
        if let PostOp::Add(operand) | PostOp::Mul(operand) = post_op
            && rows.inner.strides[operand] != 0
        {
            operands.push(operand);
        }
    }
    operands
}

/// How the right operand is stored.
enum RightOperand {
    /// In panels that the microkernel reads in place.
    Packed,
    /// With any strides. Each K-block of a panel is packed just before it is used.
    Unpacked(Unpacked),
    /// In narrow panels. Each K-block of a panel is dequantized just before it is used.
    Quantized(Dequantizer),
}

impl RightOperand {
    /// The stored bits for each 32-bit word that the microkernel reads.
    fn bits_per_word(&self) -> usize {
        match self {
            Self::Packed | Self::Unpacked(_) => 32,
            Self::Quantized(dequantizer) => dequantizer.bits_per_word(),
        }
    }

    /// Whether panel follows panel in memory, so that they can be prefetched as one stream.
    fn is_sequential(&self) -> bool {
        match self {
            Self::Packed | Self::Quantized(_) => true,
            Self::Unpacked(unpacked) => unpacked.is_column_major(),
        }
    }
}

/// The loop nest that computes the sums. Those that take the same operands give the same bits.
enum Algorithm {
    /// The microkernel, over the K-blocks of each panel.
    Gemm(RightOperand),
    /// For a few rows: one pass along the rows of a row-major right operand, which is not packed.
    RowMajorGemv(Unpacked),
    /// For a few rows: the weights are dequantized in registers, straight into the sums. This is
    /// how decode reads quantized weights.
    QuantizedGemv(Dequantizer),
    /// The microkernel for blocks of bytes, whose K-blocks count such blocks.
    ByteBlocks(BlockPanels),
}

impl Algorithm {
    fn choose(right: RightOperand, m: usize, has_contiguous_k: bool) -> Self {
        match right {
            RightOperand::Unpacked(unpacked)
                if has_contiguous_k && unpacked.is_row_major() && m <= MR =>
            {
                Self::RowMajorGemv(unpacked)
            }
            RightOperand::Quantized(dequantizer)
                if has_contiguous_k && (1..=dequantizer.max_gemv_rows()).contains(&m) =>
            {
                Self::QuantizedGemv(dequantizer)
            }
            right => Self::Gemm(right),
        }
    }

    /// The most rows in a tile.
    fn mr(&self) -> usize {
        match self {
            Self::ByteBlocks(panels) => panels.mr,
            _ => MR,
        }
    }

    /// The longest K-block, for `m` rows.
    fn kc(&self, m: usize) -> usize {
        /// Up to this many rows, a K-block is reused too little to be worth a trip through L2.
        const FEW_ROWS: usize = 8 * MR;
        /// A K-block of the widest panel then takes 24 kB, and stays in L1.
        const L1_KC: usize = 96;
        /// Few enough rows of the right operand for the hardware to prefetch along each.
        const STREAMED_KC: usize = 32;
        match self {
            Self::RowMajorGemv(_) | Self::QuantizedGemv(_) => usize::MAX,
            Self::Gemm(RightOperand::Quantized(_)) if m <= FEW_ROWS => L1_KC,
            Self::Gemm(right) if m <= FEW_ROWS && !right.is_sequential() => STREAMED_KC,
            Self::Gemm(_) => KC,
            Self::ByteBlocks(panels) => panels.kc(),
        }
    }

    /// The columns that a chunk should have at least.
    fn min_chunk_columns(&self) -> usize {
        /// So that several narrow panels share a pass over the left rows.
        const COLUMNS: usize = 64;
        /// A shorter stretch of each row of the right operand would waste the hardware prefetchers.
        const ROW_MAJOR_COLUMNS: usize = 2048;
        match self {
            Self::Gemm(RightOperand::Unpacked(unpacked)) | Self::RowMajorGemv(unpacked)
                if unpacked.is_row_major() =>
            {
                ROW_MAJOR_COLUMNS
            }
            _ => COLUMNS,
        }
    }

    /// The scratch for a packed or dequantized K-block, or for the rearranged rows of a GEMV.
    fn buffer_bytes(&self, size: GemmSize) -> usize {
        match self {
            Self::Gemm(RightOperand::Packed) | Self::RowMajorGemv(_) => 0,
            Self::Gemm(RightOperand::Unpacked(_)) => self.kc(size.m) * size.nr * F32 as usize,
            Self::Gemm(RightOperand::Quantized(dequantizer)) => {
                dequantizer.k_block_scratch(self.kc(size.m))
            }
            Self::QuantizedGemv(_) => dequantizer::gemv_scratch(size.m, size.k),
            Self::ByteBlocks(panels) => panels.buffer_bytes(),
        }
    }

    /// Whether the right operand is read from front to back.
    fn reads_sequentially(&self) -> bool {
        match self {
            Self::Gemm(right) => right.is_sequential(),
            Self::RowMajorGemv(_) => false,
            Self::QuantizedGemv(_) | Self::ByteBlocks(_) => true,
        }
    }
}

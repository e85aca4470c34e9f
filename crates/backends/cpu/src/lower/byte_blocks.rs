//! Lowers matmuls with block-quantized weights to 8-bit dot products.

use schwann_compiler::lower::NarrowWeight;
use schwann_compiler::{Layer, Precision};
use schwann_ir::ops::{BinaryFn, Dequantize};
use schwann_ir::{DType, Graph, Node, Op, Tensor, Value};
use schwann_plan::{
    ByteBlocks, Compute, Format, Instruction, RightLayout, Source, View, WeightEncoding,
};

use super::Lowering;
use super::matmul::PackedRight;
use super::quantize::{Encoded, Encoding};
use super::weights::has_offsets;
use crate::Target;
use crate::simd::Dot;

/// The weight of a matmul that multiplies in blocks of bytes.
pub(super) struct BlockWeight<'a> {
    weight: NarrowWeight<'a>,
    format: ByteBlocks,
    /// How the kernel reads the codes.
    codes: Dequantize,
    /// The blocks of `format` in each block of the weight.
    parts: usize,
    has_offsets: bool,
}

impl<'a> BlockWeight<'a> {
    /// The weight of `node`, if it is block-quantized and the choice of arithmetic is left to
    /// `target`.
    pub fn of(
        graph: &'a Graph,
        node: &Node,
        precision: &Precision,
        target: Target,
    ) -> Option<Self> {
        let dot = target.block_dot()?;
        let weight = NarrowWeight::of(graph, node)?;
        let WeightEncoding::Codes { block, .. } = weight.encoding else {
            return None;
        };
        let stored = weight.codes().filter(|codes| codes.bits >= 4);
        let codes = stored.unwrap_or(Dequantize::even(8));
        if dot == Dot::U6I8 && codes.level_bits() > 6 {
            return None;
        }
        // Longer blocks are faster, but an outlier among their activations adds to the error.
        let longest = match codes.bits {
            _ if is_rotated(graph, node.operands[0]) => 128,
            8 => 32,
            _ => 64,
        };
        let fits = |&len: &usize| len <= longest && block.is_multiple_of(len);
        let len = [128, 64, 32, 16].into_iter().find(fits)?;
        let layer = Layer::of(graph, node)?;
        (precision.requested(&layer) == Format::Auto && layer.repays_quantizing).then(|| Self {
            format: ByteBlocks {
                len,
                is_interleaved: codes.bits < 8,
            },
            codes,
            parts: block / len,
            has_offsets: has_offsets(graph, &weight),
            weight,
        })
    }

    /// The scales of the blocks and of the columns, and any offsets.
    pub fn extra_operands(&self) -> usize {
        2 + usize::from(self.has_offsets)
    }
}

impl Lowering<'_, '_> {
    pub(super) fn block_weight<'a>(
        &self,
        graph: &'a Graph,
        node: &Node,
    ) -> Option<BlockWeight<'a>> {
        BlockWeight::of(graph, node, self.builder.precision(), self.target)
    }

    /// The operands of a GEMM of `left` and `weight`.
    pub(super) fn byte_block_operands(
        &mut self,
        left: &View,
        weight: &BlockWeight,
    ) -> (Encoded, PackedRight) {
        let left = self.encode(left, Encoding::Blocks(weight.format));
        let mut entries = self.entries(&weight.weight, weight.codes);
        if weight.codes.bits == 8 && self.target.block_dot() == Some(Dot::I8) {
            entries = self.with_top_bits_flipped(entries);
        }
        let mut operands = vec![self.pack_widest(&entries.select(&[1, 2, 0]))];
        let blocks = self.int16_blocks(&weight.weight, 1, weight.has_offsets);
        for per_block in [blocks.scales].into_iter().chain(blocks.offsets) {
            let per_part = per_block.insert(2, &weight.parts.into(), 0_i64.into());
            operands.push(self.pack_widest(&per_part.select(&[1, 2, 0])));
        }
        let right = PackedRight {
            form: RightLayout::Blocks {
                format: weight.format,
                has_offsets: weight.has_offsets,
                codes: weight.codes,
            },
            operands,
            scales: Some(blocks.column_scales),
        };
        (left, right)
    }

    /// `entries` with their 8-bit codes as signed numbers.
    fn with_top_bits_flipped(&mut self, entries: View) -> View {
        let top_bits = i32::from_le_bytes([0x80; 4]);
        let top_bits = Source::Constant(Tensor::from_ints(DType::I32, &[], [top_bits.into()]));
        let flip = Instruction::binary(BinaryFn::Xor, DType::I32, Source::Operand(1), top_bits);
        let flipped = self.builder.temporary(&entries.ty());
        self.builder
            .emit(Compute::Fused(vec![flip]), vec![flipped, entries])
    }
}

/// Whether `value` comes from a rotation, so that it has no outliers.
fn is_rotated(graph: &Graph, value: Value) -> bool {
    graph.producer(value).is_some_and(|node| match node.op {
        Op::Reshape(_) | Op::Gather(_) => is_rotated(graph, node.operands[0]),
        Op::Hadamard(_) => true,
        _ => false,
    })
}

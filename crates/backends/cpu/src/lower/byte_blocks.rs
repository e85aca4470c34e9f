//! Lowers matmuls with block-quantized weights to 8-bit dot products.

use schwann_compiler::lower::NarrowWeight;
use schwann_compiler::{Layer, Precision};
use schwann_ir::ops::BinaryFn;
use schwann_ir::{DType, Graph, Node, Tensor};
use schwann_plan::{
    ByteBlocks, Compute, DotType, Format, Instruction, RightLayout, Source, View, WeightEncoding,
};

use super::Lowering;
use super::matmul::PackedRight;
use super::quantize::{Encoded, Encoding};
use super::weights::has_offsets;
use crate::Target;

/// The weight of a matmul that multiplies in blocks of bytes.
pub(super) struct BlockWeight<'a> {
    dequantize: &'a Node,
    format: ByteBlocks,
    /// The blocks of `format` in each block of the weight.
    parts: usize,
    has_offsets: bool,
    dot_type: DotType,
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
        let dot_type = target.block_dot_type()?;
        let weight = NarrowWeight::of(graph, node)?;
        let WeightEncoding::Codes { bits, block } = weight.encoding else {
            return None;
        };
        // Longer blocks are faster, but their activations would add to the error of the weights.
        let lens: &[usize] = match bits {
            4 => &[64, 32, 16],
            8 => &[32, 16],
            _ => return None,
        };
        let len = *lens.iter().find(|&&len| block.is_multiple_of(len))?;
        let layer = Layer::of(graph, node)?;
        (precision.requested(&layer) == Format::Auto && layer.repays_quantizing).then(|| Self {
            dequantize: weight.dequantizer,
            format: ByteBlocks { len, bits },
            parts: block / len,
            has_offsets: has_offsets(graph, weight.dequantizer, bits),
            dot_type,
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
        let mut entries = self.entries(weight.dequantize);
        if weight.dot_type == DotType::SignedBytes {
            entries = self.with_top_bits_flipped(entries, weight.format.bits);
        }
        let mut operands = vec![self.pack_widest(&entries.select(&[1, 2, 0]))];
        let blocks =
            self.int16_blocks(weight.dequantize, weight.format.bits, 1, weight.has_offsets);
        for per_block in [blocks.scales].into_iter().chain(blocks.offsets) {
            let per_part = per_block.insert(2, &weight.parts.into(), 0_i64.into());
            operands.push(self.pack_widest(&per_part.select(&[1, 2, 0])));
        }
        let right = PackedRight {
            form: RightLayout::Blocks {
                format: weight.format,
                has_offsets: weight.has_offsets,
                dot_type: weight.dot_type,
            },
            operands,
            scales: Some(blocks.column_scales),
        };
        (left, right)
    }

    /// `entries` with their codes of so many `bits` as signed numbers.
    fn with_top_bits_flipped(&mut self, entries: View, bits: usize) -> View {
        let top_bits = i32::from_le_bytes([if bits == 4 { 0x88 } else { 0x80 }; 4]);
        let top_bits = Source::Constant(Tensor::from_ints(DType::I32, &[], [top_bits.into()]));
        let flip = Instruction::binary(BinaryFn::Xor, DType::I32, Source::Operand(1), top_bits);
        let flipped = self.builder.temporary(&entries.ty());
        self.builder
            .emit(Compute::Fused(vec![flip]), vec![flipped, entries])
    }
}

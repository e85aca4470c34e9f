//! Packs weights that stay narrow in memory: 16-bit floats, and block-quantized codes.

use schwann_compiler::lower::NarrowWeight;
use schwann_ir::ops::{BinaryFn, Dequantize, UnaryFn};
use schwann_ir::{DType, Dim, Graph, Node, Type};
use schwann_plan::{
    Compute, Format, Grid, Instruction, QuantizeMode, RightLayout, Source, View, WeightEncoding,
};

use super::Lowering;
use super::matmul::PackedRight;
use super::quantize::word_count;

/// The right operand of `node`, if a GEMM in `format` can read it as narrow as it is stored.
pub(super) fn narrow_weight<'a>(
    graph: &'a Graph,
    node: &Node,
    format: Format,
) -> Option<NarrowWeight<'a>> {
    let mut weight = NarrowWeight::of(graph, node)?;
    match (format, weight.encoding, weight.codes()) {
        (Format::F32, WeightEncoding::Codes { block, .. }, Some(codes))
            if codes.has_groups() || codes.levels.is_some() =>
        {
            weight.encoding = WeightEncoding::Codes { bits: 8, block };
        }
        (Format::F32, ..) => {}
        (Format::Int16, WeightEncoding::Codes { block, .. }, Some(codes)) => {
            let bits = if codes == Dequantize::even(4) { 4 } else { 8 };
            if !(block * bits).is_multiple_of(32) {
                return None;
            }
            weight.encoding = WeightEncoding::Pairs {
                bits,
                block: block / 2,
                has_offsets: has_offsets(graph, &weight),
            };
        }
        _ => return None,
    }
    Some(weight)
}

/// Whether the zero points of a quantized `weight` may be other than those of symmetric codes.
pub(super) fn has_offsets(graph: &Graph, weight: &NarrowWeight) -> bool {
    graph.scalar(weight.dequantizer.operands[2]) != Some(middle(weight))
}

/// The zero point of symmetric codes.
fn middle(weight: &NarrowWeight) -> f64 {
    weight.codes().expect("it is quantized").middle().into()
}

impl Lowering<'_, '_> {
    /// Packs `weight` for a GEMM over `k` terms.
    pub(super) fn pack_narrow(&mut self, weight: &NarrowWeight, k: &Dim) -> PackedRight {
        let node = weight.dequantizer;
        let stored = self.builder.operand(node, 0);
        let mut right = PackedRight {
            form: RightLayout::Encoded(weight.encoding),
            operands: Vec::new(),
            scales: None,
        };
        match weight.encoding {
            WeightEncoding::Bf16 | WeightEncoding::F16 => {
                let by_rows = if weight.is_transposed { [1, 0] } else { [0, 1] };
                let matrix = stored.select(&by_rows).slice(0, &Dim::ZERO, k, 1);
                right.operands.push(self.pack_widest(&matrix));
            }
            WeightEncoding::Codes { bits, .. } => {
                let bytes = if weight.codes() == Some(Dequantize::even(bits)) {
                    stored
                } else {
                    self.builder.unpacked_codes(weight, 0)
                };
                right
                    .operands
                    .push(self.pack_widest(&bytes.select(&[1, 2, 0])));
                // The scales, and then the zero points.
                for index in [1, 2] {
                    let blocks = self.builder.operand(node, index).select(&[1, 0]);
                    let packed = self.pack_widest(&blocks.without_repeats(1));
                    let mut shape = packed.shape.clone();
                    shape[packed.rank() - 2] = blocks.shape[0].clone();
                    right.operands.push(packed.broadcast(&shape));
                }
            }
            WeightEncoding::Pairs {
                bits,
                block,
                has_offsets,
            } => {
                let entries = self.entries(weight, Dequantize::even(bits));
                // The codes of a block, with room for rounding twice.
                let terms = 2 * block + block / 2;
                let blocks = self.int16_blocks(weight, terms, has_offsets);
                right
                    .operands
                    .push(self.pack_widest(&entries.select(&[1, 2, 0])));
                for part in [blocks.scales].into_iter().chain(blocks.offsets) {
                    right.operands.push(self.pack_widest(&part.select(&[1, 0])));
                }
                right.scales = Some(blocks.column_scales);
            }
        }
        right
    }

    /// The codes of `weight`, 32 bits at a time, for a kernel that reads `codes`. Unless they are
    /// stored so, each level is at the top of a byte.
    pub(super) fn entries(&mut self, weight: &NarrowWeight, codes: Dequantize) -> View {
        let bytes = match weight.codes().filter(|&stored| stored != codes) {
            Some(stored) => self.builder.unpacked_codes(weight, 8 - stored.level_bits()),
            None => self.builder.operand(weight.dequantizer, 0),
        };
        let entries = self.builder.densify(&bytes).retyped(DType::I32);
        entries.expect("a block is whole entries")
    }

    /// Quantizes the block scales of `weight`. A column's scale fits the largest values that its
    /// codes could stand for, so that an integer sum with so many `terms` for each block cannot
    /// overflow.
    pub(super) fn int16_blocks(
        &mut self,
        weight: &NarrowWeight,
        terms: usize,
        has_offsets: bool,
    ) -> Int16Blocks {
        use Source::{Operand, Result};
        let scales = self.builder.operand(weight.dequantizer, 1);
        let zero_points = self.builder.operand(weight.dequantizer, 2);
        let half = || Source::f32(middle(weight));
        let binary = |function, a, b| Instruction::binary(function, DType::F32, a, b);
        let abs = |x| Instruction::unary(UnaryFn::Abs, DType::F32, x);
        // Its prefixes give half the range of a block, the block's middle, and its largest value.
        let expression = [
            binary(BinaryFn::Mul, Operand(1), half()),
            binary(BinaryFn::Sub, half(), Operand(2)),
            binary(BinaryFn::Mul, Operand(1), Result(1)),
            abs(Result(0)),
            abs(Result(2)),
            binary(BinaryFn::Add, Result(3), Result(4)),
        ];
        let [spread, offset, largest] = [1, 3, 6].map(|len| {
            let output = self.builder.temporary(&scales.ty().with_dtype(DType::F32));
            let operands = vec![output, scales.clone(), zero_points.clone()];
            self.builder
                .emit(Compute::Fused(expression[..len].to_vec()), operands)
        });

        // The limit leaves room for rounding twice.
        let grid = Grid {
            highest: i16::MAX as u16 - 2,
            stored: DType::I16,
            rotation: 1,
            terms,
        };
        let ty = Type::new(DType::F32, [scales.shape[0].clone(), Dim::ONE]);
        let column_scales = self.builder.temporary(&ty);
        self.builder.emit(
            Compute::Quantize(QuantizeMode::Scales, grid),
            vec![column_scales.clone(), largest],
        );
        let mut quantize = |floats: View| {
            let words = self.words_like(&floats, word_count(&floats.shape[1], grid));
            let words = self.builder.emit(
                Compute::Quantize(QuantizeMode::WithScales, grid),
                vec![words, floats, column_scales.clone()],
            );
            let halves = words.retyped(DType::I16).expect("a word is two halves");
            halves.slice(1, &Dim::ZERO, &scales.shape[1], 1)
        };
        Int16Blocks {
            scales: quantize(spread),
            offsets: has_offsets.then(|| quantize(offset)),
            column_scales: column_scales.select(&[0]),
        }
    }
}

/// The scales and offsets of a weight's blocks, `int16[N, blocks]`, and what each column's count.
pub(super) struct Int16Blocks {
    pub scales: View,
    pub offsets: Option<View>,
    pub column_scales: View,
}

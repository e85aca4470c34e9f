//! The CPU as a back end of the compiler: what it supports, fuses and wants of its layouts.

use schwann_compiler::lower::{Epilogue, SegmentBuilder};
use schwann_compiler::{Backend, EpilogueCandidate};
use schwann_ir::ops::{self, Kind, ScanReduction, Update};
use schwann_ir::{DType, Graph, Node, Op};
use schwann_plan::{Format, MAX_OPERANDS, View};

use crate::attention::PagedAttention;
use crate::lower::{Lowering, extra_operands};
use crate::{Sequential, Target, fused};

impl Backend for Target {
    fn name(&self) -> String {
        Target::name(*self).into()
    }

    fn activation_dtype(&self, dtype: DType) -> DType {
        match dtype {
            DType::F16 | DType::BF16 => DType::F32,
            _ => dtype,
        }
    }

    /// No CPU that there are kernels for is faster in `bfloat16` than in `int16`, which is also the
    /// more accurate.
    fn matmul_format(&self, requested: Format, repays_quantizing: bool) -> Format {
        match requested {
            Format::Auto if repays_quantizing && self.has_fast_int16() => Format::Int16,
            Format::Auto => Format::F32,
            _ => requested,
        }
    }

    fn multiplies_integers(&self) -> bool {
        true
    }

    fn supports(&self, graph: &Graph, node: &Node) -> bool {
        let result = graph.ty(node.results[0]).dtype;
        let operands: Vec<DType> = node.operands.iter().map(|&x| graph.ty(x).dtype).collect();
        match &node.op {
            op if op.is_elementwise() => fused::is_supported(op, &operands),
            op if op.kind() == Kind::Communication => true,
            Op::MatMul(_) | Op::Conv(_) => operands
                .iter()
                .all(|dtype| matches!(dtype, DType::F32 | DType::U8 | DType::I8 | DType::I16)),
            Op::Attention(_) => {
                let head_dim = graph.ty(node.operands[0]).shape.last();
                result == DType::F32
                    && head_dim.is_some_and(|dim| PagedAttention::supports(operands[1], dim))
            }
            Op::GroupedMatMul(_) | Op::Hadamard(_) | Op::QuantizeRows(_) => true,
            Op::AttentionBackward(_)
            | Op::Softmax(_)
            | Op::Norm(_)
            | Op::NormBackward(_)
            | Op::CrossEntropy(_)
            | Op::Dequantize(_) => result == DType::F32,
            Op::Reduce(_) | Op::ArgSort(_) => Sequential::supports(operands[0]),
            Op::Scan(scan) => {
                scan.reduction != ScanReduction::LogSumExp && Sequential::supports(result)
            }
            Op::Scatter(scatter) => {
                scatter.update == Update::Replace || Sequential::supports(result)
            }
            Op::NonMaxSuppression(_) => operands[0] == DType::F32,
            Op::SizeValues(_) => result == DType::I64,
            Op::Gather(_) | Op::Iota(_) | Op::Random(_) => true,
            // The reference evaluator runs the rest.
            _ => false,
        }
    }

    fn accepts_epilogue(&self, candidate: &EpilogueCandidate) -> bool {
        /// The output and the two operands.
        const OWN_OPERANDS: usize = 3;
        // The sums wait in the output, so the epilogue must end in a type of their size.
        !matches!(candidate.anchor.op, Op::Reduce(_))
            && candidate.result.size() == 4
            && OWN_OPERANDS + extra_operands(*self, candidate) + candidate.inputs <= MAX_OPERANDS
    }

    fn accepts_prologue(&self) -> bool {
        false
    }

    /// Leading dimensions that are a multiple of 4 KiB are padded, to avoid cache-set aliasing.
    fn row_padding(&self, row_bytes: usize, rows_apart: usize) -> usize {
        const PAGE: usize = 4096;
        const LINE: usize = 64;
        /// After a shorter row, the padding would waste too much.
        const SHORTEST_ROW: usize = 16 * LINE;
        if row_bytes >= SHORTEST_ROW && row_bytes.wrapping_mul(rows_apart).is_multiple_of(PAGE) {
            LINE
        } else {
            0
        }
    }

    fn lower_matmul(&self, builder: &mut SegmentBuilder, node: &Node, epilogue: Epilogue) -> View {
        Lowering::new(builder, *self).matmul(node, epilogue)
    }

    fn lower_conv(
        &self,
        builder: &mut SegmentBuilder,
        node: &Node,
        conv: &ops::Conv,
        epilogue: Epilogue,
    ) -> View {
        Lowering::new(builder, *self).conv(node, conv, epilogue)
    }

    fn lower_reduce(
        &self,
        builder: &mut SegmentBuilder,
        reduce: &ops::Reduce,
        prologue: Epilogue,
        epilogue: Epilogue,
    ) -> View {
        // Both are empty, since neither is accepted.
        Lowering::new(builder, *self).reduce(reduce, &prologue.inputs[0], epilogue.result)
    }

    fn lower_node(&self, builder: &mut SegmentBuilder, node: &Node) -> View {
        Lowering::new(builder, *self).node(node)
    }
}

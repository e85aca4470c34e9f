//! The CPU's part of lowering: it picks each node's algorithm, and packs the operands for it.
//!
//! Packing is ordinary copy steps. The compiler hoists those that read only frozen weights, so the
//! same code prepacks weights and packs activations.

mod byte_blocks;
mod conv;
mod matmul;
mod pack;
mod quantize;
mod rows;
mod weights;
mod winograd;

use byte_blocks::BlockWeight;
use schwann_compiler::EpilogueCandidate;
use schwann_compiler::lower::SegmentBuilder;
use schwann_ir::{Node, Op, ops};
use schwann_plan::{Compute, View, row_major};

use crate::Target;

/// Lowers nodes for the kernels of one target.
pub(crate) struct Lowering<'b, 'a> {
    builder: &'b mut SegmentBuilder<'a>,
    target: Target,
    /// In a grouped matmul, the matrices that the right operand has side by side. Each is packed by
    /// itself.
    groups: Option<usize>,
}

impl<'b, 'a> Lowering<'b, 'a> {
    pub fn new(builder: &'b mut SegmentBuilder<'a>, target: Target) -> Self {
        Self {
            builder,
            target,
            groups: None,
        }
    }

    /// Lowers a node that is not part of a fused group. The kernels named here read whole vectors,
    /// and need contiguous rows; the others take any strides.
    pub fn node(&mut self, node: &Node) -> View {
        let rank = self.builder.result_type(node).rank();
        match &node.op {
            Op::Softmax(_) => self.rows(node, Compute::Softmax),
            Op::Norm(norm) => self
                .quantizing_norm(node, norm)
                .unwrap_or_else(|| self.rows(node, Compute::Norm(norm.clone()))),
            &Op::NormBackward(ops::NormBackward { centered, eps }) => {
                self.rows(node, Compute::NormBackward(ops::Norm { centered, eps }))
            }
            Op::Hadamard(_) => self.rows(node, Compute::Hadamard),
            Op::QuantizeRows(_) => self.quantize_cache_rows(node),
            Op::Attention(attention) if attention.sequences == ops::Sequences::Paged => {
                self.paged_attention(node, attention)
            }
            Op::Attention(attention) => self.attention(node, attention),
            Op::AttentionBackward(backward) => self.attention_backward(node, &backward.of),
            Op::CrossEntropy(_) => {
                let mut operands = self.builder.strided_operands(node);
                operands[1] = self.builder.with_contiguous(&operands[1], rank - 1);
                self.builder.emit(Compute::CrossEntropy, operands)
            }
            Op::NonMaxSuppression(_) => {
                let mut operands = self.builder.strided_operands(node);
                operands[1] = self.builder.with_contiguous(&operands[1], rank);
                self.builder.emit(Compute::NonMaxSuppression, operands)
            }
            &Op::Dequantize(op) => {
                let output = self
                    .builder
                    .destination_with_rows(node.results[0], &row_major(rank));
                let mut operands = self.builder.dequantize_operands(node, &output, op);
                operands[1] = self.builder.with_contiguous(&operands[1], rank);
                self.builder.emit(Compute::Dequantize(op), operands);
                output
            }
            _ => self.builder.lower_strided(node),
        }
    }
}

/// The most operands that the steps for the anchor of `candidate` have beyond an output and two
/// inputs: scales, zero points, or what Winograd's output transform reads.
pub(crate) fn extra_operands(target: Target, candidate: &EpilogueCandidate) -> usize {
    let EpilogueCandidate { graph, anchor, .. } = *candidate;
    if let Some(weight) = BlockWeight::of(graph, anchor, candidate.precision, target) {
        return weight.extra_operands();
    }
    let format = candidate.precision.format_for(graph, anchor, &target);
    let weight = weights::narrow_weight(graph, anchor, format);
    let for_weight = weight.map_or(0, |weight| weight.encoding.extra_operands());
    let for_gemm = quantize::extra_operands(format, target) + for_weight;
    for_gemm.max(winograd::extra_operands(graph, anchor))
}

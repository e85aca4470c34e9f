//! Finds the weights of matmuls that are stored in fewer bits than they are used in.

use schwann_ir::ops::Dequantize;
use schwann_ir::{DType, Graph, Node, Op};
use schwann_plan::{Compute, View, WeightEncoding};

use super::SegmentBuilder;
use crate::weight_behind;

/// The right operand of a matmul as it is stored: in 16-bit floats, or as block-quantized codes. A
/// kernel that reads it like that moves less memory.
pub struct NarrowWeight<'a> {
    /// How it is stored.
    pub encoding: WeightEncoding,
    /// The cast or dequantization that makes `f32` of it.
    pub dequantizer: &'a Node,
    /// Whether it is stored as `[N, K]`.
    pub is_transposed: bool,
}

impl<'a> NarrowWeight<'a> {
    /// The right operand of `node`, if that is a matmul with a frozen narrow weight.
    pub fn of(graph: &'a Graph, node: &Node) -> Option<Self> {
        let (Op::MatMul(_) | Op::GroupedMatMul(_)) = node.op else {
            return None;
        };
        let right = node.operands[1];
        let mut producer = graph.producer(right)?;
        let mut is_transposed = false;
        let encoding = loop {
            let source = graph.ty(*producer.operands.first()?);
            let is_matrix = source.rank() == 2;
            let result = graph.ty(producer.results[0]);
            match &producer.op {
                Op::Broadcast(_) if is_matrix && result.shape.ends_with(&source.shape) => {}
                Op::Transpose(transpose) if transpose.perm == [1, 0] => {
                    is_transposed = !is_transposed;
                }
                // The last block may reach beyond K.
                Op::Slice(slice)
                    if is_transposed && slice.axis == 1 && slice.start.is(0) && slice.step == 1 => {
                }
                Op::Cast(_) if is_matrix && source.dtype == DType::BF16 => {
                    break WeightEncoding::Bf16;
                }
                Op::Cast(_) if is_matrix && source.dtype == DType::F16 => {
                    break WeightEncoding::F16;
                }
                Op::Dequantize(op) if source.rank() == 3 && is_transposed => {
                    break WeightEncoding::Codes {
                        bits: op.bits,
                        block: op.block_len(&source.shape[2]).as_size()?,
                    };
                }
                _ => return None,
            }
            producer = graph.producer(producer.operands[0])?;
        };
        // An elementwise result would be fused with its cast, and exist nowhere.
        let is_fused_away = matches!(producer.op, Op::Cast(_))
            && graph.producer(producer.operands[0])?.op.is_elementwise();
        let is_frozen = weight_behind(graph, right).is_some();
        (!is_fused_away && is_frozen && graph.ty(right).dtype == DType::F32).then_some(Self {
            encoding,
            dequantizer: producer,
            is_transposed,
        })
    }

    /// How its codes are stored, if it is block-quantized.
    pub fn codes(&self) -> Option<Dequantize> {
        match self.dequantizer.op {
            Op::Dequantize(codes) => Some(codes),
            _ => None,
        }
    }
}

impl SegmentBuilder<'_> {
    /// The levels of a quantized `weight`, each `shift` bits up in a byte of its own. They serve a
    /// kernel that cannot read the codes as they are stored.
    pub fn unpacked_codes(&mut self, weight: &NarrowWeight, shift: usize) -> View {
        let codes = weight.codes().expect("the weight is quantized");
        let stored = self.operand(weight.dequantizer, 0);
        let stored = self.with_contiguous(&stored, 2);
        let mut ty = stored.ty();
        ty.shape[2] = codes.block_len(&ty.shape[2]);
        let output = self.temporary(&ty);
        self.emit(Compute::UnpackCodes { codes, shift }, vec![output, stored])
    }
}

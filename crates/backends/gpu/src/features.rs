//! Which nodes have a generic kernel.

use schwann_ir::ops::{BinaryFn, ScanReduction, UnaryFn, Update};
use schwann_ir::{DType, Graph, Node, Op};

use crate::shaders::can_sort;

/// What the generic kernels need of a GPU for some nodes.
#[derive(Clone, Copy)]
pub struct Features {
    /// Arithmetic on `int64`. Copying such values, or indexing with them, does not need it.
    pub int64: bool,
    /// Whether powers, remainders and inverse trigonometric functions are right to a few units in
    /// the last place, which WGSL does not promise.
    pub accurate_builtins: bool,
}

impl Features {
    /// Whether a generic kernel computes `node`.
    pub fn supports(self, graph: &Graph, node: &Node) -> bool {
        let result = graph.ty(node.results[0]).dtype;
        match &node.op {
            Op::Binary(binary) if binary.function == BinaryFn::Pow && !result.is_float() => false,
            op if needs_accurate_builtin(op, result) && !self.accurate_builtins => false,
            op if op.is_elementwise() => {
                let mut values = node.operands.iter().chain(&node.results);
                values.all(|&value| self.has_registers_for(graph.ty(value).dtype))
            }
            Op::MatMul(_) | Op::Conv(_) => matches!(result, DType::F32 | DType::I32),
            Op::Attention(_)
            | Op::Softmax(_)
            | Op::Hadamard(_)
            | Op::GroupedMatMul(_)
            | Op::Norm(_)
            | Op::NormBackward(_)
            | Op::CrossEntropy(_) => result == DType::F32,
            Op::Reduce(_) => self.can_accumulate(result),
            Op::Scan(scan) => {
                scan.reduction != ScanReduction::LogSumExp && self.can_accumulate(result)
            }
            Op::Scatter(scatter) => {
                scatter.update == Update::Replace || self.can_accumulate(result)
            }
            Op::ArgSort(_) => can_sort(graph.ty(node.operands[0]).dtype),
            Op::SizeValues(_) => result == DType::I64,
            Op::Random(_) => self.int64,
            Op::Gather(_) | Op::Iota(_) | Op::Dequantize(_) => true,
            // The host runs the rest.
            _ => false,
        }
    }

    /// Whether a fused expression can hold values of this type.
    fn has_registers_for(self, dtype: DType) -> bool {
        use DType::{BF16, Bool, F8E4M3FN, F16, F32, I8, I16, I32, I64, U8, U16, U32};
        matches!(
            dtype,
            F32 | F16 | BF16 | F8E4M3FN | Bool | I8 | U8 | I16 | U16 | I32 | U32
        ) || dtype == I64 && self.int64
    }

    /// Whether a reduction can accumulate in this type.
    fn can_accumulate(self, dtype: DType) -> bool {
        matches!(dtype, DType::F32 | DType::I32 | DType::Bool) || dtype == DType::I64 && self.int64
    }
}

fn needs_accurate_builtin(op: &Op, result: DType) -> bool {
    match op {
        Op::Unary(unary) => matches!(
            unary.function,
            UnaryFn::Asin | UnaryFn::Acos | UnaryFn::Atan
        ),
        Op::Binary(binary) => {
            matches!(binary.function, BinaryFn::Pow | BinaryFn::Rem) && result.is_float()
        }
        _ => false,
    }
}

//! wgpu as a back end of the compiler: what its shaders can compute.

use schwann_compiler::lower::{Epilogue, SegmentBuilder};
use schwann_compiler::{Backend, EpilogueCandidate};
use schwann_ir::ops::{self, BinaryFn, ScanReduction, UnaryFn, Update};
use schwann_ir::{DType, Graph, Node, Op};
use schwann_plan::{Format, View};

/// The features that differ between GPUs, and that plans depend on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Capabilities {
    /// Arithmetic on `int64`. Copying such values, or indexing with them, does not need it.
    pub int64: bool,
    /// Units that multiply tiles of `float16`.
    pub tensor_cores: bool,
}

impl Capabilities {
    /// Whether a fused expression can hold values of this type.
    fn has_registers_for(self, dtype: DType) -> bool {
        use DType::{BF16, Bool, F16, F32, I8, I16, I32, I64, U8, U16, U32};
        matches!(
            dtype,
            F32 | F16 | BF16 | Bool | I8 | U8 | I16 | U16 | I32 | U32
        ) || dtype == I64 && self.int64
    }

    /// Whether a reduction can accumulate in this type.
    fn can_accumulate(self, dtype: DType) -> bool {
        matches!(dtype, DType::F32 | DType::I32 | DType::Bool) || dtype == DType::I64 && self.int64
    }
}

impl Backend for Capabilities {
    fn name(&self) -> String {
        format!("wgpu with {self:?}")
    }

    fn activation_dtype(&self, dtype: DType) -> DType {
        match dtype {
            DType::F16 | DType::BF16 => DType::F32,
            _ => dtype,
        }
    }

    fn matmul_format(&self, requested: Format, _repays_quantizing: bool) -> Format {
        schwann_gpu::matmul_format(requested, self.tensor_cores)
    }

    fn multiplies_integers(&self) -> bool {
        false
    }

    fn expands(&self, op: &Op) -> bool {
        matches!(op, Op::AttentionBackward(_))
    }

    fn supports(&self, graph: &Graph, node: &Node) -> bool {
        let result = graph.ty(node.results[0]).dtype;
        match &node.op {
            // WGSL's built-in forms of these are too inaccurate.
            Op::Unary(ops::Unary {
                function: UnaryFn::Asin | UnaryFn::Acos | UnaryFn::Atan,
            }) => false,
            Op::Binary(binary) if binary.function == BinaryFn::Pow => false,
            Op::Binary(binary) if binary.function == BinaryFn::Rem && result.is_float() => false,
            op if op.is_elementwise() => {
                let mut values = node.operands.iter().chain(&node.results);
                values.all(|&value| self.has_registers_for(graph.ty(value).dtype))
            }
            Op::MatMul(_) | Op::Conv(_) => matches!(result, DType::F32 | DType::I32),
            Op::Attention(_)
            | Op::Softmax(_)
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
            Op::SizeValues(_) => result == DType::I64,
            Op::Random(_) => self.int64,
            Op::Gather(_) | Op::Iota(_) | Op::Dequantize(_) => true,
            // The host runs the rest.
            _ => false,
        }
    }

    fn accepts_epilogue(&self, candidate: &EpilogueCandidate) -> bool {
        schwann_gpu::accepts_epilogue(candidate)
    }

    fn accepts_prologue(&self) -> bool {
        true
    }

    fn lower_matmul(&self, builder: &mut SegmentBuilder, node: &Node, epilogue: Epilogue) -> View {
        schwann_gpu::lower_matmul(builder, node, epilogue)
    }

    fn lower_conv(
        &self,
        builder: &mut SegmentBuilder,
        node: &Node,
        conv: &ops::Conv,
        epilogue: Epilogue,
    ) -> View {
        schwann_gpu::lower_conv(builder, node, conv, epilogue)
    }

    fn lower_reduce(
        &self,
        builder: &mut SegmentBuilder,
        reduce: &ops::Reduce,
        prologue: Epilogue,
        epilogue: Epilogue,
    ) -> View {
        schwann_gpu::lower_reduce(builder, reduce, prologue, epilogue)
    }
}

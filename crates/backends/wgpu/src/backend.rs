//! wgpu as a back end of the compiler: what its shaders can compute.

use schwann_compiler::lower::{Epilogue, SegmentBuilder};
use schwann_compiler::{Backend, EpilogueCandidate, Precision};
use schwann_ir::ops;
use schwann_ir::{DType, Graph, Node, Op, Type};
use schwann_plan::{Format, View};

/// The features that differ between GPUs, and that plans depend on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Capabilities {
    /// Arithmetic on `int64`. Copying such values, or indexing with them, does not need it.
    pub int64: bool,
    /// Units that multiply tiles of `float16`.
    pub tensor_cores: bool,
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

    fn expands(&self, op: &Op, _operands: &[Type], _precision: &Precision) -> bool {
        matches!(op, Op::AttentionBackward(_) | Op::QuantizeRows(_))
    }

    fn supports(&self, graph: &Graph, node: &Node) -> bool {
        let features = schwann_gpu::Features {
            int64: self.int64,
            accurate_builtins: false,
        };
        features.supports(graph, node)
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

//! CUDA as a back end of the compiler: what its kernels can compute.

use schwann_compiler::lower::{Epilogue, SegmentBuilder};
use schwann_compiler::{Backend, EpilogueCandidate, Precision};
use schwann_ir::ops;
use schwann_ir::{DType, Graph, Node, Op, Type};
use schwann_plan::{Format, Segment, View};

use crate::kernels::{gradient_suits_tensor_cores, suits_cudnn};
use crate::passes;

/// The back end. Its plans suit every card that it can open.
pub(crate) struct Cuda;

const FEATURES: schwann_gpu::Features = schwann_gpu::Features {
    int64: true,
    accurate_builtins: true,
};

impl Backend for Cuda {
    fn name(&self) -> String {
        "cuda".into()
    }

    /// Arithmetic is in `float32`. Which temporaries are stored in 16 bits is decided once a segment
    /// has been lowered.
    fn activation_dtype(&self, dtype: DType) -> DType {
        match dtype {
            DType::F16 | DType::BF16 => DType::F32,
            _ => dtype,
        }
    }

    fn matmul_format(&self, requested: Format, _repays_quantizing: bool) -> Format {
        match requested {
            // It is as fast as `float16`, and has the range of `float32`.
            Format::Auto => Format::Bf16,
            Format::Int16 | Format::Int8 => Format::F32,
            Format::F32 | Format::Bf16 | Format::Fp16 | Format::Tf32 | Format::Fp8E4M3 => requested,
        }
    }

    fn multiplies_integers(&self) -> bool {
        false
    }

    fn merges_matmuls(&self) -> bool {
        true
    }

    fn pads_conv_input(&self, graph: &Graph, node: &Node) -> bool {
        zero_padding(graph, node).is_some()
    }

    fn expands(&self, op: &Op, operands: &[Type], precision: &Precision) -> bool {
        match op {
            Op::AttentionBackward(_) => {
                !(half_dtype(precision).is_some() && gradient_suits_tensor_cores(operands))
            }
            Op::QuantizeRows(_) => true,
            _ => false,
        }
    }

    fn supports(&self, graph: &Graph, node: &Node) -> bool {
        matches!(node.op, Op::AttentionBackward(_)) || FEATURES.supports(graph, node)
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
        let is_in_segment = |pad: &Node| {
            let readers = builder.uses().readers(pad.operands[0]);
            readers.iter().any(|reader| reader.results == pad.results)
        };
        match zero_padding(builder.graph(), node) {
            Some((pad, padding)) if is_in_segment(pad) => {
                let x = builder.operand(pad, 0);
                schwann_gpu::lower_padded_conv(builder, node, conv, epilogue, x, padding)
            }
            _ => schwann_gpu::lower_conv(builder, node, conv, epilogue),
        }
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

    fn finish_segment(&self, segment: &mut Segment, precision: &Precision, may_not_run: bool) {
        passes::run(segment, half_dtype(precision), may_not_run);
    }
}

/// The 16-bit type that activations may be stored in, if `precision` allows any.
fn half_dtype(precision: &Precision) -> Option<DType> {
    let dtype = crate::kernels::activation_dtype(Cuda.matmul_format(precision.weighted, true));
    (dtype != DType::F32).then_some(dtype)
}

/// The `pad` that makes the input of the convolution `node`, and its widths, if cuDNN can supply
/// that padding.
fn zero_padding<'a>(graph: &'a Graph, node: &Node) -> Option<(&'a Node, Vec<[usize; 2]>)> {
    let (Op::Conv(_), &[input, filters]) = (&node.op, &node.operands[..]) else {
        return None;
    };
    let producer = graph.producer(input).filter(|_| input != filters)?;
    let Op::Pad(pad) = &producer.op else {
        return None;
    };
    let mut widths = Vec::new();
    for (before, after) in pad.before.iter().zip(&pad.after) {
        widths.push([before.as_size()?, after.as_size()?]);
    }
    let padding = widths.split_off(2);
    let is_spatial = widths == [[0, 0]; 2];
    (pad.fill == 0.0 && is_spatial && suits_cudnn(graph.ty(input))).then_some((producer, padding))
}

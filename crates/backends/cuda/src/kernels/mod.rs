//! The ways to compute each step: generic kernels that are printed from WGSL, hand-written ones,
//! and calls of cuBLASLt and cuDNN.

mod attention;
mod conv;
mod epilogue;
mod kernel;
mod matmul;
mod matvec;
mod printer;

pub(crate) use attention::{gradient_suits_tensor_cores, suits_tensor_cores};
pub(crate) use conv::{ConvCall, suits_cudnn};
pub(crate) use epilogue::LibraryEpilogue;
pub(crate) use kernel::{HandWritten, Kernel, Texts};
pub(crate) use matmul::{GemmCall, MatrixAxes, suits_cublas};
use schwann_gpu::shaders::{self, Shader, SizeLimit, Target, shaders};
use schwann_ir::{DType, Dim, Sizes, Type};
use schwann_plan::{Compute, Format, Segment, Step, Storage, View};

use crate::nvidia::Card;

pub(crate) const WARP: usize = 32;
/// The bytes that a thread moves at once.
pub(crate) const CHUNK: usize = 16;

const TARGET: Target = Target {
    tensor_cores: None,
    subgroup_size: Some(WARP),
};

/// The type of a contraction's operands in `format`.
pub(crate) fn operand_dtype(format: Format) -> DType {
    match format {
        Format::Bf16 => DType::BF16,
        Format::Fp16 => DType::F16,
        Format::Fp8E4M3 => DType::F8E4M3FN,
        _ => DType::F32,
    }
}

/// The type that activations may be stored in between contractions in `format`.
pub(crate) fn activation_dtype(format: Format) -> DType {
    match format {
        // Without scales, FP8 has too little range.
        Format::Fp8E4M3 => DType::BF16,
        _ => operand_dtype(format),
    }
}

/// One way to compute a step. A run takes the first that suits its sizes, and for whose calls the
/// libraries have kernels.
pub(crate) struct Variant {
    /// The name in profiles.
    pub name: String,
    pub limit: Option<SizeLimit>,
    pub operations: Vec<Operation>,
    pub multiply_adds: Dim,
}

impl Variant {
    /// The arithmetic in its matmuls.
    pub fn flops(&self, sizes: &Sizes) -> u64 {
        2 * self.multiply_adds.eval(sizes).unwrap_or(0) as u64
    }
}

/// One launch or call.
pub(crate) enum Operation {
    Kernel(Kernel),
    Gemm(GemmCall),
    Conv(ConvCall),
}

/// A buffer that variants use besides those of their segment.
pub(crate) enum ExtraBuffer {
    /// So many bytes, which live from the first operation that uses them to the last.
    Scratch(Dim),
    /// [`COUNTERS`] words, which are zero between launches.
    Counters,
}

/// The words of [`ExtraBuffer::Counters`].
pub(crate) const COUNTERS: usize = 1 << 16;

/// Makes the variants for the steps of one segment.
pub(crate) struct Generator<'a> {
    card: &'a Card,
    segment: &'a Segment,
    /// The buffers whose indices follow the segment's own.
    pub extra_buffers: Vec<ExtraBuffer>,
}

impl<'a> Generator<'a> {
    pub fn new(card: &'a Card, segment: &'a Segment) -> Self {
        Self {
            card,
            segment,
            extra_buffers: Vec::new(),
        }
    }

    /// The variants for `step`, the best first. The last suits all sizes.
    pub fn variants(&mut self, step: &Step) -> Vec<Variant> {
        match &*step.compute {
            Compute::MatMul(matmul) => self.matmul(matmul, &step.operands),
            Compute::Conv(conv) => self.conv(conv, &step.operands),
            Compute::Attention(attention) => self.attention(attention, &step.operands),
            Compute::AttentionBackward(attention) => {
                vec![self.attention_backward(attention, &step.operands)]
            }
            compute => self.generic(compute, &step.operands),
        }
    }

    /// The variants that are generic kernels.
    fn generic(&mut self, compute: &Compute, operands: &[View]) -> Vec<Variant> {
        let all = shaders::variants(TARGET, compute, operands, &mut |ty| self.scratch(ty));
        let variants = all.into_iter().map(|own| {
            let passes = own.passes.into_iter();
            Variant {
                name: own.name,
                limit: own.limit,
                operations: passes.map(|pass| self.operation(pass, None)).collect(),
                multiply_adds: own.multiply_adds,
            }
        });
        variants.collect()
    }

    /// The generic kernel that suits all sizes.
    fn generic_operation(&self, compute: &Compute, operands: &[View]) -> Operation {
        let last = shaders(TARGET, compute, operands).pop();
        self.operation(last.expect("every step has a shader"), None)
    }

    /// The variant that is one kernel.
    fn variant(&self, shader: Shader, hand_written: Option<HandWritten>) -> Variant {
        Variant {
            name: shader.name.clone(),
            limit: shader.limit.clone(),
            multiply_adds: shader.multiply_adds.clone(),
            operations: vec![self.operation(shader, hand_written)],
        }
    }

    fn operation(&self, shader: Shader, hand_written: Option<HandWritten>) -> Operation {
        Operation::Kernel(Kernel {
            writes_state: self.is_state(shader.buffers[0]),
            shader,
            hand_written,
        })
    }

    fn storage(&self, buffer: usize) -> Option<&Storage> {
        self.segment.buffers.get(buffer).map(|own| &own.storage)
    }

    fn is_state(&self, buffer: usize) -> bool {
        matches!(self.storage(buffer), Some(Storage::State(_)))
    }

    /// Whether no kernel ever writes `view`.
    fn is_constant(&self, view: &View) -> bool {
        matches!(
            self.storage(view.buffer),
            Some(Storage::Weight(_) | Storage::Prepared(_) | Storage::Constant(_))
        )
    }

    /// Dense memory for the operations of one variant to pass to each other.
    fn scratch(&mut self, ty: &Type) -> View {
        let buffer = self.extra(ExtraBuffer::Scratch(ty.count() * ty.dtype.size().into()));
        View::dense(buffer, ty.dtype, &ty.shape)
    }

    /// The index of a new buffer.
    fn extra(&mut self, buffer: ExtraBuffer) -> usize {
        self.extra_buffers.push(buffer);
        self.segment.buffers.len() + self.extra_buffers.len() - 1
    }
}

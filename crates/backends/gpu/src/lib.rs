//! What the GPU back ends share: how matmuls, convolutions and reductions are lowered for a GPU,
//! and the generic kernels, which are written once, in WGSL.
//!
//! GPU kernels take operands with any strides, so nothing is packed during a run. Only frozen
//! weights are rearranged, and the host does that once. A back end calls these functions from its
//! [`Backend`](schwann_compiler::Backend).
#![forbid(unsafe_code)]

pub mod fault;
mod features;
mod matmul;
mod prepack;
mod reduce;
pub mod shaders;

pub use features::Features;
pub use matmul::{implicit_gemm, lower_conv, lower_matmul, lower_padded_conv};
pub use reduce::lower_reduce;
use schwann_compiler::EpilogueCandidate;
use schwann_plan::{Format, MAX_OPERANDS};

/// The format of a matmul on a GPU. Integers would be no faster there, so those stay in `f32`.
pub fn matmul_format(requested: Format, has_tensor_cores: bool) -> Format {
    match requested {
        Format::Auto if has_tensor_cores => Format::Fp16,
        Format::Auto | Format::Int16 | Format::Int8 => Format::F32,
        Format::F32 | Format::Bf16 | Format::Fp16 | Format::Tf32 | Format::Fp8E4M3 => requested,
    }
}

/// Whether a generated kernel can apply this epilogue. It takes any operators.
pub fn accepts_epilogue(candidate: &EpilogueCandidate) -> bool {
    /// The output, the two operands, and the scales and zero points of a quantized weight.
    const OWN_OPERANDS: usize = 5;
    candidate.result.size() == 4 && OWN_OPERANDS + candidate.inputs <= MAX_OPERANDS
}

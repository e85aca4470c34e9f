//! The plan: what the compiler gives to the runtime.
//!
//! A [`Plan`] is plain data. Each [`Step`] names a [`Compute`], such as a matmul or a fused
//! elementwise expression, and gives its operands as strided [`View`]s whose sizes are still
//! symbolic. The plan holds no code: each back end makes its own kernels or shaders for the steps.
#![forbid(unsafe_code)]

mod collective;
mod compute;
mod fused;
mod matmul;
mod prepack;
mod program;
mod quantize;
mod view;
mod weights;

pub use collective::{Collective, CollectiveKind, Communication};
pub use compute::{Compute, Reduce};
pub use fused::{Expression, Instruction, Source};
pub use matmul::{
    Contraction, Conv, DotType, Format, MatMul, PackedMatMul, RightLayout, WeightEncoding,
};
pub use prepack::{HeldWeight, Order, Prepack, PreparedKey};
pub use program::{Buffer, Location, Plan, Program, Segment, Statement, Step, Storage};
pub use quantize::{ByteBlocks, Grid, QuantizeMode};
pub use view::{View, row_major, surviving_axis, with_innermost};
pub use weights::{Weight, WeightTable};

/// The most operands that a step on the host may have, its output included. A kernel's pointers
/// then advance in one vector addition.
pub const MAX_OPERANDS: usize = 8;

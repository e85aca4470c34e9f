//! The CPU as the runtime's kernel library: which kernel computes each step of a plan.

use std::sync::{Arc, LazyLock};

use schwann_compiler::Backend;
use schwann_ir::{DType, ops};
use schwann_plan::{Compute, Expression, QuantizeMode};
use schwann_runtime::Machine;
use schwann_runtime::kernel::{BindContext, HostKernel, Job, KernelLibrary, Layout};

use crate::attention::{AttentionCombine, PagedAttention};
use crate::gemm::GroupedGemm;
use crate::kv_cache::QuantizeRows;
use crate::quantize::hadamard::Hadamard;
use crate::{
    Attention, AttentionBackward, Context, CrossEntropy, Dequantize, FusedExpression, Gather, Gemm,
    Integers, Isa, Kernel, Map, NonMaxSuppression, Norm, NormBackward, Quantize, QuantizeBlocks,
    QuantizeColumns, Random, Reduce, Reference, Scatter, Sequential, Softmax, Stencil, Taps,
    Winograd,
};

impl Isa {
    /// A machine that runs the kernels for this instruction set on `threads` threads.
    pub fn machine(self, threads: usize) -> Machine {
        static LIBRARIES: LazyLock<Vec<Isa>> = LazyLock::new(Isa::available);
        let kernels = LIBRARIES.iter().find(|isa| isa.target() == self.target());
        Machine {
            kernels: kernels.expect("only an available instruction set has a value"),
            threads,
        }
    }

    /// The instruction set of a machine that [`Isa::machine`] has made.
    pub fn of(machine: Machine) -> Self {
        let kernels: &dyn std::any::Any = machine.kernels;
        *kernels
            .downcast_ref()
            .expect("the host's kernels are the CPU's")
    }
}

impl KernelLibrary for Isa {
    fn backend(&self) -> &dyn Backend {
        &self.1
    }

    fn kernel(&self, compute: &Compute) -> Arc<dyn HostKernel> {
        Arc::new(IsaKernel {
            kernel: select(compute),
            isa: *self,
        })
    }
}

/// A kernel, with the instruction set that it is to use.
struct IsaKernel {
    kernel: Box<dyn Kernel>,
    isa: Isa,
}

impl HostKernel for IsaKernel {
    fn bind(&self, operands: &[Layout], context: BindContext) -> Box<dyn Job> {
        let context = Context {
            isa: self.isa,
            threads: context.threads,
            sizes: context.sizes,
        };
        self.kernel.bind(operands, context)
    }
}

fn select(compute: &Compute) -> Box<dyn Kernel> {
    let fused = |expression: &Expression| FusedExpression::new(expression.clone());
    match compute {
        Compute::Copy => Box::new(Map::Copy),
        Compute::Fused(expression) => Box::new(Map::Fused(fused(expression).into())),
        Compute::PackedMatMul(matmul) => {
            Box::new(Gemm::new(matmul.right, &fused(&matmul.epilogue)))
        }
        Compute::PackedGroupedMatMul(matmul) => Box::new(GroupedGemm(Gemm::new(
            matmul.right,
            &fused(&matmul.epilogue),
        ))),
        &Compute::Quantize(ref mode, grid) => match mode {
            QuantizeMode::Rows => Box::new(Quantize::Rows(grid)),
            QuantizeMode::Columns => Box::new(QuantizeColumns(grid)),
            QuantizeMode::NormalizedRows(op) => Box::new(Quantize::Normalized(norm(op), grid)),
            QuantizeMode::Scales => Box::new(Quantize::Scales(grid)),
            QuantizeMode::WithScales => Box::new(Quantize::WithScales(grid)),
        },
        &Compute::QuantizeBlocks(format) => Box::new(QuantizeBlocks(format)),
        &Compute::Dequantize(codes) => Box::new(Dequantize::ToFloats(codes)),
        &Compute::UnpackCodes { codes, shift } => Box::new(Dequantize::ToBytes { codes, shift }),
        Compute::WinogradInput => Box::new(Winograd::Input),
        Compute::WinogradOutput(epilogue) => Box::new(Winograd::Output(fused(epilogue).into())),
        Compute::DepthwiseConv(epilogue) => {
            Box::new(Stencil::new(Taps::Weighted, &fused(epilogue)))
        }
        &Compute::Pool(reduction) => Box::new(Stencil::new(
            Taps::Reduced(reduction),
            &FusedExpression::default(),
        )),
        Compute::Reduce(reduce) if reduce.dtype == DType::F32 => Box::new(Reduce(reduce.reduction)),
        Compute::Reduce(reduce) => Box::new(Sequential::Reduce(reduce.reduction)),
        Compute::Attention(op) => Box::new(Attention(op.clone())),
        &Compute::PagedAttention { ref op, may_round } => Box::new(PagedAttention {
            op: op.clone(),
            may_round,
        }),
        &Compute::AttentionCombine(empty_rows) => Box::new(AttentionCombine(empty_rows)),
        Compute::Hadamard => Box::new(Hadamard),
        Compute::QuantizeRows => Box::new(QuantizeRows),
        Compute::AttentionBackward(op) => Box::new(AttentionBackward(op.clone())),
        Compute::Softmax => Box::new(Softmax),
        Compute::Norm(op) => Box::new(norm(op)),
        Compute::NormBackward(op) => Box::new(NormBackward(norm(op))),
        Compute::CrossEntropy => Box::new(CrossEntropy),
        Compute::Gather => Box::new(Gather),
        &Compute::Scatter(reduction) => Box::new(Scatter(reduction)),
        &Compute::Scan(reduction) => Box::new(Sequential::Scan(reduction)),
        &Compute::ArgSort { descending } => Box::new(Sequential::ArgSort { descending }),
        Compute::NonMaxSuppression => Box::new(NonMaxSuppression),
        Compute::Random => Box::new(Random),
        Compute::Iota => Box::new(Integers::Iota),
        Compute::Sizes(sizes) => Box::new(Integers::Sizes(sizes.clone())),
        Compute::Reference { op, operands } => Box::new(Reference::new(op, operands)),
        Compute::MatMul(_) | Compute::GroupedMatMul(_) | Compute::Conv(_) => {
            unreachable!("the CPU's lowering packs these")
        }
        Compute::Communication(_) => unreachable!("the runtime communicates by itself"),
    }
}

fn norm(op: &ops::Norm) -> Norm {
    Norm {
        centered: op.centered,
        eps: op.eps as f32,
    }
}

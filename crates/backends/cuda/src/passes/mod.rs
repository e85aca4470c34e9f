//! Rewrites of a lowered segment, which decide how its tensors are stored.
//!
//! Steps on frozen buffers are the host's, which runs them once, and stay as they are.

mod fp8;
mod narrow;
mod operands;
mod simplify;

use schwann_compiler::frozen_buffers;
use schwann_ir::DType;
use schwann_plan::{Compute, Contraction, Conv, MatMul, Segment, Step, Storage, View};

use crate::kernels::suits_tensor_cores;

/// Rewrites `segment`. Activations may be stored as `half`, if that is given.
pub(crate) fn run(segment: &mut Segment, half: Option<DType>, may_not_run: bool) {
    let is_frozen = frozen_buffers(segment, may_not_run);
    simplify::use_matmuls_for_patches(segment, &is_frozen);
    simplify::scatter_before_casts(segment, &is_frozen);
    simplify::remove_dead_steps(segment);
    fp8::widen_where_unsupported(segment, &is_frozen);
    fp8::narrow_operands(segment, &is_frozen);
    if let Some(half) = half {
        narrow::narrow_temporaries(segment, &is_frozen, half);
    }
    operands::prepare_operands(segment, &is_frozen, half);
}

/// The operands of `step` that an attention kernel on tensor cores reads as `half`, if there is one
/// for it. A KV cache is too large to convert, so it must have that type already.
fn attention_operands(
    segment: &Segment,
    step: &Step,
    half: DType,
) -> Option<std::ops::Range<usize>> {
    let types: Vec<_> = step.inputs().iter().map(View::ty).collect();
    let operands = match &*step.compute {
        Compute::Attention(attention) if suits_tensor_cores(attention, &types) => 1..4,
        Compute::AttentionBackward(_) => 1..5,
        _ => return None,
    };
    let can_convert = step.operands[operands.clone()].iter().all(|view| {
        view.dtype == half || !matches!(segment.buffers[view.buffer].storage, Storage::State(_))
    });
    can_convert.then_some(operands)
}

fn contraction(step: &Step) -> Option<&Contraction> {
    match &*step.compute {
        Compute::MatMul(MatMul { contraction, .. }) | Compute::Conv(Conv { contraction, .. }) => {
            Some(contraction)
        }
        _ => None,
    }
}

/// Changes the type of each buffer that `is_chosen`. Kernels convert as they read and write.
fn store_as(segment: &mut Segment, is_chosen: &[bool], dtype: DType) {
    for (buffer, &is_chosen) in segment.buffers.iter_mut().zip(is_chosen) {
        if is_chosen {
            buffer.ty.dtype = dtype;
        }
    }
    for view in segment.steps.iter_mut().flat_map(|step| &mut step.operands) {
        if is_chosen[view.buffer] {
            view.dtype = dtype;
        }
    }
}

/// The type that `step` converts its one input to, if that is all it does.
fn lone_cast(step: &Step) -> Option<DType> {
    let Compute::Fused(expression) = &*step.compute else {
        return None;
    };
    match (&expression[..], step.inputs()) {
        ([only], [_]) => match &only.op {
            schwann_ir::Op::Cast(cast) => Some(cast.to),
            _ => None,
        },
        _ => None,
    }
}

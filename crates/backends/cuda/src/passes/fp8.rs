//! Contractions in FP8. Their operands come scaled and rounded, so any type that holds those values
//! gives the same products.

use std::sync::Arc;

use schwann_ir::{DType, Dim};
use schwann_plan::{Compute, Format, Segment, Step, Storage};

use super::store_as;
use crate::kernels::suits_cublas;
use crate::nvidia::FP8_MULTIPLE;

/// Multiplies in `bfloat16` where the libraries have no kernel for FP8: in convolutions, and in
/// matmuls of odd sizes.
pub(super) fn widen_where_unsupported(segment: &mut Segment, is_frozen: &[bool]) {
    for step in &mut segment.steps {
        if !is_fp8(step) || is_frozen[step.output().buffer] || may_suit_cublas(step) {
            continue;
        }
        match Arc::make_mut(&mut step.compute) {
            Compute::MatMul(matmul) => matmul.contraction.format = Format::Bf16,
            Compute::Conv(conv) => conv.contraction.format = Format::Bf16,
            _ => unreachable!("only a contraction has a format"),
        }
    }
}

/// Lets the kernels that round operands to FP8 also store them so.
pub(super) fn narrow_operands(segment: &mut Segment, is_frozen: &[bool]) {
    let mut is_operand = vec![false; segment.buffers.len()];
    let mut has_other_use = is_frozen.to_vec();
    for step in &segment.steps {
        for (operand, view) in step.operands.iter().enumerate() {
            match operand {
                _ if view.dtype != DType::F32 => has_other_use[view.buffer] = true,
                0 if matches!(*step.compute, Compute::Fused(_)) => {}
                1 | 2 if is_fp8(step) => is_operand[view.buffer] = true,
                _ => has_other_use[view.buffer] = true,
            }
        }
    }
    for (index, buffer) in segment.buffers.iter().enumerate() {
        is_operand[index] &= buffer.storage == Storage::Temporary && !has_other_use[index];
    }
    store_as(segment, &is_operand, DType::F8E4M3FN);
}

fn is_fp8(step: &Step) -> bool {
    super::contraction(step).is_some_and(|own| own.format == Format::Fp8E4M3)
}

/// Whether `step` is a matmul whose sizes suit FP8, as far as they are known.
fn may_suit_cublas(step: &Step) -> bool {
    let output = step.output();
    let last = output.rank() - 1;
    let k_len = Dim::product(&step.operands[1].shape[last..]);
    let may_fit = |len: &Dim| {
        len.as_size()
            .is_none_or(|len| len.is_multiple_of(FP8_MULTIPLE))
    };
    matches!(*step.compute, Compute::MatMul(_))
        && suits_cublas(&step.operands)
        && may_fit(&k_len)
        && may_fit(&output.shape[last])
}

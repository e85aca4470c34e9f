//! Replaces steps by simpler ones, and removes those that nothing needs.

use std::sync::Arc;

use schwann_ir::DType;
use schwann_plan::{Compute, MatMul, Segment, Storage, View};

use super::lone_cast;

/// Turns each convolution whose windows do not overlap, such as a pointwise one or the patch
/// embedding of a vision transformer, into a matmul.
pub(super) fn use_matmuls_for_patches(segment: &mut Segment, is_frozen: &[bool]) {
    for step in &mut segment.steps {
        let Compute::Conv(conv) = &*step.compute else {
            continue;
        };
        let mut axes = step.operands[2].shape[2..].iter().zip(&conv.op.strides);
        let has_patches = axes
            .all(|(taps, &stride)| taps.as_size().is_some_and(|own| own <= stride))
            && conv.op.groups == 1
            && conv.padding.is_empty();
        if has_patches && !is_frozen[step.output().buffer] {
            step.operands = schwann_gpu::implicit_gemm(&conv.op, &step.operands);
            step.compute = Arc::new(Compute::MatMul(MatMul {
                batch_axes: 1,
                contraction: conv.contraction.clone(),
            }));
        }
    }
}

/// Lets a scatter read its updates from before their cast to 16 bits, since it rounds them as it
/// writes.
pub(super) fn scatter_before_casts(segment: &mut Segment, is_frozen: &[bool]) {
    let mut writers = vec![Vec::new(); segment.buffers.len()];
    for index in 0..segment.steps.len() {
        let step = &segment.steps[index];
        writers[step.output().buffer].push(index);
        if *step.compute != Compute::Scatter(None) || is_frozen[step.output().buffer] {
            continue;
        }
        let updates = &step.operands[2];
        if let [writer] = writers[updates.buffer][..]
            && let cast = &segment.steps[writer]
            && let Some(DType::F16 | DType::BF16) = lone_cast(cast)
            && let source = &cast.inputs()[0]
            && source.dtype == DType::F32
            && updates.dtype == cast.output().dtype
            && !matches!(segment.buffers[source.buffer].storage, Storage::State(_))
            && let Some(axes) = permutation(cast.output(), updates)
        {
            segment.steps[index].operands[2] = source.select(&axes);
        }
    }
}

/// The axes of `view` that make `permuted`, if that is all that sets the two apart.
fn permutation(view: &View, permuted: &View) -> Option<Vec<usize>> {
    let mut axes = Vec::new();
    for (size, stride) in permuted.shape.iter().zip(&permuted.strides) {
        let is_same = |&axis: &usize| {
            view.shape[axis] == *size && (size.is(1) || view.strides[axis] == *stride)
        };
        axes.push(
            (0..view.rank())
                .filter(is_same)
                .find(|axis| !axes.contains(axis))?,
        );
    }
    (axes.len() == view.rank() && view.offset == permuted.offset).then_some(axes)
}

/// Removes the steps that write a temporary which no step reads.
pub(super) fn remove_dead_steps(segment: &mut Segment) {
    let buffers = segment.buffers.iter();
    let mut is_needed: Vec<bool> = buffers
        .map(|own| own.storage != Storage::Temporary)
        .collect();
    segment.steps.reverse();
    segment.steps.retain(|step| {
        let is_live = is_needed[step.output().buffer];
        for input in step.inputs() {
            is_needed[input.buffer] |= is_live;
        }
        is_live
    });
    segment.steps.reverse();
}

//! 16-bit activations: decides which `float32` temporaries are stored in 16 bits.
//!
//! Kernels compute in `float32` whatever their operands are stored in, so only the views change. A
//! temporary is narrowed if all its readers would round it anyway. It is also narrowed if it lies
//! between two contractions and is made from nothing wider, as under PyTorch's autocast. So a
//! residual stream that begins in `float32` stays so, as do logits and the gradients of weights.

use schwann_ir::DType;
use schwann_ir::ops::Reduction;
use schwann_plan::{Compute, Segment, Step, Storage};

use super::{attention_operands, contraction, lone_cast, store_as};
use crate::kernels::activation_dtype;

/// What a step makes of an input that is stored in 16 bits.
#[derive(Clone, Copy, PartialEq)]
enum Reading {
    /// It would round the input to those bits itself.
    Rounds,
    /// It loses a little accuracy.
    Tolerates,
    /// It magnifies the error, as a softmax does, or was asked to keep to `float32`.
    NeedsAllBits,
}

/// How the steps use one buffer.
#[derive(Clone, Default)]
struct Usage {
    writers: Vec<usize>,
    readings: Vec<Reading>,
    /// Whether some step rounds it, or rounds something that is computed from it.
    is_rounded_later: bool,
    /// Whether some step sees its bits as another type.
    is_reinterpreted: bool,
}

pub(super) fn narrow_temporaries(segment: &mut Segment, is_frozen: &[bool], half: DType) {
    let mut narrowing = Narrowing {
        segment,
        is_frozen,
        half,
        is_narrow: vec![false; segment.buffers.len()],
    };
    let usages = narrowing.usages();
    for (index, step) in segment.steps.iter().enumerate() {
        let buffer = step.output().buffer;
        if usages[buffer].writers.first() == Some(&index) {
            narrowing.is_narrow[buffer] = narrowing.should_narrow(buffer, &usages[buffer]);
        }
    }

    let is_narrow = narrowing.is_narrow;
    store_as(segment, &is_narrow, half);
}

struct Narrowing<'a> {
    segment: &'a Segment,
    is_frozen: &'a [bool],
    half: DType,
    /// For each buffer, whether it has been chosen so far.
    is_narrow: Vec<bool>,
}

impl Narrowing<'_> {
    /// The usage of each buffer, with its last writer first.
    fn usages(&self) -> Vec<Usage> {
        let mut usages = vec![Usage::default(); self.segment.buffers.len()];
        for (index, step) in self.segment.steps.iter().enumerate().rev() {
            let output = step.output().buffer;
            usages[output].writers.push(index);
            for (operand, view) in step.operands.iter().enumerate() {
                usages[view.buffer].is_reinterpreted |= view.dtype != DType::F32;
                if operand > 0 {
                    let reading = self.reading(step, operand);
                    let is_rounded = reading == Reading::Rounds || usages[output].is_rounded_later;
                    usages[view.buffer].readings.push(reading);
                    usages[view.buffer].is_rounded_later |= is_rounded;
                }
            }
        }
        usages
    }

    fn is_narrow_contraction(&self, step: &Step) -> bool {
        contraction(step).is_some_and(|own| activation_dtype(own.format) == self.half)
    }

    fn reading(&self, step: &Step, operand: usize) -> Reading {
        let attention = attention_operands(self.segment, step, self.half);
        match &*step.compute {
            Compute::MatMul(_) | Compute::Conv(_) if operand > 2 => Reading::Tolerates,
            _ if self.is_narrow_contraction(step) => Reading::Rounds,
            _ if attention.is_some_and(|operands| operands.contains(&operand)) => Reading::Rounds,
            _ if lone_cast(step) == Some(self.half) => Reading::Rounds,
            Compute::Scatter(None) if step.output().dtype == self.half => Reading::Rounds,
            Compute::Copy
            | Compute::Fused(_)
            | Compute::Gather
            | Compute::Reduce(_)
            | Compute::Norm(_)
            | Compute::NormBackward(_) => Reading::Tolerates,
            _ => Reading::NeedsAllBits,
        }
    }

    fn should_narrow(&self, buffer: usize, usage: &Usage) -> bool {
        let declared = &self.segment.buffers[buffer];
        let mut writers = usage.writers.iter().map(|&step| &self.segment.steps[step]);
        let can_narrow = declared.storage == Storage::Temporary
            && declared.ty.dtype == DType::F32
            && !self.is_frozen[buffer]
            && !usage.is_reinterpreted
            && usage.is_rounded_later
            && !usage.readings.contains(&Reading::NeedsAllBits)
            // A scatter reads what it writes.
            && writers.clone().all(|step| !matches!(*step.compute, Compute::Scatter(_)));
        if !can_narrow {
            return false;
        }
        if usage.readings.iter().all(|&own| own == Reading::Rounds) {
            return true;
        }
        // Normalized values are all of one magnitude, so none is lost in another's rounding.
        let is_normalized = |step: &Step| matches!(*step.compute, Compute::Norm(_));
        if usage.readings.contains(&Reading::Rounds) && writers.clone().all(is_normalized) {
            return true;
        }
        writers.clone().all(|step| self.adds_no_precision(step))
            && writers.any(|step| self.has_narrow_source(step))
    }

    /// Whether the result of `step` is computed from 16-bit values.
    fn has_narrow_source(&self, step: &Step) -> bool {
        self.is_narrow_contraction(step)
            || attention_operands(self.segment, step, self.half).is_some()
            || step.inputs().iter().any(|view| self.is_narrow[view.buffer])
    }

    /// Whether `step` reads no `float32` activation that is as large as its result, and computes no
    /// sum of its own that deserves more bits.
    fn adds_no_precision(&self, step: &Step) -> bool {
        let inputs = match &*step.compute {
            _ if attention_operands(self.segment, step, self.half).is_some() => return true,
            _ if self.is_narrow_contraction(step) => &step.operands[3..],
            Compute::Reduce(reduce) if reduce.reduction == Reduction::Max => step.inputs(),
            Compute::Copy
            | Compute::Fused(_)
            | Compute::Gather
            | Compute::Norm(_)
            | Compute::NormBackward(_) => step.inputs(),
            _ => return false,
        };
        inputs.iter().all(|view| {
            view.dtype != DType::F32
                || view.is_broadcast()
                || self.is_frozen[view.buffer]
                || self.is_narrow[view.buffer]
        })
    }
}

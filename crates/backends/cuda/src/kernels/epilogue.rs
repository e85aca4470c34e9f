//! The epilogues that cuBLASLt and cuDNN can apply, and a kernel for the others.

use schwann_ir::ops::BinaryFn;
use schwann_ir::{DType, Op};
use schwann_plan::{Compute, Contraction, Format, Instruction, Source, View};

use super::{Generator, Operation};
use crate::nvidia::Activation;

/// `activation(sums + bias + residual)`.
#[derive(Clone, Copy, Default)]
pub(crate) struct LibraryEpilogue {
    /// The operand that varies only along the output's channels.
    pub bias: Option<usize>,
    /// The operand that has an element for each of the output's.
    pub residual: Option<usize>,
    pub activation: Activation,
}

impl LibraryEpilogue {
    /// The epilogue of `contraction`, if it has this form. The output has its channels on `axis`.
    pub fn of(contraction: &Contraction, operands: &[View], axis: usize) -> Option<Self> {
        let mut epilogue = Self::default();
        let mut so_far = Source::Operand(0);
        for (index, Instruction { op, sources }) in contraction.epilogue.iter().enumerate() {
            let own = sources.iter().position(|(source, _)| *source == so_far)?;
            let other = sources.get(own ^ 1).map(|(source, _)| source);
            if epilogue.activation != Activation::None {
                return None;
            }
            let function = match op {
                Op::Binary(binary) => Some(binary.function),
                _ => None,
            };
            match (op, function, other) {
                (_, Some(BinaryFn::Add), Some(&Source::Operand(operand @ 1..))) => {
                    let view = &operands[operand];
                    let is_bias = view.is_contiguous(axis)
                        && (0..view.rank()).all(|other| other == axis || view.repeats(other));
                    if is_bias && epilogue.bias.is_none() {
                        epilogue.bias = Some(operand);
                    } else if !view.is_broadcast() && epilogue.residual.is_none() {
                        epilogue.residual = Some(operand);
                    } else {
                        return None;
                    }
                }
                // The libraries may turn NaN into 0, so true `float32` does not use their ReLU.
                (_, Some(BinaryFn::Max), Some(Source::Constant(floor)))
                    if floor.floats() == [0.0] && contraction.format != Format::F32 =>
                {
                    epilogue.activation = Activation::Relu;
                }
                // The two forms differ by less than 5e-4, which rounding to `bfloat16` exceeds.
                (Op::Gelu(gelu), ..)
                    if operands[0].dtype == DType::BF16
                        || gelu.tanh && contraction.format != Format::F32 =>
                {
                    epilogue.activation = Activation::GeluTanh;
                }
                _ => return None,
            }
            so_far = Source::Result(index);
        }
        Some(epilogue)
    }

    /// Whether the bias and the residual have the output's type, as the libraries need.
    pub fn has_types_of_output(&self, operands: &[View]) -> bool {
        let mut added = self.bias.iter().chain(&self.residual);
        added.all(|&operand| operands[operand].dtype == operands[0].dtype)
    }
}

impl Generator<'_> {
    /// The kernel that applies the epilogue of `contraction` to `sums`, and writes the output.
    pub(super) fn finish(
        &self,
        contraction: &Contraction,
        operands: &[View],
        sums: View,
    ) -> Operation {
        let mut own = vec![operands[0].clone(), sums];
        if contraction.epilogue.is_empty() {
            return self.generic_operation(&Compute::Copy, &own);
        }
        let mut expression = contraction.epilogue.clone();
        for (source, _) in expression.iter_mut().flat_map(|own| &mut own.sources) {
            match source {
                Source::Operand(0) => *source = Source::Operand(1),
                Source::Operand(operand) => {
                    own.push(operands[*operand].clone());
                    *operand = own.len() - 1;
                }
                Source::Constant(_) | Source::Result(_) => {}
            }
        }
        self.generic_operation(&Compute::Fused(expression), &own)
    }
}

/// The type in which a library writes the sums for a kernel to finish.
pub(super) fn sums_dtype(output: DType, operands: DType) -> DType {
    if output == operands {
        output
    } else {
        DType::F32
    }
}

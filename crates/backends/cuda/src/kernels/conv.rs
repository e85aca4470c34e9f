//! Convolutions, through cuDNN.

use schwann_compiler::lower::{channels_last, with_channels_last};
use schwann_ir::{DType, Dim, Type};
use schwann_plan::{Compute, Conv, Instruction, Source, View};

use super::{Generator, LibraryEpilogue, Operation, Variant, operand_dtype};
use crate::nvidia::Activation;

/// A call of cuDNN. The views have the operator's axes, and are dense with their channels last.
pub(crate) struct ConvCall {
    pub conv: Conv,
    pub output: View,
    pub input: View,
    pub filters: View,
    pub bias: Option<View>,
    pub residual: Option<View>,
    pub activation: Activation,
}

/// Whether cuDNN takes a convolution whose input has this type.
pub(crate) fn suits_cudnn(input: &Type) -> bool {
    input.dtype.is_float() && matches!(input.rank(), 3 | 4)
}

impl Generator<'_> {
    pub(super) fn conv(&mut self, conv: &Conv, operands: &[View]) -> Vec<Variant> {
        let mut ways = Vec::new();
        if suits_cudnn(&operands[1].ty()) {
            ways.extend(self.through_cudnn(conv, operands, true));
            ways.extend(self.through_cudnn(conv, operands, false));
        }
        ways.push(self.generic_conv(conv, operands));
        let terms = Dim::product(&operands[2].shape[1..]);
        let variant = |operations| Variant {
            name: Compute::Conv(conv.clone()).name(),
            limit: None,
            operations,
            multiply_adds: &Dim::product(&operands[0].shape) * &terms,
        };
        ways.into_iter().map(variant).collect()
    }

    /// A call of cuDNN, which either `applies_epilogue` and writes the output, or leaves both to a
    /// kernel.
    fn through_cudnn(
        &mut self,
        conv: &Conv,
        operands: &[View],
        applies_epilogue: bool,
    ) -> Option<Vec<Operation>> {
        let contraction = &conv.contraction;
        let dtype = operand_dtype(contraction.format);
        let is_usable = |view: &View| view.dtype == dtype && with_channels_last(view).is_dense();
        let [output, input, filters] = [0, 1, 2].map(|operand| operands[operand].clone());

        let mut epilogue = LibraryEpilogue::default();
        let sums = if applies_epilogue {
            epilogue = LibraryEpilogue::of(contraction, operands, 1)?;
            let can_apply = epilogue.has_types_of_output(operands)
                && epilogue.activation != Activation::GeluTanh
                && epilogue
                    .residual
                    .is_none_or(|own| is_usable(&operands[own]))
                && !self.is_state(output.buffer);
            can_apply.then_some(output)?
        } else {
            self.scratch_with_channels_last(&output.ty().with_dtype(dtype))
        };
        if ![&sums, &input, &filters].into_iter().all(is_usable) {
            return None;
        }
        let mut operations = vec![Operation::Conv(ConvCall {
            conv: conv.clone(),
            output: sums.clone(),
            input,
            filters,
            bias: epilogue.bias.map(|operand| operands[operand].clone()),
            residual: epilogue.residual.map(|operand| operands[operand].clone()),
            activation: epilogue.activation,
        })];
        if !applies_epilogue {
            operations.push(self.finish(contraction, operands, sums));
        }
        Some(operations)
    }

    /// The generic kernel, after those that pad its input.
    fn generic_conv(&mut self, conv: &Conv, operands: &[View]) -> Vec<Operation> {
        let mut operands = operands.to_vec();
        let mut operations = Vec::new();
        if !conv.padding.is_empty() {
            let input = operands[1].clone();
            let mut ty = input.ty();
            for (size, [before, after]) in ty.shape[2..].iter_mut().zip(&conv.padding) {
                *size = &*size + &(before + after).into();
            }
            let padded = self.scratch_with_channels_last(&ty);
            let mut interior = padded.clone();
            for (axis, &[before, _]) in (2..).zip(&conv.padding) {
                interior = interior.slice(axis, &before.into(), &input.shape[axis], 1);
            }
            let zero = Instruction::cast(Source::f32(0.0), DType::F32, DType::F32);
            operands[1] = padded;
            operations.push(self.generic_operation(&Compute::Fused(vec![zero]), &operands[1..2]));
            operations.push(self.generic_operation(&Compute::Copy, &[interior, input]));
        }
        let unpadded = Compute::Conv(Conv {
            padding: Vec::new(),
            ..conv.clone()
        });
        operations.push(self.generic_operation(&unpadded, &operands));
        operations
    }

    fn scratch_with_channels_last(&mut self, ty: &Type) -> View {
        let buffer = self.scratch(ty).buffer;
        View::in_order(buffer, ty.dtype, &ty.shape, &channels_last(ty.rank()))
    }
}

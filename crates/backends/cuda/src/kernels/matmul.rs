//! Matmuls: as matvecs for few rows, and else through cuBLASLt.

use std::ops::Range;

use schwann_gpu::shaders::{Gemm, coalesce};
use schwann_ir::{DType, Dim, Type};
use schwann_plan::{Compute, Contraction, Format, MatMul, View};

use super::epilogue::sums_dtype;
use super::{
    Generator, LibraryEpilogue, Operation, TARGET, Variant, activation_dtype, operand_dtype,
};
use crate::nvidia::Activation;

/// A call of cuBLASLt. Each view is `[batch, rows or columns, K or columns]`.
pub(crate) struct GemmCall {
    pub output: View,
    pub left: View,
    pub right: View,
    pub bias: Option<View>,
    pub residual: Option<View>,
    pub activation: Activation,
    pub format: Format,
}

/// How the axes of a matmul's operand make a batch of matrices.
#[derive(Clone, Copy)]
pub(crate) struct MatrixAxes {
    batch_axes: usize,
    row_axes: usize,
}

impl MatrixAxes {
    /// The axes of the output, the left operand and the epilogue's operands.
    pub fn of_rows(matmul: &MatMul, output: &View) -> Self {
        Self {
            batch_axes: matmul.batch_axes,
            row_axes: output.rank() - 1 - matmul.batch_axes,
        }
    }

    /// The axes of the right operand.
    pub fn of_columns(matmul: &MatMul) -> Self {
        Self {
            batch_axes: matmul.batch_axes,
            row_axes: 1,
        }
    }

    /// `view` with three axes, if one of the last two is contiguous and neither is broadcast.
    pub fn matrices(self, view: &View) -> Option<View> {
        let mut view = view.clone();
        let mut is_one_axis = |axes: Range<usize>| coalesce(&mut [&mut view], axes) == 1;
        if !is_one_axis(0..self.batch_axes) || !is_one_axis(1..1 + self.row_axes) {
            return None;
        }
        let rest = 2..view.rank();
        let is_matrix = coalesce(&mut [&mut view], rest) == 1
            && (view.is_contiguous(1) || view.is_contiguous(2))
            && (1..3).all(|axis| view.shape[axis].is(1) || !view.strides[axis].is(0));
        is_matrix.then_some(view)
    }
}

/// Whether a matmul is one of floats that is large enough for cuBLASLt to beat a generic kernel.
pub(crate) fn suits_cublas(operands: &[View]) -> bool {
    const LEAST_K: usize = 16;
    let [output, left] = [&operands[0], &operands[1]];
    let k_len = Dim::product(&left.shape[output.rank() - 1..]);
    left.dtype.is_float() && k_len.as_size().is_none_or(|k_len| k_len >= LEAST_K)
}

impl Generator<'_> {
    pub(super) fn matmul(&mut self, matmul: &MatMul, operands: &[View]) -> Vec<Variant> {
        let contraction = &matmul.contraction;
        let gemm = Gemm::new(TARGET, "matmul", contraction, matmul.batch_axes, operands);
        let compute = Compute::MatMul(matmul.clone());
        let mut generic = self.generic(&compute, operands);
        if !suits_cublas(operands) {
            return generic;
        }
        let last_resort = generic.pop();

        let mut variants = self.matvecs(&gemm, contraction, operands);
        // cuBLASLt would have to wait for all weights to be widened.
        if variants.is_empty() && operands[2].dtype != operand_dtype(contraction.format) {
            variants.extend(generic);
        }
        let multiply_adds = Dim::product(&operands[0].shape) * gemm.k_len.clone();
        for applies_epilogue in [true, false] {
            if let Some(operations) = self.through_cublas(matmul, operands, applies_epilogue) {
                variants.push(Variant {
                    name: compute.name(),
                    limit: None,
                    operations,
                    multiply_adds: multiply_adds.clone(),
                });
            }
        }
        if contraction.format == Format::Fp8E4M3 {
            variants.extend(self.fp8_as_bf16(matmul, operands, multiply_adds));
        }
        variants.extend(last_resort);
        variants
    }

    /// The variant for cards and sizes that have no product in FP8. `bfloat16` holds the operands
    /// exactly.
    fn fp8_as_bf16(
        &mut self,
        matmul: &MatMul,
        operands: &[View],
        multiply_adds: Dim,
    ) -> Option<Variant> {
        let mut matmul = matmul.clone();
        matmul.contraction.format = Format::Bf16;
        let mut operands = operands.to_vec();
        let mut operations = Vec::new();
        for view in &mut operands[1..3] {
            let narrow = view.without_repeats(view.rank() - 1);
            let wide = self.scratch(&narrow.ty().with_dtype(DType::BF16));
            *view = wide.broadcast(&view.shape);
            operations.push(self.generic_operation(&Compute::Copy, &[wide, narrow]));
        }
        operations.extend(self.through_cublas(&matmul, &operands, false)?);
        Some(Variant {
            name: Compute::MatMul(matmul).name(),
            limit: None,
            operations,
            multiply_adds,
        })
    }

    /// A call of cuBLASLt, with the kernels that it needs before and after it. The call either
    /// `applies_epilogue` and writes the output, or leaves both to a kernel.
    fn through_cublas(
        &mut self,
        matmul: &MatMul,
        operands: &[View],
        applies_epilogue: bool,
    ) -> Option<Vec<Operation>> {
        let contraction = &matmul.contraction;
        let dtype = operand_dtype(contraction.format);
        let output = &operands[0];
        let axes = MatrixAxes::of_rows(matmul, output);
        let left = axes
            .matrices(&operands[1])
            .filter(|own| own.dtype == dtype)?;

        let mut epilogue = LibraryEpilogue::default();
        let sums_type = sums_dtype(output.dtype, activation_dtype(contraction.format));
        let sums = if applies_epilogue {
            epilogue = LibraryEpilogue::of(contraction, operands, output.rank() - 1)
                .filter(|own| own.has_types_of_output(operands))?;
            // Only a kernel can leave state alone after a fault.
            (output.dtype == sums_type && !self.is_state(output.buffer)).then(|| output.clone())?
        } else {
            self.scratch(&output.ty().with_dtype(sums_type))
        };
        let residual = match epilogue.residual {
            Some(operand) => Some(axes.matrices(&operands[operand])?),
            None => None,
        };

        let mut operations = Vec::new();
        let right = if operands[2].dtype == dtype {
            MatrixAxes::of_columns(matmul).matrices(&operands[2])?
        } else {
            contraction.weight_bits?;
            let (widen, weights) = self.widened_weights(contraction, operands, dtype);
            operations.push(widen);
            let weights = weights.slice(1, &Dim::ZERO, &left.shape[2], 1);
            weights.insert(0, &Dim::ONE, Dim::ZERO)
        };
        operations.push(Operation::Gemm(GemmCall {
            output: axes.matrices(&sums)?,
            left,
            right,
            bias: epilogue.bias.map(|operand| operands[operand].clone()),
            residual,
            activation: epilogue.activation,
            format: contraction.format,
        }));
        if !applies_epilogue {
            operations.push(self.finish(contraction, operands, sums));
        }
        Some(operations)
    }

    /// A kernel that converts narrow weights to `dtype`, and the matrix that it writes.
    fn widened_weights(
        &mut self,
        contraction: &Contraction,
        operands: &[View],
        dtype: DType,
    ) -> (Operation, View) {
        let stored = &operands[2];
        let Some(codes) = contraction.weight_codes() else {
            let weights = self.scratch(&stored.ty().with_dtype(dtype));
            let copy = self.generic_operation(&Compute::Copy, &[weights.clone(), stored.clone()]);
            return (copy, weights);
        };
        let blocks = &stored.shape[1];
        let block_len = codes.block_len(&stored.shape[2]);
        let shape = [stored.shape[0].clone(), blocks * &block_len];
        let weights = self.scratch(&Type::new(dtype, shape));
        let mut own = vec![weights.split(1, blocks, &block_len), stored.clone()];
        for per_block in &operands[3..5] {
            own.push(per_block.insert(2, &Dim::ONE, Dim::ZERO));
        }
        (
            self.generic_operation(&Compute::Dequantize(codes), &own),
            weights,
        )
    }
}

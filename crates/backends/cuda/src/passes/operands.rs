//! Gives the libraries and the kernels on tensor cores their operands in the types and layouts
//! that they need, with a copy where one differs. The copies of frozen operands are hoisted.

use std::collections::HashMap;
use std::sync::Arc;

use schwann_compiler::lower::{channels_last, with_channels_last};
use schwann_gpu::shaders::has_aligned_rows;
use schwann_ir::{DType, Dim};
use schwann_plan::{
    Buffer, Compute, Contraction, Instruction, Segment, Source, Step, Storage, View, row_major,
};

use super::attention_operands;
use crate::kernels::{
    CHUNK, LibraryEpilogue, MatrixAxes, operand_dtype, suits_cublas, suits_cudnn,
};

pub(super) fn prepare_operands(segment: &mut Segment, is_frozen: &[bool], half: Option<DType>) {
    let steps = std::mem::take(&mut segment.steps);
    let mut copier = Copier {
        segment,
        copies: HashMap::new(),
    };
    for mut step in steps {
        let written = step.output().buffer;
        if !is_frozen[written] {
            let first_copy = copier.segment.steps.len();
            copier.prepare(&mut step, half);
            for copy in &mut copier.segment.steps[first_copy..] {
                copy.origins.clone_from(&step.origins);
            }
        }
        // A variable is read both before and after its update.
        copier.copies.remove(&written);
        copier.segment.steps.push(step);
    }
}

struct Copier<'a> {
    segment: &'a mut Segment,
    /// For each buffer, the views of it that have been copied, each with its copy.
    copies: HashMap<usize, Vec<(View, View)>>,
}

impl Copier<'_> {
    fn prepare(&mut self, step: &mut Step, half: Option<DType>) {
        let attention = half.and_then(|half| attention_operands(self.segment, step, half));
        let operands = &mut step.operands;
        match &*step.compute {
            Compute::MatMul(matmul) if suits_cublas(operands) => {
                let contraction = &matmul.contraction;
                let dtype = operand_dtype(contraction.format);
                let axes = MatrixAxes::of_rows(matmul, &operands[0]);
                operands[1] = self.matrices(&operands[1], axes, dtype);
                // Narrower weights are widened as they are used, if at all.
                if contraction
                    .weight_bits
                    .is_none_or(|bits| bits == dtype.bits())
                {
                    operands[2] =
                        self.matrices(&operands[2], MatrixAxes::of_columns(matmul), dtype);
                }
                let columns = operands[0].rank() - 1;
                self.prepare_bias(contraction, operands, columns);
            }
            Compute::Conv(conv) if suits_cudnn(&operands[1].ty()) => {
                let dtype = operand_dtype(conv.contraction.format);
                for view in &mut operands[1..3] {
                    if view.dtype != dtype || !with_channels_last(view).is_dense() {
                        *view = self.copy(view, dtype, &channels_last(view.rank()));
                    }
                }
                self.prepare_bias(&conv.contraction, operands, 1);
            }
            _ => {}
        }
        if let (Some(half), Some(attention)) = (half, attention) {
            for view in &mut operands[attention] {
                if view.dtype != half || !has_aligned_rows(view, CHUNK / half.size()) {
                    *view = self.copy_without_repeats(view, half, view.rank() - 1);
                }
            }
        }
    }

    /// Converts the bias to the output's type, if a library can then apply the whole epilogue.
    fn prepare_bias(&mut self, contraction: &Contraction, operands: &mut [View], axis: usize) {
        let dtype = operands[0].dtype;
        if let Some(epilogue) = LibraryEpilogue::of(contraction, operands, axis)
            && let Some(bias) = epilogue.bias
            && operands[bias].dtype != dtype
            && epilogue
                .residual
                .is_none_or(|own| operands[own].dtype == dtype)
        {
            operands[bias] = self.copy_without_repeats(&operands[bias], dtype, axis);
        }
    }

    /// `view`, or a copy of it, as matrices of `dtype`.
    fn matrices(&mut self, view: &View, axes: MatrixAxes, dtype: DType) -> View {
        // In FP8, cuBLASLt transposes nothing.
        let suits = |matrices: View| dtype != DType::F8E4M3FN || matrices.is_contiguous(2);
        let is_matrix = axes.matrices(view).is_some_and(suits);
        if is_matrix && view.dtype == dtype {
            return view.clone();
        }
        // One copy of the whole buffer also serves the readers of its transpose.
        let ty = &self.segment.buffers[view.buffer].ty;
        let is_whole = ty.dtype == view.dtype && ty.count() == Dim::product(&view.shape);
        if is_matrix && is_whole {
            let whole = View::dense(view.buffer, ty.dtype, &ty.shape);
            let copy = self.copy(&whole, dtype, &row_major(whole.rank()));
            return View {
                buffer: copy.buffer,
                dtype,
                ..view.clone()
            };
        }
        self.copy(view, dtype, &row_major(view.rank()))
    }

    /// A row-major copy of `view` in `dtype`, whose axes stay broadcast, except for `axis`.
    fn copy_without_repeats(&mut self, view: &View, dtype: DType, axis: usize) -> View {
        let copy = self.copy(&view.without_repeats(axis), dtype, &row_major(view.rank()));
        copy.broadcast(&view.shape)
    }

    /// A copy of `view` in `dtype`, whose axes lie in memory in `order`.
    fn copy(&mut self, view: &View, dtype: DType, order: &[usize]) -> View {
        let buffers = &mut self.segment.buffers;
        let mut copy = View::in_order(buffers.len(), dtype, &view.shape, order);
        let known = self.copies.entry(view.buffer).or_default();
        for (source, earlier) in known.iter() {
            if source == view && (earlier.dtype, &earlier.strides) == (dtype, &copy.strides) {
                copy.buffer = earlier.buffer;
                return copy;
            }
        }
        buffers.push(Buffer {
            storage: Storage::Temporary,
            ty: copy.select(order).ty(),
        });
        let mut step = Step::copy(copy.clone(), view.clone());
        if dtype != view.dtype {
            // As an expression, since the host's copies do not convert.
            let cast = Instruction::cast(Source::Operand(1), view.dtype, dtype);
            step.compute = Arc::new(Compute::Fused(vec![cast]));
        }
        self.segment.steps.push(step);
        known.push((view.clone(), copy.clone()));
        copy
    }
}

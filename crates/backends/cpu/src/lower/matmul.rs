//! Lowers matmuls to the GEMM kernel.

use schwann_compiler::lower::{Epilogue, MatMulAxes};
use schwann_ir::{Dim, Node, Op};
use schwann_plan::{
    Compute, DotType, PackedMatMul, RightLayout, Storage, View, row_major, with_innermost,
};

use super::Lowering;
use super::quantize::Encoded;
use super::weights::narrow_weight;

/// The right operand of a GEMM, ready for the kernel.
pub(super) struct PackedRight {
    pub form: RightLayout,
    /// The panels, and whatever else `form` says.
    pub operands: Vec<View>,
    /// If it holds integers, the scale of each column: `[batch.., N]`.
    pub scales: Option<View>,
}

impl Lowering<'_, '_> {
    pub fn matmul(&mut self, node: &Node, epilogue: Epilogue) -> View {
        if let Op::GroupedMatMul(op) = node.op {
            self.groups = Some(op.groups);
        }
        let left = self.builder.operand(node, 0);
        let right = self.builder.operand(node, 1);
        let order = row_major(left.rank());
        let output = self.builder.destination_with_rows(epilogue.result, &order);
        let axes = MatMulAxes::of(&right);
        let left = left.select(&axes.order);
        let (left, right) = match self.block_weight(self.builder.graph(), node) {
            Some(weight) => self.byte_block_operands(&left, &weight),
            None => self.word_operands(node, &left, &right, &axes),
        };
        if let Some(groups) = self.groups {
            let row_groups = self.builder.operand(node, 2);
            let (matmul, mut operands) =
                self.for_all_groups(groups, &output, left, right, epilogue);
            operands.push(row_groups);
            return self
                .builder
                .emit(Compute::PackedGroupedMatMul(matmul), operands);
        }
        let epilogue = epilogue.arranged(|input| input.select(&axes.order));
        self.emit_gemm("matmul", output.select(&axes.order), left, right, epilogue);
        output
    }

    /// The GEMM that would multiply all rows by the matrix of each group, with its operands.
    fn for_all_groups(
        &mut self,
        groups: usize,
        output: &View,
        mut left: Encoded,
        mut right: PackedRight,
        epilogue: Epilogue,
    ) -> (PackedMatMul, Vec<View>) {
        let repeated = |view: &View| view.insert(0, &groups.into(), Dim::ZERO);
        left.words = repeated(&left.words);
        right.scales = right.scales.map(|scales| self.by_group(&scales, 0).0);
        let (matmul, mut operands) =
            self.gemm("grouped_matmul", repeated(output), left, right, epilogue);
        operands[0] = output.clone();
        (matmul, operands)
    }

    /// The operands of the matmul `node`, for the microkernel that sums all of K in one type.
    fn word_operands(
        &mut self,
        node: &Node,
        left: &View,
        right: &View,
        axes: &MatMulAxes,
    ) -> (Encoded, PackedRight) {
        let k_axis = left.rank() - 1;
        let arithmetic = self.arithmetic(node, &left.shape[k_axis]);
        let mut left = self.encode(left, arithmetic.left);
        left.words = self.builder.with_contiguous(&left.words, k_axis);

        let narrow = narrow_weight(self.builder.graph(), node, self.format(node));
        let is_input = matches!(self.builder.storage(right), Storage::Input(_));
        let right = if let Some(weight) = narrow {
            self.pack_narrow(&weight, &right.shape[k_axis - 1])
        } else if arithmetic.is_f32() && is_input && self.groups.is_none() {
            // An input, such as a live weight of PyTorch, comes from memory in each run. A packed
            // copy of all of it would go back there.
            PackedRight {
                form: RightLayout::Strided,
                operands: vec![axes.right_by_rows(right)],
                scales: None,
            }
        } else {
            let columns = axes.right_by_columns(right);
            let columns = if arithmetic.is_f32() {
                Encoded::plain(columns)
            } else {
                self.encode(&columns, arithmetic.right)
            };
            self.pack_columns(columns, axes.batch_axes, arithmetic.dot_type)
        };
        (left, right)
    }

    /// Packs a right operand that is given as `[batch.., N, K..]`.
    pub(super) fn pack_columns(
        &mut self,
        columns: Encoded,
        batch_axes: usize,
        dot_type: DotType,
    ) -> PackedRight {
        let by_rows = with_innermost(&row_major(columns.words.rank()), batch_axes);
        PackedRight {
            form: RightLayout::Panels(dot_type),
            operands: vec![self.pack(&columns.words.select(&by_rows), batch_axes)],
            scales: columns
                .scales
                .map(|scales| scales.select(&row_major(batch_axes + 1))),
        }
    }

    /// Multiplies `left`, which is `[batch.., M.., K..]`, by `right`.
    pub(super) fn emit_gemm(
        &mut self,
        label: &'static str,
        output: View,
        left: Encoded,
        right: PackedRight,
        epilogue: Epilogue,
    ) {
        let (matmul, operands) = self.gemm(label, output, left, right, epilogue);
        self.builder.emit(Compute::PackedMatMul(matmul), operands);
    }

    /// What [`Self::emit_gemm`] emits.
    fn gemm(
        &mut self,
        label: &'static str,
        output: View,
        left: Encoded,
        right: PackedRight,
        mut epilogue: Epilogue,
    ) -> (PackedMatMul, Vec<View>) {
        let own_len = epilogue.expression.len();
        if let Some(column_scales) = &right.scales {
            let row_scales = left.scales.as_ref();
            self.apply_scales(
                &mut epilogue,
                &output.shape,
                row_scales,
                column_scales,
                &right,
            );
        }
        let scaling_len = epilogue.expression.len() - own_len;
        let (epilogue, operands) =
            epilogue.attach([vec![output, left.words], right.operands].concat());
        let matmul = PackedMatMul {
            label,
            right: right.form,
            epilogue,
            scaling_len,
        };
        (matmul, operands)
    }
}

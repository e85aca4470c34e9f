//! The matmul of a mixture of experts.

use super::{Composite, exactly};
use crate::requirement::Requirements;
use crate::text::attrs;
use crate::types::ensure;
use crate::{DType, Dim, Expr, Type, TypeError};

/// Multiplies each row by one of several matrices.
///
/// The operands are the rows, `float32[m, k]`; the matrices side by side, `float32[k, groups * n]`;
/// and the group of each row, `int64[m]`. The result is `[m, n]`. The groups may be in any order,
/// but neighbouring rows of one group share a pass over its matrix.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GroupedMatMul {
    /// The number of matrices.
    pub groups: usize,
}
attrs!(GroupedMatMul "grouped_matmul" { groups });

impl Composite for GroupedMatMul {
    fn infer(
        &self,
        operands: &[&Type],
        requirements: &mut Requirements,
    ) -> Result<Type, TypeError> {
        let [x, matrices, groups] = exactly(operands)?;
        let (_, [m, k]) = x.split_last()?;
        let (_, [_, columns]) = matrices.split_last()?;
        let matrix =
            |rows: &Dim, columns: &Dim| Type::new(DType::F32, [rows.clone(), columns.clone()]);
        requirements.same_type(x, &matrix(m, k))?;
        requirements.same_type(matrices, &matrix(k, columns))?;
        requirements.same_type(groups, &Type::new(DType::I64, [m.clone()]))?;
        let divides = |columns: usize| self.groups > 0 && columns.is_multiple_of(self.groups);
        ensure!(
            columns.as_size().is_some_and(divides),
            "{matrices} is not {} matrices side by side",
            self.groups
        );
        Ok(matrix(m, &columns.floor_div(&self.groups.into())))
    }

    fn expand<'g>(&self, operands: &[Expr<'g>]) -> Expr<'g> {
        let [x, matrices, groups] = [0, 1, 2].map(|operand| operands[operand]);
        let n = matrices.dim(1).floor_div(&self.groups.into());
        let by_group = matrices.reshape(&[x.dim(1), self.groups.into(), n.clone()]);
        let own = by_group.move_axis(1, 0).gather(0, groups);
        x.unsqueeze(1).matmul(own).reshape(&[x.dim(0), n])
    }
}

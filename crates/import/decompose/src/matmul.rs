//! Matmul with NumPy's rules for vectors.

use schwann_ir::Expr;

use crate::axes;

/// `a @ b`. A vector is a row on the left and a column on the right; the result does not have that
/// axis.
pub fn numpy_matmul<'g>(a: Expr<'g>, b: Expr<'g>) -> Expr<'g> {
    let is_row = a.rank() == 1;
    let is_column = b.rank() == 1;
    let left = if is_row { a.unsqueeze(0) } else { a };
    let right = if is_column { b.unsqueeze(1) } else { b };
    let product = left.matmul(right);
    let column_axis = a.rank().max(b.rank()).max(2) - 1;
    let mut added = Vec::new();
    if is_row {
        added.push(column_axis - 1);
    }
    if is_column {
        added.push(column_axis);
    }
    product.reshape(&axes::without(&product.shape(), &added))
}

//! Matrix products.

use schwann_ir::Expr;

use crate::axes;

/// A vector is a row on the left and a column on the right; the result does not have that axis.
pub fn multiply<'g>(a: Expr<'g>, b: Expr<'g>) -> Expr<'g> {
    let is_row = a.rank() == 1;
    let is_column = b.rank() == 1;
    let product =
        if is_row { a.unsqueeze(0) } else { a }.matmul(if is_column { b.unsqueeze(1) } else { b });
    let column_axis = a.rank().max(b.rank()).max(2) - 1;
    let added: Vec<usize> = is_row
        .then_some(column_axis - 1)
        .into_iter()
        .chain(is_column.then_some(column_axis))
        .collect();
    product.reshape(&axes::without(&product.shape(), &added))
}

//! Rules for operators that move elements.

use schwann_ir::ops::{self, BinaryFn};
use schwann_ir::{Dim, Expr, Op};

use super::settle;

/// Drops a node that returns its operand unchanged.
pub(super) fn drop_identity(expr: Expr<'_>) -> Option<Expr<'_>> {
    let (op, operands) = expr.definition()?;
    let is_identity = match op {
        Op::Reshape(_) | Op::Broadcast(_) | Op::Cast(_) | Op::Pad(_) | Op::Reduce(_) => true,
        Op::Slice(slice) => slice.start.is(0) && slice.step == 1,
        Op::Transpose(transpose) => transpose.perm.is_sorted(),
        Op::Concat(_) => operands.len() == 1,
        _ => false,
    };
    operands
        .first()
        .copied()
        .filter(|operand| is_identity && operand.ty() == expr.ty())
}

/// Merges two reshapes, two transposes or two broadcasts.
pub(super) fn merge_views(expr: Expr<'_>) -> Option<Expr<'_>> {
    let (outer, operands) = expr.definition()?;
    let (inner, sources) = operands.first()?.definition()?;
    match (outer, inner) {
        (Op::Reshape(outer), Op::Reshape(_)) => Some(sources[0].reshape(&outer.shape)),
        (Op::Broadcast(outer), Op::Broadcast(_)) => Some(sources[0].broadcast(&outer.shape)),
        (Op::Transpose(outer), Op::Transpose(inner)) => Some(
            sources[0].transpose(
                &outer
                    .perm
                    .iter()
                    .map(|&axis| inner.perm[axis])
                    .collect::<Vec<_>>(),
            ),
        ),
        _ => None,
    }
}

/// A transpose that moves only axes of size 1 leaves the order of the elements alone.
pub(super) fn transpose_as_reshape(expr: Expr<'_>) -> Option<Expr<'_>> {
    let (transpose, [x]) = expr.matches::<ops::Transpose, 1>()?;
    let shape = x.shape();
    transpose
        .perm
        .iter()
        .filter(|&&axis| !shape[axis].is(1))
        .is_sorted()
        .then(|| x.reshape(&expr.shape()))
}

/// Exporters merge axes, transpose, and split them again. Splitting first lets the two reshapes
/// cancel.
pub(super) fn split_before_transpose(expr: Expr<'_>) -> Option<Expr<'_>> {
    let (reshape, [transposed]) = expr.matches::<ops::Reshape, 1>()?;
    let (transpose, [merged]) = transposed.matches::<ops::Transpose, 1>()?;
    merged.matches::<ops::Reshape, 1>()?;

    // For each transposed axis, the axes of the result that it splits into.
    let mut parts = Vec::new();
    let mut next = 0;
    for size in transposed.shape() {
        let end = (next..=reshape.shape.len())
            .find(|&end| Dim::product(&reshape.shape[next..end]) == size)?;
        parts.push(std::mem::replace(&mut next, end)..end);
    }
    let split_order: Vec<usize> = transpose
        .inverse()
        .into_iter()
        .flat_map(|place| parts[place].clone())
        .collect();
    let split: Vec<Dim> = split_order
        .iter()
        .map(|&axis| reshape.shape[axis].clone())
        .collect();
    let perm =
        (next == reshape.shape.len()).then(|| ops::Transpose { perm: split_order }.inverse())?;
    Some(settle(merged.reshape(&split)).transpose(&perm))
}

/// Exporters flatten the rows for a linear layer and restore them afterwards. Dropping both
/// reshapes lets the following operators fuse with the matmul.
pub(super) fn unflatten_matmul(expr: Expr<'_>) -> Option<Expr<'_>> {
    let (reshape, [flat]) = expr.matches::<ops::Reshape, 1>()?;
    let with_bias = flat
        .as_either_order(BinaryFn::Add)
        .find(|[_, bias]| bias.unbroadcast().rank() <= 1);
    let (matmul, bias) = match with_bias {
        Some([matmul, bias]) => (matmul, Some(bias.unbroadcast())),
        None => (flat, None),
    };
    let (_, [rows, weights]) = matmul.matches::<ops::MatMul, 2>()?;
    let (_, [x]) = rows.matches::<ops::Reshape, 1>()?;

    let restored = [&x.shape()[..x.last_axis()], &[flat.dim(flat.last_axis())]].concat();
    if rows.rank() != 2
        || x.rank() < 2
        || x.dim(x.last_axis()) != rows.dim(1)
        || reshape.shape != restored
    {
        return None;
    }
    let matmul = x.matmul(weights);
    Some(bias.map_or(matmul, |bias| matmul + bias))
}

/// Looks rows up in a quantized table before dequantizing, so that the table stays quantized.
pub(super) fn gather_before_dequantize(expr: Expr<'_>) -> Option<Expr<'_>> {
    let (_, [table, indices]) = expr
        .matches::<ops::Gather, 2>()
        .filter(|(gather, _)| gather.axis == 0)?;
    let (op, parts) = table.definition().filter(|_| table.rank() >= 2)?;
    let dequantizes = match op {
        Op::Cast(_) => matches!(
            parts[0].definition(),
            Some((Op::Param(_) | Op::Dequantize(_), _))
        ),
        _ => matches!(op, Op::Dequantize(_)),
    };
    let rows = parts.iter().map(|part| match part.as_scalar() {
        Some(value) => part
            .scalar(value)
            .broadcast(&[indices.shape(), part.shape()[1..].to_vec()].concat()),
        None => settle(part.gather(0, indices)),
    });
    dequantizes.then(|| expr.builder().apply(op, &rows.collect::<Vec<_>>()))
}

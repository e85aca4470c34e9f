//! Operators that prepare features.

use schwann_ir::ops::{ArgSort, BinaryFn, Comparison, UnaryFn};
use schwann_ir::{DType, Dim, Expr, Tensor};

use super::{floats, numbers};
use crate::error::{Outcome, ensure};
use crate::node::Node;
use crate::ops::reduce;

/// ArrayFeatureExtractor. A vector becomes one row.
pub fn extract<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = node.input(0)?;
    let indices = node.input(1)?;
    let x = if x.rank() == 1 { x.unsqueeze(0) } else { x };
    Ok(x.gather(x.last_axis(), indices.reshape(&[indices.ty().count()])))
}

pub fn binarize<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = node.input(0)?;
    let real = x.cast(super::real_type(x));
    Ok(real
        .scalar(node.float("threshold", 0.0)?)
        .compare(Comparison::Less, real)
        .cast(x.dtype()))
}

pub fn scale<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = node.input(0)?;
    let x = x.cast(super::real_type(x));
    let x = floats(node, "offset")?.map_or(x, |offset| x - offset.cast(x.dtype()));
    Ok(floats(node, "scale")?
        .map_or(x, |scale| x * scale.cast(x.dtype()))
        .cast(DType::F32))
}

pub fn normalize<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = node.input(0)?.cast(DType::F32);
    let row = [x.last_axis()];
    let norms = [
        ("MAX", reduce::max(x, &row)),
        ("L1", reduce::sum(x.unary(UnaryFn::Abs), &row)),
        ("L2", reduce::l2_norm(x, &row)),
    ];
    let norm = node.choice("norm", &norms)?;
    Ok(x / norm
        .compare(Comparison::Equal, x.scalar(0.0))
        .select(x.scalar(1.0), norm))
}

pub fn impute<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = node.input(0)?;
    let float = node.float("replaced_value_float", 0.0)?;
    let int = node.int("replaced_value_int64", 0)?;
    let replaced = if x.dtype().is_float() {
        x.scalar(float)
    } else {
        integer(x, int)
    };
    let fills = node
        .table("imputed", numbers(node, "imputed_value")?)
        .cast(x.dtype());
    Ok(is_same(x, replaced).select(fills, x))
}

pub fn one_hot<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    ensure!(
        node.flag("zeros", true)?,
        "failing on an unknown category is not supported; set `zeros` to 1"
    );
    let x = node.input(0)?;
    let categories = node.table("categories", numbers(node, "cats")?);
    Ok(x.cast(DType::I64)
        .unsqueeze(x.rank())
        .compare(Comparison::Equal, categories)
        .cast(DType::F32))
}

pub fn encode_labels<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    node.allow(&["default_string"]);
    let x = node.input(0)?;
    let keys = numbers(node, "keys")?;
    let values = numbers(node, "values")?;
    let count = keys.len();
    ensure!(
        count > 0 && count == values.len(),
        "it cannot map {count} keys to {} values",
        values.len()
    );
    let [keys, values] = [("keys", keys), ("values", values)]
        .map(|(name, table)| node.table(name, table).reshape(&[count.into()]));
    let float = node.float("default_float", -0.0)?;
    let int = node.int("default_int64", -1)?;
    let default = match node.tensor("default_tensor")? {
        Some(default) => node.table("default", default).reshape(&[]),
        None if values.dtype().is_float() => values.scalar(float),
        None => integer(values, int),
    };
    // The sort is stable, so the last of several equal keys wins, as it should.
    let order = node.builder.apply(ArgSort { descending: false }, &[keys]);
    let keys = keys.gather(0, order);
    let positions = bisect(keys, count, x);
    Ok(is_same(keys.gather(0, positions), x)
        .select(values.gather(0, order).gather(0, positions), default))
}

/// For each element of `x`, the position of the last of `count` ascending `keys` that is not above
/// it, or else 0. NaN comes last.
fn bisect<'g>(keys: Expr<'g>, count: usize, x: Expr<'g>) -> Expr<'g> {
    let first = x.builder().size(&Dim::ZERO).broadcast(&x.shape());
    (0..=count.ilog2()).rev().fold(first, |position, bit| {
        let further = (position + (1_u64 << bit) as f64).min(position.scalar((count - 1) as f64));
        keys.gather(0, further)
            .compare(Comparison::AtMost, x)
            .binary(BinaryFn::Or, x.is_nan())
            .select(further, position)
    })
}

/// Equality under which NaN is NaN.
fn is_same<'g>(a: Expr<'g>, b: Expr<'g>) -> Expr<'g> {
    a.compare(Comparison::Equal, b)
        .binary(BinaryFn::Or, a.is_nan().binary(BinaryFn::And, b.is_nan()))
}

/// A scalar of the type of `like`. Unlike [`Expr::scalar`], it keeps all 64 bits.
fn integer(like: Expr<'_>, value: i64) -> Expr<'_> {
    like.builder()
        .constant(Tensor::from_ints(like.dtype(), &[], [value.into()]))
}

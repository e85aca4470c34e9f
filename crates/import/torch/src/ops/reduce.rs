//! Operators that combine or order the entries of axes.

use schwann_decompose::index::sorted_prefix;
use schwann_decompose::reduce::{self, Reducer, arg_extreme};
use schwann_decompose::{Outcome, axes};
use schwann_ir::ops::{BinaryFn, Reduction, Scan, ScanReduction, UnaryFn};
use schwann_ir::{DType, Dim, Expr};

use crate::call::Call;

/// The axes of `x` that a call reduces: all, if it names none.
fn reduced(call: &Call<'_, '_>, x: Expr<'_>) -> Outcome<Vec<usize>> {
    call.allow(&["keepdim"]);
    match call
        .if_given("dim", Call::ints)?
        .filter(|dims| !dims.is_empty() && x.rank() > 0)
    {
        Some(dims) => axes::resolve_all(&dims, x.rank()),
        None => Ok((0..x.rank()).collect()),
    }
}

pub fn over_axes<'g>(call: &Call<'_, 'g>, reducer: Reducer) -> Outcome<Expr<'g>> {
    let x = call.operand("self")?;
    Ok(reducer(x, &reduced(call, x)?).reshape(call.shape()))
}

pub fn logical<'g>(call: &Call<'_, 'g>, reduction: Reduction) -> Outcome<Expr<'g>> {
    let x = call.tensor("self")?.cast(DType::Bool);
    // Here an empty list means no axes.
    let names_none = call
        .if_given("dim", Call::ints)?
        .is_some_and(|dims| dims.is_empty());
    let axes = reduced(call, x)?;
    Ok(if names_none {
        x
    } else {
        x.reduce(reduction, &axes).reshape(call.shape())
    })
}

pub fn vector_norm<'g>(call: &Call<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = call.operand("self")?;
    let axes = reduced(call, x)?;
    let magnitudes = x.unary(UnaryFn::Abs);
    let norm = match call.float("ord")? {
        0.0 => reduce::sum(x.cast(DType::Bool).cast(x.dtype()), &axes),
        1.0 => reduce::sum(magnitudes, &axes),
        2.0 => reduce::l2_norm(x, &axes),
        f64::INFINITY => reduce::max(magnitudes, &axes),
        f64::NEG_INFINITY => magnitudes.reduce(Reduction::Min, &axes),
        order => {
            let total = reduce::sum(magnitudes.binary(BinaryFn::Pow, x.scalar(order)), &axes);
            total.binary(BinaryFn::Pow, x.scalar(order.recip()))
        }
    };
    Ok(norm.reshape(call.shape()))
}

/// The variance, and the mean.
pub fn variance<'g>(call: &Call<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
    let x = call.operand("self")?;
    let correction = call.if_given("correction", Call::float)?.unwrap_or(1.0);
    let axes = reduced(call, x)?;
    let mean = x.mean(&axes);
    let count = axes
        .iter()
        .fold(Dim::ONE, |count, &axis| count * x.dim(axis));
    let degrees_of_freedom =
        (call.builder.size(&count).cast(x.dtype()) - correction).max(x.scalar(0.0));
    let variance = reduce::sum((x - mean) * (x - mean), &axes) / degrees_of_freedom;
    Ok([variance, mean]
        .map(|result| result.reshape(call.shape()))
        .into())
}

/// `self` with an axis to work along. Without a `dim`, that runs through all of it.
fn with_axis<'g>(call: &Call<'_, 'g>, x: Expr<'g>) -> Outcome<(Expr<'g>, usize)> {
    call.allow(&["keepdim"]);
    Ok(if call.has("dim") && x.rank() > 0 {
        (x, call.axis("dim", x)?)
    } else {
        (x.reshape(&[x.ty().count()]), 0)
    })
}

pub fn arg_reduce<'g>(call: &Call<'_, 'g>, extreme: Reduction) -> Outcome<Expr<'g>> {
    let (x, axis) = with_axis(call, call.tensor("self")?)?;
    Ok(arg_extreme(x, axis, extreme, false).reshape(call.shape()))
}

pub fn extreme<'g>(call: &Call<'_, 'g>, extreme: Reduction) -> Outcome<Vec<Expr<'g>>> {
    let (x, axis) = with_axis(call, call.tensor("self")?)?;
    Ok(vec![
        x.reduce(extreme, &[axis]).reshape(call.shape()),
        arg_reduce(call, extreme)?,
    ])
}

pub fn scan<'g>(call: &Call<'_, 'g>, reduction: ScanReduction) -> Outcome<Expr<'g>> {
    let (x, axis) = with_axis(call, call.operand("self")?)?;
    Ok(call
        .builder
        .apply(Scan { reduction, axis }, &[x])
        .reshape(call.shape()))
}

/// `descending` names the argument that says so. A stable order is one of those that an unstable or
/// unsorted result may have.
pub fn sorted<'g>(call: &Call<'_, 'g>, descending: &str) -> Outcome<Vec<Expr<'g>>> {
    call.allow(&["k", "stable", "sorted"]);
    let x = call.tensor("self")?;
    let axis = call.axis("dim", x)?;
    Ok(sorted_prefix(x, axis, &call.dim(axis)?, call.flag(descending)).into())
}

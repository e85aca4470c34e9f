//! What only training captures: the larger operators of PyTorch's backward pass, and calls back
//! into Python.
//!
//! A backward operator is the gradient of the lowering of its forward one.

use schwann_decompose::Outcome;
use schwann_decompose::reduce::sum;
use schwann_ir::Expr;
use schwann_ir::ops::Custom;

use super::{attention, norm, window};
use crate::CALLBACKS;
use crate::call::Call;

/// The gradients of `result` for the `leaves`, which must be detached, so that none is made from
/// another.
fn gradients<'g>(
    result: Expr<'g>,
    cotangent: Expr<'g>,
    leaves: &[Expr<'g>],
) -> Outcome<Vec<Expr<'g>>> {
    let found = schwann_autodiff::pull_back(result, cotangent, leaves)
        .map_err(|error| error.to_string())?;
    Ok(found
        .into_iter()
        .zip(leaves)
        .map(|(own, leaf)| own.unwrap_or(leaf.scalar(0.0).broadcast(&leaf.shape())))
        .collect())
}

/// The arguments `names` as leaves. Equal ones become different values, by being detached more
/// often.
fn leaves<'g, const N: usize>(call: &Call<'_, 'g>, names: [&str; N]) -> Outcome<[Expr<'g>; N]> {
    let mut found = Vec::new();
    for name in names {
        let mut leaf = call.operand(name)?.detach();
        while found.contains(&leaf) {
            leaf = leaf.detach();
        }
        found.push(leaf);
    }
    Ok(std::array::from_fn(|position| found[position]))
}

pub fn convolution<'g>(call: &Call<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
    call.allow(&["bias_sizes", "output_mask"]);
    let g = call.operand("grad_output")?;
    let [x, filters] = leaves(call, ["input", "weight"])?;
    let other_axes: Vec<usize> = (0..g.rank()).filter(|&axis| axis != 1).collect();
    let bias_gradient = sum(g, &other_axes).reshape(&[g.dim(1)]);
    let forward = window::convolution(call, x, filters, None, &g.shape())?;
    let mut results = gradients(forward, g, &[x, filters])?;
    results.push(bias_gradient);
    Ok(results)
}

pub fn attention<'g>(call: &Call<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
    call.allow(&["out", "logsumexp"]);
    let g = call.operand("grad_out")?;
    let operands = leaves(call, ["query", "key", "value"])?;
    gradients(
        attention::attention(call, operands, &g.shape())?[0],
        g,
        &operands,
    )
}

/// PyTorch passes the statistics of each row in place of the norm's epsilon.
pub fn layer_norm<'g>(call: &Call<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
    call.allow(&["bias", "output_mask"]);
    let g = call.operand("grad_out")?;
    let (x, axis) = norm::with_rows(call)?;
    let inverse = call.operand("rstd")?;
    let normal = (x - call.operand("mean")?) * inverse;
    let row: Vec<usize> = (axis..x.rank()).collect();
    let own = call
        .if_given("weight", Call::operand)?
        .map_or(g, |gain| g * gain);
    let over_rows =
        |x: Expr<'g>| sum(x, &(0..axis).collect::<Vec<_>>()).reshape(&x.shape()[axis..]);
    Ok(vec![
        (own - own.mean(&row) - normal * (own * normal).mean(&row)) * inverse,
        over_rows(g * normal),
        over_rows(g),
    ])
}

/// A call of a Python function, which is known by its `name`.
pub fn callback<'g>(call: &Call<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
    let custom = Custom {
        domain: CALLBACKS.into(),
        name: call.word("name")?.into(),
        keys: Vec::new(),
        values: Vec::new(),
        results: call.results().to_vec(),
    };
    let mut operands = call.tensors("inputs")?;
    for size in call.sizes("sizes")? {
        operands.push(call.builder.size(&size));
    }
    Ok(call.builder.apply_all(custom, &operands).into_vec())
}

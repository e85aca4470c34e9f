//! Operators that draw random numbers. They have PyTorch's distributions, and not its sequence.

use schwann_decompose::Outcome;
use schwann_decompose::random::RandomSource;
use schwann_ir::{Dim, Expr};

use crate::call::Call;

pub fn fill<'g>(
    call: &Call<'_, 'g>,
    draw: fn(&RandomSource<'g>, &[Dim]) -> Expr<'g>,
) -> Outcome<Expr<'g>> {
    call.allow(&["self", "size"]);
    Ok(draw(call.draws()?, call.shape()))
}

pub fn bernoulli<'g>(call: &Call<'_, 'g>) -> Outcome<Expr<'g>> {
    let own = call.tensor("self")?;
    Ok(call.draws()?.bernoulli(
        call.if_given("p", Call::value)?.unwrap_or(own),
        call.shape(),
    ))
}

pub fn dropout<'g>(call: &Call<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
    let x = call.operand("input")?;
    let rate = call.float("p")?;
    let is_training = call.flag("train") || !call.has("train");
    let rate = if is_training { rate } else { 0.0 };
    Ok(call.draws()?.dropout(x, rate).into())
}

//! Scaled dot-product attention.

use schwann_decompose::reduce::log_sum_exp;
use schwann_decompose::{Outcome, axes};
use schwann_ir::ops::{Attention, Comparison, EmptyRows, Sequences};
use schwann_ir::{DType, Dim, Expr};

use crate::call::Call;

/// The second result, which only a backward pass reads, is the logarithm of each softmax's
/// denominator.
pub fn attend<'g>(call: &Call<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
    attention(
        call,
        [
            call.operand("query")?,
            call.operand("key")?,
            call.operand("value")?,
        ],
        call.shape(),
    )
}

/// The results of [`attend`] for the given operands, with the settings of `call`. The first has
/// `shape`.
pub fn attention<'g>(
    call: &Call<'_, 'g>,
    [q, k, v]: [Expr<'g>; 3],
    shape: &[Dim],
) -> Outcome<Vec<Expr<'g>>> {
    call.allow(&["enable_gqa"]);
    let (batch, [queries, _]) = shape.split_last_chunk().ok_or("expected matrices")?;
    let keys = k.dim(k.rank().saturating_sub(2));
    let default_scale = || {
        q.dim(q.last_axis())
            .as_size()
            .map(|head_dim| (head_dim as f64).sqrt().recip())
    };
    let scale = call
        .if_given("scale", Call::float)?
        .or_else(default_scale)
        .ok_or("the width of the heads must be fixed")?;

    let as_bias = |allowed: Expr<'g>| allowed.select(q.scalar(0.0), q.scalar(f64::NEG_INFINITY));
    let mask = call.if_given("attn_mask", Call::tensor)?;
    let given = mask.map(|mask| {
        if mask.dtype() == DType::Bool {
            as_bias(mask)
        } else {
            mask.cast(q.dtype())
        }
    });
    // PyTorch puts the first query at the first key, and the IR the last at the last.
    let past = as_bias(
        call.builder
            .iota(&keys)
            .compare(Comparison::AtMost, call.builder.iota(queries).unsqueeze(1)),
    );
    let whole = if call.flag("is_causal") {
        Some(given.map_or(past, |given| given + past))
    } else {
        given
    };
    let causal = call.flag("is_causal") && *queries == keys;

    let heads = Heads::new(batch, k.with_rank(batch.len() + 2));
    let own_bias = |bias: Expr<'g>| {
        heads.per_query_head(bias.broadcast(&[batch, &[queries.clone(), keys.clone()]].concat()))
    };
    let mut operands = vec![heads.per_query_head(q), heads.shared(k), heads.shared(v)];
    if let Some(bias) = if causal { given } else { whole } {
        operands.push(own_bias(bias));
    }
    let empty_rows = if mask.is_some() {
        EmptyRows::Zeros
    } else {
        EmptyRows::Nan
    };
    let attention = Attention {
        scale,
        causal,
        masking: operands.len() > 3,
        empty_rows,
        sequences: Sequences::Dense,
    };
    let result = match call.float("dropout_p")? {
        0.0 => call.builder.apply(attention, &operands),
        rate => {
            let weights = attention.weights(operands[0], operands[1], operands.get(3).copied());
            call.draws()?.dropout(weights, rate)[0].matmul(operands[2])
        }
    };

    let scores = operands[0].matmul(operands[1].transpose_matrix()) * scale;
    let logsumexp = log_sum_exp(
        whole.map_or(scores, |bias| scores + own_bias(bias)),
        &[scores.last_axis()],
    );
    let is_empty = logsumexp.compare(Comparison::Equal, q.scalar(f64::NEG_INFINITY));
    Ok(vec![
        result.reshape(shape),
        is_empty
            .select(q.scalar(0.0), logsumexp)
            .reshape(&shape[..=batch.len()]),
    ])
}

/// The leading axes, the last of which counts the heads. For grouped-query attention that axis is
/// split into key heads and the query heads that share each.
struct Heads<'a> {
    batch: &'a [Dim],
    groups: Option<[Dim; 2]>,
}

impl<'a> Heads<'a> {
    fn new(batch: &'a [Dim], keys: Expr<'_>) -> Self {
        let groups = batch.last().map(|heads| (heads, keys.dim(batch.len() - 1)));
        let groups = groups.filter(|(heads, shared)| *heads != shared && !shared.is(1));
        Self {
            batch,
            groups: groups.map(|(heads, shared)| [shared.clone(), heads.floor_div(&shared)]),
        }
    }

    fn spread<'g>(x: Expr<'g>, batch: &[Dim]) -> Expr<'g> {
        x.broadcast(&[batch, &x.shape()[x.rank().saturating_sub(2)..]].concat())
    }

    /// Broadcasts and groups a tensor that has an entry for each query head.
    fn per_query_head<'g>(&self, x: Expr<'g>) -> Expr<'g> {
        let x = Self::spread(x, self.batch);
        let count = self.batch.len();
        self.groups
            .as_ref()
            .map_or(x, |groups| axes::regroup(x, count - 1..count, groups))
    }

    /// Broadcasts keys or values over the query heads that share them.
    fn shared<'g>(&self, x: Expr<'g>) -> Expr<'g> {
        let Some(groups) = &self.groups else {
            return Self::spread(x, self.batch);
        };
        Self::spread(
            x.unsqueeze(x.rank().saturating_sub(2)),
            &[&self.batch[..self.batch.len() - 1], groups].concat(),
        )
    }
}

//! TfIdfVectorizer, on tokens that are integers.

use schwann_ir::ops::{Comparison, Reduction, Scatter, Update};
use schwann_ir::{DType, Dim, Expr, Tensor};

use super::{axes, reduce, vector};
use crate::error::{Outcome, ensure};
use crate::node::Node;

pub fn vectorize<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let builder = node.builder;
    let x = node.input(0)?;
    ensure!(
        x.dtype().is_integer() && matches!(x.rank(), 1 | 2),
        "expected rows of integers, found {}",
        x.ty()
    );
    let tokens = if x.rank() == 1 { x.unsqueeze(0) } else { x }.cast(DType::I64);
    let pool = node.required_ints("pool_int64s")?;
    let starts = node.required_ints("ngram_counts")?;
    let lengths = node.required_int("min_gram_length")?..=node.required_int("max_gram_length")?;
    let skips = Dim::from(node.required_int("max_skip_count")?);

    let mut counts = Vec::new();
    let ends = starts.iter().skip(1).copied().chain([pool.len() as i64]);
    for (length, (&start, end)) in (1..).zip(starts.iter().zip(ends)) {
        let listed = pool
            .get(start as usize..end as usize)
            .filter(|listed| listed.len() % length == 0);
        let listed = listed.ok_or_else(|| {
            format!("`ngram_counts` does not cut the pool into whole {length}-grams")
        })?;
        let grams = Tensor::from_ints(
            DType::I64,
            &[listed.len() / length, length],
            listed.iter().map(|&id| id.into()),
        );
        counts.push(if lengths.contains(&(length as i64)) {
            occurrences(
                tokens,
                node.table("pool", grams),
                if length == 1 { &Dim::ZERO } else { &skips },
            )
        } else {
            builder
                .scalar(DType::F32, 0.0)
                .broadcast(&[grams.shape()[0].into(), tokens.dim(0)])
        });
    }

    let counts = weighted(node, builder.concat(&counts, 0))?;
    let positions = node.required_ints("ngram_indexes")?;
    let width = Dim::from(positions.iter().copied().max().unwrap_or(-1)) + Dim::ONE;
    let operands = [
        counts.scalar(0.0).broadcast(&[width, tokens.dim(0)]),
        node.table("places", vector(positions)),
        counts,
    ];
    let result = builder
        .apply(
            Scatter {
                axis: 0,
                update: Update::Add,
            },
            &operands,
        )
        .transpose_matrix();
    Ok(if x.rank() == 1 {
        axes::merge(result, 0..2)
    } else {
        result
    })
}

fn weighted<'g>(node: &Node<'_, 'g>, counts: Expr<'g>) -> Outcome<Expr<'g>> {
    let one = counts.scalar(1.0);
    let weights = node.floats("weights")?.map_or(one, |weights| {
        node.table("weights", vector(weights)).unsqueeze(1)
    });
    node.required_choice(
        "mode",
        &[
            ("TF", counts),
            ("IDF", counts.min(one) * weights),
            ("TFIDF", counts * weights),
        ],
    )
}

/// `[grams, rows]`: how often each row of `grams` is in each row of `tokens`, with equal gaps of up
/// to `skips`.
fn occurrences<'g>(tokens: Expr<'g>, grams: Expr<'g>, skips: &Dim) -> Expr<'g> {
    let builder = tokens.builder();
    let len = tokens.dim(1);
    let strides = builder.iota(&(skips.smaller(&len) + Dim::ONE)).unsqueeze(1) + 1.0;
    let positions = axes::merge(
        axes::align(builder.iota(&len), 0, 3) + strides * builder.iota(&grams.dim(1)),
        0..2,
    );
    let is_inside = positions.compare(Comparison::Less, builder.size(&len));
    let found = tokens.gather(1, is_inside.select(positions, positions.scalar(0.0)));
    let agrees = found
        .compare(Comparison::Equal, grams.unsqueeze(1).unsqueeze(1))
        .min(is_inside);
    axes::merge(
        reduce::sum(agrees.reduce(Reduction::Min, &[3]).cast(DType::F32), &[2]),
        1..4,
    )
}

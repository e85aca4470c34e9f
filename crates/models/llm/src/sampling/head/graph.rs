//! Builds the sampling head from ordinary operators.
//!
//! A row of logits is cut into blocks, so that even one row gives a GPU many totals to work on. A
//! search first finds its block, and then its token in that block.

use schwann_ir::ops::{BinaryFn, Comparison, Reduction, UnaryFn};
use schwann_ir::{Builder, DType, Dim, Expr, Graph, Type, TypeError};

use super::{DRAW_SETTINGS, DRAWS, GREEDY_ROWS, MAX_TOP_K, NUCLEUS_ROWS, TOP_K_ROWS, WHOLE_ROWS};

/// The tokens in a block. It divides most vocabularies, which then need no padding.
const BLOCK: usize = 128;
/// The tokens in a group, when top-k has narrowed a row down to a few blocks.
const GROUP: usize = 16;
/// Stands for a token that was not found.
const NO_TOKEN: f64 = -1.0;

// The columns of the settings.
const INVERSE_TEMPERATURE: usize = 0;
const FLOOR: usize = 1;
const TOP_K: usize = 2;
pub(super) const FIRST_QUANTILE: usize = 3;

/// A language model's step graph with the sampling head. Its first output, the logits, then holds
/// only the rows that are asked for. The head's outputs follow, and then the KV cache.
pub fn with_sampling_head(graph: &Graph) -> Result<Graph, TypeError> {
    let builder = Builder::new();
    let outputs = graph.inline(&builder, &graph.declare_inputs(&builder))?;
    let mut outputs = graph.outputs().iter().zip(outputs);
    let invalid = || TypeError("its first output is not a matrix of logits".into());
    let (port, logits) = outputs.next().ok_or_else(invalid)?;
    let vocab_size = logits.dim(1).as_size().ok_or_else(invalid)?;

    builder.set_origin("sampling");
    let input = |name, dtype, shape: &[Dim]| builder.input(name, Type::new(dtype, shape.to_vec()));
    let rows_of = |name: &str| Dim::symbol(name.trim_start_matches("sampling."));
    let size = |name| input(name, DType::Bool, &[Dim::ZERO, rows_of(name)]).dim(1);
    let whole_rows = input(WHOLE_ROWS, DType::I64, &[rows_of(WHOLE_ROWS)]);
    let greedy_rows = size(GREEDY_ROWS);
    let settings_shape = [rows_of(DRAW_SETTINGS), (FIRST_QUANTILE + DRAWS).into()];
    let settings = input(DRAW_SETTINGS, DType::F32, &settings_shape);
    let top_k_rows = size(TOP_K_ROWS);
    let nucleus_rows = size(NUCLEUS_ROWS);

    let block_count = vocab_size.div_ceil(BLOCK);
    let padding = [Dim::ZERO, (block_count * BLOCK - vocab_size).into()];
    let padded = logits.pad(&[Dim::ZERO, Dim::ZERO], &padding, f64::NEG_INFINITY);
    let blocks = padded.reshape(&[logits.dim(0), block_count.into(), BLOCK.into()]);
    let unpadded = padded.slice(1, &Dim::ZERO, &vocab_size.into(), 1);
    builder.output(port.name.clone(), unpadded.gather(0, whole_rows));
    builder.output("sampling.greedy", argmax(first_rows(blocks, &greedy_rows)));

    let distribution =
        Distribution::new(first_rows(blocks, &settings.dim(0)), settings, &top_k_rows);
    let first_draw = distribution.first_draw();
    builder.output("sampling.first_draws", first_draw.token);
    let [tokens, weights] = distribution
        .first_rows(&nucleus_rows)
        .nucleus_draws(first_draw);
    builder.output("sampling.nucleus_draws", tokens);
    builder.output("sampling.nucleus_weights", weights);

    for (port, cache) in outputs {
        builder.output(port.name.clone(), cache);
    }
    builder.finish()
}

fn first_rows<'g>(x: Expr<'g>, count: &Dim) -> Expr<'g> {
    x.slice(0, &Dim::ZERO, count, 1)
}

fn column(x: Expr<'_>, index: usize) -> Expr<'_> {
    x.slice(1, &index.into(), &Dim::ONE, 1)
}

/// Reduces `x`, which is `[rows, blocks, BLOCK]`, to `[rows, 1, 1]` in two passes.
fn reduce_rows(x: Expr<'_>, reduction: Reduction) -> Expr<'_> {
    x.reduce(reduction, &[2]).reduce(reduction, &[1])
}

/// The index of each entry along `axis` of `x`, as `int32`.
fn indices_along(x: Expr<'_>, axis: usize) -> Expr<'_> {
    let mut shape = vec![Dim::ONE; x.rank()];
    shape[axis] = x.dim(axis);
    let indices = x.builder().iota(&x.dim(axis));
    indices.cast(DType::I32).reshape(&shape)
}

/// The id of the token at `offset` in `block`.
fn token_id<'g>(block: Expr<'g>, offset: Expr<'g>) -> Expr<'g> {
    block * BLOCK as f64 + offset
}

/// The first token with the largest logit in each row. There is none if that logit is not finite,
/// or if any is NaN.
fn argmax(blocks: Expr<'_>) -> Expr<'_> {
    let max = reduce_rows(blocks, Reduction::Max);
    let tokens = token_id(indices_along(blocks, 1), indices_along(blocks, 2));
    let is_max = blocks.compare(Comparison::Equal, max);
    let first = reduce_rows(
        is_max.select(tokens, tokens.scalar(i32::MAX.into())),
        Reduction::Min,
    );
    let magnitude = max.unary(UnaryFn::Abs);
    let is_finite = magnitude.compare(Comparison::Less, max.scalar(f64::INFINITY));
    is_finite.select(first, first.scalar(NO_TOKEN))
}

/// For each row of `x`, `[rows, entries, len]`, the entries that its row of `indices` names.
/// `indices` is `int32[rows, count, 1]`, and the result `[rows, count, len]`.
fn take<'g>(x: Expr<'g>, indices: Expr<'g>) -> Expr<'g> {
    let row_starts = indices_along(x, 0) * x.builder().size(&x.dim(1)).cast(DType::I32);
    let flat = (row_starts + indices).reshape(&[x.dim(0), indices.dim(1)]);
    x.reshape(&[x.dim(0) * x.dim(1), x.dim(2)]).gather(0, flat)
}

/// `x`, which is `[rows, len, 1]`, as `[rows, 1, len]`.
fn across(x: Expr<'_>) -> Expr<'_> {
    x.reshape(&[x.dim(0), Dim::ONE, x.dim(1)])
}

/// The number of true entries along the last of three axes.
fn count(flags: Expr<'_>) -> Expr<'_> {
    flags.cast(DType::F32).reduce(Reduction::Sum, &[2])
}

/// The [`MAX_TOP_K`] groups of `x`, `[rows, groups, len]`, that have the largest maxima. They hold
/// that many of the row's largest values.
fn best_groups(x: Expr<'_>) -> Expr<'_> {
    if x.dim(1).as_size().is_some_and(|groups| groups <= MAX_TOP_K) {
        return x;
    }
    let own = x.reduce(Reduction::Max, &[2]);
    let others = across(own);
    let index = indices_along(others, 2);
    let is_earlier = index.compare(Comparison::Less, indices_along(own, 1));
    let wins_tie = own
        .compare(Comparison::Equal, others)
        .binary(BinaryFn::And, is_earlier);
    let is_larger = own.compare(Comparison::Less, others);
    let ranks = count(is_larger.binary(BinaryFn::Or, wins_tie));

    let places = x.builder().iota(&MAX_TOP_K.into()).cast(DType::F32);
    let chosen = across(ranks)
        .compare(Comparison::Equal, places.unsqueeze(1).unsqueeze(0))
        .select(index, index.scalar(0.0))
        .reduce(Reduction::Max, &[2]);
    take(x, chosen)
}

/// The `k`-th largest logit of each row, or the lowest finite number if there is none. Ranks come
/// from comparing all pairs, which for a thousand values takes a GPU fewer kernels than a sort.
fn kth_largest<'g>(blocks: Expr<'g>, k: Expr<'g>) -> Expr<'g> {
    let regroup = |x: Expr<'g>, len: usize| {
        let values = (x.dim(1) * x.dim(2)).as_size().expect("blocks are fixed");
        x.reshape(&[x.dim(0), (values / len).into(), len.into()])
    };
    let groups = best_groups(regroup(best_groups(blocks), GROUP));
    let values = regroup(groups, 1);
    let at_least = count(values.compare(Comparison::AtMost, across(values)));
    let lowest = values.scalar(f32::MIN.into());
    k.compare(Comparison::AtMost, at_least)
        .select(values.max(lowest), lowest)
        .reduce(Reduction::Max, &[1])
}

/// The first entry along `axis` that has weight, and whose cumulative weight, in `ends`, exceeds
/// `target`. Rounding may leave none, and then it is `otherwise`.
fn first_beyond<'g>(
    [weights, ends]: [Expr<'g>; 2],
    axis: usize,
    target: Expr<'g>,
    otherwise: Expr<'g>,
) -> Expr<'g> {
    let has_weight = weights.scalar(0.0).compare(Comparison::Less, weights);
    let is_beyond = target.compare(Comparison::Less, ends);
    has_weight
        .binary(BinaryFn::And, is_beyond)
        .select(indices_along(weights, axis), otherwise)
        .reduce(Reduction::Min, &[axis])
}

/// The cumulative sums of `x` along `axis`, which only axes of size 1 follow.
fn cumulative(x: Expr<'_>, axis: usize) -> Expr<'_> {
    let rows = x.reshape(&x.shape()[..=axis]);
    rows.cumsum(axis).reshape(&x.shape())
}

/// The tokens of each row, weighed at its temperature. The likeliest token weighs 1.
struct Distribution<'g> {
    /// The logits, as `[rows, blocks, BLOCK]`.
    blocks: Expr<'g>,
    max: Expr<'g>,
    /// The lowest logit that top-k keeps.
    top_k_floor: Expr<'g>,
    settings: Expr<'g>,
}

/// One token of each row. All are `[rows, 1, 1]`.
struct Draw<'g> {
    token: Expr<'g>,
    logit: Expr<'g>,
    /// The weight of the tokens that it was drawn from.
    total: Expr<'g>,
}

/// Tells which of its logits count.
type Filter<'a, 'g> = &'a dyn Fn(Expr<'g>) -> Expr<'g>;

impl<'g> Distribution<'g> {
    /// Only the first `top_k_rows` follow their top-k.
    fn new(blocks: Expr<'g>, settings: Expr<'g>, top_k_rows: &Dim) -> Self {
        let settings = settings.unsqueeze(2);
        let k = first_rows(column(settings, TOP_K), top_k_rows);
        let floors = kth_largest(first_rows(blocks, top_k_rows), k);
        let other_rows = [blocks.dim(0) - top_k_rows.clone(), Dim::ZERO, Dim::ZERO];
        Self {
            blocks,
            max: reduce_rows(blocks, Reduction::Max),
            top_k_floor: floors.pad(&[Dim::ZERO; 3], &other_rows, f32::MIN.into()),
            settings,
        }
    }

    fn first_rows(&self, count: &Dim) -> Self {
        Self {
            blocks: first_rows(self.blocks, count),
            max: first_rows(self.max, count),
            top_k_floor: first_rows(self.top_k_floor, count),
            settings: first_rows(self.settings, count),
        }
    }

    /// The weight of each of `logits`, or 0 where `keeps` is false.
    fn weights(&self, logits: Expr<'g>, keeps: Filter<'_, 'g>) -> Expr<'g> {
        let slope = column(self.settings, INVERSE_TEMPERATURE);
        let weights = ((logits - self.max) * slope).unary(UnaryFn::Exp);
        keeps(logits).select(weights, weights.scalar(0.0))
    }

    fn total(&self, keeps: Filter<'_, 'g>) -> Expr<'g> {
        reduce_rows(self.weights(self.blocks, keeps), Reduction::Sum)
    }

    /// Draws among the tokens that reach the floor. If the largest logit is not finite, or any is
    /// NaN, then no token has weight and none is drawn.
    fn first_draw(&self) -> Draw<'g> {
        let floor = (self.max + column(self.settings, FLOOR)).max(self.top_k_floor);
        self.draw(0, &|logits| floor.compare(Comparison::AtMost, logits))
    }

    /// The inverse CDF, at the quantile with this `index`.
    fn draw(&self, index: usize, keeps: Filter<'_, 'g>) -> Draw<'g> {
        let builder = self.blocks.builder();
        let sums = self
            .weights(self.blocks, keeps)
            .reduce(Reduction::Sum, &[2]);
        let ends = cumulative(sums, 1);
        let last = sums.dim(1) - Dim::ONE;
        let total = ends.slice(1, &last, &Dim::ONE, 1);
        let target = total * column(self.settings, FIRST_QUANTILE + index);
        let last = builder.size(&last).cast(DType::I32);
        let block = first_beyond([sums, ends], 1, target, last);
        let before = indices_along(sums, 1)
            .compare(Comparison::Less, block)
            .select(ends, ends.scalar(0.0))
            .reduce(Reduction::Max, &[1]);

        let logits = take(self.blocks, block);
        let weights = self.weights(logits, keeps);
        let ends = cumulative(weights, 2);
        let beyond = block.scalar(BLOCK as f64);
        let offset = first_beyond([weights, ends], 2, target - before, beyond);
        let is_found = offset.compare(Comparison::Less, beyond);
        let logit = indices_along(logits, 2)
            .compare(Comparison::Equal, offset)
            .select(logits, logits.scalar(f64::NEG_INFINITY))
            .reduce(Reduction::Max, &[2]);
        Draw {
            token: is_found.select(token_id(block, offset), block.scalar(NO_TOKEN)),
            logit,
            total,
        }
    }

    /// The tokens of all draws under top-p, from the `first` on. Then the weight of the tokens
    /// that top-k keeps, and of those that are likelier than each draw.
    fn nucleus_draws(&self, first: Draw<'g>) -> [Expr<'g>; 2] {
        let above = |bound: Expr<'g>| move |logits| bound.compare(Comparison::Less, logits);
        let rows = self.blocks.dim(0);
        let mut tokens = vec![first_rows(first.token, &rows)];
        let mut logit = first_rows(first.logit, &rows);
        let is_in_top_k = |logits| self.top_k_floor.compare(Comparison::AtMost, logits);
        let mut weights = vec![self.total(&is_in_top_k)];
        for index in 1..DRAWS {
            let draw = self.draw(index, &above(logit));
            tokens.push(draw.token);
            weights.push(draw.total);
            logit = draw.logit;
        }
        weights.push(self.total(&above(logit)));
        [tokens, weights].map(|columns| logit.builder().concat(&columns, 1))
    }
}

//! Converts between a padded batch and its live tokens. Packed, a batch is one sequence that holds
//! them all.

use schwann_ir::ops::{Attention, BinaryFn, Comparison, NonZero, Reduction, Sequences, Transpose};
use schwann_ir::{DType, Dim, Expr};

/// The batch axis and the sequence axis of a value. It may lack one, if it repeats along the other.
pub(super) type Axes = [Option<usize>; 2];

/// The numbers of live tokens that a padded shape can have.
#[derive(Clone, Copy)]
pub(crate) enum LiveCounts {
    Exact,
    /// One of a few, for which some dead tokens count as live. Attention still hides those.
    Bucketed,
}

impl LiveCounts {
    /// `is_live`, with as many more tokens as make its count one of these.
    pub(super) fn apply(self, is_live: Expr<'_>) -> Expr<'_> {
        const BUCKETS: usize = 16;
        if let Self::Exact = self {
            return is_live;
        }
        let all = is_live.ty().count();
        let bucket = all.floor_div(&BUCKETS.into()) + Dim::ONE;
        let bucket = is_live.builder().size(&bucket);
        let ones = is_live.cast(DType::I64).reshape(&[all]);
        let count = ones.reduce(Reduction::Sum, &[0]);
        let missing = (count + bucket - 1.0) / bucket * bucket - count;
        let dead_so_far = (ones.scalar(1.0) - ones).cumsum(0);
        let is_added = dead_so_far.compare(Comparison::AtMost, missing);
        is_live.binary(BinaryFn::Or, is_added.reshape(&is_live.shape()))
    }
}

/// The live tokens of a batch.
pub(super) struct LiveTokens<'g> {
    /// `bool[sequences, length]`.
    is_live: Expr<'g>,
    /// For each live token, its position in the flattened batch.
    positions: Expr<'g>,
    /// For each token, the index among the live tokens of the last live one up to it.
    slots: Expr<'g>,
    /// Where each sequence starts among the live tokens, and the last ends.
    offsets: Expr<'g>,
}

impl<'g> LiveTokens<'g> {
    /// `count` is a new symbol for the number of live tokens.
    pub fn new(is_live: Expr<'g>, count: Dim) -> Self {
        let ones = is_live.cast(DType::I64);
        let all = [is_live.ty().count()];
        let positions = is_live
            .builder()
            .apply(NonZero { count }, &[is_live.reshape(&all)]);
        let slots = (ones.reshape(&all).cumsum(0) - 1.0).reshape(&ones.shape());
        let ends = ones
            .reduce(Reduction::Sum, &[1])
            .reshape(&[ones.dim(0)])
            .cumsum(0);
        Self {
            is_live,
            positions,
            slots,
            offsets: ends.pad(&[Dim::ONE], &[Dim::ZERO], 0.0),
        }
    }

    /// The size that each of `axes` has in a packed value.
    pub fn sizes(&self, axes: Axes) -> impl Iterator<Item = (usize, Dim)> {
        axes.into_iter()
            .zip([Dim::ONE, self.positions.dim(0)])
            .filter_map(|(axis, size)| Some((axis?, size)))
    }

    pub fn pack(&self, x: Expr<'g>, axes: Axes) -> Expr<'g> {
        let distinct = x.without_repeats();
        let shape = with_sizes(x, self.sizes(axes));
        let packed = match axes {
            [Some(sequence), Some(place)] if !distinct.dim(sequence).is(1) => {
                let all = distinct.broadcast(&with_sizes(
                    distinct,
                    [sequence, place].into_iter().zip(self.is_live.shape()),
                ));
                in_front(all, [sequence, place], |all| {
                    joined(all).gather(1, self.positions)
                })
            }
            [_, Some(place)] if !distinct.dim(place).is(1) => {
                let length = x.builder().size(&self.is_live.dim(1));
                let all = distinct.broadcast(&with_sizes(
                    distinct,
                    [(place, self.is_live.dim(1))].into_iter(),
                ));
                all.gather(place, self.positions - self.positions / length * length)
            }
            _ => x.unbroadcast(),
        };
        packed.broadcast(&shape)
    }

    /// The padded form of `packed`, with zeros for the dead tokens.
    pub fn unpack(&self, packed: Expr<'g>, axes: Axes) -> Expr<'g> {
        in_front(
            packed,
            axes.map(|axis| axis.expect("what is computed has both axes")),
            |packed| {
                let all = packed.reshape(&packed.shape()[1..]).gather(0, self.slots);
                let is_live = (2..all.rank()).fold(self.is_live, Expr::unsqueeze);
                is_live.select(all, all.scalar(0.0))
            },
        )
    }

    /// Attention to packed keys and values, under a whole bias that is the same for all queries. If
    /// the queries are packed, so is the result.
    pub fn attend(
        &self,
        attention: &Attention,
        operands: &[Expr<'g>],
        are_queries_packed: bool,
    ) -> Expr<'g> {
        let &[q, k, v, bias] = operands else {
            unreachable!("a masked attention has four operands")
        };
        let builder = q.builder();
        let last = q.last_axis();
        let attend = |q: Expr<'g>, query_offsets| {
            let bias = bias.without_repeats();
            let bias = self
                .pack(bias, [Some(0), Some(last)])
                .broadcast(&with_sizes(q, [(last, k.dim(last - 1))].into_iter()));
            let packed = Attention {
                sequences: Sequences::Packed,
                ..attention.clone()
            };
            builder.apply(packed, &[q, k, v, query_offsets, self.offsets, bias])
        };
        if are_queries_packed {
            return attend(q, self.offsets);
        }
        let axes = [0, last - 1];
        let each = [q.dim(0), q.dim(last - 1)];
        let offsets = builder.iota(&self.offsets.dim(0)) * builder.size(&each[1]);
        in_front(attend(in_front(q, axes, joined), offsets), axes, |all| {
            all.reshape(&[&each, &all.shape()[2..]].concat())
        })
    }
}

fn with_sizes(x: Expr<'_>, sizes: impl Iterator<Item = (usize, Dim)>) -> Vec<Dim> {
    let mut shape = x.shape();
    for (axis, size) in sizes {
        shape[axis] = size;
    }
    shape
}

/// Applies `change` while `axes` are the first two.
fn in_front<'g>(x: Expr<'g>, axes: [usize; 2], change: impl Fn(Expr<'g>) -> Expr<'g>) -> Expr<'g> {
    let perm: Vec<usize> = axes
        .into_iter()
        .chain((0..x.rank()).filter(|axis| !axes.contains(axis)))
        .collect();
    change(x.transpose(&perm)).transpose(&Transpose { perm }.inverse())
}

/// `[sequences, length, ..]` as one long sequence.
fn joined(x: Expr<'_>) -> Expr<'_> {
    x.reshape(&[&[Dim::ONE, x.dim(0) * x.dim(1)], &x.shape()[2..]].concat())
}

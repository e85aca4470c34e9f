//! Rules for the operators that combine several elements into one. Equal extremes share their
//! cotangent evenly, except in pooling, where the first takes it, as in PyTorch.

use schwann_decompose::axes::reversed;
use schwann_decompose::reduce::sum;
use schwann_ir::ops::{
    Comparison, Reduce, Reduction, Scan, ScanReduction, Scatter, UnaryFn, Update,
};
use schwann_ir::{DType, Dim, Expr, Op};

use super::{BackwardNode, is_zero, only_where};

/// The terms of a product, split so that the product of all terms but one needs no division by
/// zero.
#[derive(Clone, Copy)]
struct Terms<'g> {
    /// The product of the terms that are not zero.
    nonzero: Expr<'g>,
    /// The number of terms that are zero.
    zeros: Expr<'g>,
}

impl<'g> Terms<'g> {
    /// Each element of `x` as a product of one term.
    fn of(x: Expr<'g>) -> Self {
        Self {
            nonzero: is_zero(x).select(x.scalar(1.0), x),
            zeros: is_zero(x).cast(x.dtype()),
        }
    }

    /// The product of all terms but `x`, which is one of them.
    fn product_without(self, x: Expr<'g>) -> Expr<'g> {
        let term = Self::of(x);
        only_where(
            self.zeros.compare(Comparison::Equal, term.zeros),
            self.nonzero / term.nonzero,
        )
    }
}

fn ones_where_equal<'g>(a: Expr<'g>, b: Expr<'g>) -> Expr<'g> {
    a.compare(Comparison::Equal, b)
        .select(a.scalar(1.0), a.scalar(0.0))
}

/// Whether a reduction over `axes` of `x` combines the entries of each window.
fn is_pooling(x: Expr<'_>, axes: &[usize]) -> bool {
    let mut source = x;
    for _ in axes {
        match source.definition() {
            Some((Op::Windows(_), operands)) => source = operands[0],
            _ => return false,
        }
    }
    axes.iter().copied().eq(source.rank()..x.rank())
}

/// Marks the first entry of each window of `x` that equals `extreme`. A window's entries run along
/// the last `count` axes.
fn is_first_extreme<'g>(x: Expr<'g>, extreme: Expr<'g>, count: usize) -> Expr<'g> {
    let axes: Vec<usize> = (x.rank() - count..x.rank()).collect();
    let mut window = x.shape();
    window[..x.rank() - count].fill(Dim::ONE);
    let positions = x
        .builder()
        .iota(&Dim::product(&window))
        .cast(DType::F32)
        .reshape(&window);
    let candidates = x
        .compare(Comparison::Equal, extreme)
        .select(positions, positions.scalar(f64::INFINITY));
    positions.compare(Comparison::Equal, candidates.reduce(Reduction::Min, &axes))
}

pub(super) fn reduce<'g>(
    Reduce { reduction, axes }: &Reduce,
    node: &mut BackwardNode<'_, 'g>,
) -> Expr<'g> {
    let g = node.cotangent;
    let x = node.operand(0);
    match reduction {
        Reduction::Sum => g.broadcast(&x.shape()),
        Reduction::Product => {
            let terms = Terms::of(x);
            let all = Terms {
                nonzero: terms.nonzero.reduce(Reduction::Product, axes),
                zeros: sum(terms.zeros, axes),
            };
            g * all.product_without(x)
        }
        Reduction::Max if is_pooling(node.operands[0], axes) => {
            only_where(is_first_extreme(x, node.result(), axes.len()), g)
        }
        Reduction::Max | Reduction::Min => {
            let is_extreme = ones_where_equal(x, node.result());
            is_extreme * (g / sum(is_extreme, axes))
        }
    }
}

pub(super) fn scan<'g>(
    &Scan { reduction, axis }: &Scan,
    node: &mut BackwardNode<'_, 'g>,
) -> Expr<'g> {
    let g = node.cotangent;
    let x = node.operand(0);
    let y = node.result();
    let prefix = |reduction, x: Expr<'g>| x.builder().apply(Scan { reduction, axis }, &[x]);
    let suffix = |reduction, x: Expr<'g>| reversed(prefix(reduction, reversed(x, axis)), axis);
    match reduction {
        ScanReduction::Sum => suffix(ScanReduction::Sum, g),
        ScanReduction::Product => {
            let Terms { nonzero, zeros } = Terms::of(x);
            let after_one_zero = ones_where_equal(prefix(ScanReduction::Sum, zeros), x.scalar(1.0))
                * prefix(ScanReduction::Product, nonzero);
            is_zero(x).select(
                suffix(ScanReduction::Sum, g * after_one_zero),
                suffix(ScanReduction::Sum, g * y) / nonzero,
            )
        }
        ScanReduction::LogSumExp => {
            // In log space, where nothing overflows. That needs positive and negative cotangents
            // apart.
            let [positive, negative] = [g, -g].map(|signed| {
                let terms = signed.max(g.scalar(0.0)).unary(UnaryFn::Log) - y;
                (suffix(ScanReduction::LogSumExp, terms) + x).unary(UnaryFn::Exp)
            });
            positive - negative
        }
    }
}

pub(super) fn scatter<'g>(&Scatter { axis, update }: &Scatter, node: &mut BackwardNode<'_, 'g>) {
    let indices = node.operand(1);
    let [g, y, data, updates] = [
        node.cotangent,
        node.result(),
        node.operand(0),
        node.operand(2),
    ]
    .map(|x| x.move_axis(axis, 0));
    let write = |update, data: Expr<'g>, updates: Expr<'g>| {
        g.builder()
            .apply(Scatter { axis: 0, update }, &[data, indices, updates])
    };
    let read = |x: Expr<'g>| x.gather(0, indices);
    let [of_data, of_updates] = match update {
        Update::Add => [g, read(g)],
        Update::Replace => {
            // Of several updates to one row, only the last has a gradient.
            let order = g.builder().iota(&indices.dim(0));
            let last = write(Update::Replace, g.builder().iota(&g.dim(0)), order);
            let mut is_last = read(last).compare(Comparison::Equal, order);
            for axis in 1..g.rank() {
                is_last = is_last.unsqueeze(axis);
            }
            [
                write(
                    Update::Replace,
                    g,
                    g.scalar(0.0).broadcast(&updates.shape()),
                ),
                only_where(is_last, read(g)),
            ]
        }
        Update::Mul => {
            let data_terms = Terms::of(data);
            let update_terms = Terms::of(updates);
            let all = Terms {
                nonzero: write(Update::Mul, data_terms.nonzero, update_terms.nonzero),
                zeros: write(Update::Add, data_terms.zeros, update_terms.zeros),
            };
            let of_data = g * all.product_without(data);
            let gathered_g = read(g);
            let gathered = Terms {
                nonzero: read(all.nonzero),
                zeros: read(all.zeros),
            };
            [of_data, gathered_g * gathered.product_without(updates)]
        }
        Update::Max | Update::Min => {
            let data_wins = ones_where_equal(data, y);
            let update_wins = ones_where_equal(updates, read(y));
            let share = g / write(Update::Add, data_wins, update_wins);
            [data_wins * share, update_wins * read(share)]
        }
    };
    node.accumulate(0, |_| of_data.move_axis(0, axis));
    node.accumulate(2, |_| of_updates.move_axis(0, axis));
}

//! Rules for the operators that combine several elements into one. Equal extremes share their
//! cotangent evenly, except in pooling, where the first takes it, as in PyTorch.

use schwann_decompose::axes::reversed;
use schwann_decompose::reduce::sum;
use schwann_ir::ops::{
    Comparison, Reduce, Reduction, Scan, ScanReduction, Scatter, UnaryFn, Update,
};
use schwann_ir::{DType, Dim, Expr, Op};

use super::{Step, is_zero, only_where};

/// `x` with ones for its zeros; and ones that mark those.
fn without_zeros(x: Expr<'_>) -> [Expr<'_>; 2] {
    [
        is_zero(x).select(x.scalar(1.0), x),
        is_zero(x).cast(x.dtype()),
    ]
}

/// The product of all factors but `x`, from the product of those that are not zero and the number
/// of those that are.
fn product_of_others<'g>(x: Expr<'g>, [product, zeros]: [Expr<'g>; 2]) -> Expr<'g> {
    let [own, own_zero] = without_zeros(x);
    only_where(zeros.compare(Comparison::Equal, own_zero), product / own)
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
    let places = x
        .builder()
        .iota(&Dim::product(&window))
        .cast(DType::F32)
        .reshape(&window);
    let candidates = x
        .compare(Comparison::Equal, extreme)
        .select(places, places.scalar(f64::INFINITY));
    places.compare(Comparison::Equal, candidates.reduce(Reduction::Min, &axes))
}

pub(super) fn reduce<'g>(Reduce { reduction, axes }: &Reduce, step: &mut Step<'_, 'g>) -> Expr<'g> {
    let g = step.cotangent;
    let x = step.operand(0);
    match reduction {
        Reduction::Sum => g.broadcast(&x.shape()),
        Reduction::Product => {
            let [factors, zeros] = without_zeros(x);
            g * product_of_others(
                x,
                [factors.reduce(Reduction::Product, axes), sum(zeros, axes)],
            )
        }
        Reduction::Max if is_pooling(step.operands[0], axes) => {
            only_where(is_first_extreme(x, step.result(), axes.len()), g)
        }
        Reduction::Max | Reduction::Min => {
            let is_extreme = ones_where_equal(x, step.result());
            is_extreme * (g / sum(is_extreme, axes))
        }
    }
}

pub(super) fn scan<'g>(&Scan { reduction, axis }: &Scan, step: &mut Step<'_, 'g>) -> Expr<'g> {
    let g = step.cotangent;
    let x = step.operand(0);
    let y = step.result();
    let forth = |reduction, x: Expr<'g>| x.builder().apply(Scan { reduction, axis }, &[x]);
    let back = |reduction, x: Expr<'g>| reversed(forth(reduction, reversed(x, axis)), axis);
    match reduction {
        ScanReduction::Sum => back(ScanReduction::Sum, g),
        ScanReduction::Product => {
            let [factors, zeros] = without_zeros(x);
            let after_one_zero = ones_where_equal(forth(ScanReduction::Sum, zeros), x.scalar(1.0))
                * forth(ScanReduction::Product, factors);
            is_zero(x).select(
                back(ScanReduction::Sum, g * after_one_zero),
                back(ScanReduction::Sum, g * y) / factors,
            )
        }
        ScanReduction::LogSumExp => {
            // In logarithms, where nothing overflows; and so for each sign by itself.
            let [positive, negative] = [g, -g].map(|signed| {
                let terms = signed.max(g.scalar(0.0)).unary(UnaryFn::Log) - y;
                (back(ScanReduction::LogSumExp, terms) + x).unary(UnaryFn::Exp)
            });
            positive - negative
        }
    }
}

pub(super) fn scatter<'g>(&Scatter { axis, update }: &Scatter, step: &mut Step<'_, 'g>) {
    let indices = step.operand(1);
    let [g, y, data, updates] = [
        step.cotangent,
        step.result(),
        step.operand(0),
        step.operand(2),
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
            let turns = g.builder().iota(&indices.dim(0));
            let last = write(Update::Replace, g.builder().iota(&g.dim(0)), turns);
            let stays = (1..g.rank()).fold(
                read(last).compare(Comparison::Equal, turns),
                Expr::unsqueeze,
            );
            [
                write(
                    Update::Replace,
                    g,
                    g.scalar(0.0).broadcast(&updates.shape()),
                ),
                only_where(stays, read(g)),
            ]
        }
        Update::Mul => {
            let [data_factors, data_zeros] = without_zeros(data);
            let [factors, zeros] = without_zeros(updates);
            let all = [
                write(Update::Mul, data_factors, factors),
                write(Update::Add, data_zeros, zeros),
            ];
            [
                g * product_of_others(data, all),
                read(g) * product_of_others(updates, all.map(read)),
            ]
        }
        Update::Max | Update::Min => {
            let data_wins = ones_where_equal(data, y);
            let update_wins = ones_where_equal(updates, read(y));
            let share = g / write(Update::Add, data_wins, update_wins);
            [data_wins * share, update_wins * read(share)]
        }
    };
    step.give(0, |_| of_data.move_axis(0, axis));
    step.give(2, |_| of_updates.move_axis(0, axis));
}

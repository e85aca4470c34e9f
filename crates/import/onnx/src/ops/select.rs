//! Operators that choose elements by their values.

use schwann_ir::ops::{
    ArgSort, Comparison, NonMaxSuppression, NonZero, Reduction, Scatter, UnaryFn, Update,
};
use schwann_ir::{DType, Dim, Expr};

use super::axes;
use super::index::{sorted_prefix, take_along};
use super::slice::part;
use crate::error::{Outcome, ensure};
use crate::node::Node;

fn argsort(x: Expr<'_>, descending: bool) -> Expr<'_> {
    x.builder().apply(ArgSort { descending }, &[x])
}

/// The positions at which a vector is true.
fn nonzero<'g>(node: &Node<'_, 'g>, mask: Expr<'g>) -> Expr<'g> {
    node.builder.apply(
        NonZero {
            count: node.fresh_size(0, 0),
        },
        &[mask],
    )
}

/// `x` with the axis that the node names, or flattened if it names none.
fn along_or_flat<'g>(node: &Node<'_, 'g>, x: Expr<'g>) -> Outcome<(Expr<'g>, usize)> {
    match node.optional_int("axis")? {
        Some(axis) => Ok((x, axes::resolve(axis, x.rank())?)),
        None => Ok((x.reshape(&[x.ty().count()]), 0)),
    }
}

pub fn top_k<'g>(node: &Node<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
    // Sorted is one of the orders that an unsorted result may have.
    node.allow(&["sorted"]);
    let x = node.input(0)?;
    let axis = axes::resolve(node.int("axis", -1)?, x.rank())?;
    let count = node
        .optional_int("k")?
        .map_or_else(|| node.sizes(1), |count| Ok(vec![count.into()]))?;
    let [count] = &count[..] else {
        return Err("expected one number of elements".into());
    };
    Ok(sorted_prefix(x, axis, count, node.flag("largest", true)?).into())
}

pub fn compress<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let (x, axis) = along_or_flat(node, node.input(0)?)?;
    Ok(x.gather(axis, nonzero(node, node.input(1)?)))
}

pub fn unique<'g>(node: &Node<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
    /// Each element of a slice costs a sort of its own.
    const MAX_WIDTH: usize = 256;
    let builder = node.builder;
    let (x, axis) = along_or_flat(node, node.input(0)?)?;
    let len = x.dim(axis);
    let width = Dim::product(&axes::without(&x.shape(), &[axis]));
    let columns = width.as_size().filter(|&width| width <= MAX_WIDTH);
    let columns =
        columns.ok_or_else(|| format!("slices of {width} elements are not supported yet"))?;
    let rows = x.move_axis(axis, 0).reshape(&[len.clone(), width]);

    // Stable sorts from the last column to the first put the rows in lexicographic order.
    let order = (0..columns)
        .rev()
        .fold(builder.iota(&len), |order, column| {
            let keys = part(rows, 1, &column.into(), &Dim::ONE).reshape(&order.shape());
            order.gather(0, argsort(keys.gather(0, order), false))
        });
    let sorted = rows.gather(0, order);
    let positions = builder.iota(&len);
    let repeats = sorted
        .compare(Comparison::Equal, sorted.gather(0, positions - 1.0))
        .reduce(Reduction::Min, &[1]);
    let is_first = repeats
        .reshape(&positions.shape())
        .unary(UnaryFn::Not)
        .max(positions.compare(Comparison::Equal, positions.scalar(0.0)));
    let mut firsts = order.gather(0, nonzero(node, is_first));
    let mut groups = (is_first.cast(DType::I64).cumsum(0) - 1.0).gather(0, argsort(order, false));
    if !node.flag("sorted", true)? {
        let by_appearance = argsort(firsts, false);
        firsts = firsts.gather(0, by_appearance);
        groups = argsort(by_appearance, false).gather(0, groups);
    }
    let [zeros, ones] = [(0.0, firsts), (1.0, groups)]
        .map(|(value, like)| like.scalar(value).broadcast(&like.shape()));
    let counts = builder.apply(
        Scatter {
            axis: 0,
            update: Update::Add,
        },
        &[zeros, groups, ones],
    );
    Ok(vec![x.gather(axis, firsts), firsts, groups, counts])
}

pub fn non_max_suppression<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let builder = node.builder;
    let mut boxes = node.input(0)?;
    let scores = node.input(1)?;
    ensure!(
        boxes.rank() == 3 && scores.rank() == 3,
        "expected boxes and scores of 3 axes each"
    );
    let setting = |index, default: Expr<'g>| {
        node.optional_input(index)
            .map_or(default, |value| value.reshape(&[]))
    };
    let limit = setting(2, builder.scalar(DType::I64, 0.0));
    let overlap = setting(3, boxes.scalar(0.0));
    let lowest_score = setting(4, scores.scalar(f64::NEG_INFINITY));
    if node.flag("center_point_box", false)? {
        let [center, size] = [0_i64, 2].map(|first| part(boxes, 2, &first.into(), &2_i64.into()));
        boxes = builder.concat(&[center - size * 0.5, center + size * 0.5], 2);
    }

    let order = argsort(scores, true);
    let shape = scores.shape();
    let image_starts = axes::align(builder.iota(&shape[0]) * builder.size(&shape[2]), 0, 3);
    let ranked = boxes
        .reshape(&[&shape[0] * &shape[2], 4_i64.into()])
        .gather(0, order + image_starts);
    let candidates = lowest_score.compare(Comparison::Less, take_along(scores, 2, order));
    let kept = builder.apply(NonMaxSuppression {}, &[ranked, candidates, overlap, limit]);

    let flat = [scores.ty().count()];
    let positions = nonzero(node, kept.reshape(&flat)).unsqueeze(1);
    let list = positions / builder.size(&shape[2]);
    let classes = builder.size(&shape[1]);
    Ok(builder.concat(
        &[
            list / classes,
            list - list / classes * classes,
            order.reshape(&flat).gather(0, positions),
        ],
        1,
    ))
}

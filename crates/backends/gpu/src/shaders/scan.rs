//! Running totals.

use schwann_ir::Dim;
use schwann_ir::ops::Reduction;
use schwann_plan::{Compute, Reduce, View};

use super::access::vector_width;
use super::elements::register;
use super::reduce::reduce;
use super::rows::RowLanes;
use super::variant::{Scratch, Variant, by_length};
use super::writer::{Writer, wgsl};
use super::{Shader, THREADS, Target, parts};

/// A long row is cut into splits of this many elements, each for lanes of its own.
const SPLIT: usize = 4096;

pub(super) fn variants(
    target: Target,
    reduction: Reduction,
    operands: &[View],
    scratch: Scratch,
) -> Vec<Variant> {
    let output = &operands[0];
    let x = &operands[1];
    by_length(
        &x.shape[x.rank() - 1],
        2 * SPLIT,
        || scan(target, reduction, output, x, None),
        || passes(target, reduction, output, x, scratch),
    )
}

/// Totals each split, scans those totals, and then scans each split from the total before it.
fn passes(
    target: Target,
    reduction: Reduction,
    output: &View,
    x: &View,
    scratch: Scratch,
) -> Vec<Shader> {
    let axis = x.rank() - 1;
    let len = &x.shape[axis];
    let mut ty = x.ty();
    ty.shape[axis] = parts(len, SPLIT);
    let totals = scratch(&ty);
    let ends = scratch(&ty);
    let of_splits = Reduce {
        split: Some(SPLIT),
        ..Reduce::new(reduction, x.dtype, len.clone())
    };
    let writer = Writer::new(target, "scan_totals".into(), &totals);
    vec![
        reduce(writer, &of_splits, &[totals.clone(), x.clone()]),
        scan(target, reduction, &ends, &totals, None),
        scan(target, reduction, output, x, Some(&ends)),
    ]
}

/// The scan of whole rows, or of their splits if `ends` has the running total after each.
pub(super) fn scan(
    target: Target,
    reduction: Reduction,
    output: &View,
    x: &View,
    ends: Option<&View>,
) -> Shader {
    /// The fewest elements that a lane takes at a time, to repay the exchange between lanes.
    const LEAST_ITEMS: usize = 4;
    let axis = x.rank() - 1;
    let axes = [axis, 1];
    let mut writer = Writer::new(target, Compute::Scan(reduction).name(), output);
    let width = vector_width([output, x]);
    let vectors = LEAST_ITEMS.div_ceil(width);
    writer.vector_output(output, &axes, width);
    writer.vector_reader("x", x, &axes, width);
    writer.reduction(reduction, x.dtype);
    writer.add(format!("alias Element = {};", register(x.dtype)));
    writer.vector_type(x.dtype, width);
    writer.constant("VECTORS", vectors);

    let len = x.shape[axis].floor_div(&width.into());
    let (splits, split_len) = match ends {
        Some(ends) => {
            writer.reader("end_of", ends, &axes);
            (ends.shape[axis].clone(), (SPLIT / width).into())
        }
        None => {
            writer.add("fn end_of(row: u32, split: u32) -> Element { return identity(); }");
            (Dim::ONE, len.clone())
        }
    };
    writer.size("splits", &splits);
    writer.size("split_len", &split_len);

    let rows = Dim::product(&x.shape[..axis]);
    let turns = parts(&split_len, vectors);
    let lanes = if x.is_contiguous(axis) || rows.is(1) {
        RowLanes {
            threads: THREADS,
            lanes: turns
                .as_size()
                .map_or(32, usize::next_power_of_two)
                .min(THREADS),
            lane_stride: 1,
        }
    } else {
        RowLanes::across(&turns)
    };
    lanes.declare(&mut writer);
    writer.size("rows", &rows);
    writer.add(wgsl!("exchange"));
    match target.subgroup_size {
        Some(size) => {
            writer.constant("SUBGROUP", size);
            writer.add(wgsl!("exchange_by_shuffles"));
        }
        None => writer.add(
            "fn exchange(thread: u32, own: Element, mask: u32) -> Element \
             { return exchange_in_memory(thread, own, mask); }",
        ),
    }
    lanes.finish(writer, &(rows * splits), &len, wgsl!("scan"))
}

//! Lowers reductions, with the elementwise operators before and after them.

use schwann_compiler::lower::{Epilogue, SegmentBuilder};
use schwann_ir::{Dim, ops};
use schwann_plan::{Compute, Reduce, View, row_major};

/// When a reduction takes two passes, and how its first pass divides the terms.
struct Split {
    /// With fewer totals than this, a single pass would leave most of a GPU idle.
    few_totals: usize,
    /// The terms of each partial total.
    terms: usize,
}

/// For terms that are neighbours in memory, where a workgroup takes each total.
const ALONG_ROWS: Split = Split {
    few_totals: 256,
    terms: 8192,
};

/// For totals that are neighbours in memory, where a workgroup takes hundreds of them.
const DOWN_COLUMNS: Split = Split {
    few_totals: 1 << 16,
    terms: 128,
};

/// Emits one or two [`Compute::Reduce`] steps, and returns where the result is.
pub fn lower_reduce(
    builder: &mut SegmentBuilder,
    op: &ops::Reduce,
    prologue: Epilogue,
    epilogue: Epilogue,
) -> View {
    let ty = builder.graph().ty(prologue.result);
    let order = prologue.order(builder.graph());
    let (reduced, kept): (Vec<usize>, Vec<usize>) =
        order.iter().partition(|axis| op.axes.contains(axis));
    let sizes =
        |axes: &[usize]| -> Vec<Dim> { axes.iter().map(|&axis| ty.shape[axis].clone()).collect() };
    let prologue = prologue.arranged(|view| view.select(&[&kept[..], &reduced].concat()));
    let mut inputs = prologue.inputs;
    let mut reduce = Reduce {
        prologue: prologue.expression,
        ..Reduce::new(op.reduction, ty.dtype, Dim::product(&sizes(&reduced)))
    };

    let is_down_columns = order
        .iter()
        .rfind(|&&axis| !ty.shape[axis].is(1))
        .is_some_and(|axis| kept.contains(axis));
    let Split { few_totals, terms } = if is_down_columns {
        DOWN_COLUMNS
    } else {
        ALONG_ROWS
    };
    let totals = Dim::product(&sizes(&kept)).as_size();
    let is_long = reduce.len.as_size().is_none_or(|len| len > 2 * terms);
    if is_long && totals.is_some_and(|totals| totals < few_totals) {
        let parts = crate::shaders::parts(&reduce.len, terms);
        let shape = [sizes(&kept), vec![parts.clone()]].concat();
        let mut layout = row_major(shape.len());
        if is_down_columns {
            layout.rotate_right(1);
        }
        let partial = builder.temporary_in_order(&ty.with_shape(shape), &layout);
        reduce.split = Some(terms);
        builder.emit(
            Compute::Reduce(reduce),
            [vec![partial.clone()], inputs].concat(),
        );
        inputs = vec![partial];
        reduce = Reduce::new(op.reduction, ty.dtype, parts);
    }

    let output = builder.destination(epilogue.result, &order);
    let own = [vec![output.select(&kept)], inputs].concat();
    let (epilogue, operands) = epilogue.arranged(|view| view.select(&kept)).attach(own);
    builder.emit(Compute::Reduce(Reduce { epilogue, ..reduce }), operands);
    output
}

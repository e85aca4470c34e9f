//! Lowers reductions, with the elementwise operators before and after them.

use schwann_compiler::lower::{Epilogue, SegmentBuilder};
use schwann_ir::{Dim, ops};
use schwann_plan::{Compute, Reduce, View};

/// With fewer totals than this, one workgroup for each would leave most of a GPU idle.
const FEW_TOTALS: usize = 256;
/// Such a reduction takes two passes. In the first, each workgroup takes this many terms.
const SPLIT: usize = 8192;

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

    let totals = Dim::product(&sizes(&kept)).as_size();
    let is_long = reduce.len.as_size().is_none_or(|len| len > 2 * SPLIT);
    if is_long && totals.is_some_and(|totals| totals < FEW_TOTALS) {
        let parts = (&reduce.len + &(SPLIT - 1).into()).floor_div(&SPLIT.into());
        let shape = [sizes(&kept), vec![parts.clone()]].concat();
        let partial = builder.temporary(&ty.with_shape(shape));
        reduce.split = Some(SPLIT);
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

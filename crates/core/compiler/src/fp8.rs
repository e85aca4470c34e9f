//! Quantizes the operands of the matmuls and convolutions whose format is [`Format::Fp8E4M3`].
//!
//! The scaling and the rounding are ordinary nodes, so all back ends round alike, the work on
//! frozen weights is hoisted, and multiplying by the scales becomes the start of an epilogue.

use schwann_ir::ops::{Reduction, UnaryFn};
use schwann_ir::{DType, Expr, Graph, Op};
use schwann_plan::Format;

use crate::{Backend, Precision};

/// An operand that is `values * scales`, but for rounding.
struct Quantized<'g> {
    /// Values of `float8_e4m3fn`, as `f32`, in the operand's shape.
    values: Expr<'g>,
    /// The axes along which a scale is shared have size 1.
    scales: Expr<'g>,
}

/// `graph` with those operands quantized, if `precision` asks for any.
pub(crate) fn quantize_operands(
    graph: &Graph,
    backend: &dyn Backend,
    precision: &Precision,
) -> Option<Graph> {
    let mut formats = [&precision.weighted, &precision.computed]
        .into_iter()
        .chain(precision.exceptions.values());
    if !formats.any(|&format| format == Format::Fp8E4M3) {
        return None;
    }
    let quantized = graph.rewrite(&|expr| match expr
        .with_node(|graph, node| precision.format_for(graph, node, backend))
    {
        Some(Format::Fp8E4M3) => scaled_product(expr).unwrap_or(expr),
        _ => expr,
    });
    Some(quantized.expect("quantizing keeps a graph well typed"))
}

/// The matmul or convolution `product`, on quantized operands. Only the terms of one sum share a
/// scale, or those of one image, so a result does not depend on the rest of its batch.
fn scaled_product(product: Expr<'_>) -> Option<Expr<'_>> {
    let (op, operands) = product.definition()?;
    let last = product.last_axis();
    let left;
    let mut right;
    if let Op::Conv(_) = op {
        let axes: Vec<usize> = (1..=last).collect();
        left = quantize(operands[0], &axes);
        right = quantize(operands[1], &axes);
        right.scales = right.scales.move_axis(0, 1);
    } else {
        left = quantize(operands[0], &[last]);
        right = quantize(operands[1], &[last - 1]);
    }
    let sums = product.builder().apply(op, &[left.values, right.values]);
    Some(sums * left.scales * right.scales)
}

/// Scales `x` so that its largest magnitude along `axes` is the highest value of the type, and
/// rounds it. So nothing finite overflows.
fn quantize<'g>(x: Expr<'g>, axes: &[usize]) -> Quantized<'g> {
    let highest = *DType::F8E4M3FN.finite_range().end();
    // Beneath the broadcast, so that a weight is quantized once.
    let distinct = x.without_repeats();
    let largest = distinct.unary(UnaryFn::Abs).reduce(Reduction::Max, axes);
    // A row of zeros needs a scale too.
    let scales = (largest / highest).max(x.scalar(f32::MIN_POSITIVE.into()));
    let values = (distinct / scales).cast(DType::F8E4M3FN).cast(x.dtype());
    Quantized {
        values: values.broadcast(&x.shape()),
        scales,
    }
}

//! What ONNX Runtime's quantizer writes: standard operators between conversions, and products of
//! bytes.

use schwann_ir::ops::UnaryFn;
use schwann_ir::{DType, Dim, Expr};

use super::attention::self_attention;
use super::fused::biased;
use crate::error::{Outcome, ensure};
use crate::node::Node;
use crate::ops::heads::shape_of;
use crate::ops::product::multiply;
use crate::ops::quantize::{along, centered, centered_matmul, quantize_dynamically, saturate};
use crate::ops::{layout, norm, recurrent, scale};

type Lower = for<'g> fn(&Node<'_, 'g>) -> Outcome<Expr<'g>>;

/// A scale that serves a whole tensor.
fn step<'g>(node: &Node<'_, 'g>, index: usize) -> Outcome<Expr<'g>> {
    Ok(node.input(index)?.reshape(&[]))
}

/// The numbers that input `index` stands for. Its scale and its zero point follow it.
fn real<'g>(node: &Node<'_, 'g>, index: usize) -> Outcome<Expr<'g>> {
    Ok(centered(node, [index, index + 2], |_| 0, DType::F32)? * step(node, index + 1)?)
}

/// Rounds `x` by the scale in input `index` and the zero point that follows it. `like` has the type
/// of the result.
fn rounded<'g>(
    node: &Node<'_, 'g>,
    x: Expr<'g>,
    index: usize,
    like: Expr<'g>,
) -> Outcome<Expr<'g>> {
    let steps = (x / step(node, index)?).unary(UnaryFn::Round);
    Ok(match node.optional_input(index + 1) {
        Some(zero) => saturate(steps + zero.reshape(&[]).cast(steps.dtype()), zero.dtype()),
        None => saturate(steps, like.dtype()),
    })
}

/// The standard operator `lower` on `count` quantized operands. The output's scale and zero point
/// come last.
pub fn standard<'g>(node: &Node<'_, 'g>, count: usize, lower: Lower) -> Outcome<Expr<'g>> {
    let operands = (0..count)
        .map(|operand| real(node, 3 * operand).map(Some))
        .collect::<Outcome<_>>()?;
    rounded(
        node,
        lower(&node.with_inputs(operands))?,
        3 * count,
        node.input(0)?,
    )
}

pub fn pool<'g>(node: &Node<'_, 'g>, lower: Lower) -> Outcome<Expr<'g>> {
    let x = real(node, 0)?;
    let channels = if node.flag("channels_last", false)? {
        x.last_axis()
    } else {
        1
    };
    let pooled = lower(&node.with_inputs(vec![Some(x.move_axis(channels, 1))]))?;
    rounded(node, pooled.move_axis(1, channels), 3, node.input(0)?)
}

pub fn softmax<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let mut plain = node.with_inputs(vec![Some(real(node, 0)?)]);
    plain.opset = node.required_int("opset")?;
    rounded(node, norm::softmax(&plain)?, 3, node.input(0)?)
}

pub fn concat<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let parts = (2..node.proto.input.len())
        .step_by(3)
        .map(|index| real(node, index).map(Some));
    rounded(
        node,
        layout::concat(&node.with_inputs(parts.collect::<Outcome<_>>()?))?,
        0,
        node.input(2)?,
    )
}

pub fn select<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    rounded(
        node,
        node.input(0)?.select(real(node, 1)?, real(node, 4)?),
        7,
        node.input(1)?,
    )
}

/// Its bias is in the steps of the products. Without a scale for the output, it gives floats.
pub fn gemm<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let operand = |index: usize, flag| -> Outcome<_> {
        let is_transposed = node.flag(flag, false)?;
        let x = centered(
            node,
            [index, index + 2],
            |_| usize::from(!is_transposed),
            DType::F32,
        )?;
        ensure!(
            x.rank() == 2,
            "expected a matrix as input {index}, found {}",
            x.ty()
        );
        Ok(if is_transposed {
            x.transpose_matrix()
        } else {
            x
        })
    };
    let sums = operand(0, "transA")?.matmul(operand(3, "transB")?);
    let sums = biased(
        sums,
        node.optional_input(6).map(|bias| bias.cast(DType::F32)),
    );
    let product = sums
        * scale(
            step(node, 1)? * along(node.input(4)?, 1, 2),
            node.float("alpha", 1.0)?,
        );
    node.optional_input(7)
        .map_or(Ok(product), |_| rounded(node, product, 7, node.input(0)?))
}

/// The product of the bytes in inputs 0 and 1, given the inputs that hold their scales, their zero
/// points and a bias.
fn real_product<'g>(
    node: &Node<'_, 'g>,
    scales: [usize; 2],
    zeros: [usize; 2],
    bias: usize,
) -> Outcome<Expr<'g>> {
    let [left, right] = [node.input(scales[0])?, node.input(scales[1])?];
    let steps = along(left.cast(DType::F32), 0, 2) * along(right.cast(DType::F32), 0, 1);
    let sums = centered_matmul(node, [0, zeros[0]], [1, zeros[1]], DType::F32)?;
    Ok(biased(
        (sums * steps).cast(left.dtype()),
        node.optional_input(bias),
    ))
}

pub fn matmul_to_float<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    real_product(node, [2, 3], [4, 5], 6)
}

pub fn dynamic_matmul<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let [bytes, step, zero] = quantize_dynamically(node.input(0)?);
    let right = centered(node, [1, 3], |rank| rank.saturating_sub(1), DType::F32)?;
    let sums = multiply(bytes.cast(DType::F32) - zero.cast(DType::F32), right);
    Ok(biased(
        sums * (step * along(node.input(2)?, 0, 1)),
        node.optional_input(4),
    ))
}

pub fn attention<'g>(node: &Node<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
    let projection = real_product(node, [3, 4], [6, 7], 2)?;
    self_attention(
        node,
        projection,
        node.optional_input(8),
        [node.optional_input(5), None],
    )
}

/// Only the weights are rounded. ONNX Runtime also rounds the input and each state, which merely
/// adds noise.
pub fn lstm<'g>(node: &Node<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
    let mut inputs: Vec<_> = (0..8).map(|index| node.optional_input(index)).collect();
    for (index, scales) in [(1, 8), (2, 10)] {
        // The weights are stored transposed, with a scale for each direction or for each of its
        // columns.
        let weights = node.input(index)?.cast(DType::F32);
        let [directions, _, _] = shape_of(weights)?;
        let per_column = |x: Expr<'g>| {
            x.cast(DType::F32).reshape(&[
                directions.clone(),
                Dim::ONE,
                x.ty().count().floor_div(&directions),
            ])
        };
        let weights =
            (weights - per_column(node.input(scales + 1)?)) * per_column(node.input(scales)?);
        inputs[index] = Some(weights.transpose_matrix());
    }
    recurrent::lstm(&node.with_inputs(inputs))
}

//! What ONNX Runtime's quantizer writes: standard operators between dequantize and quantize, and
//! 8-bit matmuls.

use schwann_ir::ops::UnaryFn;
use schwann_ir::{DType, Dim, Expr};

use super::attention::self_attention;
use super::fused::biased;
use crate::error::{Outcome, ensure};
use crate::node::Node;
use crate::ops::matmul::numpy_matmul;
use crate::ops::multi_head::shape_of;
use crate::ops::quantize::{
    Quantized, along, centered, centered_matmul, quantize_dynamically, saturate,
};
use crate::ops::{layout, norm, recurrent, scale};

type Lower = for<'g> fn(&Node<'_, 'g>) -> Outcome<Expr<'g>>;

/// The per-tensor scale in input `index`.
fn tensor_scale<'g>(node: &Node<'_, 'g>, index: usize) -> Outcome<Expr<'g>> {
    Ok(node.input(index)?.reshape(&[]))
}

/// Dequantizes input `index`. Its scale and its zero point follow it.
fn dequantized<'g>(node: &Node<'_, 'g>, index: usize) -> Outcome<Expr<'g>> {
    Ok(centered(
        node,
        Quantized {
            values: index,
            zero_point: index + 2,
        },
        |_| 0,
        DType::F32,
    )? * tensor_scale(node, index + 1)?)
}

/// Quantizes `x` with the scale in input `index` and the zero point that follows it. `like` has the
/// type of the result.
fn quantized<'g>(
    node: &Node<'_, 'g>,
    x: Expr<'g>,
    index: usize,
    like: Expr<'g>,
) -> Outcome<Expr<'g>> {
    let codes = (x / tensor_scale(node, index)?).unary(UnaryFn::Round);
    Ok(match node.optional_input(index + 1) {
        Some(zero) => saturate(codes + zero.reshape(&[]).cast(codes.dtype()), zero.dtype()),
        None => saturate(codes, like.dtype()),
    })
}

/// The standard operator `lower` on `count` quantized operands. The output's scale and zero point
/// come last.
pub fn standard<'g>(node: &Node<'_, 'g>, count: usize, lower: Lower) -> Outcome<Expr<'g>> {
    let operands = (0..count)
        .map(|operand| dequantized(node, 3 * operand).map(Some))
        .collect::<Outcome<_>>()?;
    quantized(
        node,
        lower(&node.with_inputs(operands))?,
        3 * count,
        node.input(0)?,
    )
}

pub fn pool<'g>(node: &Node<'_, 'g>, lower: Lower) -> Outcome<Expr<'g>> {
    let x = dequantized(node, 0)?;
    let channels = if node.flag("channels_last", false)? {
        x.last_axis()
    } else {
        1
    };
    let pooled = lower(&node.with_inputs(vec![Some(x.move_axis(channels, 1))]))?;
    quantized(node, pooled.move_axis(1, channels), 3, node.input(0)?)
}

pub fn softmax<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let mut plain = node.with_inputs(vec![Some(dequantized(node, 0)?)]);
    plain.opset = node.required_int("opset")?;
    quantized(node, norm::softmax(&plain)?, 3, node.input(0)?)
}

pub fn concat<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let parts = (2..node.proto.input.len())
        .step_by(3)
        .map(|index| dequantized(node, index).map(Some));
    quantized(
        node,
        layout::concat(&node.with_inputs(parts.collect::<Outcome<_>>()?))?,
        0,
        node.input(2)?,
    )
}

pub fn select<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    quantized(
        node,
        node.input(0)?
            .select(dequantized(node, 1)?, dequantized(node, 4)?),
        7,
        node.input(1)?,
    )
}

/// QGemm. Its bias has the scale of the integer sums. Without a scale for the output, it gives
/// floats.
pub fn gemm<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let operand = |index: usize, flag| -> Outcome<_> {
        let is_transposed = node.flag(flag, false)?;
        let x = centered(
            node,
            Quantized {
                values: index,
                zero_point: index + 2,
            },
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
            tensor_scale(node, 1)? * along(node.input(4)?, 1, 2),
            node.float("alpha", 1.0)?,
        );
    node.optional_input(7)
        .map_or(Ok(product), |_| quantized(node, product, 7, node.input(0)?))
}

/// The dequantized matmul of the 8-bit inputs 0 and 1. Their two scales start at input `scales`,
/// and their two zero points at input `zeros`.
fn dequantized_matmul<'g>(
    node: &Node<'_, 'g>,
    scales: usize,
    zeros: usize,
    bias: usize,
) -> Outcome<Expr<'g>> {
    let left = node.input(scales)?;
    let right = node.input(scales + 1)?;
    let sum_scale = along(left.cast(DType::F32), 0, 2) * along(right.cast(DType::F32), 0, 1);
    let sums = centered_matmul(
        node,
        Quantized {
            values: 0,
            zero_point: zeros,
        },
        Quantized {
            values: 1,
            zero_point: zeros + 1,
        },
        DType::F32,
    )?;
    Ok(biased(
        (sums * sum_scale).cast(left.dtype()),
        node.optional_input(bias),
    ))
}

pub fn matmul_to_float<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    dequantized_matmul(node, 2, 4, 6)
}

pub fn dynamic_matmul<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let [bytes, input_scale, zero] = quantize_dynamically(node.input(0)?);
    let right = centered(
        node,
        Quantized {
            values: 1,
            zero_point: 3,
        },
        |rank| rank.saturating_sub(1),
        DType::F32,
    )?;
    let sums = numpy_matmul(bytes.cast(DType::F32) - zero.cast(DType::F32), right);
    Ok(biased(
        sums * (input_scale * along(node.input(2)?, 0, 1)),
        node.optional_input(4),
    ))
}

pub fn attention<'g>(node: &Node<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
    let projection = dequantized_matmul(node, 3, 6, 2)?;
    self_attention(
        node,
        projection,
        node.optional_input(8),
        [node.optional_input(5), None],
    )
}

/// Only the weights are quantized. ONNX Runtime also quantizes the input and each state, which
/// merely adds noise.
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

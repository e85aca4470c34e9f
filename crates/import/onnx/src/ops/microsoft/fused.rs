//! Chains of plain operators that were fused into one.

use schwann_ir::ops::{Gelu, Norm, Reduction, UnaryFn};
use schwann_ir::{DType, Dim, Expr};

use crate::error::{Outcome, ensure};
use crate::node::Node;
use crate::ops::math::{is_negative, reciprocal};
use crate::ops::matmul::{self, numpy_matmul};
use crate::ops::multi_head::shape_of;
use crate::ops::{activation, scale, widen, window};

const DEFAULT_EPSILON: f32 = 1e-12;

/// GELU, after a bias if there is one.
pub fn gelu<'g>(node: &Node<'_, 'g>, tanh: bool) -> Outcome<Expr<'g>> {
    Ok(node.builder.apply(
        Gelu { tanh },
        &[biased(node.input(0)?, node.optional_input(1))],
    ))
}

pub fn quick_gelu<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = node.input(0)?;
    Ok(x * scale(x, node.float("alpha", 1.702)?).unary(UnaryFn::Sigmoid))
}

pub fn biased<'g>(x: Expr<'g>, bias: Option<Expr<'g>>) -> Expr<'g> {
    bias.map_or(x, |bias| x + bias.broadcast(&x.shape()))
}

pub fn matmul<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let operand = |index, batch_flag, flag| -> Outcome<_> {
        let mut x = node.input(index)?;
        if node.flag(batch_flag, false)? {
            ensure!(
                x.rank() >= 3,
                "`{batch_flag}` needs a batch axis, but found {}",
                x.ty()
            );
            x = x.move_axis(0, x.rank() - 2);
        }
        Ok(if node.flag(flag, false)? && x.rank() > 1 {
            x.transpose_matrix()
        } else {
            x
        })
    };
    let product = numpy_matmul(
        operand(0, "transBatchA", "transA")?,
        operand(1, "transBatchB", "transB")?,
    );
    Ok(scale(product, node.float("alpha", 1.0)?))
}

/// A convolution, plus a residual if there is one, and then an activation.
pub fn conv<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let listed = node.floats("activation_params")?.unwrap_or_default();
    let parameters = [0, 1].map(|index| listed.get(index).map(|&parameter| parameter.into()));
    activated(
        node,
        biased(window::conv(node)?, node.optional_input(3)),
        parameters,
    )
}

pub fn gemm<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let parameters = [
        node.optional_float("activation_alpha")?,
        node.optional_float("activation_beta")?,
    ];
    activated(node, matmul::gemm(node)?, parameters)
}

fn activated<'g>(
    node: &Node<'_, 'g>,
    x: Expr<'g>,
    [first, second]: [Option<f64>; 2],
) -> Outcome<Expr<'g>> {
    let functions: [(&str, &dyn Fn() -> Expr<'g>); 9] = [
        ("", &|| x),
        ("Clip", &|| {
            x.max(x.scalar(first.unwrap_or(-f64::INFINITY)))
                .min(x.scalar(second.unwrap_or(f64::INFINITY)))
        }),
        ("Elu", &|| {
            activation::exponential_linear(x, first.unwrap_or(1.0), 1.0)
        }),
        ("HardSigmoid", &|| {
            activation::ramp(x, first.unwrap_or(0.2), second.unwrap_or(0.5))
        }),
        ("LeakyRelu", &|| {
            is_negative(x).select(x * first.unwrap_or(0.01), x)
        }),
        ("Relu", &|| x.max(x.scalar(0.0))),
        ("Sigmoid", &|| x.unary(UnaryFn::Sigmoid)),
        ("Softplus", &|| activation::softplus(x)),
        ("Tanh", &|| x.unary(UnaryFn::Tanh)),
    ];
    Ok(node.choice("activation", &functions)?())
}

fn normalize<'g>(norm: Norm, x: Expr<'g>, gain: Expr<'g>, shift: Option<Expr<'g>>) -> Expr<'g> {
    let shift = shift.unwrap_or_else(|| x.scalar(0.0).broadcast(&gain.shape()));
    x.builder().apply(norm, &[x, gain, shift])
}

/// Gives the normalized sum, its mean, its inverse deviation, and the sum.
pub fn skip_norm<'g>(node: &Node<'_, 'g>, centered: bool) -> Outcome<Vec<Expr<'g>>> {
    let (shift, bias) = if centered {
        (node.optional_input(3), node.optional_input(4))
    } else {
        (None, node.optional_input(3))
    };
    let sum = biased(biased(node.input(0)?, bias), Some(node.input(1)?));
    let eps = node.float("epsilon", DEFAULT_EPSILON)?;
    let wide = widen(sum);
    let row = [sum.last_axis()];
    let mean = if centered {
        wide.mean(&row)
    } else {
        wide.scalar(0.0).broadcast(&wide.mean(&row).shape())
    };
    let deviation = (((wide - mean) * (wide - mean)).mean(&row) + eps).unary(UnaryFn::Sqrt);
    let normalized = normalize(Norm { centered, eps }, sum, node.input(2)?, shift);
    Ok(vec![
        normalized,
        mean.cast(DType::F32),
        reciprocal(deviation).cast(DType::F32),
        sum,
    ])
}

/// Gives the normalized sum of BERT's embeddings, the number of tokens that each mask keeps, and
/// the sum.
pub fn embed_norm<'g>(node: &Node<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
    // It says whether the second output is wanted, which shows anyway.
    node.allow(&["mask_index_type"]);
    let ids = node.input(0)?;
    let [batch, tokens] = shape_of(ids)?;
    let positions = node
        .optional_input(8)
        .unwrap_or_else(|| node.builder.iota(&tokens));
    let mut sum = biased(
        node.input(2)?.gather(0, ids),
        Some(node.input(3)?.gather(0, positions)),
    );
    if let Some(segments) = node.optional_input(1) {
        sum = biased(sum, Some(node.input(4)?.gather(0, segments)));
    }
    let kept = match node.optional_input(7) {
        Some(mask) => mask.cast(DType::I32).reduce(Reduction::Sum, &[1]),
        None => node
            .builder
            .scalar(DType::I32, 0.0)
            .broadcast(&[batch.clone(), Dim::ONE]),
    };
    let norm = Norm {
        centered: true,
        eps: node.float("epsilon", DEFAULT_EPSILON)?,
    };
    Ok(vec![
        normalize(norm, sum, node.input(5)?, Some(node.input(6)?)),
        kept.reshape(&[batch]),
        sum,
    ])
}

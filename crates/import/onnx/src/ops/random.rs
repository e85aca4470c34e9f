//! Operators that draw random numbers. Each node has its own stream, and each run goes further
//! along it.

use std::hash::{DefaultHasher, Hash, Hasher};

use schwann_decompose::random::box_muller;
use schwann_ir::ops::{ArgSort, Comparison, Random, RngCounter, UnaryFn};
use schwann_ir::{DType, Dim, Expr, Tensor};

use crate::error::{Outcome, ensure};
use crate::node::Node;
use crate::tensor;

/// Uniform `f32` in [0, 1). Draws of one node are independent if they differ in `draw`.
fn draw<'g>(node: &Node<'_, 'g>, shape: &[Dim], seed: Option<f64>, draw: u8) -> Expr<'g> {
    let mut hasher = DefaultHasher::new();
    (&node.proto.output, seed.map(f64::to_bits), draw).hash(&mut hasher);
    let seed = node
        .builder
        .constant(Tensor::from_ints(DType::I64, &[], [hasher.finish().into()]));
    node.builder.apply(
        Random {
            shape: shape.to_vec(),
        },
        &[seed, node.builder.apply(RngCounter {}, &[])],
    )
}

/// The type and shape of the result: those of the input, unless attributes give them.
fn result_type(node: &Node) -> Outcome<(DType, Vec<Dim>)> {
    let dtype = node.optional_int("dtype")?.map(tensor::dtype).transpose()?;
    let like = node.optional_input(0);
    let listed = node
        .ints("shape")?
        .map(|sizes| sizes.iter().map(|&size| size.into()).collect());
    let shape = listed
        .or(like.map(Expr::shape))
        .ok_or("the shape is missing")?;
    Ok((dtype.or(like.map(Expr::dtype)).unwrap_or(DType::F32), shape))
}

pub fn uniform<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let (dtype, shape) = result_type(node)?;
    let low = node.float("low", 0.0)?;
    let high = node.float("high", 1.0)?;
    Ok((draw(node, &shape, node.optional_float("seed")?, 0) * (high - low) + low).cast(dtype))
}

pub fn normal<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let (dtype, shape) = result_type(node)?;
    let seed = node.optional_float("seed")?;
    let standard = box_muller(draw(node, &shape, seed, 0), draw(node, &shape, seed, 1));
    Ok((standard * node.float("scale", 1.0)? + node.float("mean", 0.0)?).cast(dtype))
}

pub fn bernoulli<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let (dtype, shape) = result_type(node)?;
    let chance = draw(node, &shape, node.optional_float("seed")?, 0);
    Ok(chance
        .compare(Comparison::Less, node.input(0)?.cast(DType::F32))
        .cast(dtype))
}

/// Takes the class with the largest log-probability after Gumbel noise is added.
pub fn multinomial<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let logits = node.input(0)?.cast(DType::F32);
    ensure!(
        logits.rank() == 2,
        "expected a row of classes for each batch entry, found {}",
        logits.ty()
    );
    let shape = [
        logits.dim(0),
        node.int("sample_size", 1)?.into(),
        logits.dim(1),
    ];
    let noise = (-draw(node, &shape, node.optional_float("seed")?, 0).unary(UnaryFn::Log))
        .unary(UnaryFn::Log);
    let ranked = node
        .builder
        .apply(ArgSort { descending: true }, &[logits.unsqueeze(1) - noise]);
    Ok(ranked
        .slice(2, &Dim::ZERO, &Dim::ONE, 1)
        .reshape(&shape[..2])
        .cast(tensor::dtype(node.int("dtype", 6)?)?))
}

pub fn dropout<'g>(node: &Node<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
    // Opsets with this attribute have no training mode.
    node.allow(&["ratio"]);
    let x = node.input(0)?;
    let seed = node.optional_int("seed")?.map(|seed| seed as f64);
    let ratio = node
        .optional_input(1)
        .map_or(node.builder.scalar(DType::F32, 0.5), |ratio| {
            ratio.reshape(&[]).cast(DType::F32)
        });
    let ratio = node
        .optional_input(2)
        .map(|training| training.reshape(&[]).select(ratio, ratio.scalar(0.0)));
    let Some(ratio) = ratio.filter(|ratio| ratio.as_scalar() != Some(0.0)) else {
        let mask_dtype = if node.opset < 10 {
            x.dtype()
        } else {
            DType::Bool
        };
        return Ok(vec![
            x,
            node.builder.scalar(mask_dtype, 1.0).broadcast(&x.shape()),
        ]);
    };
    let kept = ratio.compare(Comparison::AtMost, draw(node, &x.shape(), seed, 0));
    Ok(vec![
        kept.select(x / (-ratio + 1.0).cast(x.dtype()), x.scalar(0.0)),
        kept,
    ])
}

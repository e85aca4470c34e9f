//! The kernels that only training needs.

use schwann_ir::ops::{self, Comparison, EmptyRows, Sequences};
use schwann_ir::{DType, Dim, Expr, Tensor};

use crate::contexts;
use crate::harness::{Case, for_each_case};
use crate::kernels::any_shape;

#[test]
fn cross_entropy() {
    for_each_case("cross_entropy", 60, |case| {
        let rows = any_shape(case, &[3, 9]);
        let classes = case.pick(&[2, 7, 16, 33, 5000]);
        let logits =
            case.floats(&[&rows[..], &[case.dim(classes)]].concat()) * case.pick(&[1.0, 300.0]);
        let labels = case.tensor(DType::I64, &[&rows[..], &[Dim::ONE]].concat())
            * case.pick(&[-1.0, classes as f64 - 1.0]);
        case.builder.apply(ops::CrossEntropy {}, &[logits, labels])
    });
}

#[test]
fn a_label_outside_the_classes_fails() {
    let case = Case::new(0);
    let labels = case.given(&[Dim::ONE], Tensor::new(&[1], vec![5_i64]).unwrap());
    case.builder.output(
        "y",
        case.builder.apply(
            ops::CrossEntropy {},
            &[case.input(DType::F32, &[5_usize.into()]), labels],
        ),
    );
    let sample = case.finish();
    let machine = contexts::best(1);
    assert!(
        sample
            .executable(machine)
            .run(&sample.inputs, &sample.sizes)
            .unwrap_err()
            .to_string()
            .contains("index 5")
    );
}

#[test]
fn gelu_derivative() {
    for_each_case("gelu_derivative", 40, |case| {
        let x = case.input(DType::F32, &any_shape(case, &[9, 70])) * case.pick(&[1.0, 4.0, 100.0]);
        case.builder
            .apply(ops::GeluDerivative { tanh: case.flip() }, &[x])
    });
}

#[test]
fn norm_backward() {
    for_each_case("layer_norm_backward", 80, |case| {
        let shape = any_shape(case, &[3, 9, 70]);
        let operands = [
            case.floats(&shape),
            case.floats(&shape[shape.len() - 1..]),
            case.input(DType::F32, &shape),
        ];
        case.builder.apply(
            ops::NormBackward {
                centered: case.flip(),
                eps: 0.1,
            },
            &operands,
        )
    });
}

fn attention_backward<'g>(case: &'g Case, queries: Dim, keys: Dim) -> Expr<'g> {
    let heads = any_shape(case, &[2, 2]);
    let width = case.any_dim(33);
    let tensor = |rows: &Dim, columns: &Dim| {
        case.floats(&[&heads[..], &[rows.clone(), columns.clone()]].concat())
    };
    let mut operands = [&queries, &queries, &keys, &keys]
        .map(|tokens| tensor(tokens, &width))
        .to_vec();
    let masking = case.flip();
    if case.flip() {
        let bias = tensor(&queries, &keys);
        let hidden = bias.scalar(if masking {
            f32::MIN.into()
        } else {
            f64::NEG_INFINITY
        });
        operands.push(
            bias.compare(Comparison::Less, bias.scalar(0.0))
                .select(hidden, bias),
        );
    }
    let of = ops::Attention {
        scale: 0.4,
        causal: case.flip(),
        masking,
        empty_rows: EmptyRows::Zeros,
        sequences: Sequences::Dense,
    };
    case.builder.apply(ops::AttentionBackward { of }, &operands)
}

#[test]
fn gradients_of_attention() {
    for_each_case("attention_backward", 80, |case| {
        attention_backward(case, case.any_dim(33), case.any_dim(33))
    });
}

#[test]
fn gradients_of_attention_over_many_blocks() {
    for_each_case("attention_backward", 10, |case| {
        let [queries, keys] = case
            .pick(&[[3, 130], [49, 49], [150, 9], [100, 117]])
            .map(|size| case.dim(size));
        attention_backward(case, queries, keys)
    });
}

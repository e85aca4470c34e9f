//! The matmuls and convolutions of quantized models, which must be exact.

use schwann_ir::ops::{self, UnaryFn};
use schwann_ir::{DType, Dim, Expr, Tensor};

use crate::harness::{Case, Sample, for_each_case};
use crate::kernels::{any_shape, epilogue};

/// Values that reach both ends of their type.
fn bytes<'g>(case: &'g Case, shape: &[Dim]) -> Expr<'g> {
    match case.pick(&[DType::U8, DType::I8]) {
        DType::U8 => (case.floats(shape) * 70.0 + 128.0).cast(DType::U8),
        signed => (case.floats(shape) * 70.0).cast(signed),
    }
}

/// Bytes minus a zero point of any kind, which may change along `axis`.
fn centered<'g>(case: &'g Case, shape: &[Dim], axis: usize) -> Expr<'g> {
    let stored = bytes(case, shape);
    let x = stored.cast(DType::F32);
    let zeros = |shape: &[Dim]| (case.floats(shape) * 60.0).cast(stored.dtype());
    match case.pick(&["none", "none", "constant", "middle", "given", "varying"]) {
        "none" => x,
        "constant" => x - 7.0,
        "middle" if stored.dtype() == DType::U8 => x - 128.0,
        "varying" => x - zeros(&only(shape, axis)).cast(DType::F32),
        _ => x - zeros(&[]).cast(DType::F32),
    }
}

/// With a scale that is one for all, or changes along `axis`, or along any other.
fn scaled<'g>(case: &'g Case, shape: &[Dim], axis: usize) -> Expr<'g> {
    let scales = case.pick(&[
        Vec::new(),
        only(shape, axis),
        only(shape, axis),
        only(shape, shape.len() - 1),
    ]);
    centered(case, shape, axis) * (case.floats(&scales) * 0.001 + 0.003)
}

fn only(shape: &[Dim], axis: usize) -> Vec<Dim> {
    shape
        .iter()
        .enumerate()
        .map(|(other, size)| {
            if other == axis {
                size.clone()
            } else {
                Dim::ONE
            }
        })
        .collect()
}

type Operand = for<'g> fn(&'g Case, &[Dim], usize) -> Expr<'g>;

fn integers<'g>(case: &'g Case, shape: &[Dim], axis: usize) -> Expr<'g> {
    centered(case, shape, axis).cast(DType::I16)
}

fn matmul(case: &Case, operand: Operand) -> Expr<'_> {
    let batch = any_shape(case, &[2, 3]);
    let [m, k, n] = [17, 70, 70].map(|most| case.any_dim(most));
    let right = [if case.flip() { &batch[..] } else { &[] }, &[k.clone(), n]].concat();
    operand(case, &[&batch[..], &[m, k]].concat(), batch.len()).matmul(operand(
        case,
        &right,
        right.len() - 1,
    ))
}

fn conv(case: &Case, operand: Operand) -> Expr<'_> {
    let groups = case.pick(&[1, 1, 2, 6]);
    let channels = case.pick(&[1, 3, 4, 9]);
    let filters = case.pick(&[1, 4, 17]);
    let small = |choices: &[usize]| [0; 2].map(|_| case.pick(choices));
    let [height, width] = small(&[1, 1, 3]);
    let border = small(&[0, 1]);
    let x = operand(
        case,
        &[
            case.any_dim(2),
            case.dim(groups * channels),
            case.dim(5),
            case.dim(7),
        ],
        0,
    );
    let filters = operand(
        case,
        &[groups * filters, channels, height, width].map(Dim::from),
        0,
    );
    let conv = ops::Conv {
        strides: small(&[1, 2]).into(),
        dilations: small(&[1, 2]).into(),
        groups,
    };
    let padding = [0, 0, border[0], border[1]].map(Dim::from);
    case.builder
        .apply(conv, &[x.pad(&padding, &padding, 0.0), filters])
}

#[test]
fn matmuls_of_integers() {
    for_each_case("matmul_int", 100, |case| matmul(case, integers));
    for_each_case("conv_int", 100, |case| conv(case, integers));
}

#[test]
fn matmuls_of_dequantized_values() {
    for_each_case("matmul_int", 100, |case| {
        epilogue(case, matmul(case, scaled))
    });
    for_each_case("conv_int", 100, |case| epilogue(case, conv(case, scaled)));
}

#[test]
fn values_that_are_rounded_to_bytes_and_read_back() {
    for_each_case("matmul_int", 30, |case| {
        let dtype = case.pick(&[DType::U8, DType::I8]);
        let zero = case.pick(&[0.0, 3.0, 127.0]);
        let steps =
            (case.floats(&[case.dim(5), 33_i64.into()]) * 128.0).unary(UnaryFn::Round) + zero;
        let weights = scaled(case, &[33_i64.into(), 20_i64.into()], 1);
        ((steps.cast(dtype).cast(DType::F32) - zero) * 0.01).matmul(weights)
    });
}

#[test]
fn the_largest_bytes_do_not_saturate() {
    let text = "fn(a: uint8[1, 64], b: int8[64, 1]) { y = matmul(a, b) return y = y }";
    let inputs = vec![
        Tensor::new(&[1, 64], vec![255_u8; 64]).unwrap(),
        Tensor::new(&[64, 1], vec![127_i8; 64]).unwrap(),
    ];
    for outputs in Sample::parse(text, inputs).run_everywhere() {
        assert_eq!(outputs[0].ints(), [2_072_640]);
    }
}

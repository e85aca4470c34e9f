//! Grouped matmuls.

use schwann_compiler::Format;
use schwann_ir::ops::GroupedMatMul;
use schwann_ir::{DType, Dim, Expr, Tensor};

use crate::harness::{Case, for_each_adjusted_case};
use crate::weight_quantization::dequantized;

fn grouped_matmul(case: &Case) -> Expr<'_> {
    let groups = case.pick(&[1, 3, 5]);
    let k = case.pick(&[7, 128, 256]);
    let n = case.pick(&[3, 64, 70]);
    let rows = case.pick(&[1, 4, 23, 90]);
    let run = case.pick(&[1, 2, 11, 60]);
    let ids = (0..rows).map(|row: usize| ((1 + row / run * 2) % groups) as i128);
    let m = case.dim(rows);
    let x = case.floats(&[m.clone(), k.into()]) * 0.1;
    let ids = case.given(&[m], Tensor::from_ints(DType::I64, &[rows], ids));
    let shape = [groups * n, k].map(Dim::from);
    let matrices = match case.pick(&[0, 1, 2, 3, 4]) {
        0 => case.input(DType::F32, &shape),
        1 => case.weight(DType::F32, &shape),
        2 => case.weight(DType::BF16, &shape).cast(DType::F32),
        _ => dequantized(case, groups * n, k, |shape| case.weight(DType::F32, shape)).slice(
            1,
            &Dim::ZERO,
            &k.into(),
            1,
        ),
    };
    let operands = [x, matrices.transpose_matrix(), ids];
    case.builder.apply(GroupedMatMul { groups }, &operands)
}

#[test]
fn each_row_meets_the_matrix_of_its_group() {
    for_each_adjusted_case("grouped_matmul", 30, grouped_matmul, |_| {});
}

#[test]
fn in_narrow_formats_too() {
    for format in [Format::Auto, Format::Int16, Format::Int8, Format::Bf16] {
        for_each_adjusted_case("grouped_matmul", 14, grouped_matmul, |sample| {
            (sample.precision.weighted, sample.tolerance) = (format, 3e-2);
        });
    }
}

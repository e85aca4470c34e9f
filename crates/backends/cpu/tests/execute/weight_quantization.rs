//! Weights that are stored in fewer bits.

use std::collections::BTreeMap;

use schwann_compiler::{Format, QuantizationPlan, WeightFormat};
use schwann_cpu::quantize_weights;
use schwann_ir::ops::{self, Dequantize, Levels};
use schwann_ir::probe::distance;
use schwann_ir::{DType, Dim, Expr, evaluate};

use crate::contexts;
use crate::harness::{Case, Sample, for_each_adjusted_case, for_each_case};
use crate::kernels::{any_shape, epilogue};

pub const CODES: [Dequantize; 7] = [
    Dequantize::even(2),
    Dequantize::even(4),
    Dequantize::uneven(Levels::Normal),
    Dequantize::uneven(Levels::Iq4),
    Dequantize::even(5),
    Dequantize::even(6),
    Dequantize::even(8),
];

/// `[rows, at least len]`.
pub fn dequantized<'g>(
    case: &'g Case,
    rows: usize,
    len: usize,
    source: impl Fn(&[Dim]) -> Expr<'g>,
) -> Expr<'g> {
    let op = case.pick(&CODES);
    let block = case.pick(&[8, 32, 128]).max(op.group_len());
    let shape = [rows, len.div_ceil(block), block * op.bits / 8].map(Dim::from);
    let codes = (source(&shape) * 64.0 + 128.0).cast(DType::U8);
    let zeros = if case.flip() {
        source(&shape[..2])
    } else {
        case.builder
            .scalar(DType::F32, op.middle().into())
            .broadcast(&shape[..2])
    };
    case.builder.apply(
        op,
        &[
            codes,
            source(&shape[..2]) * 0.5_f64.powi(op.level_bits() as i32 + 3),
            zeros,
        ],
    )
}

#[test]
fn matmuls_dequantize_their_weights() {
    for kernel in ["matmul_w16", "matmul_w"] {
        for_each_case(kernel, 40, |case| {
            let k = case.pick(&[1, 7, 64, 130, 801]);
            let n = case.pick(&[1, 16, 33, 70, 128]);
            let x = case
                .floats(&[any_shape(case, &[2, 17]), vec![k.into()]].concat())
                .with_rank(3)
                * 0.1;
            let half = case.pick(&[DType::BF16, DType::F16]);
            let weights = match (kernel, case.flip()) {
                ("matmul_w16", true) => case.weight(half, &[k.into(), n.into()]).cast(DType::F32),
                ("matmul_w16", false) => case
                    .weight(half, &[n.into(), k.into()])
                    .cast(DType::F32)
                    .transpose_matrix(),
                _ => {
                    let rows = dequantized(case, n, k, |shape| case.weight(DType::F32, shape));
                    rows.slice(1, &Dim::ZERO, &k.into(), 1).transpose_matrix()
                }
            };
            epilogue(case, x.matmul(weights))
        });
    }
}

#[test]
fn int16_matmuls_dequantize_their_weights_and_cannot_overflow() {
    let int16 =
        |sample: &mut Sample| (sample.precision.weighted, sample.tolerance) = (Format::Int16, 1e-2);
    for_each_adjusted_case(
        "matmul_int16_w",
        60,
        |case| {
            let k = case.pick(&[17, 64, 130, 1601]);
            let n = case.pick(&[16, 33, 70, 128, 520]);
            let mut x = case
                .floats(&[any_shape(case, &[2, 17]), vec![k.into()]].concat())
                .with_rank(3)
                * 0.1;
            // In the worst case all weights are at one end, and the row is parallel to them.
            let gain = case.pick(&[1.0, 1.0, 1e-6]);
            if gain < 1.0 {
                x = x * gain + 0.01;
            }
            let rows = dequantized(case, n, k, |shape| {
                case.weight(DType::F32, shape) * gain + if gain < 1.0 { -2.0 } else { 0.0 }
            });
            epilogue(
                case,
                x.matmul(rows.slice(1, &Dim::ZERO, &k.into(), 1).transpose_matrix()),
            )
        },
        int16,
    );
}

#[test]
fn codes_of_any_origin_are_dequantized() {
    for_each_case("dequantize", 40, |case| {
        let rows = dequantized(case, 2, case.pick(&[0, 8, 200]), |shape| {
            case.input(DType::F32, shape)
        });
        if case.flip() {
            rows
        } else {
            rows.gather(0, case.tensor(DType::I64, &any_shape(case, &[3, 9])))
        }
    });
}

/// A table, filters, and a matrix in each of the two layouts.
fn model() -> Sample {
    let case = Case::new(0);
    let weight = |shape: &[usize]| {
        case.weight(
            DType::F32,
            &shape.iter().map(|&size| size.into()).collect::<Vec<_>>(),
        )
    };
    let x = weight(&[70, 64]).gather(0, case.input(DType::I64, &[case.symbol(2), case.symbol(5)]));
    let conv = ops::Conv {
        strides: vec![1],
        dilations: vec![1],
        groups: 1,
    };
    let x = case
        .builder
        .apply(conv, &[x.transpose_matrix(), weight(&[50, 64, 3])])
        .transpose_matrix();
    case.builder.output(
        "y",
        x.matmul(weight(&[50, 128]))
            .matmul(weight(&[64, 128]).transpose_matrix())
            + weight(&[64]),
    );
    case.finish()
}

#[test]
fn quantizing_keeps_the_answer_and_shrinks_the_weights() {
    let answer = |sample: &Sample| {
        evaluate(
            &sample.graph,
            &sample.inputs,
            &sample.sizes,
            &sample.weights,
        )
        .unwrap()
    };
    let bytes = |sample: &Sample| {
        sample
            .weights
            .values()
            .map(|weight| weight.bytes().len())
            .sum::<usize>() as f64
    };
    for (format, kernel, error, size) in [
        (WeightFormat::Bf16, "matmul_w16", 5e-3, 0.51),
        (WeightFormat::Int8, "matmul_w8", 1e-2, 0.3),
        (WeightFormat::Int4, "matmul_w4", 0.13, 0.19),
    ] {
        let exact = model();
        let mut sample = model();
        let plan = QuantizationPlan::plain(&sample.graph, format);
        let machine = contexts::best(2).machine;
        sample.graph = quantize_weights(
            &sample.graph,
            &mut sample.weights,
            plan,
            BTreeMap::new(),
            machine,
        );
        let kernels = sample.check(format.name());
        assert_eq!(
            kernels
                .iter()
                .filter(|name| name.starts_with(kernel))
                .count(),
            2,
            "{kernels:?}"
        );
        let found = (
            distance(&answer(&sample)[0], &answer(&exact)[0]),
            bytes(&sample) / bytes(&exact),
        );
        assert!(found.0 < error && found.1 < size, "{format:?}: {found:?}");
    }
}

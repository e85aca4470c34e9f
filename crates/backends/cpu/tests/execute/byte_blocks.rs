//! Quantized weights that are multiplied in blocks of bytes.

use schwann_compiler::Format;
use schwann_ir::ops::Dequantize;
use schwann_ir::{DType, Dim, Expr, Tensor};

use crate::contexts;
use crate::harness::{Case, Sample, for_each_adjusted_case};
use crate::kernels::epilogue;
use crate::weight_quantization::{CODES, dequantized};

/// The start of the kernel's name, on this CPU.
fn kernel() -> &'static str {
    let target = schwann_cpu::Isa::of(contexts::best(1).machine).target();
    match target.int8_dot_type() {
        Some(_) => "matmul_int8_w",
        None => "matmul_",
    }
}

#[test]
fn any_rows_blocks_and_zero_points() {
    for_each_adjusted_case(
        kernel(),
        90,
        |case| {
            let k = case.pick(&[130, 256, 3300]);
            let n = case.pick(&[130, 192]);
            let rows = case.pick(&[1, 2, 3, 5, 7, 9, 50]);
            let x = case.floats(&[case.dim(case.pick(&[1, 2])), case.dim(rows), k.into()]) * 0.1;
            let weights = dequantized(case, n, k, |shape| case.weight(DType::F32, shape));
            let weights = weights.slice(1, &Dim::ZERO, &k.into(), 1);
            epilogue(case, x.matmul(weights.transpose_matrix()))
        },
        |sample| (sample.precision.weighted, sample.tolerance) = (Format::Auto, 3e-2),
    );
}

const K: usize = 3200;
const N: usize = 150;

/// The same `[K, N]` weights for any case with the same seed.
fn weights(case: &Case, op: Dequantize, block: usize) -> Expr<'_> {
    let shape = [N, K / block, block * op.bits / 8].map(Dim::from);
    let codes = (case.weight(DType::F32, &shape) * 64.0 + 128.0).cast(DType::U8);
    let [scales, zeros] = [0; 2].map(|_| case.weight(DType::F32, &shape[..2]));
    let rows = case.builder.apply(op, &[codes, scales, zeros]);
    rows.transpose_matrix()
}

fn product(op: Dequantize, block: usize, x: &[f32]) -> Sample {
    let case = Case::new(0);
    let weights = weights(&case, op, block);
    let shape = [x.len() / K, K];
    let x = case.given(
        &shape.map(Dim::from),
        Tensor::new(&shape, x.to_vec()).unwrap(),
    );
    case.builder.output("y", x.matmul(weights));
    let mut sample = case.finish();
    (sample.precision.weighted, sample.tolerance) = (Format::Auto, 2e-2);
    sample
}

fn rows(count: usize) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(0);
    (0..count * K).map(|_| rng.f32() - 0.4).collect()
}

/// Speculative decoding relies on this.
#[test]
fn a_row_has_the_same_bits_in_any_batch() {
    let x = rows(50);
    for (op, block) in CODES.into_iter().zip([32, 32, 64, 32, 64, 16, 64]) {
        let all = product(op, block, &x).run_everywhere();
        for count in [1, 4, 6, 8, 13] {
            let some = product(op, block, &x[..count * K]).run_everywhere();
            for (all, some) in all.iter().zip(&some) {
                let expected = &all[0].bytes()[..count * N * 4];
                assert!(some[0].bytes() == expected, "{count} rows of {op:?}");
            }
        }
    }
}

#[test]
fn rows_of_any_magnitude_keep_their_accuracy() {
    for gain in [0.0, 1e-25, 1e25] {
        let x: Vec<f32> = rows(2).iter().map(|value| value * gain).collect();
        product(Dequantize::even(4), 32, &x).check(&format!("gain {gain}"));
    }
}

#[test]
fn a_value_that_is_not_finite_spoils_only_its_row() {
    for bad in [f32::NAN, f32::INFINITY] {
        let mut x = rows(2);
        x[K + 77] = bad;
        for outputs in product(Dequantize::even(8), 32, &x).run_everywhere() {
            let values = outputs[0].floats();
            assert!(values[..N].iter().all(|value| value.is_finite()));
            assert!(values[N..].iter().all(|value| !value.is_finite()));
        }
    }
}

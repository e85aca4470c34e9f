//! Attention over each type of KV cache, and the operators that make an `int8` one.

use schwann_ir::ops::{self, Comparison, EmptyRows, Sequences};
use schwann_ir::{DType, Dim, Expr, Tensor};

use crate::contexts;
use crate::harness::{Case, for_each_adjusted_case};
use crate::kernels::any_shape;

/// `x` as a KV cache of `dtype` holds it.
pub fn stored(x: Expr<'_>, dtype: DType) -> Expr<'_> {
    match dtype {
        DType::I8 => x.builder().apply(ops::QuantizeRows {}, &[x]),
        _ => x.cast(dtype),
    }
}

fn integers<'g>(case: &'g Case, shape: &[usize], values: Vec<i64>) -> Expr<'g> {
    let dims: Vec<Dim> = shape.iter().map(|&size| case.dim(size)).collect();
    case.given(&dims, Tensor::new(shape, values).unwrap())
}

/// Attention for two sequences, over pages of 16 tokens of `dtype`.
pub fn paged_attention(case: &Case, dtype: DType) -> Expr<'_> {
    const PAGES: usize = 5;
    const COLUMNS: usize = 36;
    let [first, second] = [(); 2].map(|()| case.pick(&[1, 1, 1, 2, 3, 9]));
    let queries = case.dim((first + second) as usize);
    let query_offsets = integers(case, &[3], vec![0, first, first + second]);
    let [first, second] = [(); 2].map(|()| case.pick(&[9, 16, 33, 257, 575]));
    let key_offsets = integers(case, &[3], vec![0, first, first + second]);
    let page = |_| case.rng.borrow_mut().i64(0..PAGES as i64);
    let table = integers(case, &[2, COLUMNS], (0..2 * COLUMNS).map(page).collect());

    let heads = [case.pick(&[1_usize, 2]), case.pick(&[1, 2, 3])].map(Dim::from);
    let by_head = |rest: &[Dim]| [&heads, rest].concat();
    let [head_dim, value_dim] = [(); 2].map(|()| case.pick(&[16_usize, 16, 64, 80, 6]));
    let cache = |dim: usize| {
        let tail = [1, PAGES, 16, dim].map(Dim::from);
        let rows = stored(
            case.input(DType::F32, &[&heads[..1], &tail].concat()),
            dtype,
        );
        rows.broadcast(&by_head(&rows.shape()[2..]))
    };
    let mut operands = vec![
        case.floats(&by_head(&[queries.clone(), head_dim.into()])),
        cache(head_dim),
        cache(value_dim),
        query_offsets,
        key_offsets,
        table,
    ];
    if case.flip() {
        let bias = case.floats(&by_head(&[queries, table.dim(1) * 16_usize.into()]));
        let is_hidden = bias.compare(Comparison::Less, bias.scalar(-1.0));
        operands.push(is_hidden.select(bias.scalar(f64::NEG_INFINITY), bias));
    }
    let op = ops::Attention {
        scale: 0.2,
        causal: case.flip(),
        masking: case.flip(),
        empty_rows: EmptyRows::Zeros,
        sequences: Sequences::Paged,
    };
    case.builder.apply(op, &operands)
}

fn check_cache(dtype: DType, tolerance: f64) {
    for_each_adjusted_case(
        "attention",
        24,
        |case| paged_attention(case, dtype),
        |sample| sample.tolerance = tolerance,
    );
}

#[test]
fn attention_over_a_float32_cache() {
    check_cache(DType::F32, 2e-5);
}

#[test]
fn attention_over_a_bfloat16_cache() {
    check_cache(DType::BF16, 2e-5);
}

/// A CPU rounds the queries and the weights to 16 bits.
#[test]
fn attention_over_an_int8_cache() {
    check_cache(DType::I8, 3e-4);
}

/// Checks `build` on rows of each of the `lengths`.
fn check_rows(lengths: &[usize], tolerance: f64, build: impl for<'g> Fn(Expr<'g>) -> Expr<'g>) {
    for seed in contexts::seeds(2 * lengths.len() as u64) {
        let case = Case::new(seed);
        let mut shape = any_shape(&case, &[3, 9]);
        shape.push(lengths[seed as usize % lengths.len()].into());
        case.builder.output("y", build(case.floats(&shape)));
        let mut sample = case.finish();
        sample.tolerance = tolerance;
        sample.check(&format!("seed {seed}"));
    }
}

#[test]
fn hadamard() {
    check_rows(&[64, 7, 6, 24, 80, 96, 128, 256], 2e-6, |x| {
        x.builder().apply(ops::Hadamard {}, &[x])
    });
}

/// A GPU's division may move a value across a tie.
#[test]
fn quantized_rows() {
    check_rows(&[64, 1, 7, 24, 130], 1e-3, |x| {
        ops::QuantizeRows::dequantize(stored(x, DType::I8))
    });
}

//! Leaving out dead work changes no answer.

use schwann_compiler::optimize;
use schwann_ir::ops::{self, BinaryFn, Comparison, EmptyRows, Reduction, Sequences};
use schwann_ir::{DType, Dim, Expr, Graph, Op, Tensor};

use crate::contexts;
use crate::harness::{Case, Sample};

const HEADS: i64 = 2;
const WIDTH: i64 = 8;

/// Attention masks of every kind that users send.
fn any_mask(case: &Case, len: usize) -> Vec<i64> {
    let [kind, cut] = [7, len].map(|most| case.rng.borrow_mut().usize(..=most));
    let entry = |at: usize| match kind {
        0 => 0,
        1 => 1,
        2 => i64::from(case.flip()),
        3 => i64::from(at >= cut),
        4 => i64::from(at > 0 && at < cut),
        5 => case.pick(&[0, 1, 2]),
        _ => i64::from(at < cut),
    };
    (0..len).map(entry).collect()
}

/// The bias for `mask`, in one of the spellings of real models.
fn bias<'g>(case: &'g Case, mask: Expr<'g>) -> Expr<'g> {
    let keys = mask.unsqueeze(1).unsqueeze(1);
    let zero = case.builder.scalar(DType::F32, 0.0);
    let lowest = zero.scalar(case.pick(&[f32::MIN.into(), f64::NEG_INFINITY]));
    let place = case.builder.iota(&mask.dim(1));
    let visible = |other: Expr<'g>| {
        keys.cast(DType::Bool)
            .binary(BinaryFn::And, other)
            .select(zero, lowest)
    };
    let always = place
        .scalar(0.0)
        .compare(Comparison::AtMost, place.unsqueeze(1));
    match case.pick(&["arithmetic", "select", "select", "causal", "relative"]) {
        "arithmetic" => (zero.scalar(1.0) - keys.cast(DType::F32)) * f64::from(f32::MIN),
        "select" => visible(always),
        "causal" => visible(place.compare(Comparison::AtMost, place.unsqueeze(1))),
        _ => visible(always) + case.input(DType::F32, &[HEADS.into(), mask.dim(1), mask.dim(1)]),
    }
}

fn layer<'g>(case: &'g Case, x: Expr<'g>, bias: Expr<'g>) -> Expr<'g> {
    let vector = || case.weight(DType::F32, &[WIDTH.into()]);
    let linear = |x: Expr<'g>| {
        x.matmul(case.weight(DType::F32, &[WIDTH.into(), WIDTH.into()])) * 0.3 + vector()
    };
    let heads = || {
        linear(x)
            .reshape(&[x.dim(0), x.dim(1), HEADS.into(), (WIDTH / HEADS).into()])
            .move_axis(2, 1)
    };
    let empty_rows = case.pick(EmptyRows::ALL);
    let op = ops::Attention {
        scale: 0.3,
        causal: false,
        masking: case.flip(),
        empty_rows,
        sequences: Sequences::Dense,
    };
    let bias = bias.broadcast(&[x.dim(0), HEADS.into(), x.dim(1), x.dim(1)]);
    let mixed = case
        .builder
        .apply(op, &[heads(), heads(), heads(), bias])
        .move_axis(1, 2)
        .reshape(&x.shape());
    case.builder.apply(
        ops::Norm {
            centered: true,
            eps: 0.1,
        },
        &[linear(mixed) + x, vector(), vector()],
    )
}

/// Two layers, and then what `head` makes of their result and the mask.
fn encoder(seed: u64, head: impl for<'g> Fn(&'g Case, Expr<'g>, Expr<'g>) -> Expr<'g>) -> Sample {
    let case = Case::new(seed);
    let count = case.pick(&[0, 1, 3, 4, 6]);
    let len = case.pick(&[2, 7, 19]);
    let shape = [case.dim(count), case.dim(len)];
    let mask = case.given(
        &shape,
        Tensor::new(
            &[count, len],
            (0..count).flat_map(|_| any_mask(&case, len)).collect(),
        )
        .unwrap(),
    );
    let words = case
        .weight(DType::F32, &[2_i64.into(), WIDTH.into()])
        .gather(0, case.input(DType::I64, &shape));
    let x = words + case.input(DType::F32, &[shape[1].clone(), WIDTH.into()]);
    let bias = bias(&case, mask);
    case.builder.output(
        "y",
        head(&case, layer(&case, layer(&case, x, bias), bias), mask),
    );
    Sample {
        tolerance: 1e-5,
        ..case.finish()
    }
}

fn matmuls(graph: &Graph) -> Vec<String> {
    let matmuls = graph
        .nodes()
        .iter()
        .filter(|node| matches!(node.op, Op::MatMul(_)));
    matmuls
        .map(|node| graph.ty(node.results[0]).shape[1].to_string())
        .collect()
}

/// `rows` are those of the eight matmuls, in any case whose sizes are all symbols.
fn check(
    rows: Option<[&str; 8]>,
    head: impl for<'g> Fn(&'g Case, Expr<'g>, Expr<'g>) -> Expr<'g> + Copy,
) {
    for seed in contexts::seeds(40) {
        let sample = encoder(seed, head);
        sample.check(&format!("seed {seed}"));
        let found = matmuls(&optimize(&sample.graph).unwrap());
        if sample
            .graph
            .ty(sample.graph.inputs()[0].value)
            .shape
            .iter()
            .all(|dim| dim.as_symbol().is_some())
        {
            assert_eq!(
                found,
                rows.map_or(matmuls(&sample.graph), |rows| rows.map(String::from).into()),
                "seed {seed}"
            );
        }
    }
}

const LIVE: &str = "live_tokens";

#[test]
fn a_classifier_computes_the_live_tokens_and_then_one() {
    check(
        Some([LIVE, LIVE, LIVE, LIVE, "1", LIVE, LIVE, "1"]),
        |case, x, _| {
            x.gather(
                1,
                case.builder
                    .scalar(DType::I64, case.pick(&[0.0, 0.0, 1.0, -1.0])),
            )
        },
    );
}

#[test]
fn a_masked_mean_computes_the_live_tokens() {
    check(Some([LIVE; 8]), |_, x, mask| {
        (x * mask.cast(DType::F32).unsqueeze(2)).reduce(Reduction::Sum, &[1])
    });
}

#[test]
fn different_readers_add_up() {
    check(Some([LIVE; 8]), |_, x, mask| {
        let mean = (mask.cast(DType::F32).unsqueeze(2) * x).reduce(Reduction::Sum, &[1]);
        x.slice(1, &Dim::ONE, &2_i64.into(), -1) + mean
    });
}

#[test]
fn padding_that_reaches_an_output_is_computed() {
    check(None, |_, x, _| x);
    check(None, |_, x, _| x.reduce(Reduction::Sum, &[1]));
}

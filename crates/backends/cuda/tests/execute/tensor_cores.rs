//! Attention on tensor cores, which only 16-bit formats reach. Each case has sizes that choose
//! another tiling.

use schwann_compiler::{Format, Precision};
use schwann_ir::ops::{self, Comparison, EmptyRows, Sequences};
use schwann_ir::{DType, Dim, Expr, Tensor};
use schwann_runtime::RunControl;

use crate::contexts;
use crate::harness::{Case, Sample};

const KV_HEADS: usize = 2;

#[derive(Clone, Copy)]
enum Mask {
    None,
    Causal,
    /// A bias that hides the same keys from every query, as padding does.
    OfKeys,
    /// A bias for each query and key.
    OfPairs,
}

/// Holds `case` to the reference evaluator, and checks that it ran `kernel`.
fn check(case: Case, format: Format, kernel: &str, label: &str) {
    let sample = Sample {
        precision: Precision {
            weighted: format,
            computed: format,
            ..Precision::default()
        },
        // Four times the spacing of the format's values below 1.
        tolerance: if format == Format::Bf16 { 1.6e-2 } else { 2e-3 },
        ..case.finish()
    };
    sample.check(label);

    let mut times = Vec::new();
    let control = RunControl {
        times: Some(&mut times),
        ..RunControl::default()
    };
    let card = sample.executable(contexts::best(1));
    card.run_with(&sample.inputs, &sample.sizes, control)
        .unwrap();
    let kernels = Vec::from_iter(times.into_iter().map(|step| step.kernel));
    let has_run = kernels.iter().any(|name| name.contains(kernel));
    assert!(has_run, "{label}: no `{kernel}` in {kernels:?}");
}

fn operator(mask: Mask, head_dim: usize, sequences: Sequences) -> ops::Attention {
    ops::Attention {
        scale: (head_dim as f64).sqrt().recip() as _,
        causal: matches!(mask, Mask::Causal),
        masking: false,
        empty_rows: EmptyRows::Zeros,
        sequences,
    }
}

/// Rows of `head_dim` values for each of the `tokens`, which `group` heads of queries share.
fn shared<'g>(case: &'g Case, group: usize, tokens: &[Dim], head_dim: usize) -> Expr<'g> {
    let shape =
        |group: usize| [&[KV_HEADS.into(), group.into()], tokens, &[head_dim.into()]].concat();
    case.input(DType::F32, &shape(1)).broadcast(&shape(group))
}

/// Rows of `head_dim` values for each head of queries.
fn per_head<'g>(case: &'g Case, group: usize, tokens: &Dim, head_dim: usize) -> Expr<'g> {
    let shape = [
        KV_HEADS.into(),
        group.into(),
        tokens.clone(),
        head_dim.into(),
    ];
    case.input(DType::F32, &shape)
}

/// The queries, keys and values, and the bias if `mask` has one.
fn dense_operands(
    case: &Case,
    [head_dim, group, queries, keys]: [usize; 4],
    mask: Mask,
) -> Vec<Expr<'_>> {
    let [queries, keys] = [queries, keys].map(|size| case.symbol(size));
    let mut operands = vec![per_head(case, group, &queries, head_dim)];
    operands.extend([(); 2].map(|()| shared(case, group, std::slice::from_ref(&keys), head_dim)));
    let rows = match mask {
        Mask::None | Mask::Causal => return operands,
        Mask::OfKeys => Dim::ONE,
        Mask::OfPairs => queries.clone(),
    };
    let bias = case.input(DType::F32, &[Dim::ONE, Dim::ONE, rows, keys.clone()]);
    let is_hidden = bias.compare(Comparison::Less, bias.scalar(0.0));
    let bias = is_hidden.select(bias.scalar(f64::NEG_INFINITY), bias);
    operands.push(bias.broadcast(&[KV_HEADS.into(), group.into(), queries, keys]));
    operands
}

#[test]
fn dense_attention() {
    // The head dimension, the heads of a group, the queries and the keys.
    for (sizes, mask, format, kernel) in [
        ([32, 1, 37, 37], Mask::OfKeys, Format::Fp16, "flash"),
        ([64, 1, 70, 131], Mask::OfPairs, Format::Fp16, "flash"),
        ([64, 3, 197, 197], Mask::Causal, Format::Bf16, "flash"),
        ([40, 1, 530, 65], Mask::None, Format::Fp16, "flash"),
        ([128, 2, 33, 90], Mask::Causal, Format::Fp16, "flash"),
        ([128, 4, 140, 70], Mask::OfKeys, Format::Bf16, "flash"),
        ([128, 4, 140, 140], Mask::Causal, Format::Bf16, "flash"),
        ([128, 1, 530, 40], Mask::None, Format::Bf16, "flash"),
        ([64, 1, 530, 70], Mask::OfKeys, Format::Bf16, "flash"),
        ([64, 1, 530, 70], Mask::None, Format::Bf16, "flash"),
        ([64, 1, 49, 49], Mask::Causal, Format::Bf16, "flash"),
        ([256, 1, 35, 67], Mask::None, Format::Fp16, "flash"),
        ([64, 4, 1, 600], Mask::OfKeys, Format::Fp16, "decode"),
        ([128, 1, 2, 70], Mask::Causal, Format::Bf16, "decode"),
    ] {
        let case = Case::new(0);
        let op = operator(mask, sizes[0], Sequences::Dense);
        let output = case.builder.apply(op, &dense_operands(&case, sizes, mask));
        case.builder.output("y", output);
        check(case, format, kernel, &format!("{sizes:?}"));
    }
}

#[test]
fn paged_attention() {
    // The offsets of three sequences in the queries and in the keys.
    for (head_dim, group, queries, keys, kernel) in [
        (64, 4, [0, 1, 2, 3], [0, 300, 317, 318], "decode"),
        (128, 7, [0, 1, 1, 2], [0, 20, 20, 290], "decode"),
        (64, 2, [0, 1, 41, 70], [0, 99, 139, 300], "flash"),
        (64, 4, [0, 1, 2, 270], [0, 9, 19, 300], "flash"),
        (128, 4, [0, 1, 2, 270], [0, 9, 19, 300], "flash"),
        (128, 1, [0, 66, 66, 67], [0, 70, 70, 75], "flash"),
    ] {
        let case = Case::new(0);
        let offsets = |ends: [i64; 4]| {
            case.given(&[4_usize.into()], Tensor::new(&[4], ends.to_vec()).unwrap())
        };
        let pages = Vec::from_iter((0..60).map(|_| case.rng.borrow_mut().i64(0..7)));
        let table = Tensor::new(&[3, 20], pages).unwrap();
        let cache = || {
            let shape = |group: usize| [KV_HEADS, group, 7, 16, head_dim].map(Dim::from);
            case.input(DType::BF16, &shape(1)).broadcast(&shape(group))
        };
        let operands = [
            per_head(&case, group, &case.symbol(queries[3] as usize), head_dim),
            cache(),
            cache(),
            offsets(queries),
            offsets(keys),
            case.given(&[3_usize.into(), case.symbol(20)], table),
        ];
        let op = operator(Mask::Causal, head_dim, Sequences::Paged);
        case.builder.output("y", case.builder.apply(op, &operands));
        check(case, Format::Bf16, kernel, &format!("{queries:?}"));
    }
}

#[test]
fn gradients_of_attention() {
    for (sizes, mask, format) in [
        ([64, 1, 150, 150], Mask::Causal, Format::Fp16),
        ([32, 1, 37, 70], Mask::OfKeys, Format::Fp16),
        ([64, 2, 49, 49], Mask::None, Format::Bf16),
        ([128, 1, 70, 33], Mask::OfPairs, Format::Fp16),
    ] {
        let case = Case::new(0);
        let [head_dim, group, queries, _] = sizes;
        let mut operands = dense_operands(&case, sizes, mask);
        operands.insert(0, per_head(&case, group, &case.symbol(queries), head_dim));
        let of = operator(mask, head_dim, Sequences::Dense);
        let output = case.builder.apply(ops::AttentionBackward { of }, &operands);
        case.builder.output("y", output);
        check(case, format, "attention_backward", &format!("{sizes:?}"));
    }
}

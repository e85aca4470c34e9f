//! With 16 and 64 threads, at sizes that give each of them work, kernels give the bits of one
//! thread. The machine need not have that many cores.

use std::sync::Mutex;
use std::time::Instant;

use schwann_compiler::Format;
use schwann_ir::ops::{self, EmptyRows, Reduction, Sequences, UnaryFn};
use schwann_ir::{DType, Dim, Expr, Tensor};
use schwann_runtime::{Cancellation, Executable, RunControl};

use crate::contexts;
use crate::harness::{Case, Sample};

/// The most chunks of any step whose kernel's name starts with `kernel`.
///
/// A run asks whether it is abandoned before each chunk. Looking for NaN makes it run the steps one
/// by one, so each of those questions belongs to the first step that ends after it.
fn most_chunks(executable: &Executable, sample: &Sample, kernel: &str) -> usize {
    let asked_at = Mutex::new(Vec::new());
    let is_abandoned = || {
        asked_at.lock().unwrap().push(Instant::now());
        false
    };
    let mut times = Vec::new();
    let control = RunControl {
        times: Some(&mut times),
        cancellation: Cancellation {
            is_abandoned: Some(&is_abandoned),
            ..Cancellation::default()
        },
        finds_nan: true,
        ..RunControl::default()
    };
    executable
        .run_with(&sample.inputs, &sample.sizes, control)
        .unwrap();
    let mut chunks = vec![0; times.len()];
    // The first question comes before any step.
    for &time in &asked_at.lock().unwrap()[1..] {
        chunks[times.partition_point(|step| step.time.end < time)] += 1;
    }
    let steps = times.iter().zip(chunks);
    let own = steps.filter(|(step, _)| step.kernel.starts_with(kernel));
    let most = own.map(|(_, chunks)| chunks).max();
    most.unwrap_or_else(|| {
        panic!(
            "no `{kernel}` in {:?}",
            contexts::kernels(executable.plan())
        )
    })
}

/// Checks that `kernel` has a chunk for each thread, and that the threads change no bit.
fn check_sample(sample: &Sample, kernel: &str) {
    let run = |executable: &Executable| executable.run(&sample.inputs, &sample.sizes).unwrap();
    let expected = run(&sample.executable(contexts::best(1)));
    for threads in [16, 64] {
        let executable = sample.executable(contexts::best(threads));
        let chunks = most_chunks(&executable, sample, kernel);
        assert!(
            chunks >= threads,
            "`{kernel}` has {chunks} chunks for {threads} threads"
        );
        // Threads take other chunks in each run.
        for _ in 0..3 {
            assert!(
                run(&executable) == expected,
                "{threads} threads changed `{kernel}`"
            );
        }
    }
}

fn sample(format: Format, build: impl for<'g> Fn(&'g Case) -> Expr<'g>) -> Sample {
    let case = Case::new(0);
    case.builder.output("y", build(&case));
    let mut sample = case.finish();
    sample.precision.weighted = format;
    sample.precision.computed = format;
    sample
}

fn check(kernel: &str, build: impl for<'g> Fn(&'g Case) -> Expr<'g>) {
    check_sample(&sample(Format::F32, build), kernel);
}

fn dims(sizes: &[usize]) -> Vec<Dim> {
    sizes.iter().map(|&size| size.into()).collect()
}

fn input<'g>(case: &'g Case, shape: &[usize]) -> Expr<'g> {
    case.input(DType::F32, &dims(shape))
}

fn weight<'g>(case: &'g Case, shape: &[usize]) -> Expr<'g> {
    case.weight(DType::F32, &dims(shape))
}

/// Random indices below `limit`.
fn indices<'g>(case: &'g Case, shape: &[usize], limit: i64) -> Expr<'g> {
    let count = shape.iter().product();
    let values: Vec<i64> = (0..count)
        .map(|_| case.rng.borrow_mut().i64(..).rem_euclid(limit))
        .collect();
    case.given(&dims(shape), Tensor::new(shape, values).unwrap())
}

/// `[k, n]`, from codes of `bits` in blocks of 32.
fn quantized_weight(case: &Case, bits: usize, k: usize, n: usize) -> Expr<'_> {
    let blocks = [n, k / 32];
    let codes = weight(case, &[n, k / 32, 4 * bits]) * 64.0 + 128.0;
    let scales = weight(case, &blocks) * 0.01;
    let zeros = scales
        .scalar(f64::from(1 << (bits - 1)))
        .broadcast(&dims(&blocks));
    let operands = [codes.cast(DType::U8), scales, zeros];
    case.builder
        .apply(ops::Dequantize::even(bits), &operands)
        .transpose_matrix()
}

#[test]
fn matmul_in_each_precision() {
    let mut sample = sample(Format::F32, |case| {
        let y = input(case, &[200, 520]).matmul(weight(case, &[520, 1100]));
        (y + weight(case, &[1100])).unary(UnaryFn::Tanh) + y
    });
    for (format, kernel) in [
        (Format::F32, "matmul"),
        (Format::Bf16, "matmul"),
        (Format::Fp16, "matmul"),
        (Format::Int16, "matmul_int"),
        (Format::Int8, "matmul_int"),
    ] {
        sample.precision.weighted = format;
        check_sample(&sample, kernel);
    }
}

#[test]
fn matmul_of_two_inputs() {
    check("matmul", |case| {
        input(case, &[130, 800]).matmul(input(case, &[800, 600]))
    });
    check("matmul", |case| {
        input(case, &[70, 30, 100]).matmul(input(case, &[70, 130, 100]).transpose_matrix())
    });
}

#[test]
fn matmul_and_matvec_with_quantized_weights() {
    for (m, n) in [(100, 1100), (1, 8300), (3, 8300)] {
        let mut sample = sample(Format::F32, |case| {
            input(case, &[m, 1024]).matmul(quantized_weight(case, 4, 1024, n))
        });
        check_sample(&sample, "matmul_w4");
        sample.precision.weighted = Format::Int16;
        check_sample(&sample, "matmul_int16_w4");
        sample.precision.weighted = Format::Auto;
        check_sample(&sample, "matmul_");
    }
}

#[test]
fn matvec() {
    let [k, n] = [400, 7000];
    check("matmul", |case| {
        input(case, &[1, k]).matmul(weight(case, &[k, n]))
    });
    check("matmul", |case| {
        input(case, &[1, k]).matmul(input(case, &[k, n]))
    });
    check("matmul_w16", |case| {
        input(case, &[1, k]).matmul(case.weight(DType::BF16, &dims(&[k, n])).cast(DType::F32))
    });
}

fn conv<'g>(case: &'g Case, image: [usize; 4], filters: [usize; 4], stride: usize) -> Expr<'g> {
    let op = ops::Conv {
        strides: vec![stride; 2],
        dilations: vec![1; 2],
        groups: image[1] / filters[1],
    };
    let y = case
        .builder
        .apply(op, &[input(case, &image), weight(case, &filters)]);
    y.max(y.scalar(0.0))
}

#[test]
fn convolutions_and_pooling() {
    check("conv", |case| {
        conv(case, [2, 16, 61, 61], [70, 16, 3, 3], 2)
    });
    check("depthwise_conv", |case| {
        conv(case, [2, 70, 61, 61], [70, 1, 3, 3], 1)
    });
    check("pool_", |case| {
        let x = input(case, &[2, 91, 91, 70]).move_axis(3, 1);
        let windows = x.windows(2, 3, 1, 1).windows(3, 3, 2, 1);
        windows.reduce(Reduction::Max, &[4, 5])
    });
}

#[test]
fn winograd() {
    let sample = sample(Format::F32, |case| {
        conv(case, [2, 48, 103, 103], [48, 48, 3, 3], 1)
    });
    for kernel in ["winograd_input", "winograd_output"] {
        check_sample(&sample, kernel);
    }
}

fn attention<'g>(case: &'g Case, sequences: Sequences, operands: &[Expr<'g>]) -> Expr<'g> {
    let op = ops::Attention {
        scale: 0.2,
        causal: true,
        masking: false,
        empty_rows: EmptyRows::Zeros,
        sequences,
    };
    case.builder.apply(op, operands)
}

/// There are fewer heads than threads, so the queries of a head are divided too.
#[test]
fn attention_in_prefill() {
    check("attention", |case| {
        let operands = [(); 3].map(|()| input(case, &[8, 400, 24]));
        attention(case, Sequences::Dense, &operands)
    });
}

/// 40 sequences with pages of 16 tokens, and 4 query heads for each of 2 key heads.
#[test]
fn attention_in_decode() {
    check("attention", |case| {
        let offsets = |length: fn(i64) -> i64| {
            let ends: Vec<i64> = (0..=40).map(|end| (0..end).map(length).sum()).collect();
            case.given(&dims(&[41]), Tensor::new(&[41], ends).unwrap())
        };
        let cache = || input(case, &[2, 1, 100, 16, 64]).broadcast(&dims(&[2, 4, 100, 16, 64]));
        let operands = [
            input(case, &[2, 4, 40, 64]),
            cache(),
            cache(),
            offsets(|_| 1),
            offsets(|sequence| 1 + 8 * sequence),
            indices(case, &[40, 20], 100),
        ];
        attention(case, Sequences::Paged, &operands)
    });
}

#[test]
fn reductions() {
    check("reduce_", |case| {
        input(case, &[9000, 250]).reduce(Reduction::Sum, &[1])
    });
    check("pool_", |case| {
        input(case, &[500, 100, 100]).reduce(Reduction::Sum, &[1])
    });
    check("scan_", |case| input(case, &[500, 300]).cumsum(1));
}

#[test]
fn maps_and_copies() {
    check("tanh", |case| {
        input(case, &[900, 900]).unary(UnaryFn::Tanh) * input(case, &[900])
    });
    check("copy", |case| input(case, &[1100, 1000]).transpose_matrix());
}

/// A scatter is one chunk by design, between steps that have many.
#[test]
fn gather_and_scatter() {
    check("gather", |case| {
        let table = input(case, &[1000, 200]);
        let rows = table.gather(0, indices(case, &[6000], 1000));
        let op = ops::Scatter {
            axis: 0,
            update: ops::Update::Add,
        };
        let sums = case
            .builder
            .apply(op, &[table, indices(case, &[6000], 1000), rows]);
        sums.gather(0, indices(case, &[6000], 1000))
    });
}

fn norm<'g>(case: &'g Case, x: Expr<'g>, centered: bool) -> Expr<'g> {
    let row = [x.dim(x.last_axis())];
    let operands = [
        x,
        case.weight(DType::F32, &row),
        case.weight(DType::F32, &row),
    ];
    case.builder.apply(
        ops::Norm {
            centered,
            eps: 1e-5,
        },
        &operands,
    )
}

#[test]
fn norms_and_softmax() {
    check("layer_norm", |case| {
        norm(case, input(case, &[5000, 130]), true)
    });
    check("rms_norm", |case| {
        norm(case, input(case, &[5000, 130]), false)
    });
    check("softmax", |case| {
        case.builder
            .apply(ops::Softmax {}, &[input(case, &[4000, 130])])
    });
}

/// Transformer layers mix serial steps, overlapping matmuls and temporaries that share memory.
#[test]
fn a_chain_of_steps() {
    let [tokens, heads, head_dim] = [200, 8, 32];
    let hidden = heads * head_dim;
    for format in [Format::F32, Format::Int16] {
        let sample = sample(format, |case| {
            let mut x = input(case, &[tokens, hidden]);
            for _ in 0..3 {
                let normed = norm(case, x, false);
                let qkv = [(); 3].map(|()| {
                    let y = normed.matmul(weight(case, &[hidden, hidden]) * 0.05);
                    y.reshape(&dims(&[tokens, heads, head_dim])).move_axis(1, 0)
                });
                let attended = attention(case, Sequences::Dense, &qkv);
                x = x + attended.move_axis(0, 1).reshape(&dims(&[tokens, hidden]));
                let up = norm(case, x, true).matmul(weight(case, &[hidden, 3 * hidden]) * 0.05);
                x = x + up
                    .unary(UnaryFn::Tanh)
                    .matmul(weight(case, &[3 * hidden, hidden]) * 0.05);
            }
            x
        });
        check_sample(&sample, "matmul");
    }
}

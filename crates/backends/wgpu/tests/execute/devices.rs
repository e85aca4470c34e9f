//! What differs between GPUs, and the limits that they have.

use std::time::Instant;

use schwann_compiler::{Format, Precision};
use schwann_ir::ops::{self, Reduction};
use schwann_ir::{DType, Dim, Tensor, evaluate};
use schwann_runtime::{Cancellation, RunControl, RunError, StepTime};
use schwann_wgpu::Restrictions;

use crate::contexts;
use crate::harness::{Case, Sample, for_each_adjusted_case, for_each_case};
use crate::kernels::{convolution, epilogue, top_k};

const BASIC: Restrictions = Restrictions {
    is_basic: true,
    binding_len: None,
    subgroup_doublings: 0,
    fragment: None,
    submission_work: None,
};

fn timed(sample: &Sample) -> Vec<StepTime> {
    let mut times = Vec::new();
    let control = RunControl {
        times: Some(&mut times),
        ..RunControl::default()
    };
    sample
        .executable(contexts::best(1))
        .run_with(&sample.inputs, &sample.sizes, control)
        .unwrap();
    times
}

/// `rows` times a frozen matrix.
fn layer(rows: usize, format: Format) -> Sample {
    let case = Case::new(0);
    let x = case.input(DType::F32, &[case.symbol(rows), 200_i64.into()]);
    case.builder.output(
        "y",
        x.matmul(case.weight(DType::F32, &[200_i64.into(), 130_i64.into()])),
    );
    Sample {
        precision: Precision {
            weighted: format,
            ..Precision::default()
        },
        tolerance: 1e-3,
        ..case.finish()
    }
}

fn kernel_of(sample: &Sample) -> String {
    sample.check("a layer");
    let [step] = &timed(sample)[..] else {
        panic!("a layer is one step")
    };
    assert!(
        step.time.end > step.time.start
            && step.flops == 2 * 200 * step.shape.iter().product::<usize>() as u64
    );
    step.kernel.clone()
}

#[test]
fn a_profile_says_which_steps_use_tensor_cores() {
    assert_eq!(kernel_of(&layer(70, Format::F32)), "matmul");
    assert_eq!(kernel_of(&layer(3, Format::Fp16)), "matvec");
    let device = contexts::restrict(Restrictions::default());
    if device.backend().matmul_format(Format::Auto, true) == Format::Fp16 {
        assert_eq!(kernel_of(&layer(70, Format::Auto)), "matmul_fp16_tensor");
    } else {
        let is_lavapipe =
            std::env::var("VK_DRIVER_FILES").is_ok_and(|files| files.contains("target/lavapipe"));
        assert!(
            !is_lavapipe,
            "the lavapipe of `scripts/lavapipe` has cooperative matrices"
        );
        // Written past the test harness, which would hide it.
        std::io::Write::write_all(
            &mut std::io::stderr(),
            b"NOT TESTED: this GPU lacks cooperative matrices\n",
        )
        .unwrap();
    }
    contexts::restrict(BASIC);
    assert_eq!(kernel_of(&layer(70, Format::Fp16)), "matmul_fp16");
    assert_eq!(kernel_of(&layer(70, Format::Auto)), "matmul");
}

#[test]
fn tensor_cores_suit_any_number_of_subgroups_and_each_fragment() {
    for fragment in [8, 16] {
        for subgroup_doublings in 0..3 {
            let device = contexts::restrict(Restrictions {
                subgroup_doublings,
                fragment: Some(fragment),
                ..Restrictions::default()
            });
            let has_tensor_cores =
                device.backend().matmul_format(Format::Auto, true) == Format::Fp16;
            let kernel = kernel_of(&layer(70, Format::Auto));
            assert_eq!(kernel == "matmul_fp16_tensor", has_tensor_cores);
        }
    }
}

#[test]
fn fp16_without_tensor_cores() {
    contexts::restrict(BASIC);
    let fp16 = |sample: &mut Sample| {
        sample.precision.weighted = Format::Fp16;
        sample.precision.computed = Format::Fp16;
        sample.tolerance = 3e-3;
    };
    for_each_adjusted_case(
        "conv_fp16",
        12,
        |case| convolution(case, case.pick(&[1, 2]), [16, 17]),
        fp16,
    );
}

#[test]
fn indices_need_no_arithmetic_on_int64() {
    contexts::restrict(BASIC);
    for_each_case("gather", 10, |case| {
        let indices = case.given(
            &[case.dim(3)],
            Tensor::new(&[3], vec![-1_i64, 0, 4]).unwrap(),
        );
        case.tensor(
            case.pick(&[DType::F32, DType::I64]),
            &[case.dim(5), case.any_dim(9)],
        )
        .gather(0, indices)
    });
    let x = Tensor::new(&[2], vec![1_i64 << 40, -3]).unwrap();
    assert_eq!(
        Sample::parse("fn(x: int64[n]) { y = mul(x, x) return y = y }", vec![x]).check("int64"),
        ["reference mul"]
    );
}

#[test]
fn sorting_needs_no_arithmetic_on_its_type() {
    use DType::{BF16, Bool, F16, F64, I8, I16, I64, U8, U16, U32, U64};
    contexts::restrict(BASIC);
    for dtype in [F16, BF16, F64, I8, I16, I64, Bool, U8, U16, U32, U64] {
        for_each_case("argsort", 1, |case| top_k(case, dtype, [2, 300], None));
    }
}

#[test]
fn what_is_larger_than_one_binding_is_split() {
    contexts::restrict(Restrictions {
        binding_len: Some(16 << 10),
        ..Restrictions::default()
    });
    for_each_case("matmul", 12, |case| {
        let table = case.weight(DType::F32, &[150_i64.into(), 70_i64.into()]);
        let rows = case.pick(&[1, 40]);
        let ids =
            Tensor::new(&[rows], (0..rows as i64).map(|row| 149 - 3 * row).collect()).unwrap();
        let logits = table
            .gather(0, case.given(&[case.dim(rows)], ids))
            .matmul(table.transpose_matrix())
            * 0.02;
        if case.flip() {
            logits
        } else {
            logits
                .unary(ops::UnaryFn::Floor)
                .cast(DType::I16)
                .cast(DType::F32)
                * 0.0
                + logits
        }
    });
    for_each_case("copy", 6, |case| {
        case.tensor(
            case.pick(&[DType::U8, DType::I64]),
            &[case.dim(3), case.dim(2000)],
        )
        .transpose_matrix()
    });
}

#[test]
fn a_run_may_take_several_submissions() {
    contexts::restrict(Restrictions {
        submission_work: Some(1),
        ..Restrictions::default()
    });
    let text = "fn(x: float32[n, n], i: int64[m]) {
        a = gather(x, i, axis=0) b = matmul(a, x) c = softmax(b) y = matmul(c, x) return y = y
    }";
    let sample = |index: i64| {
        let x = Case::new(0).random(DType::F32, &[20_i64.into(), 20_i64.into()]);
        Sample::parse(text, vec![x, Tensor::new(&[2], vec![3, index]).unwrap()])
    };
    sample(19).check("several submissions");
    let times = timed(&sample(19));
    let kernels: Vec<&str> = times.iter().map(|step| step.kernel.as_str()).collect();
    assert_eq!(kernels, ["gather", "attention"]);
    assert!(times.is_sorted_by_key(|step| step.time.start));

    let faulty = sample(20);
    let outcome = faulty
        .executable(contexts::best(1))
        .run(&faulty.inputs, &faulty.sizes);
    assert!(outcome.unwrap_err().to_string().contains("20"));
}

#[test]
fn more_workgroups_than_one_axis_holds() {
    for_each_case("softmax", 1, |case| {
        case.builder.apply(
            ops::Softmax {},
            &[case.input(DType::F32, &[case.symbol(140_000), case.symbol(2)])],
        )
    });
}

/// Some drivers end a loop after 65,535 rounds.
#[test]
fn long_loops_reach_their_end() {
    let long = |case: &Case| -> Dim { case.dim(70_000) };
    for_each_case("scan_", 1, |case| {
        case.input(DType::I32, &[long(case)]).cumsum(0)
    });
    for_each_case("scatter", 1, |case| {
        let operands = [
            case.input(DType::I32, &[case.dim(2)]),
            case.input(DType::I64, &[long(case)]),
            case.input(DType::I32, &[long(case)]),
        ];
        case.builder.apply(
            ops::Scatter {
                axis: 0,
                update: ops::Update::Add,
            },
            &operands,
        )
    });
}

#[test]
fn long_reductions_take_two_steps() {
    for_each_case("reduce_", 8, |case| {
        let x = case.floats(&[case.dim(2), case.dim(case.pick(&[0, 20_000]))]);
        epilogue(
            case,
            (x * x)
                .reduce(
                    case.pick(&[Reduction::Sum, Reduction::Max]),
                    case.pick(&[&[1][..], &[0, 1]]),
                )
                .max(x.scalar(0.0)),
        )
    });
}

#[test]
fn a_run_finds_the_first_nan_and_keeps_to_its_deadline() {
    let text = r#"fn(x: float32[n]) { a = softmax(x) b = sub(x, a) c = log(b) @ "culprit" y = softmax(c) return y = y }"#;
    let sample = Sample::parse(text, vec![Tensor::new(&[2], vec![-1.0_f32, 5.0]).unwrap()]);
    let executable = sample.executable(contexts::best(1));
    let failure = |control| {
        executable
            .run_with(&sample.inputs, &sample.sizes, control)
            .unwrap_err()
    };
    assert!(
        failure(RunControl {
            finds_nan: true,
            ..RunControl::default()
        })
        .to_string()
        .contains("culprit")
    );
    let cancellation = Cancellation {
        deadline: Some(Instant::now()),
        is_abandoned: None,
    };
    assert_eq!(
        failure(RunControl {
            cancellation,
            ..RunControl::default()
        }),
        RunError::Cancelled
    );
    assert!(executable.run(&sample.inputs, &sample.sizes).is_ok());
}

/// Each row of the result is held to the reference by itself, so that a huge row hides no other.
#[test]
fn auto_keeps_the_range_of_float32() {
    const SIDE: usize = 70;
    let scaled_rows = |case: &Case, scales: [f32; 3]| {
        let mut values = case
            .random(DType::F32, &[SIDE, SIDE].map(Dim::from))
            .to_vec::<f32>()
            .unwrap();
        for (index, value) in values.iter_mut().enumerate() {
            *value *= scales[index / SIDE % 3];
        }
        Tensor::new(&[SIDE, SIDE], values).unwrap()
    };
    let pairs = [
        ([1.0, 1e6, 1e30], [1.0; 3]),
        ([1e-7; 3], [1.0; 3]),
        ([1.0; 3], [1e5, 1e7, 1e6]),
        ([1.0; 3], [1e-9; 3]),
    ];
    for (left_scales, right_scales) in pairs {
        for is_frozen in [true, false] {
            let case = Case::new(0);
            let shape = [SIDE, SIDE].map(Dim::from);
            let left = case.given(&shape, scaled_rows(&case, left_scales));
            let columns = scaled_rows(&case, right_scales);
            let right = if is_frozen {
                case.weight(DType::F32, &shape)
            } else {
                case.given(&shape, columns.clone())
            };
            case.builder
                .output("y", left.matmul(right.transpose_matrix()));
            let mut sample = case.finish();
            sample.precision = Precision {
                weighted: Format::Auto,
                computed: Format::Auto,
                ..Precision::default()
            };
            for weight in sample.weights.values_mut() {
                *weight = columns.clone();
            }

            let expected = evaluate(
                &sample.graph,
                &sample.inputs,
                &sample.sizes,
                &sample.weights,
            )
            .unwrap();
            let expected = expected[0].tensor().unwrap().floats();
            let found = sample.run_everywhere()[0][0].floats();
            for (found, expected) in found.chunks(SIDE).zip(expected.chunks(SIDE)) {
                let error: f64 = found
                    .iter()
                    .zip(expected)
                    .map(|(a, b)| (a - b).powi(2))
                    .sum();
                let norm: f64 = expected.iter().map(|value| value * value).sum();
                assert!(
                    error <= 1e-6 * norm,
                    "{left_scales:?} by {right_scales:?}: {found:?} for {expected:?}"
                );
            }
        }
    }
}

/// With the constants in sight, fast math may regroup this into `(x + 1e10) * mask - 1e10`.
#[test]
fn a_large_constant_does_not_swallow_a_value() {
    let case = Case::new(0);
    let shape = [Dim::from(4_usize)];
    let given = |values: [f32; 4]| case.given(&shape, Tensor::new(&[4], values.to_vec()).unwrap());
    let x = given([0.5, -3.0, 7.0, 2.0]);
    let mask = given([1.0, 1.0, 0.0, 1.0]);
    case.builder
        .output("y", x * mask + (mask.scalar(1.0) - mask) * -1e10);
    let found = case.finish().run_everywhere()[0][0].floats();
    assert_eq!(found, [0.5, -3.0, -1e10, 2.0]);
}

/// Adding and subtracting 1.5 * 2^23 rounds to an integer, unless the driver cancels the two.
#[test]
fn a_fused_formula_keeps_its_order() {
    let case = Case::new(0);
    let values = Tensor::new(&[3], vec![0.4_f32, -3.3, 7.7]).unwrap();
    let x = case.given(&[Dim::from(3_usize)], values);
    case.builder.output("y", (x + 12582912.0) - 12582912.0);
    let found = case.finish().run_everywhere()[0][0].floats();
    assert_eq!(found, [0.0, -3.0, 8.0]);
}

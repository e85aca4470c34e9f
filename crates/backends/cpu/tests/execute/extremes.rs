//! Subnormal, huge and non-finite numbers. Each result is held to the reference by itself, since
//! one of these would hide all others in a distance.

use schwann_ir::ops::{self, Reduction, UnaryFn};
use schwann_ir::{DType, Datum, Dim, Expr, Tensor, evaluate};

use crate::contexts;
use crate::harness::{Case, Sample};

fn given<'g>(case: &'g Case, shape: &[usize], values: Vec<f32>) -> Expr<'g> {
    let dims: Vec<Dim> = shape.iter().map(|&size| size.into()).collect();
    case.given(&dims, Tensor::new(shape, values).unwrap())
}

/// Each result must be as finite as the reference's, and within 1e-4 of it or within `slack`.
fn check_each(sample: &Sample, slack: f64) {
    let expected = evaluate(
        &sample.graph,
        &sample.inputs,
        &sample.sizes,
        &sample.weights,
    )
    .unwrap();
    for outputs in sample.run_everywhere() {
        for ((found, expected), port) in outputs.iter().zip(&expected).zip(sample.graph.outputs()) {
            let pairs = found
                .floats()
                .into_iter()
                .zip(expected.tensor().unwrap().floats());
            for (index, (found, expected)) in pairs.enumerate() {
                let is_near = (found - expected).abs() <= slack.max(1e-4 * expected.abs());
                let is_right = if expected.is_finite() {
                    is_near
                } else {
                    !found.is_finite()
                };
                assert!(
                    is_right,
                    "element {index} of `{}` is {found:e}, not {expected:e}",
                    port.name
                );
            }
        }
    }
}

fn kernels_of(sample: &Sample) -> Vec<String> {
    contexts::kernels(sample.executable(contexts::best(1)).plan())
}

const SMALLEST: f64 = 1.5e-45;

#[test]
fn subnormals_count_in_elementwise_operators_and_reductions() {
    let case = Case::new(0);
    let x = given(
        &case,
        &[2, 20],
        (0..40).map(|index| index as f32 * 1e-40).collect(),
    );
    case.builder.output("guarded", x / (x + 1e-38));
    case.builder.output("raised", x * 1e30);
    case.builder.output("root", x.unary(UnaryFn::Sqrt));
    case.builder.output("logarithm", x.unary(UnaryFn::Log));
    case.builder.output("sums", x.reduce(Reduction::Sum, &[1]));
    case.builder
        .output("largest", x.reduce(Reduction::Max, &[0]));
    check_each(&case.finish(), SMALLEST);
}

#[test]
fn exp_underflows_through_the_subnormals() {
    let case = Case::new(0);
    let powers = (0..120)
        .map(|index| -(index as f32))
        .chain([-1e4, f32::NEG_INFINITY]);
    let x = given(&case, &[122], powers.collect());
    case.builder.output("exp", x.unary(UnaryFn::Exp));
    case.builder
        .output("softmax", case.builder.apply(ops::Softmax {}, &[x]));
    let sample = case.finish();
    check_each(&sample, SMALLEST);
    for outputs in sample.run_everywhere() {
        assert!(
            outputs
                .iter()
                .all(|output| output.floats()[110..] == [0.0; 12])
        );
    }
}

#[test]
fn subnormals_count_in_the_epilogue_of_a_matmul() {
    for rows in [1, 13] {
        let case = Case::new(0);
        let zeros = given(&case, &[rows, 40], vec![0.0; rows * 40]);
        let tiny = given(
            &case,
            &[rows, 33],
            (0..rows * 33).map(|index| index as f32 * 1e-41).collect(),
        );
        let matmul = || zeros.matmul(case.weight(DType::F32, &[40_i64.into(), 33_i64.into()]));
        case.builder.output("residual", matmul() + tiny);
        case.builder.output("guard", matmul() + 1e-38);
        case.builder
            .output("floor", matmul().max(tiny.scalar(1e-40)));
        check_each(&case.finish(), 0.0);
    }
}

/// A matmul changes its way of computing once it has met a subnormal.
#[test]
fn a_subnormal_in_another_row_changes_no_bit() {
    let case = Case::new(0);
    let [x, bias] = [&[7_i64, 50][..], &[30]].map(|shape| {
        let shape: Vec<Dim> = shape.iter().map(|&size| size.into()).collect();
        case.input(DType::F32, &shape)
    });
    case.builder.output(
        "y",
        x.matmul(case.weight(DType::F32, &[50_i64.into(), 30_i64.into()])) + bias,
    );
    let mut sample = case.finish();
    let before = sample.run_everywhere();
    let mut values = sample.inputs[0].tensor().unwrap().to_vec::<f32>().unwrap();
    values[349] = 1e-40;
    sample.inputs[0] = Datum::Tensor(Tensor::new(&[7, 50], values).unwrap());
    for (before, after) in before.iter().zip(sample.run_everywhere()) {
        assert_eq!(before[0].floats()[..180], after[0].floats()[..180]);
    }
}

/// A convolution of an image with one wild pixel in the middle and one in a corner.
fn with_wild_pixels(wild: f32, side: usize, filters: [usize; 4], groups: usize) -> Sample {
    let case = Case::new(0);
    let shape = [1, filters[1] * groups, side, side];
    let mut values = case
        .random(DType::F32, &shape.map(Dim::from))
        .to_vec::<f32>()
        .unwrap();
    values[5 * side + 3] = wild;
    *values.last_mut().unwrap() = wild;
    let conv = ops::Conv {
        strides: vec![1, 1],
        dilations: vec![1, 1],
        groups,
    };
    let weights = case.weight(DType::F32, &filters.map(Dim::from)) * 0.125;
    let sums = case
        .builder
        .apply(conv, &[given(&case, &shape, values), weights]);
    case.builder.output(
        "y",
        sums + case.weight(DType::F32, &[filters[0], 1, 1].map(Dim::from)),
    );
    case.finish()
}

const WILD: [f32; 5] = [1e6, 1e12, -3e38, f32::INFINITY, f32::NAN];

#[test]
fn under_winograd_a_pixel_spoils_only_its_windows() {
    // Large tiles, and then small ones.
    for (side, channels) in [(19, 44), (11, 150)] {
        for wild in WILD {
            let sample = with_wild_pixels(wild, side, [channels + 1, channels, 3, 3], 1);
            assert!(
                kernels_of(&sample)
                    .iter()
                    .any(|name| name == "winograd_input")
            );
            check_each(&sample, 1e-3);
        }
    }
}

#[test]
fn a_pixel_spoils_only_its_group() {
    for (groups, channels, filters) in [(8, 4, 4), (6, 1, 2), (2, 3, 2), (20, 2, 1)] {
        for wild in WILD {
            check_each(
                &with_wild_pixels(wild, 10, [groups * filters, channels, 3, 3], groups),
                1e-4,
            );
        }
    }
}

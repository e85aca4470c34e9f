//! Leading dimensions that are a multiple of the page size are padded, without extra copies.

use schwann_ir::ops::{self, EmptyRows, Sequences};
use schwann_ir::{DType, Dim, Expr};

use crate::contexts;
use crate::harness::Case;

/// The floats in a page.
const PAGE: usize = 1024;

/// Checks the answer, and that the first step of `kernel` has a gap in the stride of `operand`
/// along `axis`. Gives the kernels.
fn check(
    kernel: &str,
    [operand, axis]: [usize; 2],
    build: impl for<'g> Fn(&'g Case) -> Expr<'g>,
) -> Vec<String> {
    let case = Case::new(0);
    case.builder.output("y", build(&case));
    let sample = case.finish();
    let executable = sample.executable(contexts::best(1));
    let mut steps = executable
        .plan()
        .program
        .segments()
        .into_iter()
        .flat_map(|segment| &segment.steps);
    let step = steps
        .find(|step| step.compute.name().starts_with(kernel))
        .expect(kernel);
    let stride = step.operands[operand].strides[axis].as_size().unwrap();
    assert!(
        stride > PAGE && !stride.is_multiple_of(PAGE),
        "{kernel}: {:?}",
        step.operands[operand]
    );
    sample.check(kernel)
}

fn computed<'g>(case: &'g Case, shape: &[usize]) -> Expr<'g> {
    case.input(DType::F32, &dims(shape)) * 0.05
}

fn dims(sizes: &[usize]) -> Vec<Dim> {
    sizes.iter().map(|&size| size.into()).collect()
}

fn convolve<'g>(case: &'g Case, x: Expr<'g>, filters: [usize; 4], stride: usize) -> Expr<'g> {
    let conv = ops::Conv {
        strides: vec![stride; 2],
        dilations: vec![1, 1],
        groups: 1,
    };
    case.builder
        .apply(conv, &[x, case.weight(DType::F32, &dims(&filters))])
}

#[test]
fn before_a_matmul() {
    let kernels = check("matmul", [1, 0], |case| {
        computed(case, &[7, PAGE]).matmul(case.weight(DType::F32, &dims(&[PAGE, 5])))
    });
    assert_eq!(kernels, ["mul", "matmul"]);
    check("matmul", [1, 0], |case| {
        case.input(DType::F32, &dims(&[PAGE, 7]))
            .transpose_matrix()
            .matmul(case.weight(DType::F32, &dims(&[PAGE, 5])))
    });
}

#[test]
fn before_a_convolution() {
    for (channels, stride) in [(PAGE, 1), (PAGE / 2, 2)] {
        let kernels = check("conv+max", [1, 3], |case| {
            let wide = convolve(case, computed(case, &[1, 1, 5, 5]), [channels, 1, 1, 1], 1);
            let y = convolve(case, wide, [4, channels, 1, 1], stride);
            y.max(y.scalar(0.0))
        });
        assert!(
            kernels.windows(2).any(|pair| pair == ["conv", "conv+max"]),
            "{kernels:?}"
        );
    }
}

#[test]
fn between_the_transforms_of_winograd() {
    check("winograd_matmul", [1, 3], |case| {
        convolve(case, computed(case, &[1, 256, 10, 10]), [64, 256, 3, 3], 1)
    });
}

#[test]
fn before_and_after_attention() {
    fn layer(case: &Case) -> Expr<'_> {
        let heads = || {
            computed(case, &[7, PAGE])
                .reshape(&dims(&[7, 16, PAGE / 16]))
                .move_axis(1, 0)
        };
        let empty_rows = EmptyRows::Nan;
        let sequences = Sequences::Dense;
        let attention = ops::Attention {
            scale: 0.4,
            causal: false,
            masking: false,
            empty_rows,
            sequences,
        };
        let joined = case
            .builder
            .apply(attention, &[heads(), heads(), heads()])
            .move_axis(0, 1);
        joined
            .reshape(&dims(&[7, PAGE]))
            .matmul(case.weight(DType::F32, &dims(&[PAGE, 5])))
    }
    check("attention", [1, 1], layer);
    assert_eq!(
        check("matmul", [1, 0], layer),
        ["mul", "mul", "mul", "attention", "matmul"]
    );
}

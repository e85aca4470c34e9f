//! Matmuls and convolutions of `f32` whose operands are rounded.

use schwann_compiler::{Format, Precision};
use schwann_ir::{DType, Datum, Dim, Sizes, Tensor, ops};
use schwann_runtime::Executable;

use crate::contexts;
use crate::harness::{Case, Sample, for_each_adjusted_case};
use crate::kernels::{any_shape, convolution, epilogue};

/// The formats, each with its error bound on random operands.
const FORMATS: [(Format, f64); 6] = [
    (Format::Bf16, 2e-2),
    (Format::Fp16, 3e-3),
    (Format::Tf32, 3e-3),
    (Format::Fp8E4M3, 0.25),
    (Format::Int16, 1e-3),
    (Format::Int8, 6e-2),
];

fn everywhere(format: Format) -> Precision {
    Precision {
        weighted: format,
        computed: format,
        ..Precision::default()
    }
}

fn in_format((format, tolerance): (Format, f64)) -> impl Fn(&mut Sample) {
    move |sample| (sample.precision, sample.tolerance) = (everywhere(format), tolerance)
}

#[test]
fn matmul() {
    for format in FORMATS {
        let kernel = if matches!(format.0, Format::Int16 | Format::Int8) {
            "matmul_int"
        } else {
            "matmul"
        };
        for_each_adjusted_case(
            kernel,
            50,
            |case| {
                let batch = any_shape(case, &[2, 3]);
                let m = case.any_dim(17);
                let [k, n] = [&[0, 1, 16, 17, 35, 64, 130], &[16, 17, 33, 48, 64, 65, 70]]
                    .map(|sizes| case.dim(case.pick(sizes)));
                let right = [if case.flip() { &batch[..] } else { &[] }, &[k.clone(), n]].concat();
                epilogue(
                    case,
                    (case.floats(&[&batch[..], &[m, k]].concat()) * 0.1)
                        .matmul(case.floats(&right)),
                )
            },
            in_format(format),
        );
    }
}

#[test]
fn matmul_of_transposed_operands() {
    for_each_adjusted_case(
        "quantize",
        30,
        |case| {
            let batch = any_shape(case, &[2]);
            let [m, k, n] = [&[2, 17, 40][..], &[2, 7, 35, 130], &[16, 21, 1100]]
                .map(|sizes| case.dim(case.pick(sizes)));
            let [left, right] =
                [[k.clone(), m], [n, k]].map(|own| case.floats(&[&batch[..], &own].concat()));
            (left * 0.1)
                .transpose_matrix()
                .matmul(right.transpose_matrix())
        },
        in_format(
            FORMATS
                .into_iter()
                .find(|(format, _)| *format == Format::Int16)
                .unwrap(),
        ),
    );
}

#[test]
fn conv() {
    for format in FORMATS {
        let kernel = if matches!(format.0, Format::Int16 | Format::Int8) {
            "conv_int"
        } else {
            "conv"
        };
        for_each_adjusted_case(
            kernel,
            20,
            |case| {
                convolution(
                    case,
                    case.pick(&[1, 1, 2]),
                    [case.pick(&[3, 16, 21]), case.pick(&[16, 17])],
                )
            },
            in_format(format),
        );
    }
}

#[test]
fn a_norm_quantizes_its_own_rows() {
    for format in FORMATS
        .into_iter()
        .filter(|(format, _)| matches!(format, Format::Int16 | Format::Int8))
    {
        for_each_adjusted_case(
            "layer_norm+quantize",
            12,
            |case| {
                let row = [case.dim(case.pick(&[16, 35, 130]))];
                let x = case.floats(&[any_shape(case, &[2, 17]), row.to_vec()].concat());
                let normal = case.builder.apply(
                    ops::Norm {
                        centered: true,
                        eps: 0.1,
                    },
                    &[x, case.floats(&row), case.floats(&row)],
                );
                normal.matmul(case.floats(&[row[0].clone(), row[0].clone()])) + normal
            },
            in_format(format),
        );
    }
}

/// A matmul of any size, compiled once for each kind of context.
struct CompiledMatmul(Vec<Executable>);

impl CompiledMatmul {
    fn new(format: Format) -> Self {
        let text = "fn(x: float32[m, k], w: float32[k, 16]) { y = matmul(x, w) return y = y }";
        let sample = Sample {
            precision: everywhere(format),
            ..Sample::parse(text, Vec::new())
        };
        Self(
            contexts::kinds()
                .into_iter()
                .map(|mut alike| sample.executable(alike.remove(0)))
                .collect(),
        )
    }

    /// On each context, `rows` by 16 columns that all hold `column`.
    fn of(&self, rows: &[Vec<f32>], column: &[f32]) -> Vec<Vec<f64>> {
        let x = Tensor::new(&[rows.len(), column.len()], rows.concat()).unwrap();
        let w = Tensor::new(
            &[column.len(), 16],
            column.iter().flat_map(|&value| [value; 16]).collect(),
        )
        .unwrap();
        let inputs = [x, w].map(Datum::Tensor);
        let outputs = self
            .0
            .iter()
            .map(|executable| executable.run(&inputs, &Sizes::default()).unwrap());
        outputs
            .map(|outputs| {
                outputs[0]
                    .tensor()
                    .unwrap()
                    .floats()
                    .into_iter()
                    .step_by(16)
                    .collect()
            })
            .collect()
    }
}

#[test]
fn sums_of_integers_cannot_overflow() {
    let matmuls =
        [(Format::Int16, 0.02), (Format::Int8, 0.1)].map(|own| (own, CompiledMatmul::new(own.0)));
    // A row times itself is the worst case. A sum that wrapped would be off by more than its own
    // size.
    for len in [1, 2, 3, 16, 100, 255, 1000, 4096, 65_535, 65_536] {
        let outlier = |size: f32| {
            (0..len)
                .map(|at| if at == len / 2 { size } else { 1.0 })
                .collect::<Vec<_>>()
        };
        let alternating = (0..len)
            .map(|at| if at % 2 == 0 { 3.0 } else { -3.0 })
            .collect();
        for row in [
            vec![1.0; len],
            vec![-7e-15; len],
            vec![3e15; len],
            outlier(1e6),
            outlier(-300.0),
            alternating,
        ] {
            let exact: f64 = row.iter().map(|&value| f64::from(value).powi(2)).sum();
            for ((format, rounding), matmul) in &matmuls {
                for results in matmul.of(std::slice::from_ref(&row), &row) {
                    assert!(
                        (results[0] / exact - 1.0).abs() < *rounding,
                        "{format:?}, {len}: {results:?} for {exact}"
                    );
                }
            }
        }
    }
}

#[test]
fn sums_over_windows_cannot_overflow() {
    for (channels, side) in [(2, 3), (64, 3), (300, 5), (16, 11)] {
        let case = Case::new(0);
        let ones = |shape: [usize; 4]| {
            case.given(
                &shape.map(Dim::from),
                Tensor::new(&shape, vec![1.0_f32; shape.iter().product()]).unwrap(),
            )
        };
        let conv = ops::Conv {
            strides: vec![1, 1],
            dilations: vec![1, 1],
            groups: 1,
        };
        case.builder.output(
            "y",
            case.builder.apply(
                conv,
                &[
                    ones([1, channels, side, side]),
                    ones([16, channels, side, side]),
                ],
            ),
        );
        let kernels = Sample {
            precision: everywhere(Format::Int16),
            tolerance: 4e-3,
            ..case.finish()
        }
        .check("ones");
        assert!(
            kernels
                .iter()
                .any(|kernel| kernel.starts_with(contexts::counterpart("conv_int16"))),
            "{kernels:?}"
        );
    }
}

#[test]
fn a_row_does_not_depend_on_its_neighbours() {
    let case = Case::new(0);
    let [row, column] = [0; 2].map(|_| {
        case.random(DType::F32, &[200_i64.into()])
            .to_vec::<f32>()
            .unwrap()
    });
    for (format, _) in FORMATS {
        let matmul = CompiledMatmul::new(format);
        let among = matmul.of(
            &[
                row.clone(),
                vec![1e20; 200],
                vec![0.0; 200],
                vec![f32::NAN; 200],
                vec![f32::INFINITY; 200],
            ],
            &column,
        );
        // A GPU chooses its kernel, and so the order of its sums, by the number of rows.
        let is_gpu = contexts::best(1).device.is_some();
        let copies = vec![row.clone(); if is_gpu { 5 } else { 1 }];
        for (alone, among) in matmul.of(&copies, &column).into_iter().zip(among) {
            assert!(
                alone[0] == among[0] && among[2] == 0.0 && among[3].is_nan() && among[4].is_nan(),
                "{format:?}: {among:?}"
            );
        }
    }
}

#[test]
fn every_context_rounds_as_the_format_says() {
    let ones = vec![1.0; 16];
    let first = |value: f32| [[&[value], &[0.0; 15][..]].concat()];
    for (format, value, rounded) in [
        (Format::Bf16, 257.0, 256.0),
        (Format::Fp16, 2049.0, 2048.0),
        (Format::F32, 2049.0, 2049.0),
    ] {
        let results = CompiledMatmul::new(format).of(&first(value), &ones);
        assert!(
            results.iter().all(|results| *results == [rounded]),
            "{format:?}"
        );
    }
    let row: Vec<f32> = (0..200).map(|at| (at as f32).sin()).collect();
    for format in [Format::Int16, Format::Int8] {
        let results = CompiledMatmul::new(format).of(std::slice::from_ref(&row), &row);
        assert!(
            results
                .iter()
                .all(|result| (result[0] / results[0][0] - 1.0).abs() < 1e-4),
            "{results:?}"
        );
    }
}

#[test]
fn tf32_rounds_ties_away_from_zero() {
    let device = contexts::best(1).device;
    if device.is_some_and(|device| device.cuda_ordinal().is_some()) {
        // cuBLASLt may keep all bits in so small a product. CUDA's own tests have a large one.
        return;
    }
    let rows = [2049.0, -2049.0, 2048.9, 2049.1].map(|value| [&[value], &[0.0; 15][..]].concat());
    for results in CompiledMatmul::new(Format::Tf32).of(&rows, &[1.0; 16]) {
        assert_eq!(results, [2050.0, -2050.0, 2048.0, 2050.0]);
    }
}

#[test]
fn fp8_scales_each_row_to_448_and_rounds_ties_to_even() {
    // Each row's scale is 4, and the column picks its second element.
    let cases = [
        (17.0, 16.0),
        (19.0, 20.0),
        (-17.1, -18.0),
        (2.5 / 512.0, 2.0 / 512.0),
        (0.4 / 512.0, 0.0),
    ];
    let rows = cases.map(|(value, _)| [&[-4.0 * 448.0, 4.0 * value], &[0.0; 14][..]].concat());
    let column = [&[0.0, 448.0], &[0.0; 14][..]].concat();
    for results in CompiledMatmul::new(Format::Fp8E4M3).of(&rows, &column) {
        assert_eq!(results, cases.map(|(_, rounded)| 4.0 * rounded * 448.0));
    }
}

#[test]
fn casts_of_fp8_are_exact() {
    let fp8 = DType::F8E4M3FN;
    let codes: Vec<u8> = (0..=u8::MAX).collect();
    let codes = Tensor::from_bytes(fp8, &[codes.len()], codes).unwrap();
    // Every value, every tie and its neighbours, and what is out of range.
    let mut values = vec![464.0, 464.1, -1e30, 1e-30, f32::INFINITY];
    for pair in codes.floats().windows(2) {
        let tie = pair[0].midpoint(pair[1]) as f32;
        values.extend([pair[0] as f32, tie.next_down(), tie, tie.next_up()]);
    }

    let case = Case::new(0);
    let values = Tensor::new(&[values.len()], values).unwrap();
    let values = case.given(&values.ty().shape, values);
    let codes = case.given(&codes.ty().shape, codes);
    case.builder.output("narrow", values.cast(fp8));
    case.builder.output("wide", codes.cast(DType::F32));
    let sample = Sample {
        tolerance: 0.0,
        ..case.finish()
    };
    let kernels = sample.check("casts");
    assert!(kernels.iter().all(|own| own == "cast"), "{kernels:?}");
}

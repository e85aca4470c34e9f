//! cuBLASLt's products.

use std::error::Error;

use schwann_cuda::nvidia::{Activation, Blas, Gemm, GemmAddresses, Matrix, WORKSPACE_BYTES};
use schwann_ir::DType::{self, BF16, F8E4M3FN, F16, F32};

use crate::{Array, Gpu, check_all, sum_tolerance};

/// The operands' type, the output's, and whether TF32 is allowed.
const TYPES: [(DType, DType, bool); 6] = [
    (F32, F32, false),
    (F32, F32, true),
    (BF16, BF16, false),
    (BF16, F32, false),
    (F16, F16, false),
    (F16, F32, false),
];

/// A matrix with `gap` unused elements after each contiguous row, or column if it is `transposed`.
fn matrix(rows: usize, columns: usize, transposed: bool, gap: usize) -> Matrix {
    if transposed {
        return Matrix {
            batch_stride: columns * (rows + gap),
            row_stride: 1,
            column_stride: rows + gap,
        };
    }
    Matrix {
        batch_stride: rows * (columns + gap),
        row_stride: columns + gap,
        column_stride: 1,
    }
}

fn dense([batches, rows, columns, k_len]: [usize; 4], types: (DType, DType, bool)) -> Gemm {
    Gemm {
        batches,
        rows,
        columns,
        k_len,
        left: matrix(rows, k_len, false, 0),
        right: matrix(columns, k_len, false, 0),
        output: matrix(rows, columns, false, 0),
        operand_type: types.0,
        output_type: types.1,
        tf32: types.2,
        bias: None,
        residual: None,
        activation: Activation::None,
        alpha: 1.0_f32.to_bits(),
        alignment: 256,
    }
}

fn index(matrix: Matrix, batch: usize, row: usize, column: usize) -> usize {
    batch * matrix.batch_stride + row * matrix.row_stride + column * matrix.column_stride
}

fn activate(activation: Activation, x: f64) -> f64 {
    let scale = std::f64::consts::FRAC_2_PI.sqrt();
    match activation {
        Activation::None => x,
        Activation::Relu => x.max(0.0),
        Activation::GeluTanh => 0.5 * x * (1.0 + (scale * (x + 0.044715 * x.powi(3))).tanh()),
    }
}

fn check_products(cases: &[Gemm]) {
    let Some(gpu) = Gpu::open() else { return };
    let blas = Blas::new(&gpu.context).unwrap();
    let workspace = gpu.allocate(WORKSPACE_BYTES);
    check_all(cases, |gemm, captures| {
        check(&gpu, &blas, workspace.address(), gemm, captures)
    });
}

fn check(
    gpu: &Gpu,
    blas: &Blas,
    workspace: u64,
    gemm: &Gemm,
    captures: bool,
) -> Result<(), Box<dyn Error>> {
    let mut rng = fastrand::Rng::with_seed(1);
    let len = |matrix, rows: usize, columns: usize| {
        index(matrix, gemm.batches - 1, rows - 1, columns - 1) + 1
    };
    let mut random = |dtype, len| Array::random(gpu, dtype, len, gemm.alignment, &mut rng);
    let left = random(gemm.operand_type, len(gemm.left, gemm.rows, gemm.k_len));
    let right = random(gemm.operand_type, len(gemm.right, gemm.columns, gemm.k_len));
    let bias = random(gemm.output_type, gemm.columns);
    let residual_len = gemm
        .residual
        .map_or(0, |residual| len(residual, gemm.rows, gemm.columns));
    let residual = random(gemm.output_type, residual_len);
    let output_len = len(gemm.output, gemm.rows, gemm.columns);
    let output = Array::new(
        gpu,
        gemm.output_type,
        &vec![f32::NAN; output_len],
        gemm.alignment,
    );

    let plan = blas.plan(gemm)?.ok_or("there is no plan")?;
    let addresses = GemmAddresses {
        left: left.address(),
        right: right.address(),
        output: output.address(),
        bias: bias.address(),
        residual: residual.address(),
        workspace,
    };
    // SAFETY: the arrays are as the product describes them.
    gpu.run(captures, || unsafe {
        blas.launch(&gpu.stream, &plan, &addresses)
    })?;

    let mut expected = vec![f64::NAN; output_len];
    let mut largest_sum = 0.0_f64;
    for b in 0..gemm.batches {
        for m in 0..gemm.rows {
            for n in 0..gemm.columns {
                let term =
                    |k| left.at(index(gemm.left, b, m, k)) * right.at(index(gemm.right, b, n, k));
                let sum: f64 = (0..gemm.k_len).map(term).sum();
                let mut value = sum * f64::from(f32::from_bits(gemm.alpha));
                largest_sum = largest_sum.max(value.abs());
                if gemm.bias.is_some() {
                    value += bias.at(n);
                }
                if let Some(matrix) = gemm.residual {
                    value += residual.at(index(matrix, b, m, n));
                }
                expected[index(gemm.output, b, m, n)] = activate(gemm.activation, value);
            }
        }
    }
    // In FP8 the partial sums of tensor cores are short, which costs about as much as TF32.
    let is_coarse = gemm.tf32 || gemm.operand_type == F8E4M3FN;
    let mut tolerance = sum_tolerance(gemm.k_len, is_coarse);
    // In a batch, cuBLASLt may round to the output's type before it adds the bias.
    if gemm.batches > 1 && gemm.bias.is_some() {
        tolerance += output.epsilon() * largest_sum;
    }
    Ok(output.compare(gpu, &expected, tolerance)?)
}

#[test]
fn each_matrix_may_be_transposed() {
    let mut cases = Vec::new();
    for types in TYPES {
        for ([rows, columns, k_len], gap) in [([24, 40, 56], 8), ([5, 7, 3], 2)] {
            for transposes in 0..8 {
                cases.push(Gemm {
                    left: matrix(rows, k_len, transposes & 1 != 0, gap),
                    right: matrix(columns, k_len, transposes & 2 != 0, gap),
                    output: matrix(rows, columns, transposes & 4 != 0, gap),
                    ..dense([1, rows, columns, k_len], types)
                });
            }
        }
    }
    check_products(&cases);
}

fn check_epilogues(activation: Activation) {
    let mut cases = Vec::new();
    for types in TYPES {
        for sizes @ [_, rows, columns, _] in [[1, 33, 64, 48], [2, 5, 7, 9], [1, 1, 40, 32]] {
            for bias in [None, Some(types.1)] {
                for residual in [None, Some(matrix(rows, columns, false, 8))] {
                    cases.push(Gemm {
                        bias,
                        residual,
                        activation,
                        alpha: 0.5_f32.to_bits(),
                        ..dense(sizes, types)
                    });
                }
            }
        }
    }
    check_products(&cases);
}

#[test]
fn bias_and_residual_are_added() {
    check_epilogues(Activation::None);
}

#[test]
fn relu_comes_last() {
    check_epilogues(Activation::Relu);
}

#[test]
fn gelu_comes_last() {
    check_epilogues(Activation::GeluTanh);
}

#[test]
fn batches_may_share_matrices_and_start_anywhere() {
    let mut cases = Vec::new();
    for types in TYPES {
        let gemm = dense([3, 16, 24, 32], types);
        let with_stride = |matrix, batch_stride| Matrix {
            batch_stride,
            ..matrix
        };
        cases.extend([
            Gemm {
                left: with_stride(gemm.left, 0),
                ..gemm
            },
            Gemm {
                right: with_stride(gemm.right, 0),
                ..gemm
            },
            Gemm {
                residual: Some(with_stride(gemm.output, 0)),
                ..gemm
            },
            Gemm {
                left: with_stride(gemm.left, 513),
                ..gemm
            },
            Gemm {
                output: with_stride(gemm.output, 385),
                ..gemm
            },
            Gemm {
                bias: Some(types.1),
                alignment: 4,
                ..gemm
            },
            Gemm {
                bias: Some(types.1),
                alignment: 16,
                ..gemm
            },
        ]);
    }
    check_products(&cases);
}

#[test]
fn axes_of_size_one_have_any_stride() {
    let mut cases = Vec::new();
    for types in TYPES {
        for ones in 1..8 {
            let [rows, columns, k_len] = [1, 2, 4].map(|bit| if ones & bit != 0 { 1 } else { 8 });
            let strided = |rows, columns| Matrix {
                batch_stride: 0,
                row_stride: if rows == 1 { 0 } else { columns },
                column_stride: if columns == 1 { 0 } else { 1 },
            };
            cases.push(Gemm {
                left: strided(rows, k_len),
                right: strided(columns, k_len),
                output: strided(rows, columns),
                bias: Some(types.1),
                ..dense([1, rows, columns, k_len], types)
            });
        }
    }
    check_products(&cases);
}

#[test]
fn long_sums_stay_in_f32() {
    check_products(&TYPES.map(|types| dense([1, 8, 16, 8192], types)));
}

#[test]
fn tf32_rounds_to_the_nearest() {
    // Large enough that cuBLASLt chooses tensor cores.
    const SIDE: usize = 256;
    let Some(gpu) = Gpu::open() else { return };
    let blas = Blas::new(&gpu.context).unwrap();
    let square = |element: &dyn Fn(usize) -> f32| (0..SIDE * SIDE).map(element).collect::<Vec<_>>();
    // TF32 has the even numbers here. None of these is a tie.
    let values = square(&|at| 2048.25 + (at % 61) as f32 * 0.5);
    let identity = square(&|at| f32::from(at % (SIDE + 1) == 0));
    let expected: Vec<f64> = (values.iter())
        .map(|&value| f64::from((value / 2.0).round() * 2.0))
        .collect();

    let [left, right, output] =
        [values, identity, square(&|_| f32::NAN)].map(|own| Array::new(&gpu, F32, &own, 256));
    let workspace = gpu.allocate(WORKSPACE_BYTES);
    let addresses = GemmAddresses {
        left: left.address(),
        right: right.address(),
        output: output.address(),
        bias: 0,
        residual: 0,
        workspace: workspace.address(),
    };
    let gemm = dense([1, SIDE, SIDE, SIDE], (F32, F32, true));
    let plan = blas.plan(&gemm).unwrap().unwrap();
    // SAFETY: the arrays are as the product describes them.
    let launch = || unsafe { blas.launch(&gpu.stream, &plan, &addresses) };
    gpu.run(false, launch).unwrap();
    output.compare(&gpu, &expected, 0.0).unwrap();
}

#[test]
fn fp8_takes_any_number_of_rows() {
    let Some(gpu) = Gpu::open() else { return };
    let mut cases = Vec::new();
    for output_type in [F32, BF16] {
        let types = (F8E4M3FN, output_type, false);
        for sizes in [
            [1, 1, 16, 16],
            [1, 33, 48, 80],
            [3, 7, 32, 64],
            [1, 8, 16, 8192],
        ] {
            cases.push(dense(sizes, types));
        }
        let gemm = dense([2, 32, 48, 64], types);
        cases.push(Gemm {
            left: matrix(32, 64, false, 16),
            right: Matrix {
                batch_stride: 0,
                ..gemm.right
            },
            alignment: 16,
            ..gemm
        });
        cases.push(Gemm {
            output: matrix(32, 48, true, 0),
            ..gemm
        });
    }
    if gpu.context.card().capability >= (8, 9) {
        return check_products(&cases);
    }
    let blas = Blas::new(&gpu.context).unwrap();
    assert!(cases.iter().all(|gemm| blas.plan(gemm).unwrap().is_none()));
}

#[test]
fn fp8_in_other_layouts_has_no_plan() {
    let Some(gpu) = Gpu::open() else { return };
    let blas = Blas::new(&gpu.context).unwrap();
    let types = (F8E4M3FN, F32, false);
    let gemm = dense([1, 32, 32, 32], types);
    for refused in [
        dense([1, 32, 32, 24], types),
        dense([1, 32, 17, 32], types),
        Gemm {
            left: matrix(32, 32, true, 0),
            ..gemm
        },
        Gemm {
            right: matrix(32, 32, false, 8),
            ..gemm
        },
        Gemm {
            alignment: 8,
            ..gemm
        },
        Gemm {
            bias: Some(F32),
            ..gemm
        },
        Gemm {
            output_type: F8E4M3FN,
            ..gemm
        },
    ] {
        assert!(blas.plan(&refused).unwrap().is_none(), "{refused:?}");
    }
}

#[test]
fn what_cublaslt_cannot_express_has_no_plan() {
    let Some(gpu) = Gpu::open() else { return };
    let blas = Blas::new(&gpu.context).unwrap();
    let gemm = dense([2, 8, 8, 8], TYPES[2]);
    let transposed = matrix(8, 8, true, 0);
    for refused in [
        Gemm { k_len: 0, ..gemm },
        Gemm {
            left: Matrix {
                column_stride: 2,
                ..gemm.left
            },
            ..gemm
        },
        Gemm {
            left: Matrix {
                row_stride: 0,
                ..gemm.left
            },
            ..gemm
        },
        Gemm {
            output: Matrix {
                batch_stride: 0,
                ..gemm.output
            },
            ..gemm
        },
        Gemm {
            output: transposed,
            bias: Some(BF16),
            ..gemm
        },
        Gemm {
            residual: Some(transposed),
            ..gemm
        },
        Gemm {
            bias: Some(F32),
            ..gemm
        },
        Gemm {
            output_type: F16,
            ..gemm
        },
        Gemm {
            operand_type: DType::I32,
            output_type: F32,
            ..gemm
        },
    ] {
        assert!(blas.plan(&refused).unwrap().is_none(), "{refused:?}");
    }
}

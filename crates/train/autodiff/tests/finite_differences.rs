//! Checks every rule against finite differences, in `float64` on the reference evaluator.

use std::collections::BTreeMap;

use fastrand::Rng;
use schwann_autodiff::{BackwardPass, obstacles};
use schwann_ir::ops::{
    self, BinaryFn, Comparison, EmptyRows, Operators, Reduction, ScanReduction, Sequences, UnaryFn,
    Update,
};
use schwann_ir::probe::random_tensor;
use schwann_ir::{Builder, DType, Datum, Dim, Expr, Graph, Sizes, Tensor, Type, evaluate};

const SEEDS: u64 = 6;

fn dims(sizes: &[usize]) -> Vec<Dim> {
    sizes.iter().map(|&size| size.into()).collect()
}

fn integers<'g>(x: Expr<'g>, shape: &[usize], values: &[i64]) -> Expr<'g> {
    x.builder()
        .constant(Tensor::new(shape, values.to_vec()).unwrap())
}

/// The first output is a random weighted sum of what `function` gives. The others are its
/// gradients.
fn with_gradients(
    shapes: &[&[usize]],
    checkpointing: bool,
    rng: &mut Rng,
    function: &impl for<'g> Fn(&[Expr<'g>], &mut Rng) -> Expr<'g>,
) -> Graph {
    let builder = Builder::new();
    let inputs: Vec<Expr> = (0..)
        .zip(shapes)
        .map(|(place, shape)| {
            builder.input(format!("x{place}"), Type::new(DType::F64, dims(shape)))
        })
        .collect();
    let result = function(&inputs, rng);
    builder.check().unwrap();
    let weights = builder.constant(random_tensor(
        result.dtype(),
        &result.ty().static_shape().unwrap(),
        rng,
    ));
    builder.output(
        "loss",
        (result * weights)
            .reshape(&[result.ty().count()])
            .reduce(Reduction::Sum, &[0]),
    );
    let mut gradients: Vec<Expr> = inputs
        .iter()
        .map(|x| x.scalar(0.0).broadcast(&x.shape()))
        .collect();
    let pass = if checkpointing {
        BackwardPass::new(result, &inputs).with_checkpointing()
    } else {
        BackwardPass::new(result, &inputs)
    };
    pass.run(weights, &Operators::default(), |place, gradient| {
        gradients[place] = gradient
    })
    .unwrap();
    for gradient in gradients {
        builder.output("gradient", gradient);
    }
    builder.finish().unwrap()
}

fn run(graph: &Graph, inputs: &[Tensor]) -> Vec<Vec<f64>> {
    let inputs: Vec<Datum> = inputs.iter().cloned().map(Datum::Tensor).collect();
    let outputs = evaluate(graph, &inputs, &Sizes::default(), &BTreeMap::new()).unwrap();
    outputs
        .iter()
        .map(|output| output.tensor().unwrap().floats())
        .collect()
}

/// Compares each gradient with central differences along random directions.
fn check(shapes: &[&[usize]], function: impl for<'g> Fn(&[Expr<'g>], &mut Rng) -> Expr<'g>) {
    const STEP: f64 = 1e-6;
    for seed in 0..SEEDS {
        let rng = &mut Rng::with_seed(seed);
        let graph = with_gradients(shapes, seed % 2 == 1, rng, &function);
        assert_eq!(Graph::parse(&graph.to_string()).unwrap().verify(), Ok(()));
        let inputs: Vec<Tensor> = shapes
            .iter()
            .map(|shape| random_tensor(DType::F64, shape, rng))
            .collect();
        for (place, gradient) in run(&graph, &inputs)[1..].iter().enumerate() {
            let direction = random_tensor(DType::F64, shapes[place], rng).floats();
            let [ahead, behind] = [STEP, -STEP].map(|step| {
                let mut moved = inputs.clone();
                let own = inputs[place].floats().into_iter().zip(&direction);
                moved[place] = Tensor::from_floats(
                    DType::F64,
                    shapes[place],
                    own.map(|(x, along)| x + step * along),
                );
                run(&graph, &moved)[0][0]
            });
            let measured = (ahead - behind) / (2.0 * STEP);
            let derived = gradient
                .iter()
                .zip(&direction)
                .map(|(a, b)| a * b)
                .sum::<f64>();
            assert!(
                (measured - derived).abs() <= 1e-6 * (1.0 + measured.abs()),
                "seed {seed}, x{place}: {derived}, not {measured}\n{graph:#}"
            );
        }
    }
}

#[test]
fn unary_operators() {
    for &function in UnaryFn::ALL
        .iter()
        .filter(|&&function| function != UnaryFn::Not)
    {
        check(&[&[7]], |x, _| match function {
            UnaryFn::Sqrt | UnaryFn::Log => (x[0] + 2.5).unary(function),
            UnaryFn::Asin | UnaryFn::Acos => (x[0] * 0.4).unary(function),
            _ => x[0].unary(function),
        });
    }
}

#[test]
fn binary_operators_with_broadcasts() {
    for &function in BinaryFn::ALL
        .iter()
        .filter(|function| !matches!(function, BinaryFn::And | BinaryFn::Or | BinaryFn::Xor))
    {
        check(&[&[2, 1, 4], &[3, 1]], |x, _| {
            (x[0] + 2.5).binary(function, x[1] + 2.5)
        });
        check(&[&[9]], |x, _| {
            (x[0] + 2.5).binary(function, x[0].scalar(2.0))
        });
        check(&[&[9]], |x, _| (x[0] + 2.5).binary(function, x[0] + 2.5));
    }
}

#[test]
fn a_branch_that_is_not_taken_may_be_infinite() {
    check(&[&[20], &[20]], |x, _| {
        let is_positive = x[0].scalar(0.1).compare(Comparison::Less, x[0]);
        let clipped = x[0].max(x[0].scalar(0.0));
        is_positive.select(
            clipped.unary(UnaryFn::Log) + x[0].unary(UnaryFn::Sqrt) + x[1] / clipped,
            x[1],
        )
    });
}

#[test]
fn casts_and_detaching() {
    let builder = Builder::new();
    let x = builder.input("x", Type::new(DType::F64, dims(&[2])));
    let y = x.cast(DType::F32) * x.detach().cast(DType::F32) + x.cast(DType::I32).cast(DType::F32);
    builder.output(
        "gradient",
        schwann_autodiff::pull_back(y, y.scalar(1.0).broadcast(&y.shape()), &[x]).unwrap()[0]
            .unwrap(),
    );
    assert_eq!(
        run(
            &builder.finish().unwrap(),
            &[Tensor::new(&[2], vec![1.5, -3.0]).unwrap()]
        ),
        [[1.5, -3.0]]
    );
}

#[test]
fn movement() {
    check(&[&[2, 3, 4]], |x, _| {
        x[0].transpose(&[2, 0, 1])
            .reshape(&dims(&[8, 3]))
            .transpose_matrix()
    });
    check(&[&[2, 3]], |x, _| {
        x[0].pad(&dims(&[1, 0]), &dims(&[2, 3]), 5.0)
    });
    check(&[&[2, 3], &[2, 1]], |x, _| {
        x[0].builder().concat(&[x[0], x[1], x[0]], 1)
    });
    for (start, len, step) in [
        (0, 9, 1),
        (2, 3, 1),
        (1, 3, 3),
        (8, 9, -1),
        (7, 3, -2),
        (4, 1, 5),
        (3, 0, 1),
    ] {
        check(&[&[2, 9, 2]], |x, _| {
            x[0].slice(
                1,
                &Dim::from(start as usize),
                &Dim::from(len as usize),
                step,
            )
        });
    }
    for (size, stride, dilation) in [(1, 1, 1), (3, 1, 1), (2, 2, 1), (3, 2, 2), (2, 4, 1)] {
        check(&[&[2, 9, 2]], |x, _| {
            x[0].windows(1, size, stride, dilation)
        });
    }
    for axis in 0..2 {
        check(&[&[3, 4]], |x, _| {
            x[0].gather(axis, integers(x[0], &[2, 2], &[2, 0, -1, 2]))
        });
        check(&[&[3, 4]], |x, _| {
            x[0].gather(axis, integers(x[0], &[], &[1]))
        });
    }
}

#[test]
fn slices_that_cover_an_axis_or_overlap() {
    for starts in [[0, 2, 4], [4, 0, 2], [0, 1, 4]] {
        check(&[&[3, 6]], |x, _| {
            let [a, b, c] =
                starts.map(|start: usize| x[0].slice(1, &start.into(), &2_usize.into(), 1));
            a * b + c
        });
    }
}

#[test]
fn reductions_and_scans() {
    for axes in [&[0][..], &[1, 2], &[0, 1, 2]] {
        for &reduction in Reduction::ALL.iter() {
            check(&[&[2, 3, 2]], |x, _| x[0].reduce(reduction, axes));
        }
    }
    for (&reduction, axis) in ScanReduction::ALL
        .iter()
        .flat_map(|reduction| [(reduction, 0), (reduction, 1)])
    {
        check(&[&[4, 3]], |x, _| {
            x[0].builder().apply(ops::Scan { reduction, axis }, x)
        });
    }
    // Each element comes twice, so all extremes are ties.
    check(&[&[5]], |x, _| {
        x[0].builder()
            .concat(&[x[0], x[0]], 0)
            .reduce(Reduction::Max, &[0])
    });
}

#[test]
fn products_with_zeros_among_their_factors() {
    let gradient = |values: Vec<f64>, function: for<'g> fn(Expr<'g>) -> Expr<'g>| {
        let builder = Builder::new();
        let x = builder.input("x", Type::new(DType::F64, dims(&[4])));
        let y = function(x);
        builder.output(
            "gradient",
            schwann_autodiff::pull_back(y, y.scalar(1.0).broadcast(&y.shape()), &[x]).unwrap()[0]
                .unwrap(),
        );
        run(
            &builder.finish().unwrap(),
            &[Tensor::new(&[4], values).unwrap()],
        )
        .remove(0)
    };
    assert_eq!(
        gradient(vec![2.0, 0.0, 3.0, 4.0], |x| x
            .reduce(Reduction::Product, &[0])),
        [0.0, 24.0, 0.0, 0.0]
    );
    assert_eq!(
        gradient(vec![2.0, 0.0, 3.0, 0.0], |x| x
            .reduce(Reduction::Product, &[0])),
        [0.0; 4]
    );
    let running: for<'g> fn(Expr<'g>) -> Expr<'g> = |x| {
        x.builder().apply(
            ops::Scan {
                reduction: ScanReduction::Product,
                axis: 0,
            },
            &[x],
        )
    };
    assert_eq!(
        gradient(vec![2.0, 0.0, 3.0, 0.0], running),
        [1.0, 8.0, 0.0, 0.0]
    );
}

#[test]
fn scatters_with_repeated_indices() {
    for &update in Update::ALL {
        check(&[&[2, 4], &[2, 3]], |x, _| {
            x[0].builder().apply(
                ops::Scatter { axis: 1, update },
                &[x[0], integers(x[0], &[3], &[3, 0, -1]), x[1]],
            )
        });
        check(&[&[4, 2], &[5, 2]], |x, _| {
            x[0].builder().apply(
                ops::Scatter { axis: 0, update },
                &[x[0], integers(x[0], &[5], &[3, 0, -1, 3, 1]), x[1]],
            )
        });
    }
}

#[test]
fn matmuls() {
    check(&[&[3, 4], &[4, 5]], |x, _| x[0].matmul(x[1]));
    check(&[&[2, 3, 4], &[5, 4]], |x, _| {
        x[0].matmul(x[1].transpose_matrix())
    });
    check(&[&[2, 1, 3, 4], &[3, 4, 2]], |x, _| x[0].matmul(x[1]));
    check(&[&[3, 3]], |x, _| {
        x[0].matmul(x[0]).matmul(x[0].transpose_matrix())
    });
}

#[test]
fn convolutions() {
    for (filters, groups) in [
        ([3, 4, 3, 2], 1),
        ([4, 2, 1, 1], 2),
        ([4, 1, 3, 2], 4),
        ([8, 1, 2, 2], 4),
    ] {
        check(&[&[2, 4, 7, 6], &filters], |x, rng| {
            let [strides, dilations] =
                [3, 2].map(|most| vec![rng.usize(1..=most), rng.usize(1..=most)]);
            let [before, after] = [(); 2].map(|()| dims(&[0, 0, rng.usize(..4), rng.usize(..2)]));
            x[0].builder().apply(
                ops::Conv {
                    strides,
                    dilations,
                    groups,
                },
                &[x[0].pad(&before, &after, 0.0), x[1]],
            )
        });
    }
    check(&[&[1, 2, 8], &[3, 2, 3]], |x, _| {
        x[0].builder().apply(
            ops::Conv {
                strides: vec![2],
                dilations: vec![1],
                groups: 1,
            },
            x,
        )
    });
}

#[test]
fn composites() {
    for flag in [false, true] {
        check(&[&[9]], |x, _| {
            x[0].builder().apply(ops::Gelu { tanh: flag }, x)
        });
        check(&[&[9]], |x, _| {
            x[0].builder()
                .apply(ops::Swish { hard: flag }, &[x[0] * 2.0])
        });
        check(&[&[2, 3, 5], &[5], &[5]], |x, _| {
            x[0].builder().apply(
                ops::Norm {
                    centered: flag,
                    eps: 0.01,
                },
                x,
            )
        });
        check(&[&[3, 5], &[5], &[3, 5]], |x, _| {
            x[0].builder().apply(
                ops::NormBackward {
                    centered: flag,
                    eps: 0.01,
                },
                x,
            )
        });
    }
    check(&[&[3, 5]], |x, _| x[0].builder().apply(ops::Softmax {}, x));
    check(&[&[3, 5]], |x, _| {
        x[0].builder().apply(
            ops::CrossEntropy {},
            &[x[0], integers(x[0], &[3, 1], &[4, 0, -2])],
        )
    });
}

#[test]
fn attention_with_a_fixed_mask_a_learned_bias_or_narrower_values() {
    fn attention(rng: &mut Rng) -> ops::Attention {
        ops::Attention {
            scale: 0.7,
            causal: rng.bool(),
            masking: true,
            empty_rows: EmptyRows::Zeros,
            sequences: Sequences::Dense,
        }
    }
    check(&[&[2, 4, 3], &[2, 5, 3], &[2, 5, 3]], |x, rng| {
        x[0].builder().apply(attention(rng), x)
    });
    check(&[&[2, 4, 3], &[2, 5, 3], &[2, 5, 2]], |x, rng| {
        x[0].builder().apply(attention(rng), x)
    });
    check(&[&[4, 3], &[3, 3], &[3, 3], &[4, 3]], |x, rng| {
        x[0].builder().apply(attention(rng), x)
    });
    check(&[&[4, 3]], |x, rng| {
        let is_seen = x[0]
            .builder()
            .constant(random_tensor(DType::Bool, &[4, 4], rng));
        x[0].builder().apply(
            attention(rng),
            &[
                x[0],
                x[0],
                x[0],
                is_seen.select(x[0].scalar(0.0), x[0].scalar(-1e35)),
            ],
        )
    });
}

#[test]
fn checkpointing_repeats_the_matmuls_of_all_segments_but_the_last() {
    fn deep<'g>(x: &[Expr<'g>], _: &mut Rng) -> Expr<'g> {
        (0..16).fold(x[0], |y, _| y + y.matmul(x[1]).unary(UnaryFn::Tanh) * 0.3)
    }
    check(&[&[2, 3], &[3, 3]], deep);
    let [plain, lean] = [false, true].map(|checkpointing| {
        let graph = with_gradients(
            &[&[2, 3], &[3, 3]],
            checkpointing,
            &mut Rng::with_seed(0),
            &deep,
        );
        graph
            .nodes()
            .iter()
            .filter(|node| node.op.name() == "matmul")
            .count()
    });
    assert!(
        plain == 48 && (56..64).contains(&lean),
        "{plain} and {lean}"
    );
}

#[test]
fn an_operator_without_a_gradient_is_named() {
    let text = "fn(x: float32[2]) {
        y = custom(x, domain=mine, name=Snake, keys=[], values=[], results=[float32[2]]) @ first
        return y = y
    }";
    let graph = Graph::parse(text).unwrap();
    let builder = Builder::new();
    let inputs = graph.declare_inputs(&builder);
    let y = graph.inline(&builder, &inputs).unwrap()[0];
    let error = schwann_autodiff::pull_back(y, y, &inputs).err().unwrap();
    assert!(
        error
            .to_string()
            .starts_with("`Snake` at `first` has no gradient")
    );
    assert_eq!(obstacles(&graph, &Operators::default()), [error]);
}

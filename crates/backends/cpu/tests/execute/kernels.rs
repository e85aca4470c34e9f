//! Each kernel, with odd, empty, strided and broadcast operands.

use schwann_ir::ops::{self, BinaryFn, Comparison, EmptyRows, Reduction, Sequences, UnaryFn};
use schwann_ir::{DType, Dim, Expr, Tensor};

use crate::contexts;
use crate::harness::{Case, Sample, for_each_case};

pub fn any_shape(case: &Case, limits: &[usize]) -> Vec<Dim> {
    let rank = case.rng.borrow_mut().usize(1..=limits.len());
    limits[limits.len() - rank..]
        .iter()
        .map(|&most| case.any_dim(most))
        .collect()
}

fn any_axis(case: &Case, x: Expr) -> usize {
    case.rng.borrow_mut().usize(..x.rank())
}

/// A few of the operators that follow a matmul in real models.
pub fn epilogue<'g>(case: &'g Case, mut y: Expr<'g>) -> Expr<'g> {
    for _ in 0..case.pick(&[0, 1, 2, 3, 7]) {
        y = match case.pick(&[
            "add", "add", "mul", "scale", "relu", "cap", "gelu", "swish", "sub",
        ]) {
            "add" => case.floats(&y.shape()) + y,
            "mul" => y * case.floats(&y.shape()),
            "scale" => y * 0.3,
            "relu" => y.max(y.scalar(0.0)),
            "cap" => y.min(y.scalar(6.0)),
            "gelu" => case.builder.apply(ops::Gelu { tanh: case.flip() }, &[y]),
            "swish" => y * y.unary(UnaryFn::Sigmoid),
            _ => case.floats(&y.shape()) - y,
        };
    }
    y
}

#[test]
fn matmul() {
    for_each_case("matmul+", 200, |case| {
        let batch = any_shape(case, &[2, 3]);
        let [m, k, n] = [33, 70, 70].map(|most| case.any_dim(most));
        let right_batch = if case.flip() { &batch[..] } else { &[] };
        let left = case.floats(&[&batch[..], &[m, k.clone()]].concat());
        epilogue(
            case,
            left.matmul(case.floats(&[right_batch, &[k, n]].concat())),
        )
    });
}

#[test]
fn matmul_in_several_row_and_k_blocks() {
    for_each_case("matmul", 12, |case| {
        let [m, k, n] = case
            .pick(&[[7, 3200, 20], [530, 9, 130], [1, 900, 333], [270, 800, 5]])
            .map(|size| case.dim(size));
        epilogue(
            case,
            (case.floats(&[m, k.clone()]) * 0.05).matmul(case.floats(&[k, n])),
        )
    });
}

#[test]
fn two_matmuls_that_meet_keep_their_own_epilogues() {
    let case = Case::new(0);
    let rows = case.symbol(5);
    let layer = || {
        let x = case.input(DType::F32, &[rows.clone(), 8_i64.into()]);
        x.matmul(case.weight(DType::F32, &[8_i64.into(), 16_i64.into()]))
            + case.weight(DType::F32, &[16_i64.into()])
    };
    let sum = layer() + layer();
    case.builder.output("y", sum.max(sum.scalar(0.0)));
    assert_eq!(
        case.finish().check("shortcut"),
        ["matmul+add", "matmul+add+add+max"]
    );
}

pub fn convolution<'g>(case: &'g Case, groups: usize, [channels, filters]: [usize; 2]) -> Expr<'g> {
    let space = case.pick(&[1, 2, 2, 3]);
    let small = |choices: &[usize]| (0..space).map(|_| case.pick(choices)).collect::<Vec<_>>();
    let window = small(&[1, 2, 3]);
    let strides = small(&[1, 1, 2, 3]);
    let dilations = small(&[1, 1, 2]);
    let sizes = small(if space == 3 { &[5, 6] } else { &[5, 7, 10] })
        .into_iter()
        .map(|size| case.dim(size));
    let x = case.floats(
        &[case.any_dim(2), case.dim(groups * channels)]
            .into_iter()
            .chain(sizes)
            .collect::<Vec<_>>(),
    );
    let padding = || {
        [0, 0]
            .into_iter()
            .chain(small(&[0, 1]))
            .map(Dim::from)
            .collect::<Vec<_>>()
    };
    let filters = case.floats(
        &[groups * filters, channels]
            .into_iter()
            .chain(window)
            .map(Dim::from)
            .collect::<Vec<_>>(),
    );
    epilogue(
        case,
        case.builder.apply(
            ops::Conv {
                strides,
                dilations,
                groups,
            },
            &[x.pad(&padding(), &padding(), 0.0), filters],
        ),
    )
}

#[test]
fn conv() {
    for_each_case("conv+", 80, |case| {
        convolution(
            case,
            case.pick(&[1, 1, 2, 6]),
            [case.pick(&[1, 3, 5]), case.pick(&[1, 4, 17])],
        )
    });
}

#[test]
fn winograd_conv() {
    for_each_case("winograd_output+", 10, |case| {
        let [inputs, outputs] = case
            .pick(&[[32, 33], [35, 32]])
            .map(|size: usize| Dim::from(size));
        let [height, width] = case
            .pick(&[[1, 1], [2, 19], [4, 8], [7, 5]])
            .map(|size| case.symbol(size));
        let x = case.floats(&[case.any_dim(2), inputs.clone(), height, width]) * 0.1;
        let filters = case.weight(DType::F32, &[outputs, inputs, 3_i64.into(), 3_i64.into()]);
        let padding = [0_i64, 0, 1, 1].map(Dim::from);
        let conv = ops::Conv {
            strides: vec![1, 1],
            dilations: vec![1, 1],
            groups: 1,
        };
        epilogue(
            case,
            case.builder
                .apply(conv, &[x.pad(&padding, &padding, 0.0), filters]),
        )
    });
}

#[test]
fn winograd_conv_of_a_small_image() {
    for_each_case("winograd_output", 1, |case| {
        let x = case.floats(&[1_i64, 200, 9, 9].map(Dim::from)) * 0.1;
        let conv = ops::Conv {
            strides: vec![1, 1],
            dilations: vec![1, 1],
            groups: 1,
        };
        epilogue(
            case,
            case.builder.apply(
                conv,
                &[
                    x,
                    case.weight(DType::F32, &[210_i64, 200, 3, 3].map(Dim::from)),
                ],
            ),
        )
    });
}

#[test]
fn depthwise_conv() {
    for_each_case("depthwise_conv+", 60, |case| {
        convolution(case, case.pick(&[2, 7, 16, 35]), [1, 1])
    });
}

/// Lines of fewer points than a group has, of whole groups, and of groups that overlap.
#[test]
fn depthwise_conv_along_a_line() {
    for_each_case("depthwise_conv+", 40, |case| {
        let [taps, stride] = case.pick(&[[3, 1], [3, 2], [5, 1], [5, 2], [7, 1]]);
        let groups = case.pick(&[3, 16, 21]);
        let width = (case.pick(&[6, 7, 9, 14, 20]) - 1) * stride + taps;
        let x = case.floats(&[Dim::ONE, groups.into(), case.dim(3), case.dim(width)]);
        let filters = case.floats(&[groups, 1, 2, taps].map(Dim::from));
        let conv = ops::Conv {
            strides: vec![1, stride],
            dilations: vec![1, 1],
            groups,
        };
        epilogue(case, case.builder.apply(conv, &[x, filters]))
    });
}

#[test]
fn pooling() {
    for_each_case("pool_", 60, |case| {
        let x = case
            .floats(&[case.any_dim(2), case.dim(9), case.dim(17), case.any_dim(33)])
            .move_axis(3, 1);
        let padding = [0_i64, 0, 1, 1].map(Dim::from);
        let windows = x.pad(&padding, &padding, -1.0).windows(2, 3, 2, 1).windows(
            3,
            2,
            case.pick(&[1, 2]),
            2,
        );
        windows.reduce(case.pick(&[Reduction::Max, Reduction::Sum]), &[4, 5])
    });
}

#[test]
fn reductions() {
    for_each_case("reduce_", 200, |case| {
        let x = case.floats(&any_shape(case, &[3, 9, 70]));
        let reduction = case.pick(Reduction::ALL);
        let axes: Vec<usize> = (0..x.rank()).filter(|_| case.flip()).collect();
        // Sums that cancel and products that vanish have no relative accuracy.
        if reduction == Reduction::Product {
            x * 0.01 + 1.0
        } else {
            x + 1.0
        }
        .reduce(reduction, &axes)
    });
}

/// Small whole numbers, which have ties and exact totals in every type.
fn whole_numbers<'g>(case: &'g Case, dtype: DType, shape: &[Dim]) -> Expr<'g> {
    case.floats(shape).unary(UnaryFn::Floor).cast(dtype)
}

#[test]
fn reductions_of_integers_and_booleans() {
    for_each_case("reduce_", 100, |case| {
        let x = case.tensor(
            case.pick(&[DType::I32, DType::I64, DType::Bool]),
            &any_shape(case, &[3, 9, 33]),
        );
        let reduction = case.pick(if x.dtype() == DType::Bool {
            &[Reduction::Max, Reduction::Min]
        } else {
            Reduction::ALL
        });
        x.reduce(
            reduction,
            &(0..x.rank()).filter(|_| case.flip()).collect::<Vec<_>>(),
        )
    });
}

#[test]
fn scans_and_sorting() {
    fn numbers(case: &Case) -> Expr<'_> {
        whole_numbers(
            case,
            case.pick(&[DType::F32, DType::I32, DType::I64]),
            &any_shape(case, &[3, 9, 33]),
        )
    }
    for_each_case("scan_", 60, |case| {
        let x = numbers(case);
        let reduction = case.pick(&[ops::ScanReduction::Sum, ops::ScanReduction::Product]);
        case.builder.apply(
            ops::Scan {
                reduction,
                axis: any_axis(case, x),
            },
            &[x],
        )
    });
    for_each_case("argsort", 60, |case| {
        let x = numbers(case);
        let x = if x.dtype().is_float() {
            x.unary(UnaryFn::Sqrt)
        } else {
            x
        };
        case.builder.apply(
            ops::ArgSort {
                descending: case.flip(),
            },
            &[x],
        )
    });
}

#[test]
fn scans_of_long_rows() {
    for_each_case("scan_", 100, |case| {
        let len = case.dim(case.pick(&[129, 1187, 4096, 8193, 12_288, 20_001]));
        let shape = [case.dim(case.pick(&[1, 3])), len];
        let x = whole_numbers(
            case,
            case.pick(&[DType::F32, DType::I32, DType::I64]),
            &shape,
        );
        if case.flip() {
            x.cumsum(1)
        } else {
            x.transpose_matrix().cumsum(0)
        }
    });
}

/// Rows with many ties, and with the extremes of their type.
fn keys<'g>(case: &'g Case, dtype: DType, shape: [usize; 2]) -> Expr<'g> {
    let extremes = [
        f64::NAN,
        -f64::NAN,
        f64::INFINITY,
        f64::NEG_INFINITY,
        -0.0,
        0.0,
        1e-40,
        -1e12,
    ];
    let spread = case.pick(&[3, 100_000]);
    let draw = |_| {
        let ordinary = f64::from(case.rng.borrow_mut().i32(-spread..spread));
        let extreme = case.pick(&extremes);
        let is_extreme = case.rng.borrow_mut().usize(..shape[1]) < 12;
        if is_extreme { extreme } else { ordinary }
    };
    let values = Tensor::from_floats(dtype, &shape, (0..shape[0] * shape[1]).map(draw));
    case.given(&shape.map(|size| case.dim(size)), values)
}

/// The first `count` indices of the order of each row, and all of them for `None`.
pub fn top_k(case: &Case, dtype: DType, shape: [usize; 2], count: Option<usize>) -> Expr<'_> {
    let descending = case.flip();
    let order = case
        .builder
        .apply(ops::ArgSort { descending }, &[keys(case, dtype, shape)]);
    match count {
        Some(count) => order.slice(1, &Dim::ZERO, &case.dim(count.min(shape[1])), 1),
        None => order,
    }
}

#[test]
fn sorting_and_top_k() {
    for_each_case("argsort", 160, |case| {
        let dtype = case.pick(&[DType::F32, DType::F32, DType::I32, DType::I64]);
        let len = case.pick(&[8, 60, 769, 1792, 1793, 3584, 5000, 9001, 16_000]);
        let count = case.pick(&[None, None, Some(0), Some(1), Some(50), Some(2000)]);
        top_k(case, dtype, [case.pick(&[1, 3]), len], count)
    });
}

#[test]
fn sorting_a_vocabulary() {
    for count in [None, Some(40)] {
        for_each_case("argsort", 2, |case| {
            top_k(case, DType::F32, [2, 151_936], count)
        });
    }
}

#[test]
fn scatter() {
    for_each_case("scatter", 100, |case| {
        let dtype = case.pick(&[DType::F32, DType::I64]);
        let entry = any_shape(case, &[3, 9]);
        let count = [case.any_dim(9)];
        let [data, updates] = [case.dim(4), count[0].clone()]
            .map(|len| whole_numbers(case, dtype, &[vec![len], entry.clone()].concat()));
        let indices = whole_numbers(case, DType::I64, &count);
        let axis = any_axis(case, data);
        let update = case.pick(ops::Update::ALL);
        case.builder.apply(
            ops::Scatter { axis, update },
            &[data.move_axis(0, axis), indices, updates.move_axis(0, axis)],
        )
    });
}

#[test]
fn non_max_suppression() {
    for_each_case("non_max_suppression", 60, |case| {
        let lists = any_shape(case, &[2, 3, 70]);
        // Sixteenths, whose areas are exact.
        let boxes = (case.floats(&[&lists[..], &[4_i64.into()]].concat()) * 8.0)
            .unary(UnaryFn::Floor)
            / 16.0;
        let threshold = boxes.scalar(case.pick(&[0.0, 0.25, 0.7]));
        let limit = case.pick(&[0.0, 3.0, 100.0]);
        let operands = [
            boxes,
            case.tensor(DType::Bool, &lists),
            threshold,
            case.builder.scalar(DType::I64, limit),
        ];
        case.builder.apply(ops::NonMaxSuppression {}, &operands)
    });
}

#[test]
fn random_numbers() {
    for_each_case("random", 40, |case| {
        let keys = [0; 2].map(|_| case.input(DType::I64, &[]));
        let numbers = case.builder.apply(
            ops::Random {
                shape: any_shape(case, &[3, 70, 70]),
            },
            &keys,
        );
        if case.flip() {
            numbers
        } else {
            numbers.move_axis(0, numbers.last_axis())
        }
    });
}

#[test]
fn sixteen_bit_floats_use_the_same_kernels() {
    for_each_case("matmul", 30, |case| {
        let dtype = case.pick(&[DType::F16, DType::BF16]);
        let [m, k, n] = [9, 17, 33].map(|most| case.any_dim(most));
        let product = whole_numbers(case, dtype, &[m, k.clone()]).matmul(whole_numbers(
            case,
            dtype,
            &[k, n.clone()],
        ));
        (product + case.tensor(dtype, &[n])).max(product.scalar(0.0))
    });
}

#[test]
fn softmax_and_norms() {
    for_each_case("softmax", 60, |case| {
        case.builder.apply(
            ops::Softmax {},
            &[case.floats(&any_shape(case, &[3, 70, 70])) * 20.0],
        )
    });
    for (name, centered) in [("layer_norm", true), ("rms_norm", false)] {
        for_each_case(name, 60, |case| {
            let x = case.floats(&any_shape(case, &[3, 70, 70]));
            let row = [x.dim(x.last_axis())];
            case.builder.apply(
                ops::Norm { centered, eps: 0.1 },
                &[x, case.floats(&row), case.floats(&row)],
            )
        });
    }
}

fn attention<'g>(
    case: &'g Case,
    sequences: Sequences,
    queries: Dim,
    keys: &[Dim],
    tables: &[Expr<'g>],
) -> Expr<'g> {
    let heads = any_shape(case, &[2, 2]);
    let [head_dim, width] = [17, 70].map(|most| case.any_dim(most));
    let tensor = |tokens: &[Dim], last: &Dim| {
        case.floats(&[&heads, tokens, std::slice::from_ref(last)].concat())
    };
    let queries = [queries];
    let stored = case.pick(&[DType::F32, DType::F32, DType::BF16]);
    let is_shared = case.flip();
    let [k, v] = [&head_dim, &width].map(|last| {
        let all = tensor(keys, last);
        let one_head = || {
            all.slice(
                heads.len() - 1,
                &Dim::ZERO,
                &heads[heads.len() - 1].smaller(&Dim::ONE),
                1,
            )
        };
        if is_shared { one_head() } else { all }
            .cast(stored)
            .broadcast(&all.shape())
    });
    let mut operands = [&[tensor(&queries, &head_dim), k, v], tables].concat();
    if case.flip() {
        let bias = tensor(
            &queries,
            &tables
                .get(2)
                .map_or(keys[0].clone(), |table| table.dim(1) * keys[1].clone()),
        );
        let hidden = bias.scalar(case.pick(&[f64::NEG_INFINITY, f32::MIN.into()]));
        operands.push(
            bias.compare(Comparison::Less, bias.scalar(0.0))
                .select(hidden, bias),
        );
    }
    let empty_rows = case.pick(EmptyRows::ALL);
    case.builder.apply(
        ops::Attention {
            scale: 0.4,
            causal: case.flip(),
            masking: case.flip(),
            empty_rows,
            sequences,
        },
        &operands,
    )
}

#[test]
fn dense_attention() {
    for_each_case("attention", 150, |case| {
        attention(
            case,
            Sequences::Dense,
            case.any_dim(33),
            &[case.any_dim(70)],
            &[],
        )
    });
}

#[test]
fn attention_over_many_blocks() {
    for_each_case("attention", 16, |case| {
        let [queries, keys] = case
            .pick(&[[3, 600], [30, 257], [530, 9], [100, 290]])
            .map(|size| case.dim(size));
        attention(case, Sequences::Dense, queries, &[keys], &[])
    });
}

/// Random lengths for three sequences: their offsets, and their total.
fn offsets<'g>(case: &'g Case, lengths: &[usize]) -> (Expr<'g>, Dim) {
    let mut ends = vec![0];
    for index in 0..3 {
        ends.push(ends[index] + case.pick(lengths) as i64);
    }
    let total = case.dim(ends[3] as usize);
    (
        case.given(&[case.dim(4)], Tensor::new(&[4], ends).unwrap()),
        total,
    )
}

#[test]
fn packed_attention() {
    for_each_case("attention", 40, |case| {
        let (query_offsets, queries) = offsets(case, &[0, 1, 7, 26]);
        let (key_offsets, keys) = offsets(case, &[0, 1, 7, 26]);
        attention(
            case,
            Sequences::Packed,
            queries,
            &[keys],
            &[query_offsets, key_offsets],
        )
    });
}

#[test]
fn paged_attention() {
    for_each_case("attention", 80, |case| {
        let (query_offsets, queries) = offsets(case, &[0, 1, 1, 1, 2, 7]);
        let (key_offsets, _) = offsets(case, &[0, 1, 5, 23, 30]);
        let pages: Vec<i64> = (0..18).map(|_| case.rng.borrow_mut().i64(0..7)).collect();
        let table = case.given(
            &[case.dim(3), case.dim(6)],
            Tensor::new(&[3, 6], pages).unwrap(),
        );
        attention(
            case,
            Sequences::Paged,
            queries,
            &[case.dim(7), case.dim(5)],
            &[query_offsets, key_offsets, table],
        )
    });
}

#[test]
fn grouped_query_attention_over_long_pages() {
    for_each_case("attention", 80, |case| {
        let lengths = case.pick(&[&[1][..], &[0, 1, 1, 3], &[1, 19]]);
        let (query_offsets, queries) = offsets(case, lengths);
        let (key_offsets, _) = offsets(case, &[0, 20, 65, 300, 640]);
        let pages: Vec<i64> = (0..60).map(|_| case.rng.borrow_mut().i64(0..7)).collect();
        let table = case.given(
            &[case.dim(3), case.dim(20)],
            Tensor::new(&[3, 20], pages).unwrap(),
        );
        let group = case.pick(&[1, 2, 3, 7, 20]);
        let cache = || {
            let stored = case.input(DType::F32, &[2_usize, 1, 7, 32, 8].map(Dim::from));
            stored.broadcast(&[2, group, 7, 32, 8_usize].map(Dim::from))
        };
        let q = case.floats(&[2_usize.into(), group.into(), queries, 8_usize.into()]);
        let op = ops::Attention {
            scale: 0.4,
            causal: case.flip(),
            masking: false,
            empty_rows: case.pick(EmptyRows::ALL),
            sequences: Sequences::Paged,
        };
        let operands = [q, cache(), cache(), query_offsets, key_offsets, table];
        case.builder.apply(op, &operands)
    });
}

#[test]
fn attention_refuses_tables_that_point_outside() {
    let text = "fn(q: float32[2, 4], k: float32[2, 3, 4], a: int64[2], b: int64[2], t: int64[1, 2]) {
        y = attention(q, k, k, a, b, t, scale=1.0, causal=true, masking=false, empty_rows=zeros, sequences=paged)
        return y = y
    }";
    for (queries, keys, pages, problem) in [
        (3, 6, 1, "offsets"),
        (2, -1, 1, "offsets"),
        (2, 7, 1, "no room"),
        (2, 6, 2, "index 2"),
    ] {
        let ints = |shape: &[usize], last: i64| Tensor::new(shape, vec![0, last]).unwrap();
        let zeros =
            |shape: &[usize]| Tensor::new(shape, vec![0.0_f32; shape.iter().product()]).unwrap();
        let sample = Sample::parse(
            text,
            vec![
                zeros(&[2, 4]),
                zeros(&[2, 3, 4]),
                ints(&[2], queries),
                ints(&[2], keys),
                ints(&[1, 2], pages),
            ],
        );
        let executable = sample.executable(contexts::best(1));
        let error = executable
            .run(&sample.inputs, &sample.sizes)
            .unwrap_err()
            .to_string();
        assert!(error.contains(problem), "{error}");
    }
}

#[test]
fn copies_pads_and_concatenations() {
    for_each_case("copy", 200, |case| {
        let dtype = case.pick(&[DType::F32, DType::F32, DType::U8, DType::F16, DType::I64]);
        let x = case.tensor(dtype, &any_shape(case, &[3, 70, 70]));
        let amounts = || (0..x.rank()).map(|_| case.any_dim(2)).collect::<Vec<_>>();
        match case.pick(&["pad", "concat", "reshape", "plain"]) {
            "pad" => x.pad(&amounts(), &amounts(), 3.0),
            "concat" => case
                .builder
                .concat(&[x, case.tensor(dtype, &x.shape()), x], any_axis(case, x)),
            "reshape" => x.reshape(&x.shape().into_iter().rev().collect::<Vec<_>>()),
            _ => x,
        }
    });
}

#[test]
fn long_rows_are_cut_into_pieces() {
    for_each_case("add", 8, |case| {
        case.floats(&[case.dim(3), case.dim(20_011)]) + case.floats(&[case.dim(20_011)])
    });
    for_each_case("pool_", 8, |case| {
        case.floats(&[case.dim(2), case.dim(5), case.dim(2_500)])
            .reduce(Reduction::Max, &[1])
    });
}

#[test]
fn gather() {
    for_each_case("gather", 120, |case| {
        let mut shape = any_shape(case, &[3, 9, 33]);
        let axis = case.rng.borrow_mut().usize(..shape.len());
        shape[axis] = case.dim(case.pick(&[5, 8]));
        let x = case.tensor(case.pick(&[DType::F32, DType::Bool, DType::I64]), &shape);
        let index_shape = if case.flip() {
            any_shape(case, &[3, 9])
        } else {
            Vec::new()
        };
        let indices = if case.flip() {
            case.tensor(DType::I64, &index_shape) * 7.0 - 4.0
        } else {
            case.builder.iota(&case.any_dim(5))
        };
        x.gather(axis, indices)
    });
}

#[test]
fn integer_and_boolean_fused_expressions() {
    for_each_case("", 300, |case| {
        let shape = any_shape(case, &[3, 9, 33]);
        let dtype = case.pick(&[DType::I32, DType::I64]);
        let number = || (case.floats(&shape) * 50.0).cast(dtype);
        let a = number();
        let b = number();
        let function = case.pick(
            &BinaryFn::ALL
                .iter()
                .copied()
                .filter(|&f| f != BinaryFn::Pow)
                .collect::<Vec<_>>(),
        );
        let y = a
            .unary(case.pick(&[UnaryFn::Neg, UnaryFn::Abs]))
            .binary(function, b * 2.0 + 1.0);
        let flag = a.compare(case.pick(Comparison::ALL), b).unary(UnaryFn::Not);
        let flag = flag.binary(
            case.pick(&[BinaryFn::And, BinaryFn::Or, BinaryFn::Xor]),
            case.tensor(DType::Bool, &shape),
        );
        flag.select(y, a).cast(case.pick(&[
            DType::Bool,
            DType::U8,
            DType::I32,
            DType::I64,
            DType::F32,
        ]))
    });
}

#[test]
fn casts_of_narrow_types() {
    for_each_case("mul+cast", 100, |case| {
        let x = case.floats(&any_shape(case, &[3, 70]));
        let x = case.pick(&[x * 100.0, x * 3e4, x.unary(UnaryFn::Sqrt) * 9.0, x / 0.0]);
        let narrow = x.cast(case.pick(&[
            DType::U8,
            DType::I8,
            DType::I16,
            DType::I32,
            DType::BF16,
            DType::F16,
        ]));
        if case.flip() {
            narrow
        } else {
            narrow.cast(DType::F32)
        }
    });
}

/// Checks each element by itself, since a norm over all would hide the small ones.
#[test]
fn float_functions_are_accurate_everywhere() {
    let magnitudes = (-200..=260).map(|step| 1.04_f32.powi(step)).chain([
        0.0,
        1e-20,
        1e20,
        f32::INFINITY,
        f32::NAN,
    ]);
    let x: Vec<f32> = magnitudes.flat_map(|x| [x, -x]).collect();
    let unary = UnaryFn::ALL
        .iter()
        .filter(|&&function| function != UnaryFn::Not)
        .map(|function| format!("{function}(x)"));
    let binary = ["max", "min", "div", "rem", "pow"]
        .into_iter()
        .flat_map(|name| [format!("{name}(x, z)"), format!("{name}(z, x)")]);
    for call in unary.chain(binary).chain([
        "gelu(x, tanh=false)".into(),
        "gelu(x, tanh=true)".into(),
        "swish(x, hard=false)".into(),
        "swish(x, hard=true)".into(),
    ]) {
        let inputs =
            [x.clone(), vec![1.5; x.len()]].map(|values| Tensor::new(&[x.len()], values).unwrap());
        let sample = Sample::parse(
            &format!("fn(x: float32[n], z: float32[n]) {{ y = {call} return y = y }}"),
            inputs.into(),
        );
        let expected = schwann_ir::evaluate(
            &sample.graph,
            &sample.inputs,
            &sample.sizes,
            &sample.weights,
        )
        .unwrap();
        let expected = expected[0].tensor().unwrap().floats();
        for (context, outputs) in sample.run_everywhere().into_iter().enumerate() {
            let actual = outputs[0].floats();
            for ((x, actual), expected) in x.iter().zip(actual).zip(&expected) {
                // The definitions of these cancel or underflow for negative inputs, and are NaN at
                // minus infinity.
                let is_gated = call.starts_with("gelu") || call.starts_with("swish");
                let tolerance = 1e-6 * expected.abs() + if is_gated { 4e-7 } else { 2e-38 };
                let agrees = actual == *expected
                    || (actual - expected).abs() <= tolerance
                    || actual.is_nan() && expected.is_nan();
                assert!(
                    agrees || is_gated && *x == f32::NEG_INFINITY,
                    "{call} at {x} on context {context}: {actual}, not {expected}"
                );
            }
        }
    }
}

//! The values of operators, mostly where runtimes are known to get them wrong.

use schwann_ir::{DType, Tensor};

use crate::model::*;

fn row(values: &[f32]) -> Tensor {
    floats(&[values.len()], values)
}

fn signal(values: &[f32]) -> Tensor {
    floats(&[1, 1, values.len()], values)
}

#[test]
fn integer_division_truncates() {
    let quotients = apply(
        "Div",
        17,
        &list(&[-7, 2147483647, 1 << 40]),
        &[list(&[2, 11, 11])],
        &[],
    );
    assert_eq!(quotients, list(&[-3, 195225786, 99955602525]));
}

#[test]
fn the_sign_of_a_remainder_depends_on_fmod() {
    assert_eq!(
        apply(
            "Mod",
            17,
            &list(&[-7, 7, -6, -7]),
            &[list(&[3, -3, 3, -3])],
            &[]
        ),
        list(&[2, -2, 0, -1])
    );
    assert_eq!(
        apply("Mod", 17, &row(&[-7.0]), &[row(&[3.0])], &[int("fmod", 1)]),
        row(&[-1.0])
    );
}

#[test]
fn a_power_has_the_type_of_its_base() {
    assert_eq!(
        apply("Pow", 17, &row(&[-3.0]), &[list(&[2])], &[]),
        row(&[9.0])
    );
    assert_eq!(
        apply("Pow", 17, &list(&[9]), &[row(&[0.5])], &[]),
        list(&[3])
    );
}

#[test]
fn composed_functions_are_accurate_near_zero_and_far_from_it() {
    type Case = (&'static str, fn(f64) -> f64, &'static [f32]);
    let cases: [Case; 8] = [
        (
            "Log1p",
            f64::ln_1p,
            &[1e-10, 1e-6, -0.5, -1.0, 1e30, f32::INFINITY],
        ),
        ("Expm1", f64::exp_m1, &[1e-10, -1e-6, 3.0, -200.0]),
        ("Sinh", f64::sinh, &[0.0, 1e-10, -2.0, 89.0]),
        ("Cosh", f64::cosh, &[0.0, -89.0, f32::INFINITY]),
        ("Asinh", f64::asinh, &[0.0, 1e-10, -2.0, 1e30]),
        ("Acosh", f64::acosh, &[1.0, 1.000001, 1e30]),
        ("Atanh", f64::atanh, &[1e-10, -0.5, 1.0]),
        ("Softplus", |x| x.exp().ln_1p(), &[-30.0, 0.0, 200.0]),
    ];
    for (op_type, function, points) in cases {
        for &x in points {
            assert_close(
                apply(op_type, 29, &row(&[x]), &[], &[]),
                row(&[function(x.into()) as f32]),
            );
        }
    }
}

#[test]
fn activations_follow_their_attributes() {
    let check = |op_type, opset, constants: &[Tensor], attributes: &[_], expected: [f32; 3]| {
        assert_close(
            apply(
                op_type,
                opset,
                &row(&[-2.0, 0.5, 4.0]),
                constants,
                attributes,
            ),
            row(&expected),
        );
    };
    check("Relu", 17, &[], &[], [0.0, 0.5, 4.0]);
    check(
        "LeakyRelu",
        17,
        &[],
        &[float("alpha", 2.0)],
        [-4.0, 0.5, 4.0],
    );
    check("PRelu", 17, &[row(&[0.25])], &[], [-0.5, 0.5, 4.0]);
    check("Elu", 17, &[], &[], [-0.864_664_7, 0.5, 4.0]);
    check("HardSigmoid", 17, &[], &[], [0.1, 0.6, 1.0]);
    check(
        "Gelu",
        20,
        &[],
        &[text("approximate", "tanh")],
        [-0.045_402_3, 0.345_714, 3.999_93],
    );
    check("Clip", 9, &[], &[float("max", 1.0)], [-2.0, 0.5, 1.0]);
    check(
        "Clip",
        17,
        &[floats(&[], &[0.0]), floats(&[], &[1.0])],
        &[],
        [0.0, 0.5, 1.0],
    );
    check("Dropout", 9, &[], &[float("ratio", 0.5)], [-2.0, 0.5, 4.0]);
}

#[test]
fn a_last_window_may_hang_over_the_edge_but_not_start_in_the_padding() {
    let window = |size| {
        vec![
            int_list("kernel_shape", &[size]),
            int_list("strides", &[2]),
            int_list("pads", &[1, 1]),
            int("ceil_mode", 1),
        ]
    };
    assert_eq!(
        apply(
            "MaxPool",
            17,
            &signal(&[1.0, 2.0, 3.0, 4.0, 5.0]),
            &[],
            &window(2)
        ),
        signal(&[1.0, 3.0, 5.0])
    );
    let x = signal(&[3.0, 6.0, 9.0, 12.0]);
    assert_eq!(
        apply("AveragePool", 17, &x, &[], &window(3)),
        signal(&[4.5, 9.0, 12.0])
    );
    let counting_padding = [window(3), vec![int("count_include_pad", 1)]].concat();
    assert_eq!(
        apply("AveragePool", 17, &x, &[], &counting_padding),
        signal(&[3.0, 9.0, 6.0])
    );
}

#[test]
fn pools_slide_over_every_spatial_axis() {
    let x = counting(&[1, 1, 3, 4]);
    let window = [
        int_list("kernel_shape", &[2, 2]),
        int_list("dilations", &[1, 2]),
    ];
    assert_eq!(
        apply("MaxPool", 19, &x, &[], &window),
        floats(&[1, 1, 2, 2], &[6.0, 7.0, 10.0, 11.0])
    );
    assert_eq!(
        apply("AveragePool", 19, &x, &[], &window),
        floats(&[1, 1, 2, 2], &[3.0, 4.0, 7.0, 8.0])
    );
    assert_eq!(
        apply("GlobalAveragePool", 19, &x, &[], &[]),
        floats(&[1, 1, 1, 1], &[5.5])
    );
}

#[test]
fn same_padding_puts_an_odd_entry_where_it_is_told() {
    let convolve = |x: &[f32], padding| {
        let attributes = [text("auto_pad", padding), int_list("strides", &[2])];
        apply(
            "Conv",
            17,
            &signal(x),
            &[signal(&[1.0, 1.0, 1.0]), row(&[100.0])],
            &attributes,
        )
    };
    assert_eq!(
        convolve(&[1.0, 2.0, 3.0, 4.0], "SAME_UPPER"),
        signal(&[106.0, 107.0])
    );
    assert_eq!(
        convolve(&[1.0, 2.0, 3.0, 4.0], "SAME_LOWER"),
        signal(&[103.0, 109.0])
    );
    assert_eq!(
        convolve(&[1.0, 2.0, 3.0], "SAME_LOWER"),
        signal(&[103.0, 105.0])
    );
}

#[test]
fn softmax_flattens_only_before_opset_13() {
    let zeros = floats(&[1, 2, 2], &[0.0; 4]);
    assert_eq!(
        apply("Softmax", 11, &zeros, &[], &[]),
        floats(&[1, 2, 2], &[0.25; 4])
    );
    assert_eq!(
        apply("Softmax", 13, &zeros, &[], &[]),
        floats(&[1, 2, 2], &[0.5; 4])
    );
    assert_eq!(
        apply("Softmax", 13, &zeros, &[], &[int("axis", 0)]),
        floats(&[1, 2, 2], &[1.0; 4])
    );
    assert_eq!(
        apply("LogSoftmax", 13, &row(&[1000.0, 0.0]), &[], &[]),
        row(&[0.0, -1000.0])
    );
}

#[test]
fn normalizations_take_the_right_rows() {
    let x = floats(&[1, 2, 2], &[1.0, 7.0, -5.0, 5.0]);
    let exact = [float("epsilon", 0.0)];
    let check = |op_type, constants: &[Tensor], attributes: &[_], expected: [f32; 4]| {
        assert_close(
            apply(op_type, 21, &x, constants, attributes),
            floats(&[1, 2, 2], &expected),
        );
    };
    let affine = [row(&[1.0, 2.0]), row(&[0.0, 10.0])];
    check(
        "LayerNormalization",
        &affine,
        &exact,
        [-1.0, 12.0, -1.0, 12.0],
    );
    check(
        "InstanceNormalization",
        &affine,
        &exact,
        [-1.0, 1.0, 8.0, 12.0],
    );
    check(
        "GroupNormalization",
        &affine,
        &[exact[0].clone(), int("num_groups", 2)],
        [-1.0, 1.0, 8.0, 12.0],
    );
    check(
        "SimplifiedLayerNormalization",
        &affine[..1],
        &[exact[0].clone(), int("axis", 1)],
        [0.2, 2.8, -1.0, 2.0],
    );
    let with_statistics = [affine, [row(&[1.0, 0.0]), row(&[4.0, 25.0])]].concat();
    check(
        "BatchNormalization",
        &with_statistics,
        &exact,
        [0.0, 3.0, 8.0, 12.0],
    );
}

#[test]
fn matmuls_take_vectors_and_transposes() {
    let vector = row(&[1.0, 2.0]);
    let matrix = counting(&[2, 2]);
    assert_eq!(
        apply("MatMul", 17, &vector, &[counting(&[1, 2, 2])], &[]),
        floats(&[1, 2], &[4.0, 7.0])
    );
    assert_eq!(
        apply("MatMul", 17, &matrix, &[row(&[1.0, 2.0])], &[]),
        row(&[2.0, 8.0])
    );
    assert_eq!(
        apply("MatMul", 17, &vector, &[row(&[1.0, 2.0])], &[]),
        floats(&[], &[5.0])
    );
    let attributes = [int("transA", 1), float("alpha", 2.0), float("beta", 100.0)];
    let result = apply(
        "Gemm",
        17,
        &matrix,
        &[counting(&[2, 2]), vector],
        &attributes,
    );
    assert_eq!(result, floats(&[2, 2], &[108.0, 212.0, 112.0, 220.0]));
}

#[test]
fn reductions_over_nothing_give_their_identity() {
    let nothing = counting(&[0, 2]);
    let drop = [int("keepdims", 0)];
    assert_eq!(
        apply("ReduceMax", 18, &nothing, &[list(&[0])], &drop),
        row(&[f32::NEG_INFINITY; 2])
    );
    assert_eq!(
        apply("ReduceLogSumExp", 18, &nothing, &[list(&[0])], &drop),
        row(&[f32::NEG_INFINITY; 2])
    );
    assert_eq!(
        apply("ReduceSum", 18, &nothing, &[], &drop),
        floats(&[], &[0.0])
    );
    assert_eq!(
        apply(
            "ReduceSum",
            18,
            &nothing,
            &[],
            &[int("noop_with_empty_axes", 1)]
        ),
        nothing
    );
}

#[test]
fn a_mean_of_narrow_floats_does_not_overflow() {
    let [many, one] =
        [100, 1].map(|len| Tensor::from_floats(DType::F16, &[len], vec![60000.0; len]));
    assert_eq!(
        apply("ReduceMean", 11, &many, &[], &[int_list("axes", &[-1])]),
        one
    );
}

#[test]
fn ties_go_to_the_first_or_the_last_position() {
    let x = row(&[1.0, 5.0, 5.0, 1.0]);
    assert_eq!(apply("ArgMax", 17, &x, &[], &[]), list(&[1]));
    assert_eq!(
        apply(
            "ArgMin",
            17,
            &x,
            &[],
            &[int("select_last_index", 1), int("keepdims", 0)]
        ),
        ints(&[], &[3])
    );
    assert_eq!(
        apply("ArgMax", 17, &row(&[1.0, f32::NAN]), &[], &[]),
        list(&[1])
    );
}

#[test]
fn running_sums_go_either_way() {
    let sums = |attributes: &[_]| {
        apply(
            "CumSum",
            17,
            &list(&[1, 2, 3]),
            &[ints(&[], &[-1])],
            attributes,
        )
    };
    assert_eq!(sums(&[]), list(&[1, 3, 6]));
    assert_eq!(
        sums(&[int("exclusive", 1), int("reverse", 1)]),
        list(&[5, 3, 0])
    );
}

#[test]
fn indices_wrap_and_are_checked_on_each_axis() {
    let x = counting(&[2, 3]);
    assert_eq!(
        apply("GatherND", 17, &x, &[ints(&[2, 2], &[-1, 0, 0, -1])], &[]),
        row(&[3.0, 2.0])
    );
    assert_eq!(
        apply(
            "GatherND",
            17,
            &x,
            &[ints(&[2, 1], &[2, 0])],
            &[int("batch_dims", 1)]
        ),
        row(&[2.0, 3.0])
    );
    let by_column = [int("axis", 1)];
    assert_eq!(
        apply(
            "GatherElements",
            17,
            &x,
            &[ints(&[2, 1], &[-1, 1])],
            &by_column
        ),
        floats(&[2, 1], &[2.0, 4.0])
    );

    for (op_type, attributes) in [("GatherND", &[][..]), ("GatherElements", &by_column)] {
        let module = single(
            op_type,
            17,
            (&x, true),
            &[ints(&[1, 2], &[0, 3])],
            attributes,
        )
        .import();
        assert_mentions(
            &run(&module, &[&x]).unwrap_err().to_string(),
            &[op_type, "index 3 is out of range"],
        );
    }
}

#[test]
fn pads_extend_and_cut() {
    let pad = |mode, pads: &[i64]| {
        apply(
            "Pad",
            19,
            &list(&[1, 2, 3]),
            &[list(pads)],
            &[text("mode", mode)],
        )
    };
    assert_eq!(pad("constant", &[-1, 2]), list(&[2, 3, 0, 0]));
    assert_eq!(pad("constant", &[-4, 2]), list(&[0]));
    assert_eq!(pad("edge", &[2, -1]), list(&[1, 1, 1, 2]));
    assert_eq!(pad("reflect", &[3, 1]), list(&[2, 3, 2, 1, 2, 3, 2]));
    assert_eq!(pad("wrap", &[4, 1]), list(&[3, 1, 2, 3, 1, 2, 3, 1]));
    let fill = i64::MAX - 1;
    assert_eq!(
        apply(
            "Pad",
            19,
            &list(&[1]),
            &[list(&[1, 0]), ints(&[], &[fill])],
            &[]
        ),
        list(&[fill, 1])
    );
}

#[test]
fn elements_move_where_they_should() {
    let x = ints(&[2, 2], &[1, 2, 3, 4]);
    assert_eq!(
        apply("Tile", 17, &x, &[list(&[1, 2])], &[]),
        ints(&[2, 4], &[1, 2, 1, 2, 3, 4, 3, 4])
    );
    assert_eq!(
        apply("Transpose", 17, &x, &[], &[]),
        ints(&[2, 2], &[1, 3, 2, 4])
    );
    assert_eq!(
        apply("Trilu", 17, &x, &[ints(&[], &[-1])], &[int("upper", 0)]),
        ints(&[2, 2], &[0, 0, 3, 0])
    );
    assert_eq!(
        apply("Unsqueeze", 11, &x, &[], &[int_list("axes", &[-1, 0])]).shape(),
        [1, 2, 2, 1]
    );
    assert_eq!(
        apply("Flatten", 17, &x, &[], &[int("axis", 2)]).shape(),
        [4, 1]
    );
    assert_eq!(
        apply("Expand", 17, &x, &[list(&[3, 1, 1])], &[]).shape(),
        [3, 2, 2]
    );

    let deep = counting(&[1, 8, 1, 1]);
    let blocks = [int("blocksize", 2)];
    let wide = apply("DepthToSpace", 17, &deep, &[], &blocks);
    assert_eq!(
        wide,
        floats(&[1, 2, 2, 2], &[0.0, 2.0, 4.0, 6.0, 1.0, 3.0, 5.0, 7.0])
    );
    assert_eq!(apply("SpaceToDepth", 17, &wide, &[], &blocks), deep);
}

#[test]
fn what_cannot_be_honoured_is_an_error() {
    let x = counting(&[1, 2, 4]);
    let refuses = |op_type, constants: &[Tensor], attributes: &[_], cause| {
        let error = single(op_type, 20, (&x, true), constants, attributes).error();
        assert_mentions(
            &error,
            &[&format!("node `{op_type} y` ({op_type}, opset 20)"), cause],
        );
    };
    refuses(
        "Relu",
        &[],
        &[int("novelty", 1)],
        "attribute `novelty` is not supported",
    );
    refuses(
        "Relu",
        &[list(&[1])],
        &[],
        "input 1 (`c0`) is not supported",
    );
    refuses("Add", &[], &[], "input 1 is missing");
    refuses("Add", &[row(&[1.0; 3])], &[], "cannot broadcast");
    refuses("Softmax", &[], &[int("axis", 3)], "has no axis 3");
    refuses("Softmax", &[], &[float("axis", 1.0)], "must be of type Int");
    refuses(
        "Gelu",
        &[],
        &[text("approximate", "fast")],
        "approximate `fast` is not supported",
    );
    refuses("Cast", &[], &[int("to", 8)], "string");
    refuses(
        "MaxPool",
        &[],
        &[int_list("kernel_shape", &[2]), int_list("strides", &[0])],
        "`strides` must be",
    );
    refuses("Squeeze", &[list(&[1])], &[], "does not have size 1");
    refuses("Reshape", &[list(&[-1, -1])], &[], "cannot be worked out");
}

//! Resize and ConvTranspose. Each case runs with fixed and with symbolic sizes.

use schwann_ir::DType::F32;
use schwann_ir::Tensor;

use crate::model::*;
use crate::proto::AttributeProto;

fn vector(values: &[f32]) -> Tensor {
    floats(&[values.len()], values)
}

fn resize_to(x: &Tensor, size: i64, attributes: &[AttributeProto]) -> Tensor {
    apply(
        "Resize",
        19,
        x,
        &[vector(&[]), vector(&[]), list(&[size])],
        attributes,
    )
}

#[test]
fn nearest_breaks_ties_as_asked() {
    let x = counting(&[20]);
    assert_eq!(
        resize_to(&x, 6, &[]),
        vector(&[1.0, 4.0, 8.0, 11.0, 14.0, 18.0])
    );
    let rounds_up = [text("nearest_mode", "round_prefer_ceil")];
    assert_eq!(
        resize_to(&x, 6, &rounds_up),
        vector(&[1.0, 5.0, 8.0, 11.0, 15.0, 18.0])
    );
}

#[test]
fn linear_follows_the_coordinate_mode() {
    for (mode, expected) in [
        ("half_pixel", [0.0, 3.0, 9.0, 12.0]),
        ("align_corners", [0.0, 4.0, 8.0, 12.0]),
        ("asymmetric", [0.0, 6.0, 12.0, 12.0]),
    ] {
        let attributes = [
            text("mode", "linear"),
            text("coordinate_transformation_mode", mode),
        ];
        assert_close(
            resize_to(&vector(&[0.0, 12.0]), 4, &attributes),
            vector(&expected),
        );
    }
}

#[test]
fn a_scale_stands_for_a_fraction() {
    for (scale, from, to) in [
        (0.7, 10, 7),
        (0.7, 9, 6),
        (1.0 / 300.0, 900, 3),
        (1.5, 3, 4),
    ] {
        assert_eq!(
            apply(
                "Resize",
                19,
                &counting(&[from]),
                &[vector(&[]), vector(&[scale])],
                &[]
            )
            .shape(),
            [to]
        );
    }
    for scale in [0.0, -1.0, f32::NAN, f32::INFINITY] {
        let model = single(
            "Resize",
            19,
            (&counting(&[2]), true),
            &[vector(&[]), vector(&[scale])],
            &[],
        );
        assert_mentions(&model.error(), &["a scale cannot be"]);
    }
}

#[test]
fn whole_scales_repeat_without_a_gather() {
    let x = counting(&[1, 2]);
    let constants = [vector(&[]), vector(&[2.0, 2.0])];
    assert_eq!(
        apply("Resize", 19, &x, &constants, &[]),
        floats(&[2, 4], &[0.0, 0.0, 1.0, 1.0, 0.0, 0.0, 1.0, 1.0])
    );
    let graph = single("Resize", 19, (&x, false), &constants, &[])
        .import()
        .graph
        .to_string();
    assert!(!graph.contains("gather"), "{graph}");
}

#[test]
fn scales_may_be_data() {
    let model = Model::new(9)
        .input("x", F32, &["n"])
        .input("scales", F32, &["1"]);
    let model = model.node("y = Upsample x scales", &[]).output("y");
    assert_eq!(
        model.run(&[&counting(&[2]), &vector(&[2.5])]),
        [vector(&[0.0, 0.0, 0.0, 1.0, 1.0])]
    );
}

#[test]
fn a_transposed_convolution_adds_where_windows_overlap() {
    let signal = |values: &[f32]| floats(&[1, 1, values.len()], values);
    let x = signal(&[1.0, 10.0]);
    let filter = [signal(&[1.0, 2.0, 3.0])];
    let spread = |attribute| {
        apply(
            "ConvTranspose",
            17,
            &x,
            &filter,
            &[int_list("strides", &[2]), attribute],
        )
    };
    assert_eq!(
        spread(int_list("output_padding", &[1])),
        signal(&[1.0, 2.0, 13.0, 20.0, 30.0, 0.0])
    );
    assert_eq!(spread(int_list("pads", &[3, 0])), signal(&[20.0, 30.0]));
    assert_eq!(
        spread(int_list("dilations", &[2])),
        signal(&[1.0, 0.0, 12.0, 0.0, 23.0, 0.0, 30.0])
    );
    assert_eq!(
        spread(text("auto_pad", "SAME_UPPER")),
        signal(&[1.0, 2.0, 13.0, 20.0])
    );
    assert_eq!(
        spread(int_list("output_shape", &[4])),
        signal(&[2.0, 13.0, 20.0, 30.0])
    );
}

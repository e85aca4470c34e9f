//! Symbols, shape arithmetic, and graphs that are right for every size.

use schwann_ir::DType::{F32, I64};
use schwann_ir::Dim;

use crate::model::*;

#[test]
fn every_free_axis_has_its_own_symbol() {
    let module = Model::new(17)
        .input("ids", I64, &["batch", "past + 1", "3"])
        .input("mask", I64, &["batch", "batch", "batch"])
        .input("image", F32, &["-1", "0", "?", "None", "", "image.0"])
        .output("ids")
        .import();
    let shapes: Vec<String> = module
        .graph
        .inputs()
        .iter()
        .map(|port| module.graph.ty(port.value).to_string())
        .collect();
    let expected = [
        "int64[batch, \"past + 1\", 3]",
        "int64[mask.batch, mask.batch.2, mask.batch.3]",
        "float32[image.0, image.1, image.2, image.3, image.4, image.image.0]",
    ];
    assert_eq!(shapes, expected);
    let names: Vec<&str> = module.axis_names.values().map(String::as_str).collect();
    assert_eq!(
        names,
        ["batch", "image.0", "batch", "batch", "batch", "past + 1"]
    );
}

#[test]
fn axes_that_share_a_name_may_differ() {
    let model = Model::new(17)
        .input("a", I64, &["n"])
        .input("b", I64, &["n"])
        .node("y = Add a b", &[])
        .output("y");
    assert_eq!(
        model.run(&[&list(&[10]), &list(&[1, 2])]),
        [list(&[11, 12])]
    );
    assert!(run(&model.import(), &[&list(&[1, 2, 3]), &list(&[1, 2])]).is_err());
}

#[test]
fn shape_arithmetic_folds_away() {
    let module = Model::new(17)
        .input("x", F32, &["batch", "tokens", "8"])
        .weight("zero", &list(&[0]))
        .weight("rest", &list(&[-1, 4]))
        .weight("minus_one", &ints(&[], &[-1]))
        .node("shape = Shape x", &[])
        .node("batch = Gather shape zero", &[])
        .node("target = Concat batch rest", &[int("axis", 0)])
        .node("heads = Reshape x target", &[])
        // How PyTorch writes `expand`, where -1 keeps a size.
        .node("rank = Shape target", &[])
        .node(
            "ones = ConstantOfShape rank",
            &[tensor("value", &list(&[1]))],
        )
        .node("keeps = Equal target minus_one", &[])
        .node("expanded = Where keeps ones target", &[])
        .node("y = Expand heads expanded", &[])
        .output("y")
        .import();
    let [node] = module.graph.nodes() else {
        panic!("{}", module.graph)
    };
    assert_eq!(
        (node.op.to_string().as_str(), &*node.origin),
        ("reshape(shape=[batch, 2*tokens, 4])", "Reshape heads")
    );
}

#[test]
fn zero_in_a_shape_copies_a_size_unless_it_is_allowed() {
    let x = counting(&[0, 4]);
    let shape = [list(&[4, 0])];
    assert_eq!(
        apply("Reshape", 17, &x, &shape, &[int("allowzero", 1)]),
        counting(&[4, 0])
    );
    assert!(
        run(
            &single("Reshape", 17, (&x, false), &shape, &[]).import(),
            &[&x]
        )
        .is_err()
    );
    assert_eq!(
        apply("Reshape", 17, &counting(&[2, 3, 2]), &[list(&[0, -1])], &[]),
        counting(&[2, 6])
    );
}

/// The entries that the operator's documentation says a slice takes.
fn sliced(size: i64, start: i64, end: i64, step: i64) -> Vec<i64> {
    let [start, end] = [start, end].map(|bound| if bound < 0 { bound + size } else { bound });
    let stride = step.unsigned_abs() as usize;
    if step > 0 {
        (start.clamp(0, size)..end.clamp(0, size))
            .step_by(stride)
            .collect()
    } else {
        (end.clamp(-1, size) + 1..=start.max(0).min(size - 1))
            .rev()
            .step_by(stride)
            .collect()
    }
}

fn positions(size: i64) -> schwann_ir::Tensor {
    list(&(0..size).collect::<Vec<_>>())
}

#[test]
fn slices_clamp_their_bounds() {
    let backwards = [list(&[-1]), list(&[i64::MIN]), list(&[0]), list(&[-1])];
    assert_eq!(
        apply("Slice", 17, &list(&[1, 2, 3]), &backwards, &[]),
        list(&[3, 2, 1])
    );

    let bounds = [i64::MIN, -5, -2, -1, 0, 1, 3, 5, i64::MAX];
    for (start, end) in bounds
        .into_iter()
        .flat_map(|start| bounds.map(|end| (start, end)))
    {
        for step in [1, 2, -1, -3, i64::MAX, i64::MIN] {
            for size in [0, 1, 4] {
                let result = apply(
                    "Slice",
                    17,
                    &positions(size),
                    &[start, end, 0, step].map(|n| list(&[n])),
                    &[],
                );
                assert_eq!(
                    result,
                    list(&sliced(size, start, end, step)),
                    "{start}:{end}:{step} of {size}"
                );
            }
        }
    }
}

#[test]
fn a_slice_bound_may_have_either_sign() {
    let model = Model::new(17)
        .input("x", I64, &["n"])
        .input("other", I64, &["m"])
        .weight("four", &list(&[4]));
    let model = model
        .node("m = Shape other", &[])
        .node("start = Sub m four", &[])
        .node("y = Slice x start four", &[]);
    let module = model.output("y").import();
    for (n, m) in (0..7).flat_map(|n| (0..10).map(move |m| (n, m))) {
        assert_eq!(
            run(&module, &[&positions(n), &positions(m)]).unwrap(),
            [list(&sliced(n, m - 4, 4, 1))]
        );
    }
}

#[test]
fn a_slice_to_the_end_keeps_the_size() {
    let x = positions(3);
    for end in [i32::MAX.into(), i64::MAX] {
        assert!(
            single("Slice", 17, (&x, false), &[list(&[0]), list(&[end])], &[])
                .import()
                .graph
                .nodes()
                .is_empty()
        );
    }
}

#[test]
fn splits_cover_their_axis() {
    let model = Model::new(18)
        .input("x", I64, &["n"])
        .weight("lengths", &list(&[1, 2]));
    let even = model
        .clone()
        .node("a b = Split x", &[int("num_outputs", 2)])
        .output("a")
        .output("b");
    assert_eq!(even.run(&[&positions(3)]), [list(&[0, 1]), list(&[2])]);
    let listed = model
        .node("a b = Split x lengths", &[])
        .output("a")
        .output("b");
    assert_eq!(listed.run(&[&positions(3)]), [list(&[0]), list(&[1, 2])]);
    assert!(run(&listed.import(), &[&positions(4)]).is_err());
}

#[test]
fn ranges_count_to_a_size() {
    let model = Model::new(17)
        .input("x", I64, &["n"])
        .node("n = Size x", &[]);
    let down = model
        .clone()
        .weight("two", &ints(&[], &[2]))
        .weight("step", &ints(&[], &[-2]));
    let down = down.node("y = Range n two step", &[]).output("y");
    assert_eq!(down.run(&[&positions(7)]), [list(&[7, 5, 3])]);
    assert_eq!(down.run(&[&positions(1)]), [list(&[])]);

    let up = model
        .node("zero = Constant", &[float("value_float", 0.0)])
        .node("one = Constant", &[float("value_float", 1.0)]);
    let module = up
        .node("limit = Cast n", &[int("to", 1)])
        .node("y = Range zero limit one", &[])
        .output("y")
        .import();
    assert_eq!(
        module.graph.ty(module.graph.outputs()[0].value).shape,
        [Dim::symbol("n")]
    );
    assert_eq!(run(&module, &[&positions(3)]).unwrap(), [counting(&[3])]);
}

#[test]
fn finding_nothing_flows_through() {
    let model = Model::new(17)
        .input("scores", I64, &["n"])
        .weight("boxes", &counting(&[3, 4]))
        .weight("first", &list(&[0]))
        .node("found = NonZero scores", &[])
        .node("rows = Squeeze found first", &[])
        .node("kept = Gather boxes rows", &[])
        .node("count = Size rows", &[]);
    assert_eq!(
        model.clone().output("kept").run(&[&list(&[0, 0, 0])]),
        [counting(&[0, 4])]
    );
    assert_eq!(
        model.clone().output("kept").run(&[&list(&[9, 0, 0])]),
        [counting(&[1, 4])]
    );
    assert_eq!(
        model.output("count").run(&[&list(&[9, 0, 9])]),
        [ints(&[], &[2])]
    );
    assert_eq!(
        apply("NonZero", 17, &ints(&[2, 2], &[0, 5, 6, 0]), &[], &[]),
        ints(&[2, 2], &[0, 1, 1, 0])
    );
}

#[test]
fn a_shape_may_depend_on_data_but_a_rank_may_not() {
    let model = Model::new(17)
        .input("x", F32, &["n"])
        .input("shape", I64, &["2"]);
    let reshape = model.clone().node("y = Reshape x shape", &[]).output("y");
    assert_eq!(
        reshape.run(&[&counting(&[6]), &list(&[-1, 2])]),
        [counting(&[3, 2])]
    );
    assert_eq!(
        reshape.run(&[&counting(&[6]), &list(&[0, 1])]),
        [counting(&[6, 1])]
    );
    assert_mentions(
        &model.node("y = Squeeze x", &[]).output("y").error(),
        &["`Squeeze y`", "not supported yet"],
    );
}

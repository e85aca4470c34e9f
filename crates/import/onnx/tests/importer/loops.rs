//! Loops, recurrent layers and sequences.

use schwann_ir::DType::{Bool, F32, I64};
use schwann_ir::Op;

use crate::model::*;

fn body() -> Model {
    Model::new(17)
        .input("round", I64, &[])
        .input("more", Bool, &[])
        .input("state", F32, &[])
        .output("more")
}

fn looping(body: Model) -> Model {
    let model = Model::new(17)
        .input("rounds", I64, &[])
        .input("x", F32, &["n"]);
    model
        .node("last all = Loop rounds  x", &[subgraph("body", body)])
        .output("last")
        .output("all")
}

#[test]
fn zero_iterations_give_the_initial_values_and_empty_scan_outputs() {
    let model = looping(
        body()
            .node("next = Add state x", &[])
            .output("next")
            .output("next"),
    );
    let x = counting(&[2]);
    assert_eq!(
        model.run(&[&ints(&[], &[0]), &x]),
        [x.clone(), counting(&[0, 2])]
    );
    assert_eq!(
        model.run(&[&ints(&[], &[2]), &x]),
        [
            floats(&[2], &[0.0, 3.0]),
            floats(&[2, 2], &[0.0, 2.0, 0.0, 3.0])
        ]
    );
}

#[test]
fn a_carried_value_may_grow() {
    let doubling = body()
        .node("next = Concat state state", &[int("axis", 0)])
        .node("size = Size state", &[]);
    let outputs =
        looping(doubling.output("next").output("size")).run(&[&ints(&[], &[3]), &counting(&[1])]);
    assert_eq!(outputs, [floats(&[8], &[0.0; 8]), list(&[1, 2, 4])]);
}

#[test]
fn an_empty_sequence_takes_its_rank_from_the_loop_that_fills_it() {
    let appending = body()
        .node("longer = SequenceInsert state x", &[])
        .output("longer");
    let model = Model::new(17)
        .input("rounds", I64, &[])
        .input("x", F32, &["n"])
        .node("none = SequenceEmpty", &[]);
    let model = model.node("all = Loop rounds  none", &[subgraph("body", appending)]);
    let model = model
        .node(
            "y = ConcatFromSequence all",
            &[int("axis", 1), int("new_axis", 1)],
        )
        .output("y");
    // Carrying the sequence through so many iterations would take minutes.
    assert_eq!(
        model.run(&[&ints(&[], &[50_000]), &counting(&[1])])[0].shape(),
        [1, 50_000]
    );
    assert_eq!(
        model.run(&[&ints(&[], &[2]), &counting(&[2])]),
        [floats(&[2, 2], &[0.0, 0.0, 1.0, 1.0])]
    );
}

#[test]
fn recurrent_weights_stay_frozen_inside_the_loop() {
    let model = Model::new(17).input("x", F32, &["steps", "batch", "4"]);
    let model = model
        .weight("w", &counting(&[1, 16, 4]))
        .weight("stored", &counting(&[1, 4, 16]));
    let model = model
        .node("r = Transpose stored", &[int_list("perm", &[0, 2, 1])])
        .node("y = LSTM x w r", &[]);
    let graph = model.output("y").import().graph;
    let body = graph
        .nodes()
        .iter()
        .find_map(|node| node.op.regions().pop())
        .unwrap();
    assert!(
        body.nodes()
            .iter()
            .any(|node| matches!(&node.op, Op::Param(param) if &*param.name == "stored"))
    );
}

#[test]
fn deeply_nested_growing_loops_are_refused_quickly() {
    let growing = || body().node("next = Concat state state", &[int("axis", 0)]);
    let nested = (0..24).fold(growing().output("next"), |inner, _| {
        growing()
            .node("last = Loop round  next", &[subgraph("body", inner)])
            .output("last")
    });
    assert_mentions(
        &looping(nested.output("round")).error(),
        &["nested too deeply"],
    );
}

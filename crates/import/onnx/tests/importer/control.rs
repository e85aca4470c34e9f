//! Branches.

use schwann_ir::DType::{Bool, F32, I64};
use schwann_ir::Tensor;

use crate::model::*;
use crate::proto::AttributeProto;

fn flag(value: bool) -> Tensor {
    Tensor::new(&[1], vec![value]).unwrap()
}

fn branches(then_branch: Model, else_branch: Model) -> [AttributeProto; 2] {
    [
        subgraph("then_branch", then_branch),
        subgraph("else_branch", else_branch),
    ]
}

#[test]
fn branches_read_outer_values_and_may_differ_in_size() {
    let doubled = Model::new(17)
        .node("y = Concat x x", &[int("axis", 0)])
        .output("y");
    let divided = Model::new(17).node("y = Div x later", &[]).output("y");
    let model = Model::new(17)
        .input("condition", Bool, &["1"])
        .input("x", I64, &["n"])
        .node("result = If condition", &branches(doubled, divided))
        .node("later = Neg x", &[])
        .node("size = Shape result", &[]);
    let module = model.clone().output("result").import();
    assert_eq!(
        run(&module, &[&flag(true), &list(&[0, 1])]).unwrap(),
        [list(&[0, 1, 0, 1])]
    );
    assert_eq!(
        run(&module, &[&flag(false), &list(&[5])]).unwrap(),
        [list(&[-1])]
    );
    assert!(run(&module, &[&flag(false), &list(&[0])]).is_err());
    assert_eq!(
        model.output("size").run(&[&flag(true), &list(&[7])]),
        [list(&[2])]
    );
}

#[test]
fn nested_branches_still_know_outer_sizes() {
    let reshaped = Model::new(17).node("y = Reshape x shape", &[]).output("y");
    let inner = Model::new(17)
        .node(
            "z = If inner",
            &branches(reshaped, Model::new(17).output("matrix")),
        )
        .output("z");
    let model = Model::new(17)
        .input("outer", Bool, &["1"])
        .input("inner", Bool, &["1"])
        .input("x", I64, &["n"])
        .input("matrix", I64, &["rows", "columns"])
        .node("shape = Shape matrix", &[])
        .node(
            "result = If outer",
            &branches(inner, Model::new(17).output("matrix")),
        )
        .output("result");
    let x = list(&[1, 2]);
    let matrix = ints(&[2, 1], &[8, 9]);
    assert_eq!(
        model.run(&[&flag(true), &flag(true), &x, &matrix]),
        [ints(&[2, 1], &[1, 2])]
    );
    assert_eq!(
        model.run(&[&flag(true), &flag(false), &x, &matrix]),
        [matrix]
    );
}

#[test]
fn each_branch_keeps_its_own_weight_of_one_name() {
    let [a, b] = [1.0, 2.0].map(|value| floats(&[20], &[value; 20]));
    let giving = |weight| Model::new(17).weight("w", weight).output("w");
    let model = Model::new(17)
        .input("c", Bool, &["1"])
        .node("y = If c", &branches(giving(&a), giving(&b)))
        .output("y");
    assert_eq!(model.run(&[&flag(true)]), [a]);
    assert_eq!(model.run(&[&flag(false)]), [b]);
}

#[test]
fn a_constant_condition_leaves_only_its_branch() {
    let squeeze_if_one = |size| {
        let squeezed = Model::new(17).node("y = Squeeze x one", &[]).output("y");
        let model = Model::new(17)
            .input("x", F32, &["n", size])
            .weight("one", &list(&[1]));
        let model = model
            .node("size = Shape x", &[int("start", 1)])
            .node("is_one = Equal size one", &[]);
        model
            .node(
                "result = If is_one",
                &branches(squeezed, Model::new(17).output("x")),
            )
            .output("result")
    };
    assert_eq!(
        squeeze_if_one("1").run(&[&counting(&[2, 1])]),
        [counting(&[2])]
    );
    assert!(squeeze_if_one("3").import().graph.nodes().is_empty());
    assert_mentions(
        &squeeze_if_one("m").error(),
        &["`If result`", "differ in rank"],
    );
}

//! Functions that a model defines.

use schwann_ir::DType::F32;

use crate::model::*;
use crate::proto::{AttributeProto, FunctionProto};

/// Defines `name` as a function from `x` to `y`.
fn with_function(mut model: Model, name: &str, body: Model, defaults: &[AttributeProto]) -> Model {
    model.functions.push(FunctionProto {
        name: name.into(),
        input: vec!["x".into()],
        output: vec!["y".into()],
        node: body.graph.node,
        opset_import: body.opsets,
        attribute_proto: defaults.to_vec(),
        ..Default::default()
    });
    model
}

fn reference(name: &str, to: &str) -> AttributeProto {
    AttributeProto {
        ref_attr_name: to.into(),
        ..float(name, 0.0)
    }
}

#[test]
fn attributes_are_passed_on_or_take_their_defaults() {
    let model = Model::new(17).input("x", F32, &["1"]);
    let model = model
        .node("y = Outer x", &[float("slope", 2.0)])
        .node("z = Outer x", &[])
        .output("y")
        .output("z");
    let outer = Model::new(17)
        .node("z = Inner x", &[reference("rate", "slope")])
        .node("y = Neg z", &[]);
    let inner = Model::new(17).node("y = LeakyRelu x", &[reference("alpha", "rate")]);
    let model = with_function(
        with_function(model, "Outer", outer, &[]),
        "Inner",
        inner,
        &[float("rate", 3.0)],
    );
    assert_eq!(
        model.run(&[&floats(&[1], &[-1.0])]),
        [floats(&[1], &[2.0]), floats(&[1], &[3.0])]
    );
}

#[test]
fn a_function_keeps_its_own_opset() {
    let model = Model::new(17)
        .input("x", F32, &["1", "2", "2"])
        .node("y = Old x", &[])
        .output("y");
    let model = with_function(model, "Old", Model::new(11).node("y = Softmax x", &[]), &[]);
    assert_eq!(
        model.run(&[&floats(&[1, 2, 2], &[0.0; 4])]),
        [floats(&[1, 2, 2], &[0.25; 4])]
    );
}

#[test]
fn endless_or_explosive_calls_are_refused() {
    let caller = Model::new(17)
        .input("x", F32, &["1"])
        .node("y = F0 x", &[])
        .output("y");
    let recursive = with_function(
        caller.clone(),
        "F0",
        Model::new(17).node("y = F0 x", &[]),
        &[],
    );
    assert_mentions(&recursive.error(), &["`F0` calls itself"]);

    let doubling = |depth: usize| {
        (0..depth).fold(caller.clone(), |model, level| {
            let calls =
                ["z = F{} x", "y = F{} z"].map(|call| call.replace("{}", &(level + 1).to_string()));
            with_function(
                model,
                &format!("F{level}"),
                Model::new(17).node(&calls[0], &[]).node(&calls[1], &[]),
                &[],
            )
        })
    };
    assert_mentions(&doubling(100).error(), &["nested more than 64 deep"]);
    assert_mentions(&doubling(40).error(), &["functions expand to more than"]);
}

//! Attention and the operators of `com.microsoft`.

use schwann_ir::DType::{Bool, F32, I32};
use schwann_ir::Tensor;

use crate::model::*;
use crate::proto::{AttributeProto, OperatorSetIdProto};

fn with_microsoft_node(model: Model, line: &str, attributes: &[AttributeProto]) -> Model {
    let mut model = model.node(line, attributes);
    model.graph.node.last_mut().unwrap().domain = "com.microsoft".into();
    model.opsets.push(OperatorSetIdProto {
        domain: "com.microsoft".into(),
        version: 1,
    });
    model
}

#[test]
fn a_fully_masked_row_gives_zeros() {
    let model =
        Model::new(23)
            .input("x", F32, &["1", "1", "2", "1"])
            .input("mask", Bool, &["2", "2"]);
    let mask = Tensor::new(&[2, 2], vec![false, false, true, false]).unwrap();
    let outputs = model
        .node("y = Attention x x x mask", &[])
        .output("y")
        .run(&[&floats(&[1, 1, 2, 1], &[3.0, 4.0]), &mask]);
    assert_eq!(outputs, [floats(&[1, 1, 2, 1], &[0.0, 3.0])]);
}

#[test]
fn each_batch_extends_its_own_cache() {
    let model = Model::new(17)
        .input("new", F32, &["batch", "tokens", "1"])
        .input("past", F32, &["batch", "1", "cached", "1"])
        .input("last", I32, &["batch"])
        .weight("total", &Tensor::new(&[], vec![3_i32]).unwrap())
        .weight("queries", &floats(&[2, 1, 2], &[0.0; 4]));
    let line = "y keys values = GroupQueryAttention queries new new past past last total";
    let model = with_microsoft_node(model, line, &[int("num_heads", 2), int("kv_num_heads", 1)])
        .output("y")
        .output("keys");
    let new = floats(&[2, 1, 1], &[6.0, 8.0]);
    let past = floats(&[2, 1, 2, 1], &[1.0, 2.0, 4.0, 99.0]);
    let outputs = model.run(&[&new, &past, &Tensor::new(&[2], vec![2_i32, 1]).unwrap()]);
    assert_close(
        outputs[0].clone(),
        floats(&[2, 1, 2], &[3.0, 3.0, 6.0, 6.0]),
    );
    assert_eq!(
        outputs[1],
        floats(&[2, 1, 3, 1], &[1.0, 2.0, 6.0, 4.0, 8.0, 0.0])
    );
    assert!(
        run(
            &model.import(),
            &[&new, &past, &Tensor::new(&[2], vec![3_i32, 1]).unwrap()]
        )
        .is_err()
    );
}

#[test]
fn a_skip_norm_also_gives_its_sum() {
    let model = Model::new(17)
        .input("x", F32, &["1", "n", "2"])
        .weight("gain", &floats(&[2], &[1.0, 2.0]));
    let model = with_microsoft_node(
        model,
        "y   sum = SkipSimplifiedLayerNormalization x x gain",
        &[],
    );
    let outputs = model
        .output("y")
        .output("sum")
        .run(&[&floats(&[1, 1, 2], &[2.0, -2.0])]);
    assert_eq!(
        outputs,
        [
            floats(&[1, 1, 2], &[1.0, -2.0]),
            floats(&[1, 1, 2], &[4.0, -4.0])
        ]
    );
}

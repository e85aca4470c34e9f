//! The limits on what a file may hold.

use prost::Message;
use schwann_ir::DType::{Bool, F32};

use crate::model::*;
use crate::proto::{GraphProto, ModelProto, NodeProto, TensorProto};

/// A model whose graph is `part`, `times` over: messages that follow each other are merged.
fn error_of_repeated(part: GraphProto, times: usize) -> String {
    let part = ModelProto {
        graph: Some(part),
        ..Default::default()
    }
    .encode_to_vec();
    schwann_onnx::import_bytes(part.repeat(times).into(), None)
        .unwrap_err()
        .to_string()
}

#[test]
fn messages_and_names_are_counted_before_they_are_decoded() {
    let nodes = GraphProto {
        node: vec![NodeProto::default(); 1000],
        ..Default::default()
    };
    assert_mentions(
        &error_of_repeated(nodes, 2000),
        &["beyond the limits", "more than 2000000 nodes"],
    );
    let node = NodeProto {
        input: vec![String::new(); 10_000],
        ..Default::default()
    };
    let names = GraphProto {
        node: vec![node],
        ..Default::default()
    };
    assert_mentions(
        &error_of_repeated(names, 2001),
        &["more than 20000000 names"],
    );
}

#[test]
fn subgraphs_nest_thirty_deep() {
    let leaf = || Model::new(17).node("leaf = Not c", &[]).output("leaf");
    let nested = |depth| {
        let graph = (0..depth).fold(leaf(), |inner, _| {
            let branches = [
                subgraph("then_branch", inner),
                subgraph("else_branch", leaf()),
            ];
            Model::new(17).node("y = If c", &branches).output("y")
        });
        graph.input("c", Bool, &[])
    };
    assert_eq!(
        nested(30)
            .import()
            .graph
            .all_nodes()
            .iter()
            .filter(|node| node.op.is_dynamic())
            .count(),
        30
    );
    assert_mentions(&nested(31).error(), &["nested more than 30 deep"]);
}

#[test]
fn an_input_or_a_weight_of_an_impossible_shape_is_named() {
    let input = |axes: &[&str]| Model::new(17).input("x", F32, axes).output("x").error();
    assert_mentions(&input(&["1"; 33]), &["input `x`", "32 axes"]);
    assert_mentions(&input(&["4294967296"; 2]), &["input `x`", "2^48 elements"]);
    let weight = |dims| {
        let empty = TensorProto {
            dims,
            ..stored("w", &floats(&[0], &[]))
        };
        Model::new(17).initializer(empty).output("w").error()
    };
    assert_mentions(&weight(vec![0; 33]), &["weight `w`", "32 axes"]);
    assert_mentions(
        &weight(vec![0, 1 << 62, 1 << 62]),
        &["weight `w`", "2^48 elements"],
    );
}

//! The structure of a model: its order, its weights and its operators.

use schwann_ir::DType::{self, F32};
use schwann_ir::Tensor;

use crate::model::*;
use crate::proto::{OperatorSetIdProto, TensorProto};

fn with_input() -> Model {
    Model::new(17).input("x", F32, &["n"])
}

#[test]
fn all_unsupported_operators_are_listed_once() {
    let branch = || Model::new(17).node("z = Twiddle x", &[]).output("z");
    let mut model = with_input()
        .node("a = Relu x", &[])
        .node("b = Frobnicate undefined", &[])
        .node("c = Frobnicate x", &[])
        .node(
            "d = If x",
            &[
                subgraph("then_branch", branch()),
                subgraph("else_branch", branch()),
            ],
        )
        .output("d");
    model.graph.node[0].domain = "com.example".into();
    model.graph.node[0].name = "custom".into();
    model.opsets.push(OperatorSetIdProto {
        domain: "com.example".into(),
        version: 3,
    });
    let expected = [
        "  Relu (domain com.example, opset 3), first at node `custom`",
        "  Frobnicate (domain ai.onnx, opset 17), first at node `Frobnicate b`",
        "  Twiddle (domain ai.onnx, opset 17), first at node `Twiddle z`",
    ];
    assert_eq!(model.error().lines().skip(1).collect::<Vec<_>>(), expected);
}

#[test]
fn nodes_may_come_in_any_order() {
    let mut model = with_input().node("v0 = Neg x", &[]).output("v20000");
    for link in 0..20_000 {
        model = model.node(&format!("v{} = Identity v{link}", link + 1), &[]);
    }
    model.graph.node.reverse();
    assert_eq!(model.run(&[&floats(&[1], &[2.0])]), [floats(&[1], &[-2.0])]);
}

#[test]
fn nodes_that_form_no_graph_are_refused() {
    let refuses = |model: Model, cause| assert_mentions(&model.error(), &[cause]);
    refuses(
        with_input()
            .node("a = Add x b", &[])
            .node("b = Neg a", &[])
            .output("b"),
        "cycle",
    );
    refuses(with_input().node("a = Neg a", &[]).output("a"), "cycle");
    refuses(
        with_input()
            .node("a = Neg x", &[])
            .node("a = Abs x", &[])
            .output("a"),
        "`a` is defined twice",
    );
    refuses(
        with_input().node("a = Neg ghost", &[]).output("a"),
        "nothing defines the value `ghost`",
    );
    refuses(
        with_input().output("ghost"),
        "nothing defines the value `ghost`",
    );
    refuses(
        with_input().input("x", F32, &[]).output("x"),
        "two inputs named `x`",
    );
    refuses(with_input(), "no outputs");
}

#[test]
fn only_large_tensors_that_are_used_become_weights() {
    let module = with_input()
        .input("large", F32, &["17"])
        .weight("small", &counting(&[16]))
        .weight("large", &counting(&[17]))
        .weight("unused", &counting(&[17]))
        .node("short = Constant", &[int_list("value_ints", &[1; 256])])
        .node("long = Constant", &[tensor("value", &list(&[1; 257]))]);
    let module = ["small", "large", "short", "long"]
        .into_iter()
        .fold(module, Model::output)
        .import();
    assert_eq!(
        module
            .weights
            .keys()
            .map(|name| &**name)
            .collect::<Vec<_>>(),
        ["large", "long"]
    );
    assert_eq!(
        module
            .graph
            .inputs()
            .iter()
            .map(|port| &*port.name)
            .collect::<Vec<_>>(),
        ["x"]
    );
}

#[test]
fn weights_point_into_the_model() {
    let bytes = bytes::Bytes::from(
        Model::new(17)
            .weight("w", &counting(&[100]))
            .output("w")
            .bytes(),
    );
    let module = schwann_onnx::import_bytes(bytes.clone(), None).unwrap();
    assert!(
        bytes
            .as_ptr_range()
            .contains(&module.weights["w"].bytes().as_ptr())
    );
}

#[test]
fn elements_may_be_in_typed_fields() {
    let cases = [
        (
            DType::F32,
            TensorProto {
                float_data: vec![1.5, -2.0],
                ..Default::default()
            },
            [1.5, -2.0],
        ),
        (
            DType::F64,
            TensorProto {
                double_data: vec![0.1, -2.0],
                ..Default::default()
            },
            [0.1, -2.0],
        ),
        (
            DType::I64,
            TensorProto {
                int64_data: vec![1 << 40, -2],
                ..Default::default()
            },
            [2_f64.powi(40), -2.0],
        ),
        (
            DType::U32,
            TensorProto {
                uint64_data: vec![1 << 31, 2],
                ..Default::default()
            },
            [2_f64.powi(31), 2.0],
        ),
        (
            DType::I8,
            TensorProto {
                int32_data: vec![127, -2],
                ..Default::default()
            },
            [127.0, -2.0],
        ),
        (
            DType::Bool,
            TensorProto {
                int32_data: vec![0, 1],
                ..Default::default()
            },
            [0.0, 1.0],
        ),
        (
            DType::F16,
            TensorProto {
                int32_data: vec![0x3e00, 0xc000],
                ..Default::default()
            },
            [1.5, -2.0],
        ),
        (
            DType::BF16,
            TensorProto {
                int32_data: vec![0x3fc0, 0xc000],
                ..Default::default()
            },
            [1.5, -2.0],
        ),
    ];
    for (dtype, data, values) in cases {
        let proto = TensorProto {
            name: "w".into(),
            dims: vec![2],
            data_type: type_code(dtype),
            ..data
        };
        let short = TensorProto {
            dims: vec![3],
            ..proto.clone()
        };
        assert_eq!(
            Model::new(17).initializer(proto).output("w").run(&[]),
            [Tensor::from_floats(dtype, &[2], values)]
        );
        assert_mentions(
            &Model::new(17).initializer(short).output("w").error(),
            &["weight `w`", "shape [3]"],
        );
    }
}

#[test]
fn a_newer_format_loads_if_nothing_new_is_used() {
    let ir_version_99 = [0x08, 99];
    let bytes = [
        &ir_version_99[..],
        &Model::new(99)
            .input("x", F32, &[])
            .node("y = Neg x", &[])
            .output("y")
            .bytes(),
    ];
    schwann_onnx::import_bytes(bytes.concat().into(), None).unwrap();
}

/// The compiler matches these forms.
#[test]
fn layers_are_lowered_plainly() {
    let lowers_to = |op_type, opset, constants: &[Tensor], attributes: &[_], expected: &str| {
        let module = single(
            op_type,
            opset,
            (&counting(&[2, 20, 20]), true),
            constants,
            attributes,
        )
        .import();
        let steps = module.graph.nodes().iter().map(|node| node.op.mnemonic());
        assert_eq!(
            steps
                .filter(|step| !["const", "param"].contains(step))
                .collect::<Vec<_>>()
                .join(" "),
            expected
        );
    };
    let vector = counting(&[20]);
    let pads = int_list("pads", &[1, 1]);
    let window = [pads.clone(), int_list("kernel_shape", &[3])];
    lowers_to(
        "Conv",
        17,
        &[counting(&[20, 20, 3]), vector.clone()],
        &[pads],
        "pad conv reshape broadcast add",
    );
    lowers_to("MaxPool", 17, &[], &window, "pad windows reduce reshape");
    lowers_to("Relu", 17, &[], &[], "broadcast max");
    lowers_to("Softmax", 11, &[], &[int("axis", 2)], "softmax");
    lowers_to(
        "LayerNormalization",
        17,
        &[vector.clone(), vector],
        &[],
        "norm",
    );
}

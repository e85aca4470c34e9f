use schwann_ir::{DType, Module, Op, Tensor};
use schwann_stablehlo::{import, is_stablehlo};

use crate::{program, programs, run};

fn has(module: &Module, wanted: impl Fn(&Op) -> bool) -> bool {
    module.graph.all_nodes().iter().any(|node| wanted(&node.op))
}

fn constant(literal: &str, ty: &str) -> Module {
    let body = format!(
        "%0 = stablehlo.constant dense<{literal}> : tensor<{ty}>\nreturn %0 : tensor<{ty}>"
    );
    import(
        &format!("func.func @main() -> tensor<{ty}> {{ {body} }}"),
        Vec::new(),
    )
    .unwrap()
}

#[test]
fn constants_in_every_spelling() {
    let cases: [(&str, &str, &[f64]); 10] = [
        ("[[1, -2], [3, 4]]", "2x2xi8", &[1.0, -2.0, 3.0, 4.0]),
        ("255", "i8", &[-1.0]),
        ("-1.5E+2", "2xf32", &[-150.0; 2]),
        ("[0xFF800000, 5.0e-01]", "2xf32", &[f64::NEG_INFINITY, 0.5]),
        ("0x3F80", "bf16", &[1.0]),
        ("\"0x0000803F00000040\"", "2xf32", &[1.0, 2.0]),
        ("\"0x0300\"", "3xui16", &[3.0; 3]),
        ("[true, false]", "2xi1", &[1.0, 0.0]),
        ("\"0x05\"", "3xi1", &[1.0, 0.0, 1.0]),
        ("", "0x3xf32", &[]),
    ];
    for (literal, ty, expected) in cases {
        assert_eq!(
            run(&constant(literal, ty), &[]).unwrap(),
            [expected],
            "{literal}"
        );
    }
}

#[test]
fn large_constants_are_weights_unless_they_repeat() {
    assert_eq!(
        constant(&format!("{:?}", [0.5; 100]), "100xf32")
            .weights
            .len(),
        1
    );
    assert!(constant("0.5", "100000x100000xf32").weights.is_empty());
}

#[test]
fn leading_arguments_are_weights() {
    let text = "func.func @main(%w: tensor<32xf32>, %x: tensor<32xf32>) -> tensor<f32> {
        %0 = stablehlo.dot %w, %x : (tensor<32xf32>, tensor<32xf32>) -> tensor<f32>
        return %0 : tensor<f32>
    }";
    let weight = Tensor::from_floats(DType::F32, &[32], [2.0; 32]);
    let module = import(text, vec![("w".into(), weight.clone())]).unwrap();
    assert_eq!(
        module.weights["w"].bytes().as_ptr(),
        weight.bytes().as_ptr()
    );
    assert_eq!(run(&module, &[&[0.5; 32]]).unwrap(), [[32.0]]);

    let error = import(
        text,
        vec![("w".into(), Tensor::from_floats(DType::F32, &[1], [2.0]))],
    )
    .unwrap_err();
    assert!(
        error
            .to_string()
            .ends_with("weight `w` is float32[1], but its argument is float32[32]"),
        "{error}"
    );
}

#[test]
fn names_and_free_axes_are_kept() {
    let module = program("network.mlir");
    let text = module.graph.to_string();
    assert!(
        text.starts_with("fn(images: float32[images.0, 4, 4, 2])"),
        "{text}"
    );
    assert!(
        text.contains("\"network/conv:7\"") && text.contains("return scores"),
        "{text}"
    );
    assert!(!has(&module, Op::is_dynamic));
    assert_eq!(&*program("generic.mlir").graph.inputs()[0].name, "a \"b\"");
}

#[test]
fn indices_are_clamped_or_dropped() {
    let outputs = run(
        &program("indices.mlir"),
        &[&[1.0, 2.0, 3.0, 4.0], &[-1.0, 1.0, 3.0]],
    )
    .unwrap();
    assert_eq!(outputs[0], [1.0, 2.0, 2.0, 3.0, 3.0, 4.0]);
    assert_eq!(outputs[1], [21.0, 102.0, 203.0, 1004.0]);
    assert_eq!(outputs[2], [3.0, 4.0]);
    assert_eq!(outputs[3], [1.0, 2.0, 0.0, 0.0]);
}

#[test]
fn a_scan_gathers_its_rows_and_a_case_defaults_to_its_last_branch() {
    let module = program("control.mlir");
    assert!(!has(&module, |op| matches!(op, Op::Scatter(_))));
    for (index, chosen) in [
        (-1.0, 36.0),
        (0.0, 6.0),
        (1.0, -6.0),
        (2.0, 36.0),
        (3.0, 36.0),
    ] {
        assert_eq!(
            run(&module, &[&[1.0, 2.0, 3.0], &[index]]).unwrap(),
            [vec![1.0, 3.0, 6.0], vec![chosen]]
        );
    }
    assert_eq!(run(&module, &[&[], &[0.0]]).unwrap(), [vec![], vec![0.0]]);
}

#[test]
fn any_reducer_and_sizes_from_data() {
    let module = program("generic.mlir");
    let x = [0.0, 0.0, 3.0, -1.0, 7.0];
    assert_eq!(
        run(&module, &[&x, &[1.0]]).unwrap(),
        [&[7.0, 3.0, 0.0, 0.0, -1.0][..], &[3.0], &[0.0, 1.0, 2.0]]
    );
    assert_eq!(
        run(&module, &[&x, &[0.0]]).unwrap()[2],
        [-1.0, 3.0, 7.0, 3.0]
    );
}

#[test]
fn assertions_are_checked() {
    let module = program("assertions.mlir");
    let outcome =
        |a, b| run(&module, &[&vec![1.0; a], &vec![1.0; b]]).map_err(|error| error.to_string());
    assert_eq!(outcome(2, 2).unwrap(), [[1.0; 2]]);
    assert!(outcome(2, 3).unwrap_err().contains("b.0 differs") && outcome(3, 2).is_err());
    assert!(outcome(1, 1).unwrap_err().contains("too short"));
    assert_eq!(module.axis_names.values().collect::<Vec<_>>(), ["a.0"; 2]);
}

#[test]
fn files_are_known_by_their_first_bytes() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model");
    for entry in programs().read_dir().unwrap() {
        std::fs::copy(entry.unwrap().path(), &path).unwrap();
        assert!(is_stablehlo(&path));
    }
    std::fs::write(&path, b"\x08\x0a\x12\x07pytorch").unwrap();
    assert!(!is_stablehlo(&path) && !is_stablehlo(folder.path()));
    std::fs::write(&path, b"ML\xefR\x0dStableHLO").unwrap();
    assert!(is_stablehlo(&path));
    assert!(
        schwann_stablehlo::import_file(&path)
            .unwrap_err()
            .to_string()
            .contains("is MLIR bytecode")
    );
}

//! `schwann compile`.

use serde_json::json;

use crate::shell::Shell;

#[test]
fn the_artifact_is_named_after_the_model_and_answers_like_it() {
    let shell = Shell::new();
    std::fs::create_dir(shell.path("models")).unwrap();
    shell.write("models/net.v2.onnx", shell.read("model.onnx"));
    assert_eq!(shell.succeeds("compile models/net.v2.onnx"), "");
    let answer = |model: &str| shell.succeeds(&format!("run {model} --input inputs.npz"));
    assert_eq!(answer("net.v2.schwann"), answer("model.onnx"));
}

#[test]
fn the_artifact_keeps_its_options() {
    let shell = Shell::new();
    shell.succeeds("compile model.onnx -o small.schwann --target neon --dim batch=1..4");
    let report = shell.json("inspect small.schwann");
    assert_eq!(
        (&report["artifact"]["target"], &report["dims"]),
        (&json!("neon"), &json!({"batch": [1, 4]}))
    );
    shell.fails("run small.schwann --input inputs.npz", "batch = 10");
}

#[test]
fn an_artifact_can_be_compiled_onto_itself() {
    let shell = Shell::new();
    shell.succeeds("compile model.onnx --target neon");
    shell.succeeds("compile model.schwann --target avx2");
    assert_eq!(
        shell.json("inspect model.schwann")["artifact"]["target"],
        "avx2"
    );
}

#[test]
fn the_model_is_never_overwritten() {
    let shell = Shell::new();
    let model = shell.read("model.onnx");
    shell.link("link", "model.onnx");
    for output in ["model.onnx", "./model.onnx", "link"] {
        shell.refuses(
            &format!("compile model.onnx -o {output}"),
            "the model itself",
        );
        shell.refuses(
            &format!("run model.onnx --input inputs.npz -o {output}"),
            "the model itself",
        );
    }
    assert_eq!(shell.read("model.onnx"), model);
}

#[test]
fn a_path_that_cannot_be_used_is_named() {
    let shell = Shell::new();
    shell.fails(
        "compile missing/model.onnx",
        "cannot read `missing/model.onnx`",
    );
    shell.fails(
        "compile model.onnx -o missing/out.schwann",
        "cannot write `missing/out.schwann`",
    );
}

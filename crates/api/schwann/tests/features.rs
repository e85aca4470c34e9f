//! A build without Cargo features runs ONNX models, and names the feature for anything else.
//! `scripts/check-features` runs this.
#![cfg(not(any(
    feature = "frameworks",
    feature = "gpu",
    feature = "hub",
    feature = "tasks"
)))]

use std::fs;

use schwann::{Error, Options, Tensor};

const DIGITS: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/../../../examples/digits/model.onnx"
);

fn options() -> Options {
    Options::new().cache(false)
}

#[track_caller]
fn assert_needs<T>(feature: &str, outcome: Result<T, Error>) {
    let message = outcome.err().expect("it is refused").to_string();
    assert!(
        message.contains(&format!("Cargo feature `{feature}`")),
        "{message}"
    );
}

#[test]
fn an_onnx_model_is_compiled_saved_loaded_and_run() {
    let folder = tempfile::tempdir().unwrap();
    let artifact = folder.path().join("digits.schwann");
    let compiled = schwann::compile(DIGITS, &options()).unwrap();
    compiled.save(&artifact).unwrap();
    let loaded = schwann::load(&artifact, &options()).unwrap();
    let image = Tensor::new(&[1, 1, 8, 8], vec![0.5_f32; 64]).unwrap();
    assert_eq!(
        loaded.run([("image", &image)]).unwrap(),
        compiled.run([("image", &image)]).unwrap()
    );
}

#[test]
fn an_option_names_its_feature() {
    let compile = |options| schwann::compile(DIGITS, &options);
    assert_needs("gpu", compile(options().device("gpu")));
    assert_needs("llm", compile(options().cache_tokens(64)));
    assert_needs("llm", compile(options().draft("ngram")));
    assert_needs("tasks", compile(options().normalize(true)));
    assert_needs("data", options().set("samples", "samples.npz"));
}

#[test]
fn a_model_names_its_feature() {
    assert_needs("hub", schwann::compile("some-org/some-model", &options()));
    let folder = tempfile::tempdir().unwrap();
    for (name, feature) in [("model.gguf", "llm"), ("model.mlir", "frameworks")] {
        let file = folder.path().join(name);
        fs::write(&file, "").unwrap();
        assert_needs(feature, schwann::compile(file, &options()));
    }
    fs::write(folder.path().join("config.json"), "{}").unwrap();
    assert_needs("llm", schwann::compile(folder.path(), &options()));
}

//! Files: external data, and whatever a download may leave behind.

use std::fs;
use std::path::Path;

use fastrand::Rng;
use schwann_ir::DType::{Bool, F32};
use schwann_onnx::{import, import_bytes};

use crate::model::*;
use crate::proto::{AttributeProto, StringStringEntryProto, TensorProto};

/// A weight of 20 floats.
fn external(name: &str, entries: &[(&str, &str)]) -> TensorProto {
    let entry = |&(key, value): &(&str, &str)| StringStringEntryProto {
        key: key.into(),
        value: value.into(),
    };
    let external_data = entries.iter().map(entry).collect();
    TensorProto {
        is_external: true,
        external_data,
        raw_data: Default::default(),
        ..stored(name, &counting(&[20]))
    }
}

fn with_external(entries: &[(&str, &str)]) -> Model {
    Model::new(17)
        .initializer(external("w", entries))
        .output("w")
}

fn error_of(folder: &Path, model: &[u8]) -> String {
    let path = folder.join("model.onnx");
    fs::write(&path, model).unwrap();
    import(&path, &Default::default()).unwrap_err().to_string()
}

#[test]
fn external_weights_share_one_mapping() {
    let folder = tempfile::tempdir().unwrap();
    let weight = counting(&[20]);
    fs::create_dir(folder.path().join("data")).unwrap();
    fs::write(
        folder.path().join("data/all"),
        [&[0; 3], &weight.bytes()[..], weight.bytes()].concat(),
    )
    .unwrap();
    let model = with_external(&[("location", "data/all"), ("offset", "3"), ("length", "80")]);
    let model = model
        .initializer(external(
            "v",
            &[("location", "./data/all"), ("offset", "83")],
        ))
        .output("v");

    let module = import_bytes(model.bytes().into(), Some(folder.path())).unwrap();
    assert_eq!(run(&module, &[]).unwrap(), [weight.clone(), weight]);
    assert_eq!(
        module.weights["w"].bytes().as_ptr_range().end,
        module.weights["v"].bytes().as_ptr()
    );
    assert_mentions(
        &model.error(),
        &["`data/all`", "import the model by its path"],
    );
}

#[cfg(unix)]
#[test]
fn links_load_as_in_the_hugging_face_cache() {
    let cache = tempfile::tempdir().unwrap();
    let blobs = cache.path().join("blobs");
    let snapshot = cache.path().join("snapshots/main");
    let files = [
        (
            "model.onnx",
            "1a",
            with_external(&[("location", "model.onnx_data")]).bytes(),
        ),
        ("model.onnx_data", "2b", counting(&[20]).bytes().to_vec()),
    ];
    [&blobs, &snapshot]
        .into_iter()
        .try_for_each(fs::create_dir_all)
        .unwrap();
    for (name, hash, contents) in files {
        fs::write(blobs.join(hash), contents).unwrap();
        std::os::unix::fs::symlink(format!("../../blobs/{hash}"), snapshot.join(name)).unwrap();
    }
    assert_eq!(
        import(&snapshot.join("model.onnx"), &Default::default())
            .unwrap()
            .weights["w"],
        counting(&[20])
    );
}

#[test]
fn locations_cannot_leave_the_folder() {
    let root = tempfile::tempdir().unwrap();
    let folder = root.path().join("model");
    let outside = root.path().join("outside");
    fs::create_dir_all(folder.join("inner")).unwrap();
    fs::write(&outside, counting(&[20]).bytes()).unwrap();
    for location in [
        "../outside",
        "inner/../../outside",
        outside.to_str().unwrap(),
    ] {
        assert_mentions(
            &error_of(&folder, &with_external(&[("location", location)]).bytes()),
            &[location, "refused"],
        );
    }
}

#[test]
fn bad_external_data_names_the_weight_and_the_cause() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("data"), [0; 80]).unwrap();
    fs::write(folder.path().join("pointer"), LFS_POINTER).unwrap();
    let refuses = |entries: &[(&str, &str)], cause| {
        assert_mentions(
            &error_of(folder.path(), &with_external(entries).bytes()),
            &["weight `w`", cause],
        );
    };
    refuses(&[], "no location");
    refuses(
        &[("location", "absent")],
        "keep this data file beside the model",
    );
    refuses(&[("location", ".")], "not a regular file");
    refuses(&[("location", "pointer")], "git lfs pull");
    refuses(
        &[("location", "data"), ("offset", "1")],
        "has only 80 bytes",
    );
    refuses(
        &[("location", "data"), ("offset", &u64::MAX.to_string())],
        "has only 80 bytes",
    );
    refuses(&[("location", "data"), ("offset", "-1")], "is no number");
    refuses(
        &[("location", "data"), ("length", "40")],
        "cannot be made from 40 bytes",
    );
}

const LFS_POINTER: &str = "version https://git-lfs.github.com/spec/v1\n\
    oid sha256:4d7a214614ab2935c943f9e0ff69d22eadbb8f32b1258daaa5e2ca24d17e2393\nsize 12345\n";

#[test]
fn other_files_are_told_for_what_they_are() {
    let folder = tempfile::tempdir().unwrap();
    let cases = [
        ("", "it is empty"),
        (LFS_POINTER, "git lfs pull"),
        ("\n<!DOCTYPE html><html></html>", "web page"),
        ("{\"error\": \"not found\"}", "another format"),
        ("PK\u{3}\u{4}archive/data.pkl", "schwann.torch.trace"),
    ];
    for (contents, cause) in cases {
        assert_mentions(
            &error_of(folder.path(), contents.as_bytes()),
            &["model.onnx` is not a whole ONNX model", cause],
        );
    }
    assert_mentions(
        &import(&folder.path().join("absent.onnx"), &Default::default())
            .unwrap_err()
            .to_string(),
        &["cannot read", "absent.onnx"],
    );
    assert_mentions(
        &import(folder.path(), &Default::default())
            .unwrap_err()
            .to_string(),
        &["not a regular file"],
    );
}

/// A small model that takes many paths through the importer.
fn varied_model() -> Model {
    let branch = |op_type| {
        Model::new(20)
            .node(&format!("z = {op_type} dense"), &[])
            .output("z")
    };
    let window = [
        int_list("kernel_shape", &[2, 2]),
        int_list("strides", &[2, 1]),
        int("ceil_mode", 1),
    ];
    Model::new(20)
        .input("x", F32, &["n", "4", "h", "6"])
        .input("c", Bool, &[])
        .weight("filters", &counting(&[4, 2, 1, 3]))
        .weight("gain", &counting(&[4]))
        .weight("matrix", &counting(&[4, 4]))
        .weight("one", &list(&[1]))
        .weight("shape", &list(&[0, -1]))
        .weight("pads", &list(&[0, 1, 0, -1]))
        .weight("pairs", &ints(&[1, 2], &[0, 1]))
        .node(
            "conv = Conv x filters gain",
            &[int("group", 2), int_list("pads", &[0, 1, 0, 1])],
        )
        .node(
            "normal = GroupNormalization conv gain gain",
            &[int("num_groups", 4)],
        )
        .node("pooled = AveragePool normal", &window)
        .node("deep = SpaceToDepth pooled", &[int("blocksize", 1)])
        .node("mean = ReduceMean deep", &[int_list("axes", &[2, 3])])
        .node("flat = Reshape mean shape", &[])
        .node("padded = Pad flat pads", &[text("mode", "reflect")])
        .node("dense = Gemm padded matrix gain", &[int("transB", 1)])
        .node(
            "chosen = If c",
            &[
                subgraph("then_branch", branch("Softmax")),
                subgraph("else_branch", branch("Relu")),
            ],
        )
        .node(
            "layer mu = LayerNormalization chosen gain",
            &[int("axis", -1)],
        )
        .node("left right = Split layer", &[int("axis", 1)])
        .node("size = Shape left", &[int("start", 1)])
        .node("cut = Slice right one size one one", &[])
        .node("tiled = Tile cut pairs", &[])
        .node("summed = CumSum tiled one", &[int("exclusive", 1)])
        .node("picked = GatherND summed pairs", &[int("batch_dims", 0)])
        .node("y = ArgMax picked", &[int("axis", 0)])
        .output("y")
}

#[test]
fn every_truncation_is_told_as_one() {
    let bytes = bytes::Bytes::from(varied_model().bytes());
    import_bytes(bytes.clone(), None).unwrap();
    for end in 0..bytes.len() {
        assert_mentions(
            &import_bytes(bytes.slice(..end), None)
                .unwrap_err()
                .to_string(),
            &["not a whole ONNX model"],
        );
    }
}

fn assert_sound_or_refused(bytes: Vec<u8>) {
    if let Ok(module) = import_bytes(bytes.into(), None) {
        module.graph.verify().unwrap();
    }
}

#[test]
fn corrupt_bytes_never_panic() {
    let bytes = varied_model().bytes();
    let mut rng = Rng::with_seed(1);
    for _ in 0..4000 {
        let mut corrupt = bytes.clone();
        for _ in 0..rng.usize(1..3) {
            corrupt[rng.usize(..bytes.len())] = if rng.bool() { rng.u8(..) } else { rng.u8(..5) };
        }
        assert_sound_or_refused(corrupt);
    }
}

/// Corrupt bytes seldom get past the decoder. These changes all reach the lowerings.
#[test]
fn senseless_nodes_never_panic() {
    let original = varied_model();
    let mut rng = Rng::with_seed(2);
    let nodes = &original.graph.node;
    let names: Vec<&String> = nodes.iter().flat_map(|node| &node.input).collect();
    let numbers = |rng: &mut Rng, len: usize| -> Vec<i64> {
        let extremes = [
            i64::MIN,
            i64::MAX,
            i32::MAX.into(),
            -5,
            -2,
            -1,
            0,
            1,
            2,
            3,
            4,
        ];
        (0..len)
            .map(|_| extremes[rng.usize(..extremes.len())])
            .collect()
    };
    for _ in 0..4000 {
        let mut model = original.clone();
        let node = &mut model.graph.node[rng.usize(..nodes.len())];
        match rng.usize(..4) {
            0 => node.op_type = nodes[rng.usize(..nodes.len())].op_type.clone(),
            1 => *rng.choice(&mut node.input).unwrap() = names[rng.usize(..names.len())].clone(),
            2 => {
                if let Some(AttributeProto { i, ints, .. }) = rng.choice(&mut node.attribute) {
                    *i = numbers(&mut rng, 1)[0];
                    *ints = numbers(&mut rng, ints.len());
                }
            }
            _ => {
                let weight = rng.choice(&mut model.graph.initializer).unwrap();
                let len = rng.usize(..5);
                *weight = stored(&weight.name, &list(&numbers(&mut rng, len)));
            }
        }
        assert_sound_or_refused(model.bytes());
    }
}

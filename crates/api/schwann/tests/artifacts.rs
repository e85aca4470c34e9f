//! Artifacts: what is saved opens again, and what is damaged says so.

use std::fs;
use std::path::{Path, PathBuf};

use schwann::{ErrorKind, Model, Options, Tensor};

fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../../..")
        .join(path)
}

fn digits(options: &Options) -> Model {
    schwann::compile(repository("examples/digits/model.onnx"), options).unwrap()
}

fn images(batch: usize) -> Tensor {
    Tensor::new(
        &[batch, 1, 8, 8],
        (0..batch * 64).map(|at| (at % 11) as f32 / 10.0).collect(),
    )
    .unwrap()
}

fn assert_same_answers(model: &Model, other: &Model) {
    let answer = |model: &Model| {
        model
            .run([("image", &images(3))])
            .unwrap()
            .get("probabilities")
            .unwrap()
            .to_vec::<f32>()
            .unwrap()
    };
    assert!(
        answer(model)
            .iter()
            .zip(answer(other))
            .all(|(a, b)| (a - b).abs() < 1e-5)
    );
}

#[test]
fn an_artifact_for_any_target_runs_here_and_can_be_saved_again() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.schwann");
    let original = digits(&Options::new());
    original.save(&path).unwrap();
    for target in ["avx2", "avx512", "neon", "portable", "native"] {
        schwann::load(&path, &Options::new().target(target))
            .unwrap()
            .save(&path)
            .unwrap();
        let loaded = schwann::load(&path, &Options::new()).unwrap();
        assert_eq!(
            loaded.describe().artifact.unwrap().target,
            target.replace("native", &original.describe().isa)
        );
        assert_same_answers(&loaded, &original);
    }
}

#[test]
fn the_same_model_gives_the_same_bytes() {
    let folder = tempfile::tempdir().unwrap();
    let [first, second] = [1, 2].map(|threads| {
        let path = folder.path().join(format!("{threads}.schwann"));
        digits(&Options::new().threads(threads))
            .save(&path)
            .unwrap();
        fs::read(path).unwrap()
    });
    assert!(first == second);
}

/// The file is `schwann compile examples/digits/model.onnx --target avx2 --dim batch=1..64`, and
/// never changes.
#[test]
fn format_1_still_opens() {
    let model = schwann::load(
        repository("crates/api/schwann/tests/data/digits-format-1.schwann"),
        &Options::new(),
    )
    .unwrap();
    assert_same_answers(&model, &digits(&Options::new()));
    let error = model.run([("image", &images(65))]).unwrap_err();
    assert!(error.to_string().contains("--dim batch=1..65"), "{error}");
}

#[test]
fn every_truncation_and_every_changed_byte_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.schwann");
    digits(&Options::new()).save(&path).unwrap();
    let whole = fs::read(&path).unwrap();
    let refusal = |bytes: &[u8]| {
        fs::write(&path, bytes).unwrap();
        let error = schwann::load(&path, &Options::new()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Model);
        error.to_string()
    };
    for at in (1..64)
        .chain((64..whole.len()).step_by(97))
        .chain([whole.len() - 1])
    {
        assert!(refusal(&whole[..at]).contains("truncated"));
        let mut changed = whole.clone();
        changed[at] ^= 0x10;
        refusal(&changed);
    }
    assert!(refusal(&[&whole[..], b"more"].concat()).contains("checksum"));
    assert!(
        refusal(&[&whole[..8], &[9, 0, 0, 0], &whole[12..]].concat()).contains("upgrade schwann")
    );
    assert!(refusal(b"").contains("not a schwann artifact"));
}

#[test]
fn sections_that_overlap_or_are_not_aligned_are_refused() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.schwann");
    digits(&Options::new()).save(&path).unwrap();
    let whole = fs::read(&path).unwrap();
    let key = b"\"offset\":";
    let start = key.len()
        + whole
            .windows(key.len())
            .rposition(|window| window == key)
            .unwrap();
    let width = whole[start..]
        .iter()
        .take_while(|byte| byte.is_ascii_digit())
        .count();
    let last_offset: usize = str::from_utf8(&whole[start..][..width])
        .unwrap()
        .parse()
        .unwrap();
    for offset in [0, last_offset - 1] {
        fs::write(
            &path,
            [
                &whole[..start],
                format!("{offset:width$}").as_bytes(),
                &whole[start + width..],
            ]
            .concat(),
        )
        .unwrap();
        let error = schwann::load(&path, &Options::new()).unwrap_err();
        assert!(
            error.to_string().contains("overlap or are not aligned"),
            "{error}"
        );
    }
}

/// The bytes of a fresh artifact with each first text replaced by the second, and with the checksum
/// made good.
fn edited(changes: [(&str, &str); 2]) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    digits(&Options::new())
        .save(folder.path().join("model.schwann"))
        .unwrap();
    let mut bytes = fs::read(folder.path().join("model.schwann")).unwrap();
    for (old, new) in changes {
        let at = bytes
            .windows(old.len())
            .position(|window| window == old.as_bytes())
            .unwrap();
        bytes[at..][..old.len()].copy_from_slice(new.as_bytes());
    }
    let checksum = crc32c::crc32c(&bytes[16..]);
    bytes[12..16].copy_from_slice(&checksum.to_le_bytes());
    bytes
}

#[test]
fn what_a_later_release_added_is_not_called_corrupt() {
    let bytes = edited([
        ("\"release\":\"0", "\"release\":\"9"),
        ("= conv(", "= twin("),
    ]);
    let error = schwann::compile_bytes(bytes, &Options::new())
        .unwrap_err()
        .to_string();
    assert!(
        error.contains("unknown operator `twin`") && error.contains("upgrade schwann"),
        "{error}"
    );
}

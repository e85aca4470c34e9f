//! The stored miniatures, and changed copies of them.

use std::fs;
use std::path::{Path, PathBuf};

use schwann_checkpoint::ModelConfig;
use schwann_ir::Module;
use serde_json::Value;
use tempfile::TempDir;

pub fn path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../../../tests/checkpoints")
        .join(name)
}

/// `tokens` or `source`.
pub fn ids(name: &str) -> Vec<i64> {
    serde_json::from_value(read_json(&path("tokens.json"))[name].take()).unwrap()
}

pub fn floats(npy: &str) -> Vec<f64> {
    let bytes = fs::read(path(npy)).unwrap();
    let data = &bytes[10 + usize::from(u16::from_le_bytes([bytes[8], bytes[9]]))..];
    data.as_chunks()
        .0
        .iter()
        .map(|&value| f32::from_le_bytes(value).into())
        .collect()
}

pub fn relative_error(actual: &[f64], expected: &[f64]) -> f64 {
    assert_eq!(actual.len(), expected.len());
    let distance: f64 = actual
        .iter()
        .zip(expected)
        .map(|(a, b)| (a - b).powi(2))
        .sum();
    (distance / expected.iter().map(|b| b * b).sum::<f64>()).sqrt()
}

#[track_caller]
pub fn assert_refused(path: &Path, words: &[&str]) {
    let message = schwann_architectures::import(path, None)
        .map(drop)
        .expect_err(&words.join(" "))
        .to_string();
    assert!(
        words.iter().all(|word| message.contains(word)),
        "expected {words:?} in: {message}"
    );
}

pub fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// A copy of a stored folder.
pub struct Folder(TempDir);

impl Folder {
    pub fn of(name: &str) -> Self {
        let copy = Self(TempDir::new().unwrap());
        for entry in fs::read_dir(path(name)).unwrap().map(Result::unwrap) {
            fs::copy(entry.path(), copy.path().join(entry.file_name())).unwrap();
        }
        copy
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn with_file(self, name: &str, contents: impl AsRef<[u8]>) -> Self {
        fs::write(self.path().join(name), contents).unwrap();
        self
    }

    pub fn without_file(self, name: &str) -> Self {
        fs::remove_file(self.path().join(name)).unwrap();
        self
    }

    /// With these fields in place of the config's own.
    pub fn with(self, fields: Value) -> Self {
        let mut config = read_json(&self.path().join("config.json"));
        config
            .as_object_mut()
            .unwrap()
            .extend(fields.as_object().unwrap().clone());
        self.with_file("config.json", config.to_string())
    }

    /// Stores each tensor under all the names that `names` gives for it.
    pub fn with_names(self, names: impl Fn(&str) -> Vec<&str>) -> Self {
        let bytes = fs::read(self.path().join("model.safetensors")).unwrap();
        let tensors = safetensors::SafeTensors::deserialize(&bytes).unwrap();
        let renamed = tensors.iter().flat_map(|(name, view)| {
            names(name)
                .into_iter()
                .map(move |name| (name, view.clone()))
        });
        self.with_file(
            "model.safetensors",
            safetensors::serialize(renamed, None).unwrap(),
        )
    }

    pub fn import(&self) -> (Module, ModelConfig) {
        schwann_architectures::import(self.path(), None).unwrap()
    }
}

//! `training.json`, which identifies a run, so that it resumes only with the model, the data and
//! the hyperparameters that it began with.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use super::{Examples, Hyperparameters};
use crate::Error;
use crate::error::ensure;

/// The name of the file. It also marks its folder as one that a run may write to.
pub(super) const MANIFEST: &str = "training.json";
/// The field for the version of the rules by which data becomes examples. Version 1 has no such
/// field.
const DATA_RULES: &str = "reading";
const DATA_DIGEST: &str = "data";
const MODEL_DIGEST: &str = "model";

/// The contents of the file.
pub(super) struct Manifest(Value);

impl Manifest {
    /// The manifest of a run on `examples`. `model_files` are the names and contents of the
    /// checkpoint's files other than its weights.
    pub fn new(
        hyperparameters: &Hyperparameters,
        examples: &Examples,
        model_files: &[(&str, Vec<u8>)],
        has_v1_data_rules: bool,
    ) -> Self {
        let mut fields = json!(hyperparameters);
        if !has_v1_data_rules {
            fields[DATA_RULES] = 2.into();
        }
        fields[DATA_DIGEST] = examples.digest().into();
        let mut hasher = blake3::Hasher::new();
        for (name, contents) in model_files {
            // Additional chat templates, which are in a subfolder, have no bearing on a run.
            if !name.contains('/') {
                hasher.update(name.as_bytes()).update(contents);
            }
        }
        fields[MODEL_DIGEST] = hasher.finalize().to_hex()[..32].into();
        Self(fields)
    }

    /// The text of the file.
    pub fn text(&self) -> String {
        format!("{:#}\n", self.0)
    }

    /// Fails unless every field of the manifest in `folder` has the same value here.
    pub fn expect_same_as_saved(&self, folder: &Path) -> Result<(), Error> {
        let saved = read_fields(folder).unwrap_or_default();
        ensure!(
            !saved.is_empty(),
            "`{}` is damaged, so the run cannot be resumed",
            folder.join(MANIFEST).display()
        );
        // Another seed also gives another split of the data, so the data is blamed last.
        let mut saved = Vec::from_iter(saved);
        saved.sort_by_key(|(name, _)| name == DATA_DIGEST);
        for (name, value) in saved {
            let current = &self.0[&name];
            ensure!(
                *current == value,
                "the run began with another `{name}` ({value}, not {current}); resume it as it began"
            );
        }
        Ok(())
    }
}

/// Whether `folder` has a manifest from version 1 of the data rules.
pub(super) fn has_v1_data_rules(folder: &Path) -> bool {
    read_fields(folder).is_some_and(|fields| !fields.contains_key(DATA_RULES))
}

fn read_fields(folder: &Path) -> Option<BTreeMap<String, Value>> {
    serde_json::from_slice(&fs::read(folder.join(MANIFEST)).ok()?).ok()
}

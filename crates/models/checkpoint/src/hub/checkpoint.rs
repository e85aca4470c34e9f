//! The files that make up a checkpoint, in safetensors or in GGUF.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use serde::Deserialize;

use crate::file_names::{WEIGHTS, WEIGHTS_INDEX};

/// A checkpoint has one of these. A `config.json` proves nothing, since repositories of ONNX files
/// have one too.
pub const WEIGHT_FILES: [&str; 2] = [WEIGHTS, WEIGHTS_INDEX];

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

/// The shards that `weights` lists, if it is an index. A damaged index lists none: importing it
/// gives the better error.
pub fn shards(weights: &Path) -> BTreeSet<String> {
    if !weights.ends_with(WEIGHTS_INDEX) {
        return BTreeSet::new();
    }
    let text = fs::read(weights).unwrap_or_default();
    match serde_json::from_slice::<Index>(&text) {
        Ok(index) => index.weight_map.into_values().collect(),
        Err(_) => BTreeSet::new(),
    }
}

/// The names of all parts, if `name` is a part of a split GGUF file, such as
/// `model-00001-of-00003.gguf`.
pub fn gguf_parts(name: &str) -> Option<impl Iterator<Item = String>> {
    let (numbered, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
    let (stem, number) = numbered.rsplit_once('-')?;
    let parse = |digits: &str| digits.parse::<u32>().ok().filter(|_| digits.len() == 5);
    let last = parse(number).and(parse(count))?;
    Some((1..=last).map(move |part| format!("{stem}-{part:05}-of-{count}.gguf")))
}

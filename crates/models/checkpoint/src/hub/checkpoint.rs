//! The files that make up a checkpoint, in safetensors or in GGUF.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use serde::Deserialize;

const INDEX: &str = "model.safetensors.index.json";
/// A checkpoint has one of these. A configuration proves nothing, since repositories of ONNX files
/// have one too.
pub const WEIGHTS: [&str; 2] = ["model.safetensors", INDEX];
pub const CONFIG: &str = "config.json";
/// What transformers saves with a model that generates text.
pub const GENERATION: &str = "generation_config.json";
pub const ADAPTER: &str = "adapter_config.json";

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

/// The files that `weights` lists, if it is an index. Compiling a damaged one says better what is
/// wrong with it.
pub fn shards(weights: &Path) -> BTreeSet<String> {
    let text = weights
        .ends_with(INDEX)
        .then(|| fs::read(weights).ok())
        .flatten();
    let index = text.and_then(|text| serde_json::from_slice::<Index>(&text).ok());
    index
        .into_iter()
        .flat_map(|index| index.weight_map.into_values())
        .collect()
}

/// All parts, if `name` is one of a split file, as `model-00001-of-00003.gguf` is.
pub fn gguf_parts(name: &str) -> Option<impl Iterator<Item = String>> {
    let (numbered, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
    let (stem, number) = numbered.rsplit_once('-')?;
    let parse = |digits: &str| digits.parse::<u32>().ok().filter(|_| digits.len() == 5);
    let last = parse(number).and(parse(count))?;
    Some((1..=last).map(move |part| format!("{stem}-{part:05}-of-{count}.gguf")))
}

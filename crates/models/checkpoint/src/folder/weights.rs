//! The safetensors of a folder, in one file or in shards.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use safetensors::{Dtype, SafeTensors};
use schwann_ir::DType;

use super::is_plain_name;
use crate::file_names::{WEIGHTS, WEIGHTS_INDEX};
use crate::{Config, Encoding, Error, Result, StoredTensor, Tensors, file};

/// Maps the weights of a checkpoint folder into memory.
pub fn read_weights(folder: &Path) -> Result<Tensors> {
    let mut stored = BTreeMap::new();
    for path in weight_files(folder)? {
        stored.extend(read_file(&path)?);
    }
    Ok(Tensors {
        path: folder.into(),
        stored,
        stored_name,
    })
}

/// The safetensors files of a checkpoint folder.
pub fn weight_files(folder: &Path) -> Result<BTreeSet<PathBuf>> {
    if folder.join(WEIGHTS).exists() {
        return Ok([folder.join(WEIGHTS)].into());
    }
    if !folder.join(WEIGHTS_INDEX).exists() {
        let remedy = "if its weights are in another format, load it in transformers and call `save_pretrained`";
        return Err(Error::unsupported(
            folder,
            format!("it has neither {WEIGHTS} nor {WEIGHTS_INDEX}; {remedy}"),
        ));
    }
    let shards = Config::read(&folder.join(WEIGHTS_INDEX))?.object("weight_map")?;
    let mut files = BTreeSet::new();
    for tensor in shards.fields().keys() {
        let name: &str = shards.required(tensor)?;
        if !is_plain_name(name) {
            return Err(shards.invalid(tensor, "the name of a file in the folder"));
        }
        files.insert(folder.join(name));
    }
    Ok(files)
}

fn read_file(path: &Path) -> Result<Vec<(String, StoredTensor)>> {
    let bytes = file::map(path)?;
    let contents = SafeTensors::deserialize(&bytes).map_err(|error| {
        Error::damaged(
            path,
            format!("it is not a whole safetensors file ({error})"),
        )
    })?;
    let tensors = contents.iter().map(|(name, view)| {
        let encoding = match view.dtype() {
            Dtype::F64 => Encoding::Float(DType::F64),
            Dtype::F32 => Encoding::Float(DType::F32),
            Dtype::F16 => Encoding::Float(DType::F16),
            Dtype::BF16 => Encoding::Float(DType::BF16),
            other => Encoding::Unsupported(other.to_string()),
        };
        (
            name.into(),
            StoredTensor {
                shape: view.shape().into(),
                encoding,
                data: bytes.slice_ref(view.data()),
            },
        )
    });
    Ok(tensors.collect())
}

/// The name under which the files hold the tensor `name`. A model that was saved without its head
/// lacks the first part of each name, a multimodal one has its text model under a prefix, and the
/// first BERTs had other names for the weights of a norm.
fn stored_name(tensors: &Tensors, name: &str) -> String {
    const BASES: [&str; 9] = [
        "bert",
        "distilbert",
        "gpt_neox",
        "model",
        "mpnet",
        "resnet",
        "roberta",
        "transformer",
        "vit",
    ];
    let bare = name
        .split_once('.')
        .filter(|(base, _)| BASES.contains(base))
        .map(|(_, bare)| bare);
    let older = |name: &str| {
        name.replace("Norm.weight", "Norm.gamma")
            .replace("Norm.bias", "Norm.beta")
    };
    let spellings = [name]
        .into_iter()
        .chain(bare)
        .flat_map(|name| [name.into(), older(name)]);
    let multimodal = [
        format!("language_model.{name}"),
        format!("model.language_model.{}", bare.unwrap_or(name)),
    ];
    spellings
        .chain(multimodal)
        .find(|name| tensors.stored.contains_key(name))
        .unwrap_or_else(|| name.into())
}

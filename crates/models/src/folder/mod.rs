//! Checkpoints as transformers saves them: a folder with `config.json` and safetensors.

mod text;
pub mod weights;

use std::path::Path;

use schwann_ir::{DType, Graph, Module};

use crate::blocks::{Network, Purpose};
use crate::config::Config;
use crate::error::Result;
use crate::tensors::Tensors;
use crate::{Card, families};

pub const CONFIG: &str = "config.json";

pub fn import(folder: &Path, cache: Option<DType>) -> Result<(Module, Card)> {
    let config = Config::read(&folder.join(CONFIG))?;
    let build = families::find(&config)?;
    let tensors = weights::read(folder)?;
    let network = Network::new(&tensors, cache);
    let mut card = build(&config, &network)?;

    card.architecture = config.required::<&str>("model_type")?.into();
    for config in [config, Config::read_if_present(&folder.join("generation_config.json"))?] {
        card.add_end_tokens(config.or("eos_token_id", Vec::new())?);
    }
    text::describe(folder, &mut card)?;
    Ok((network.finish()?, card))
}

/// The graph of the language model whose `config.json` is at `path`, without its weights. `cache` is as for
/// [`import`](crate::import).
pub fn outline(path: &Path, cache: Option<DType>) -> Result<(Graph, Card)> {
    let config = Config::read(path)?;
    let tensors = Tensors::none(path);
    let mut network = Network::new(&tensors, cache);
    let types = [("float32", DType::F32), ("float16", DType::F16), ("bfloat16", DType::BF16)];
    network.purpose = Purpose::Outline(config.choice(config.either("dtype", "torch_dtype"), "float32", &types)?);
    let card = families::find(&config)?(&config, &network)?;
    Ok((network.finish()?.graph, card))
}

//! Checkpoints as transformers saves them: a folder with `config.json` and safetensors.

pub mod text;
pub mod weights;

use std::path::Path;

use schwann_ir::{DType, Graph, Module};

use crate::blocks::{Network, Purpose};
use crate::config::Config;
use crate::error::{Error, Result};
use crate::tensors::Tensors;
use crate::usage::Files;
use crate::{GenerationConfig, ModelConfig, families};

pub const CONFIG: &str = "config.json";
pub const GENERATION: &str = "generation_config.json";
pub const ADAPTER: &str = "adapter_config.json";

/// The `config.json` of a checkpoint. Fails if transformers would apply an adapter to its weights.
pub fn read_config(folder: &Path) -> Result<Config> {
    if folder.join(ADAPTER).exists() {
        let problem = format!(
            "it has an adapter (`{ADAPTER}`), which is not supported; merge it into its base model with PEFT's \
             `merge_and_unload`, and save that in a folder of its own"
        );
        return Err(Error::unsupported(folder, problem));
    }
    Config::read(&folder.join(CONFIG))
}

pub fn import(folder: &Path, cache: Option<DType>) -> Result<(Module, ModelConfig)> {
    let config = read_config(folder)?;
    let build = families::find(&config)?;
    let tensors = weights::read(folder)?;
    let network = Network::new(&tensors, cache);
    let mut card = build(&config, &network)?;

    card.architecture = config.required::<&str>("model_type")?.into();
    let files = Files::around(folder);
    let own = files
        .find(GENERATION)
        .map(|path| Config::read(&path))
        .transpose()?;
    let generation = own.as_ref().unwrap_or(&config);
    card.generation = GenerationConfig::read(generation, card.vocabulary)?;
    for holder in [&config, generation] {
        card.add_end_tokens(holder.or("eos_token_id", Vec::new())?);
    }
    if card.decoder_start.is_some() {
        card.decoder_start = generation
            .optional("decoder_start_token_id")?
            .or(card.decoder_start);
    }
    text::describe(&files, &config, &mut card)?;
    Ok((network.finish()?, card))
}

/// The graph of the language model whose `config.json` is at `path`, without its weights. `cache`
/// is as for [`import`](crate::import).
pub fn outline(path: &Path, cache: Option<DType>) -> Result<(Graph, ModelConfig)> {
    let config = Config::read(path)?;
    let tensors = Tensors::none(path);
    let mut network = Network::new(&tensors, cache);
    let types = [
        ("float32", DType::F32),
        ("float16", DType::F16),
        ("bfloat16", DType::BF16),
    ];
    network.purpose = Purpose::Outline(config.choice(
        config.either("dtype", "torch_dtype"),
        "float32",
        &types,
    )?);
    let card = families::find(&config)?(&config, &network)?;
    Ok((network.finish()?.graph, card))
}

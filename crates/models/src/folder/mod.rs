//! Checkpoints as transformers saves them: a folder with `config.json` and safetensors.

mod text;
pub mod weights;

use std::path::Path;

use schwann_ir::{DType, Module};

use crate::blocks::Network;
use crate::config::Config;
use crate::error::Result;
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

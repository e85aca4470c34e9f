//! Checkpoints as transformers saves them: a folder with `config.json` and safetensors.

mod chat;
mod weights;

use std::path::{Path, PathBuf};

pub use weights::read_weights;
pub(crate) use weights::weight_files;

use crate::file_names::{ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG};
use crate::{Config, Error, GenerationConfig, ModelConfig, ModelFiles, Result};

/// The `config.json` of a checkpoint. Fails if transformers would apply an adapter to its weights.
pub fn read_config(folder: &Path) -> Result<Config> {
    if folder.join(ADAPTER_CONFIG).exists() {
        let problem = format!(
            "it has an adapter (`{ADAPTER_CONFIG}`), which is not supported; merge it into its \
             base model with PEFT's `merge_and_unload`, and save that in a folder of its own"
        );
        return Err(Error::unsupported(folder, problem));
    }
    Config::read(&folder.join(CONFIG))
}

/// Adds the generation config, the end tokens, the tokenizer and the chat templates of `folder` to
/// `model`, which has its sizes already. `config` is the folder's `config.json`.
pub fn fill_model_config(folder: &Path, config: &Config, model: &mut ModelConfig) -> Result<()> {
    model.architecture = config.required::<&str>("model_type")?.into();
    let files = ModelFiles::around(folder);
    let generation_file = files
        .find(GENERATION_CONFIG)
        .map(|path| Config::read(&path))
        .transpose()?;
    let generation = generation_file.as_ref().unwrap_or(config);
    model.generation = GenerationConfig::read(generation, model.vocab_size)?;
    model.add_end_tokens(config.or("eos_token_id", Vec::new())?);
    model.add_end_tokens(generation.or("eos_token_id", Vec::new())?);
    if model.decoder_start.is_some() {
        model.decoder_start = generation
            .optional("decoder_start_token_id")?
            .or(model.decoder_start);
    }
    chat::fill_model_config(&files, config, model)
}

/// The folder of `module`, an entry of the sentence-transformers `modules.json` at `list`.
pub fn module_folder(module: &Config, list: &Path) -> Result<PathBuf> {
    let name: &str = module.required("path")?;
    if !is_plain_name(name) {
        return Err(module.invalid("path", "the name of a folder beside it"));
    }
    Ok(list.with_file_name(name))
}

/// Whether `name` has one component, so that joining it to a folder stays inside that folder.
fn is_plain_name(name: &str) -> bool {
    Path::new(name).file_name().is_some_and(|last| last == name)
}

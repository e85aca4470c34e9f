//! Encoders, which take a whole text or image at once. Each reads its hyperparameters from
//! `config.json`, and builds a graph from blocks.

mod bert;
mod distilbert;
mod mpnet;
mod resnet;
mod transformer;
mod vit;

use std::path::Path;

use schwann_checkpoint::encoder_config::{has_class, is_classifier};
use schwann_checkpoint::file_names::CONFIG;
use schwann_checkpoint::{Config, Result, folder};
use schwann_ir::{Expr, Module};

use crate::blocks::Network;
use crate::decoders;

/// Builds the graph. Returns the logits if it is given a number of labels, and otherwise the last
/// hidden state.
type Build = for<'g> fn(&Config, &'g Network<'g>, Option<usize>) -> Result<Expr<'g>>;

/// The builder for each `model_type`.
const FAMILIES: [(&str, Build); 7] = [
    ("bert", bert::build),
    ("distilbert", distilbert::build),
    ("mpnet", mpnet::build),
    ("resnet", resnet::build),
    ("roberta", bert::build_roberta),
    ("vit", vit::build),
    ("xlm-roberta", bert::build_roberta),
];

/// How the names of transformers' classes end that are imported without a head. A head that only
/// served pretraining is left off.
const BASE_CLASS_SUFFIXES: [&str; 4] = [
    "ForMaskedImageModeling",
    "ForMaskedLM",
    "ForPreTraining",
    "Model",
];

pub(crate) fn model_types() -> impl Iterator<Item = &'static str> {
    FAMILIES.iter().map(|&(name, _)| name)
}

/// Whether `path` is a checkpoint folder of a family that [`import_encoder`] builds.
pub fn is_encoder(path: &Path) -> bool {
    Config::read(&path.join(CONFIG))
        .is_ok_and(|config| config.choice("model_type", "", &FAMILIES).is_ok())
}

/// The graph and the weights of an encoder. Its files are mapped, so nobody may write to them while
/// the weights are in use.
///
/// The inputs are `pixel_values`, or `input_ids`, `attention_mask` and, for BERT, `token_type_ids`.
/// The output is `logits` for a classifier, and otherwise `last_hidden_state`.
pub fn import_encoder(folder: &Path) -> Result<Module> {
    let config = folder::read_config(folder)?;
    let build = find(&config)?;
    let labels = label_count(&config)?;

    let tensors = folder::read_weights(folder)?;
    let network = Network::new(&tensors, None);
    let output = build(&config, &network, labels)?;
    network.builder.output(
        if labels.is_some() {
            "logits"
        } else {
            "last_hidden_state"
        },
        output,
    );
    network.finish()
}

/// The builder for a `config.json`.
pub(crate) fn find(config: &Config) -> Result<Build> {
    let build = config.choice("model_type", "", &FAMILIES)?;
    decoders::refuse_variants(config)?;
    config.refuse_all(&["auto_map", "is_causal", "is_decoder"])?;
    config.choice("position_embedding_type", "absolute", &[("absolute", ())])?;
    Ok(build)
}

/// The number of a classifier's labels, or `None` for a model without a head. Fails for other
/// heads.
pub(crate) fn label_count(config: &Config) -> Result<Option<usize>> {
    if is_classifier(config)? {
        let named = config.object("id2label")?.fields().len();
        return Ok(Some(if named > 0 {
            named
        } else {
            config.or("num_labels", 2)?
        }));
    }
    if config.is_set("architectures") && !has_class(config, &BASE_CLASS_SUFFIXES)? {
        let comment =
            "but the only supported heads classify a whole text or image; export the model to ONNX";
        return Err(config.error("architectures", comment));
    }
    Ok(None)
}

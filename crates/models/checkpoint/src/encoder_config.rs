//! What an encoder's `config.json` says about its head and its positions. This also holds for an
//! ONNX export of the encoder.

use crate::{Config, Result};

/// The padding token of MPNet, whatever its config says. Positions count from the next id.
pub const MPNET_PADDING_ID: usize = 1;

/// Whether the model has a head that classifies a whole text or image.
pub fn is_classifier(config: &Config) -> Result<bool> {
    has_class(
        config,
        &["ForImageClassification", "ForSequenceClassification"],
    )
}

/// Whether a class in the field `architectures` ends with one of `suffixes`.
pub fn has_class(config: &Config, suffixes: &[&str]) -> Result<bool> {
    let classes: Vec<&str> = config.or("architectures", Vec::new())?;
    Ok(classes
        .iter()
        .any(|class| suffixes.iter().any(|suffix| class.ends_with(suffix))))
}

/// The padding token of a RoBERTa. Positions count from the next id.
pub fn roberta_padding_id(config: &Config) -> Result<usize> {
    let id = u16::try_from(config.or("pad_token_id", 1_i64)?);
    id.map(usize::from)
        .map_err(|_| config.invalid("pad_token_id", "a token that has a position"))
}

/// The most tokens that the model has position embeddings for, if its config says.
pub fn context_length(config: &Config) -> Result<Option<usize>> {
    let unused = match config.or("model_type", "")? {
        "camembert" | "roberta" | "xlm-roberta" => roberta_padding_id(config)? + 1,
        "mpnet" => MPNET_PADDING_ID + 1,
        _ => 0,
    };
    Ok(config
        .optional::<usize>("max_position_embeddings")?
        .map(|positions| positions.saturating_sub(unused)))
}

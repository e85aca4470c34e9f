//! What the logits of a classifier or a reranker mean.

use schwann_checkpoint::file_names::SENTENCE_TRANSFORMERS_CONFIG;
use schwann_checkpoint::{Config, ModelFiles, Result};

use super::{Labels, Modality, Scoring};

pub fn read(
    files: &ModelFiles,
    config: &Config,
    count: usize,
    modality: &Modality,
) -> Result<Labels> {
    // Not `label2id`, which loses the labels that share a name.
    let by_id = config.object("id2label")?;
    let names = match by_id.fields().len() {
        0 => (0..count).map(|id| format!("LABEL_{id}")).collect(),
        named if named == count => (0..count)
            .map(|id| Ok(by_id.required::<&str>(&id.to_string())?.into()))
            .collect::<Result<_>>()?,
        _ => {
            return Err(config.invalid(
                "id2label",
                format!("a name for each of the model's {count} logits"),
            ));
        }
    };
    let single = if count == 1 {
        Scoring::Sigmoid
    } else {
        Scoring::Softmax
    };
    let problems = [
        ("multi_label_classification", Scoring::Sigmoid),
        ("regression", Scoring::Raw),
        ("single_label_classification", single),
    ];
    let scoring = config.choice("problem_type", "single_label_classification", &problems)?;
    let reranks = count == 1 && matches!(modality, Modality::Text(_));
    Ok(Labels {
        names,
        scoring,
        relevance: reranks.then(|| relevance(files, config)).transpose()?,
    })
}

/// The activation of a reranker's logit. Each version of sentence-transformers keeps it in another
/// field.
fn relevance(files: &ModelFiles, config: &Config) -> Result<Scoring> {
    let newest = files.config(SENTENCE_TRANSFORMERS_CONFIG)?;
    let newer = config.object("sentence_transformers")?;
    let places = [
        (&newest, "activation_fn"),
        (&newer, "activation_fn"),
        (config, "sbert_ce_default_activation_function"),
    ];
    let Some((settings, key)) = places
        .into_iter()
        .find(|(settings, key)| settings.is_set(key))
    else {
        return Ok(Scoring::Sigmoid);
    };
    settings.class(
        key,
        "Sigmoid",
        &[("Identity", Scoring::Raw), ("Sigmoid", Scoring::Sigmoid)],
    )
}

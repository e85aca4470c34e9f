//! Works out a model's task config from its graph and the files that come with it.

use std::collections::BTreeMap;
use std::path::Path;

use schwann_checkpoint::encoder_config::is_classifier;
use schwann_checkpoint::file_names::{CONFIG, MODULES};
use schwann_checkpoint::graph_inputs::{ATTENTION_MASK, INPUT_IDS, TOKEN_TYPE_IDS};
use schwann_checkpoint::{Config, Error, ModelFiles, Result};
use schwann_ir::{DType, Graph, List, Name, Port, Tensor};

use super::{Head, Modality, TaskConfig, embedding, images, labels, text};

/// What the files around a model add to it.
pub struct Companions {
    /// Its pre- and postprocessing.
    pub config: TaskConfig,
    /// The text of a `tokenizer.json`, if it reads text.
    pub tokenizer: Option<String>,
    /// The weights of the dense layers in the config's head.
    pub weights: BTreeMap<Name, Tensor>,
}

/// The companions of `model`, a checkpoint folder or an ONNX file whose graph is `graph`. Those of
/// a file lie beside it or one folder up. There are none if it has neither a tokenizer nor a
/// `preprocessor_config.json`.
pub fn read(model: &Path, graph: &Graph) -> Result<Option<Companions>> {
    let files = ModelFiles::around(model);
    if !files.has_preprocessing() {
        return Ok(None);
    }
    let config = files.config(CONFIG)?;
    let (modality, tokenizer) = read_modality(&files, &config, graph)?;

    let (output, are_logits) = choose_output(&files, &config, graph)?;
    let shape = &graph.ty(output.value).shape;
    let mut weights = BTreeMap::new();
    let head = match shape[1].as_size().filter(|_| are_logits) {
        Some(count) => Head::Labels(labels::read(&files, &config, count, &modality)?),
        None => Head::Embedding(embedding::read(&files, shape, &modality, &mut weights)?),
    };
    Ok(Some(Companions {
        config: TaskConfig {
            modality,
            output: output.name.to_string(),
            head,
        },
        tokenizer,
        weights,
    }))
}

/// The preprocessing that `graph` needs, and for texts the contents of a `tokenizer.json`. `config`
/// is the model's `config.json`.
pub fn read_modality(
    files: &ModelFiles,
    config: &Config,
    graph: &Graph,
) -> Result<(Modality, Option<String>)> {
    let has_tokenizer = files.has_tokenizer();
    let has_preprocessor = files.has_image_processor();
    Ok(if has_tokenizer && takes_tokens(graph) {
        let (settings, tokenizer) = text::read(files, config, graph)?;
        (Modality::Text(settings), Some(tokenizer))
    } else if has_preprocessor && takes_pixels(graph) {
        (Modality::Images(images::read(files, config)?), None)
    } else {
        let needed = if has_tokenizer {
            format!("a text becomes only `{INPUT_IDS}`, `{ATTENTION_MASK}` and `{TOKEN_TYPE_IDS}`")
        } else {
            "an image becomes one of [batch, 3, height, width]".into()
        };
        return Err(Error::unsupported(
            files.model,
            format!(
                "its inputs are {}, but {needed}",
                listed(graph, graph.inputs())
            ),
        ));
    })
}

fn takes_tokens(graph: &Graph) -> bool {
    let is_fed = |port: &Port| {
        let ty = graph.ty(port.value);
        [INPUT_IDS, ATTENTION_MASK, TOKEN_TYPE_IDS].contains(&&*port.name)
            && ty.rank() == 2
            && ty.container.is_none()
    };
    graph.inputs().iter().all(is_fed) && graph.inputs().iter().any(|port| &*port.name == INPUT_IDS)
}

fn takes_pixels(graph: &Graph) -> bool {
    let [port] = graph.inputs() else { return false };
    let ty = graph.ty(port.value);
    let is_image = ty.rank() == 4 && ty.shape[1].as_size().is_none_or(|channels| channels == 3);
    is_image && ty.container.is_none() && matches!(ty.dtype, DType::F32 | DType::F16)
}

/// The output that the head is applied to, and whether it holds logits.
fn choose_output<'g>(
    files: &ModelFiles,
    config: &Config,
    graph: &'g Graph,
) -> Result<(&'g Port, bool)> {
    let has_rank = |port: &&Port, ranks: &[usize]| {
        let ty = graph.ty(port.value);
        ty.dtype.is_float() && ty.container.is_none() && ranks.contains(&ty.rank())
    };
    let named = |names: &[&str], ranks| {
        graph
            .outputs()
            .iter()
            .find(|port| names.contains(&&*port.name) && has_rank(port, ranks))
    };
    let unnamed = graph.outputs().first().filter(|port| has_rank(port, &[2]));
    let classifies = is_classifier(config)?;
    let logits = named(&["logits"], &[2]).or(unnamed.filter(|_| classifies));
    let states = named(&["last_hidden_state", "token_embeddings"], &[3, 4]);
    let vectors = named(&["sentence_embedding", "text_embeds", "image_embeds"], &[2]);
    // With a `modules.json` the head is known, so it starts from the hidden states. Without one,
    // the graph's own vector is preferred, since it may include layers that are not described
    // anywhere.
    let embedding = if files.find(MODULES).is_some() {
        states.or(vectors)
    } else {
        vectors.or(states)
    };

    let logits = logits.filter(|port| {
        graph.ty(port.value).shape[1]
            .as_size()
            .is_some_and(|count| count > 0)
    });
    logits
        .map(|port| (port, true))
        .or(embedding.map(|port| (port, false)))
        .ok_or_else(|| {
            let needed = "`logits` of [batch, labels], `last_hidden_state` or `sentence_embedding`";
            let problem = format!(
                "its outputs are {}, but answers come from {needed}",
                listed(graph, graph.outputs())
            );
            Error::unsupported(files.model, problem)
        })
}

fn listed(graph: &Graph, ports: &[Port]) -> String {
    const MAX_SHOWN: usize = 4;
    let mut shown = Vec::new();
    for port in ports.iter().take(MAX_SHOWN) {
        shown.push(format!(
            "`{}` {}",
            port.name,
            List(&graph.ty(port.value).shape)
        ));
    }
    if ports.len() > MAX_SHOWN {
        shown.push("and more".into());
    }
    shown.join(", ")
}

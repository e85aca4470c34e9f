//! Works out a model's usage from its graph and the files that come with it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use schwann_ir::{DType, Graph, List, Name, Port, Tensor};

use super::{Head, IDS, MASK, Medium, TYPES, TaskConfig, embedding, images, labels, text};
use crate::config::Config;
use crate::encoders::is_classifier;
use crate::error::{Error, Result};
use crate::folder::CONFIG;

/// What the files around a model add to it.
pub struct Companions {
    /// How to use it.
    pub usage: TaskConfig,
    /// The text of a `tokenizer.json`, if it reads text.
    pub tokenizer: Option<String>,
    /// The weights that the usage names.
    pub weights: BTreeMap<Name, Tensor>,
}

/// The folders that hold a model's files, the nearest first.
pub(crate) struct Files<'a> {
    pub model: &'a Path,
    folders: Vec<PathBuf>,
}

impl<'a> Files<'a> {
    pub fn around(model: &'a Path) -> Self {
        // Links are not followed: in the hub's cache they lead away from the other files.
        let absolute = std::path::absolute(model).unwrap_or_else(|_| model.into());
        let folders = if model.is_dir() {
            vec![model.into()]
        } else {
            folders_above(&absolute)
        };
        Self { model, folders }
    }

    /// Whether there is a tokenizer or a preprocessor, without which no other file is read.
    pub fn describe_usage(&self) -> bool {
        text::has_tokenizer(self) || self.find(images::SETTINGS).is_some()
    }

    pub fn find(&self, name: &str) -> Option<PathBuf> {
        debug_assert!(
            crate::sources::SETTINGS.contains(&name),
            "the compile cache would not notice {name} change"
        );
        self.folders
            .iter()
            .map(|folder| folder.join(name))
            .find(|path| path.exists())
    }

    /// A file that does not exist has no fields.
    pub fn config(&self, name: &str) -> Result<Config> {
        self.find(name).map_or_else(
            || Ok(Config::new(name.as_ref(), Default::default())),
            |path| Config::read(&path),
        )
    }
}

fn folders_above(file: &Path) -> Vec<PathBuf> {
    file.ancestors()
        .skip(1)
        .take(2)
        .map(Path::to_path_buf)
        .collect()
}

/// The companions of `model`, a checkpoint folder or an ONNX file whose graph is `graph`. Those of
/// a file lie beside it or one folder up. There are none if it has neither a tokenizer nor a
/// `preprocessor_config.json`.
pub fn read(model: &Path, graph: &Graph) -> Result<Option<Companions>> {
    let files = Files::around(model);
    if !files.describe_usage() {
        return Ok(None);
    }
    let config = files.config(CONFIG)?;
    let (reads, tokenizer) = medium(&files, &config, graph)?;

    let (output, are_logits) = choose_output(&files, &config, graph)?;
    let shape = &graph.ty(output.value).shape;
    let mut weights = BTreeMap::new();
    let gives = match shape[1].as_size().filter(|_| are_logits) {
        Some(count) => Head::Labels(labels::read(&files, &config, count, &reads)?),
        None => Head::Embedding(embedding::read(&files, shape, &reads, &mut weights)?),
    };
    Ok(Some(Companions {
        usage: TaskConfig {
            reads,
            output: output.name.to_string(),
            gives,
        },
        tokenizer,
        weights,
    }))
}

/// What `graph` reads, and for texts their tokenizer.
pub(crate) fn medium(
    files: &Files,
    config: &Config,
    graph: &Graph,
) -> Result<(Medium, Option<String>)> {
    let has_tokenizer = text::has_tokenizer(files);
    let has_preprocessor = files.find(images::SETTINGS).is_some();
    Ok(if has_tokenizer && takes_tokens(graph) {
        let (settings, tokenizer) = text::read(files, config, graph)?;
        (Medium::Text(settings), Some(tokenizer))
    } else if has_preprocessor && takes_pixels(graph) {
        (Medium::Images(images::read(files, config)?), None)
    } else {
        let needed = if has_tokenizer {
            format!("a text becomes only `{IDS}`, `{MASK}` and `{TYPES}`")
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
        [IDS, MASK, TYPES].contains(&&*port.name) && ty.rank() == 2 && ty.container.is_none()
    };
    graph.inputs().iter().all(is_fed) && graph.inputs().iter().any(|port| &*port.name == IDS)
}

fn takes_pixels(graph: &Graph) -> bool {
    let [port] = graph.inputs() else { return false };
    let ty = graph.ty(port.value);
    let is_image = ty.rank() == 4 && ty.shape[1].as_size().is_none_or(|channels| channels == 3);
    is_image && ty.container.is_none() && matches!(ty.dtype, DType::F32 | DType::F16)
}

/// The output to answer from, and whether it holds logits.
fn choose_output<'g>(files: &Files, config: &Config, graph: &'g Graph) -> Result<(&'g Port, bool)> {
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
    // A vector that the graph gives has been through steps that only the list of modules would tell
    // of.
    let embedding = if files.find(embedding::MODULES).is_some() {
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
    let shown = ports
        .iter()
        .take(MAX_SHOWN)
        .map(|port| format!("`{}` {}", port.name, List(&graph.ty(port.value).shape)));
    shown
        .chain((ports.len() > MAX_SHOWN).then(|| "and more".into()))
        .collect::<Vec<_>>()
        .join(", ")
}

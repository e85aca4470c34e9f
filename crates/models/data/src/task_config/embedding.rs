//! Reads the modules that sentence-transformers puts after a model.

use std::collections::BTreeMap;
use std::path::Path;

use schwann_checkpoint::file_names::{CONFIG, MODULES, SENTENCE_TRANSFORMERS_CONFIG};
use schwann_checkpoint::folder::{self, module_folder};
use schwann_checkpoint::{Config, Error, ModelFiles, Result};
use schwann_ir::{DType, Dim, Name, Tensor};

use super::{Dense, Embedding, Modality, Pooling};

/// The modules of sentence-transformers, in the order in which they must come.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum ModuleKind {
    Transformer,
    Pooling,
    Dense,
    Normalize,
}

const KINDS: [(&str, ModuleKind); 4] = [
    ("Transformer", ModuleKind::Transformer),
    ("Pooling", ModuleKind::Pooling),
    ("Dense", ModuleKind::Dense),
    ("Normalize", ModuleKind::Normalize),
];

/// Older saves have a flag for each of [`Pooling::NAMES`].
const FLAGS: [&str; 6] = [
    "cls_token",
    "max_tokens",
    "mean_tokens",
    "mean_sqrt_len_tokens",
    "weightedmean_tokens",
    "lasttoken",
];

/// The head of an embedder whose graph gives an output of `shape`. The weights of any dense layers
/// are added to `weights`.
pub fn read(
    files: &ModelFiles,
    shape: &[Dim],
    modality: &Modality,
    weights: &mut BTreeMap<Name, Tensor>,
) -> Result<Embedding> {
    files
        .config(SENTENCE_TRANSFORMERS_CONFIG)?
        .refuse("truncate_dim")?;
    let pooling = match (shape.len(), modality) {
        (2, _) => Vec::new(),
        (3, Modality::Images(_)) => vec![Pooling::Cls],
        _ => vec![Pooling::Mean],
    };
    let mut embedding = Embedding {
        pooling,
        pools_prefix: true,
        dense: Vec::new(),
        normalize: false,
    };
    let Some(list) = files.find(MODULES).filter(|_| shape.len() == 3) else {
        return Ok(embedding);
    };

    let mut previous = None;
    for module in Config::read_list(&list)? {
        let kind = module.class("type", "", &KINDS)?;
        let is_misplaced =
            previous.is_some_and(|last| last > kind || (last == kind && kind != ModuleKind::Dense));
        previous = Some(kind);
        if is_misplaced {
            return Err(module.error(
                "type",
                "but the order must be Transformer, Pooling, Dense, Normalize",
            ));
        }
        match kind {
            ModuleKind::Transformer => {}
            ModuleKind::Pooling => {
                let config = Config::read(&module_folder(&module, &list)?.join(CONFIG))?;
                embedding.pooling = modes(&config)?;
                embedding.pools_prefix = config.or("include_prompt", true)?;
            }
            ModuleKind::Dense => {
                let pooled = || &shape[2] * &Dim::from(embedding.pooling.len());
                let in_features = embedding
                    .dense
                    .last()
                    .map_or_else(pooled, |last| last.out_features.into());
                let name = format!("embedding.dense.{}", embedding.dense.len());
                embedding.dense.push(dense(
                    &module_folder(&module, &list)?,
                    &name,
                    in_features,
                    weights,
                )?);
            }
            ModuleKind::Normalize => embedding.normalize = true,
        }
    }
    Ok(embedding)
}

fn modes(config: &Config) -> Result<Vec<Pooling>> {
    const MODE: &str = "pooling_mode";
    let names: Vec<&str> = config.or(MODE, Vec::new())?;
    if !names.is_empty() {
        return names
            .into_iter()
            .map(|name| config.meaning(MODE, name, &Pooling::NAMES))
            .collect();
    }
    let flagged = FLAGS
        .iter()
        .zip(Pooling::NAMES)
        .filter(|(flag, _)| config.is_set(&format!("{MODE}_{flag}")));
    let modes: Vec<_> = flagged.map(|(_, (_, mode))| mode).collect();
    Ok(if modes.is_empty() {
        vec![Pooling::Mean]
    } else {
        modes
    })
}

fn dense(
    folder: &Path,
    name: &str,
    in_features: Dim,
    weights: &mut BTreeMap<Name, Tensor>,
) -> Result<Dense> {
    let config = Config::read(&folder.join(CONFIG))?;
    let tensors = folder::read_weights(folder)?;
    config.refuse("use_residual")?;
    for key in ["module_input_name", "module_output_name"] {
        config.choice(key, "sentence_embedding", &[("sentence_embedding", ())])?;
    }
    let out_features: usize = config.required("out_features")?;
    let mut take = |part: &str, shape: &[Dim]| {
        let (stored_name, stored) = tensors.with_shape(&format!("linear.{part}"), shape)?;
        let name = format!("{name}.{part}");
        let stored = tensors.as_floats(&stored_name, stored)?;
        weights.insert(
            name.as_str().into(),
            Tensor::from_floats(DType::F32, stored.shape(), stored.floats()),
        );
        Ok::<_, Error>(name)
    };
    Ok(Dense {
        weight: take("weight", &[out_features.into(), in_features])?,
        bias: config
            .or("bias", true)?
            .then(|| take("bias", &[out_features.into()]))
            .transpose()?,
        out_features,
        tanh: config.class(
            "activation_function",
            "Tanh",
            &[("Identity", false), ("Tanh", true)],
        )?,
    })
}

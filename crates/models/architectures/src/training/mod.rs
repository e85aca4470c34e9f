//! Checkpoints to train: their graphs over variables, the values that those start from, and the
//! files that they end in.

mod initial;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use schwann_checkpoint::encoder_config::is_classifier;
use schwann_checkpoint::file_names::{CONFIG, GENERATION_CONFIG, TOKENIZER, TOOL_TEMPLATE};
use schwann_checkpoint::folder::{read_config, read_weights};
use schwann_checkpoint::{Config, Error, ModelFiles, Result, Tensors, file, tokenizer};
use schwann_data::task_config::{Modality, Text, read_modality};
use schwann_ir::Graph;
use serde_json::{Map, Value, json};

use crate::blocks::{Dropout, Network, Purpose};
use crate::{decoders, encoders};

/// What a model learns.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Subject {
    /// To label images.
    Images,
    /// To label texts.
    Texts,
    /// The next token.
    Language,
}

/// For each family that classifies, the class in transformers that does.
const CLASSIFIERS: [(&str, (&str, Subject)); 7] = [
    ("bert", ("BertForSequenceClassification", Subject::Texts)),
    (
        "distilbert",
        ("DistilBertForSequenceClassification", Subject::Texts),
    ),
    ("mpnet", ("MPNetForSequenceClassification", Subject::Texts)),
    ("resnet", ("ResNetForImageClassification", Subject::Images)),
    (
        "roberta",
        ("RobertaForSequenceClassification", Subject::Texts),
    ),
    ("vit", ("ViTForImageClassification", Subject::Images)),
    (
        "xlm-roberta",
        ("XLMRobertaForSequenceClassification", Subject::Texts),
    ),
];

/// The files that tell how to read a model's inputs. A trained model gets copies of them.
const COMPANIONS: [&str; 11] = [
    "added_tokens.json",
    TOOL_TEMPLATE,
    "chat_template.jinja",
    "generation_config.json",
    "merges.txt",
    "preprocessor_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
];

/// A checkpoint, or a config alone.
pub struct TrainableModel {
    /// What it learns.
    pub subject: Subject,
    config: Config,
    tensors: Tensors,
    /// The folder of its companions.
    companions: PathBuf,
    labels: Option<usize>,
    /// Whether the last layer of its classifier is for other labels.
    replaces_head: bool,
    /// Whether the files beside its `tokenizer.json` are applied to that.
    applies_settings: bool,
}

impl TrainableModel {
    /// `path` is a checkpoint folder, or a config file for a model that starts from random weights.
    /// Its tokenizer or preprocessor is in the folder `companions`, or else with it.
    pub fn open(path: &Path, companions: Option<&Path>) -> Result<Self> {
        let (config, folder) = match path.is_dir() {
            true => (read_config(path)?, path),
            false
                if path
                    .extension()
                    .is_some_and(|extension| extension == "json") =>
            {
                (
                    Config::read(path)?,
                    path.parent()
                        .filter(|folder| folder.is_dir())
                        .unwrap_or(Path::new(".")),
                )
            }
            false => {
                return Err(Error::unsupported(
                    path,
                    "only a Hugging Face checkpoint or a `config.json` can be trained",
                ));
            }
        };
        let subject = config
            .choice("model_type", "", &CLASSIFIERS)
            .map_or(Subject::Language, |(_, subject)| subject);
        if config.or("model_type", "")? == "t5" {
            return Err(config.error(
                "model_type",
                "whose pairs of texts are not read; train it with `schwann.torch.Trainer`",
            ));
        }
        let tensors = if path.is_dir() {
            read_weights(path)?
        } else {
            Tensors::none(path)
        };
        Ok(Self {
            subject,
            config,
            tensors,
            companions: companions.unwrap_or(folder).into(),
            labels: None,
            replaces_head: false,
            applies_settings: true,
        })
    }

    /// Takes `tokenizer.json` as it is, and the end token only from the config, for a run that
    /// began so.
    pub fn ignore_tokenizer_settings(&mut self) {
        self.applies_settings = false;
    }

    /// The label of each logit, as its config names them.
    pub fn labels(&self) -> Result<Vec<String>> {
        let by_id = self.config.object("id2label")?;
        Ok((0..by_id.fields().len())
            .filter_map(|id| Some(by_id.value(&id.to_string())?.as_str()?.into()))
            .collect())
    }

    /// Makes it a classifier for `labels`, and gives the label of each logit. It keeps its head if
    /// that has just these.
    pub fn classify(&mut self, labels: &[String]) -> Result<Vec<String>> {
        let own = self.labels()?;
        let are_same = own.len() == labels.len()
            && own.iter().collect::<BTreeSet<_>>() == labels.iter().collect();
        self.replaces_head = !(are_same && is_classifier(&self.config)?);
        let labels = if self.replaces_head {
            labels.to_vec()
        } else {
            own
        };
        let (class, _) = self.config.choice("model_type", "", &CLASSIFIERS)?;
        self.config.set("architectures", json!([class]));
        self.config
            .set("problem_type", json!("single_label_classification"));
        self.config.set(
            "id2label",
            labels
                .iter()
                .enumerate()
                .map(|(id, label)| (id.to_string(), json!(label)))
                .collect(),
        );
        self.config.set(
            "label2id",
            labels
                .iter()
                .enumerate()
                .map(|(id, label)| (label.clone(), json!(id)))
                .collect(),
        );
        self.labels = Some(labels.len());
        Ok(labels)
    }

    /// Whether [`Self::classify`] has replaced its head.
    pub fn has_new_head(&self) -> bool {
        self.replaces_head
    }

    /// From `pixel_values`, or from `input_ids` and what goes with them, to `logits` with a row for
    /// each example or token. If it `learns`, it has dropout, and more outputs that update the
    /// statistics of its batch norms.
    pub fn graph(&self, learns: bool) -> Result<Graph> {
        Ok(self.build(learns)?.0)
    }

    /// Also the context of a language model.
    fn build(&self, learns: bool) -> Result<(Graph, Option<usize>)> {
        let mut network = Network::new(&self.tensors, None);
        (network.purpose, network.dropout) = if learns {
            (Purpose::Training, Dropout::read(&self.config)?)
        } else {
            (Purpose::Validation, Dropout::default())
        };
        let mut context = None;
        if self.subject == Subject::Language {
            context = Some(decoders::find(&self.config)?(&self.config, &network)?.context_length);
        } else {
            network.builder.output(
                "logits",
                encoders::find(&self.config)?(&self.config, &network, self.labels)?,
            );
        }
        Ok((network.finish()?.graph, context))
    }

    /// How its inputs are read, and for texts the contents of a `tokenizer.json`.
    pub fn reads(&self) -> Result<(Modality, Option<String>)> {
        let files = ModelFiles::around(&self.companions);
        let (graph, context) = self.build(false)?;
        let needed: &[&str] = match self.subject {
            Subject::Images => &["preprocessor_config.json"],
            Subject::Texts => &["tokenizer.json", "vocab.txt"],
            Subject::Language => &["tokenizer.json"],
        };
        if needed.iter().all(|name| files.find(name).is_none()) {
            let problem = format!(
                "it has no {}; name a model that has one with `--preprocessor`",
                needed[0]
            );
            return Err(Error::unsupported(&self.companions, problem));
        }
        let plain_file = files.find(TOKENIZER).filter(|_| !self.applies_settings);
        let plain = plain_file.map(|path| file::text(&path)).transpose()?;
        if context.is_none() {
            let (modality, json) = read_modality(&files, &self.config, &graph)?;
            return Ok((modality, plain.or(json)));
        }
        let json = match plain {
            Some(json) => json,
            None => tokenizer::read(&files, &self.config)?.json,
        };
        let whole = Text {
            prefix: String::new(),
            lowercase: false,
            max_length: usize::MAX,
            longest: context,
        };
        Ok((Modality::Text(whole), Some(json)))
    }

    /// The number of its tokens, and the one that ends a document, as far as its files say.
    pub fn vocabulary(&self) -> Result<(Option<usize>, Option<i64>)> {
        let files = ModelFiles::around(&self.companions);
        let first_end = |config: &Config| {
            Ok::<_, Error>(config.or("eos_token_id", Vec::new())?.first().copied())
        };
        let mut end = first_end(&self.config)?;
        if end.is_none() && self.subject == Subject::Language && self.applies_settings {
            end = first_end(&files.config(GENERATION_CONFIG)?)?;
            if end.is_none() && files.find(TOKENIZER).is_some() {
                end = tokenizer::read(&files, &self.config)?
                    .end_token
                    .map(i64::from);
            }
        }
        Ok((self.config.optional("vocab_size")?, end))
    }

    /// The files of its checkpoint other than the weights, by name.
    pub fn files(&self) -> Result<Vec<(&'static str, Vec<u8>)>> {
        let mut fields: Map<String, Value> = self.config.fields().clone();
        fields.retain(|key, _| {
            !["torch_dtype", "num_labels", "_num_labels", "_name_or_path"].contains(&key.as_str())
        });
        fields.insert("dtype".into(), json!("float32"));
        let mut files = vec![(
            CONFIG,
            format!("{:#}\n", Value::Object(fields)).into_bytes(),
        )];
        for name in COMPANIONS
            .into_iter()
            .filter(|name| self.companions.join(name).exists())
        {
            // A run's digest of these files must not change, and one that ignores the settings had
            // no tool template.
            if name == TOOL_TEMPLATE && !self.applies_settings {
                continue;
            }
            files.push((name, file::map(&self.companions.join(name))?.into()));
        }
        Ok(files)
    }
}

//! Checkpoints to train: their graphs over variables, the initial values of those, and the files
//! that are saved with the trained weights.

mod initial;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use schwann_checkpoint::encoder_config::is_classifier;
use schwann_checkpoint::file_names::{
    ADDED_TOKENS, CHAT_TEMPLATE, CONFIG, GENERATION_CONFIG, PREPROCESSOR_CONFIG,
    SPECIAL_TOKENS_MAP, TOKENIZER, TOKENIZER_CONFIG, TOOL_TEMPLATE, WORD_PIECES,
};
use schwann_checkpoint::folder::{read_config, read_weights};
use schwann_checkpoint::{Config, Error, ModelFiles, Result, Tensors, file, tokenizer};
use schwann_data::task_config::{Modality, Text, read_modality};
use schwann_ir::Graph;
use serde_json::{Map, Value, json};

use crate::blocks::{Dropout, Network, Purpose};
use crate::{decoders, encoders};

/// What a model is trained to do.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TrainingTask {
    /// To label images.
    ImageClassification,
    /// To label texts.
    TextClassification,
    /// To predict the next token.
    CausalLm,
}

/// For each `model_type` that classifies, its classifier's class in transformers.
const CLASSIFIERS: [(&str, &str); 7] = [
    ("bert", "BertForSequenceClassification"),
    ("distilbert", "DistilBertForSequenceClassification"),
    ("mpnet", "MPNetForSequenceClassification"),
    ("resnet", "ResNetForImageClassification"),
    ("roberta", "RobertaForSequenceClassification"),
    ("vit", "ViTForImageClassification"),
    ("xlm-roberta", "XLMRobertaForSequenceClassification"),
];

/// The files of a model's tokenizer or image processor. A trained model gets copies of them.
const COMPANIONS: [&str; 11] = [
    ADDED_TOKENS,
    TOOL_TEMPLATE,
    CHAT_TEMPLATE,
    GENERATION_CONFIG,
    "merges.txt",
    PREPROCESSOR_CONFIG,
    SPECIAL_TOKENS_MAP,
    TOKENIZER,
    TOKENIZER_CONFIG,
    "vocab.json",
    WORD_PIECES,
];

/// A checkpoint to fine-tune, or a config to train from random weights.
pub struct TrainableModel {
    /// What the model is trained to do.
    pub task: TrainingTask,
    config: Config,
    tensors: Tensors,
    /// The folder of its tokenizer or image processor.
    companions: PathBuf,
    labels: Option<usize>,
    /// Whether the checkpoint's last classifier layer is for other labels, and starts afresh.
    replaces_head: bool,
    /// Whether `tokenizer_config.json` and the files like it are applied to `tokenizer.json`.
    applies_tokenizer_config: bool,
}

impl TrainableModel {
    /// `path` is a checkpoint folder, or a config file for a model that starts from random weights.
    /// Its tokenizer or preprocessor is in the folder `companions`, or else with it.
    pub fn open(path: &Path, companions: Option<&Path>) -> Result<Self> {
        let (config, folder) = if path.is_dir() {
            (read_config(path)?, path)
        } else if path
            .extension()
            .is_some_and(|extension| extension == "json")
        {
            let parent = path.parent().filter(|folder| folder.is_dir());
            (Config::read(path)?, parent.unwrap_or(Path::new(".")))
        } else {
            let problem = "only a Hugging Face checkpoint or a `config.json` can be trained";
            return Err(Error::unsupported(path, problem));
        };
        let task = match config.choice("model_type", "", &CLASSIFIERS) {
            Ok(class) if class.ends_with("ImageClassification") => {
                TrainingTask::ImageClassification
            }
            Ok(_) => TrainingTask::TextClassification,
            Err(_) => TrainingTask::CausalLm,
        };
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
            task,
            config,
            tensors,
            companions: companions.unwrap_or(folder).into(),
            labels: None,
            replaces_head: false,
            applies_tokenizer_config: true,
        })
    }

    /// Takes `tokenizer.json` as it is, and the end token only from `config.json`, in order to
    /// resume a run that started under those rules.
    pub fn ignore_tokenizer_settings(&mut self) {
        self.applies_tokenizer_config = false;
    }

    /// The label of each logit, as its config names them.
    pub fn labels(&self) -> Result<Vec<String>> {
        let by_id = self.config.object("id2label")?;
        Ok((0..by_id.fields().len())
            .filter_map(|id| Some(by_id.value(&id.to_string())?.as_str()?.into()))
            .collect())
    }

    /// Makes the model a classifier for `labels`, and returns the label of each logit. The
    /// checkpoint's head is kept if it has exactly these labels, in any order.
    pub fn set_labels(&mut self, labels: &[String]) -> Result<Vec<String>> {
        let current = self.labels()?;
        let are_same = current.len() == labels.len()
            && current.iter().collect::<BTreeSet<_>>() == labels.iter().collect();
        self.replaces_head = !(are_same && is_classifier(&self.config)?);
        let labels = if self.replaces_head {
            labels.to_vec()
        } else {
            current
        };
        let mut id2label = Map::new();
        let mut label2id = Map::new();
        for (id, label) in labels.iter().enumerate() {
            id2label.insert(id.to_string(), json!(label));
            label2id.insert(label.clone(), json!(id));
        }
        let class = self.config.choice("model_type", "", &CLASSIFIERS)?;
        self.config.set("architectures", json!([class]));
        self.config
            .set("problem_type", json!("single_label_classification"));
        self.config.set("id2label", id2label.into());
        self.config.set("label2id", label2id.into());
        self.labels = Some(labels.len());
        Ok(labels)
    }

    /// Whether [`Self::set_labels`] has replaced its head.
    pub fn has_new_head(&self) -> bool {
        self.replaces_head
    }

    /// The forward pass for training, with dropout. It goes from `pixel_values`, or from
    /// `input_ids` and the inputs beside it, to `logits` with a row for each example or token.
    /// Further outputs update the running statistics of batch norms.
    pub fn training_graph(&self) -> Result<Graph> {
        let (graph, _) = self.build(Purpose::Training)?;
        Ok(graph)
    }

    /// The forward pass for validation. It has the inputs of the training graph and no dropout, and
    /// its only output is `logits`.
    pub fn validation_graph(&self) -> Result<Graph> {
        let (graph, _) = self.build(Purpose::Validation)?;
        Ok(graph)
    }

    /// The graph, and for a language model its context length.
    fn build(&self, purpose: Purpose) -> Result<(Graph, Option<usize>)> {
        let mut network = Network::new(&self.tensors, None);
        network.purpose = purpose;
        if purpose == Purpose::Training {
            network.dropout = Dropout::read(&self.config)?;
        }
        let mut context_length = None;
        if self.task == TrainingTask::CausalLm {
            let family = decoders::find(&self.config)?;
            context_length = Some(family.build(&self.config, &network)?.context_length);
        } else {
            let build = encoders::find(&self.config)?;
            let logits = build(&self.config, &network, self.labels)?;
            network.builder.output("logits", logits);
        }
        Ok((network.finish()?.graph, context_length))
    }

    /// The preprocessing of the model's inputs, and for texts the contents of a `tokenizer.json`.
    pub fn preprocessing(&self) -> Result<(Modality, Option<String>)> {
        let files = ModelFiles::around(&self.companions);
        let (graph, context_length) = self.build(Purpose::Validation)?;
        let needed: &[&str] = match self.task {
            TrainingTask::ImageClassification => &[PREPROCESSOR_CONFIG],
            TrainingTask::TextClassification => &[TOKENIZER, WORD_PIECES],
            TrainingTask::CausalLm => &[TOKENIZER],
        };
        if needed.iter().all(|name| files.find(name).is_none()) {
            let problem = format!(
                "it has no {}; name a model that has one with `--preprocessor`",
                needed[0]
            );
            return Err(Error::unsupported(&self.companions, problem));
        }
        let plain_file = files
            .find(TOKENIZER)
            .filter(|_| !self.applies_tokenizer_config);
        let plain = plain_file.map(|path| file::text(&path)).transpose()?;
        if context_length.is_none() {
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
            longest: context_length,
        };
        Ok((Modality::Text(whole), Some(json)))
    }

    /// The size of the vocabulary, if the config states it.
    pub fn vocab_size(&self) -> Result<Option<usize>> {
        self.config.optional("vocab_size")
    }

    /// The token that ends a document, if the model's files name one.
    pub fn end_token(&self) -> Result<Option<i64>> {
        let files = ModelFiles::around(&self.companions);
        let first_end_token = |config: &Config| {
            Ok::<_, Error>(config.or("eos_token_id", Vec::new())?.first().copied())
        };
        let mut end = first_end_token(&self.config)?;
        if end.is_none() && self.task == TrainingTask::CausalLm && self.applies_tokenizer_config {
            end = first_end_token(&files.config(GENERATION_CONFIG)?)?;
            if end.is_none() && files.find(TOKENIZER).is_some() {
                end = tokenizer::read(&files, &self.config)?
                    .end_token
                    .map(i64::from);
            }
        }
        Ok(end)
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
            // The digest of these files must not change when a run resumes, and runs that ignore
            // the tokenizer's config were stored without the tool template.
            if name == TOOL_TEMPLATE && !self.applies_tokenizer_config {
                continue;
            }
            files.push((name, file::map(&self.companions.join(name))?.into()));
        }
        Ok(files)
    }
}

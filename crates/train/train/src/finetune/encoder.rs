//! Turns texts and images into examples: tokenizes, checks and labels them.

use std::path::PathBuf;

use schwann_architectures::training::{TrainableModel, TrainingTask};
use schwann_data::Tokenizer;
use schwann_data::task_config::{Images, Modality};
use schwann_runtime::ExecutionContext;

use super::examples::{Example, parallel_map, read_image};
use super::objective::IGNORED;
use super::{Classes, Examples};
use crate::Error;
use crate::error::ensure;

/// The tokens in an example of a language model, unless the model has fewer positions.
const DEFAULT_BLOCK_LEN: usize = 256;

/// A text or an image, as it is in the user's data.
#[derive(Clone, Debug)]
pub(super) struct RawExample {
    /// Where it came from, such as a file and a line, for messages.
    pub origin: String,
    /// The text or the image.
    pub input: RawInput,
    /// The name of its class. Examples for a language model have none.
    pub label: Option<String>,
}

/// What a [`RawExample`] gives the model to read.
#[derive(Clone, Debug)]
pub(super) enum RawInput {
    /// A text.
    Text(String),
    /// The file of an image. It is read again for each batch, so a data set need not fit in memory.
    Image(PathBuf),
}

/// The result of [`ExampleEncoder::encode`].
pub(super) struct Encoded {
    /// The examples that the model can learn from.
    pub examples: Examples,
    /// The origin and the fault of each raw example that cannot be used.
    pub problems: Vec<String>,
    /// The origin of each text that was truncated to the length limit.
    pub truncated: Vec<String>,
}

/// Makes examples for one model.
pub(super) struct ExampleEncoder {
    images: Option<Images>,
    tokenizer: Option<Tokenizer>,
    classes: Classes,
    truncates: bool,
    /// For a language model, the tokens in an example.
    block_len: Option<usize>,
    vocab_size: Option<usize>,
    /// The token that follows each document of a language model.
    end_token: Option<u32>,
}

impl ExampleEncoder {
    /// A classifier's text of more than `max_length` tokens is truncated if the encoder
    /// `truncates`, and refused otherwise. A language model's texts are packed into blocks of
    /// `max_length` tokens.
    pub fn new(
        model: &TrainableModel,
        classes: Classes,
        max_length: Option<usize>,
        truncates: bool,
    ) -> Result<Self, Error> {
        let end_token = model.end_token()?;
        let vocab_size = model.vocab_size()?;
        let mut encoder = Self {
            images: None,
            tokenizer: None,
            classes,
            truncates,
            block_len: None,
            vocab_size,
            end_token: end_token.and_then(|token| u32::try_from(token).ok()),
        };
        match model.preprocessing()? {
            (Modality::Images(images), _) => {
                ensure!(
                    max_length.is_none(),
                    "this model reads images, which have no `--max-length`"
                );
                encoder.images = Some(images);
            }
            (Modality::Text(mut text), tokenizer) => {
                let longest = text.longest.unwrap_or(usize::MAX);
                ensure!(
                    max_length.is_none_or(|length| length <= longest),
                    "the model has {longest} positions; give a `--max-length` within those"
                );
                if model.task == TrainingTask::CausalLm {
                    encoder.block_len = Some(max_length.unwrap_or(DEFAULT_BLOCK_LEN.min(longest)));
                } else if let Some(max_length) = max_length {
                    text.max_length = max_length;
                }
                encoder.tokenizer = Some(Tokenizer::parse(&tokenizer.unwrap_or_default(), &text)?);
            }
        }
        Ok(encoder)
    }

    /// Tokenizes the texts or checks the images of `raw`, on the threads of `context`.
    pub fn encode(&self, raw: Vec<RawExample>, context: &ExecutionContext) -> Encoded {
        let mut all = Vec::new();
        let mut problems = Vec::new();
        let mut truncated = Vec::new();
        let outcomes = parallel_map(&raw, context, |raw| self.encode_one(raw));
        for (raw, outcome) in raw.into_iter().zip(outcomes) {
            match outcome {
                Ok(example) => {
                    if let Example::Text {
                        is_truncated: true, ..
                    } = example
                    {
                        truncated.push(raw.origin);
                    }
                    all.push(example);
                }
                Err(problem) => problems.push(format!("{}: {problem}", raw.origin)),
            }
        }
        if let Some(block_len) = self.block_len {
            all = pack(all, block_len, self.end_token);
        }
        Encoded {
            examples: Examples::new(all, self.images.clone()),
            problems,
            truncated,
        }
    }

    fn encode_one(&self, raw: &RawExample) -> Result<Example, Error> {
        let label = match &raw.label {
            Some(label) => self.classes.index(label)? as i64,
            None => IGNORED,
        };
        match (&raw.input, &self.tokenizer) {
            (RawInput::Image(file), None) => Ok(Example::Image {
                file: file.clone(),
                label,
                digest: blake3::hash(read_image(file)?.bytes()),
            }),
            (RawInput::Text(text), Some(tokenizer)) => {
                let tokens = tokenizer.encode(text, None)?;
                if !self.truncates {
                    tokenizer.expect_whole(&tokens)?;
                }
                let size = self.vocab_size.unwrap_or(usize::MAX);
                ensure!(
                    tokens.ids.iter().all(|&id| (id as usize) < size),
                    "it has a token beyond the model's `vocab_size` of {size}"
                );
                Ok(Example::Text {
                    ids: tokens.ids,
                    label,
                    is_truncated: tokens.is_truncated,
                })
            }
            _ => Err(Error::Unsuitable(
                "the model reads another kind of input".into(),
            )),
        }
    }
}

/// Concatenates `documents`, each followed by `end_token`, and cuts them into blocks of `block_len`
/// labels. The last token of a block is also the first of the next.
fn pack(documents: Vec<Example>, block_len: usize, end_token: Option<u32>) -> Vec<Example> {
    let mut blocks = Vec::new();
    let mut block = Vec::new();
    for document in documents {
        for id in document.ids().iter().copied().chain(end_token) {
            block.push(id);
            if block.len() > block_len {
                blocks.push(Example::Block(block.clone()));
                block.drain(..block_len);
            }
        }
    }
    if block.len() > 1 {
        blocks.push(Example::Block(block));
    }
    blocks
}

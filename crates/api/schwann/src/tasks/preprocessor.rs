//! Tokenizes texts, and decodes and resizes images, for one model.

use std::sync::atomic::{AtomicU64, Ordering};

use schwann_data::task_config::{Images, Modality};
use schwann_data::{RgbImage, Tokenizer};
use schwann_runtime::{ExecutionContext, for_each};

use super::TaskError;
use super::input::{Contents, Features, Input};
use crate::Error;

pub(super) struct Preprocessor {
    /// Unique in the process, since what it prepares means nothing to another model.
    id: u64,
    pub method: Method,
    /// The longest text that the limits of the model's axes allow.
    max_tokens: usize,
}

pub(super) enum Method {
    Tokenize(Box<Tokenizer>),
    Resize(Images),
}

impl Preprocessor {
    /// `tokenizer` is the text of a `tokenizer.json`, if the model reads text.
    pub(super) fn new(
        modality: &Modality,
        tokenizer: &str,
        max_tokens: usize,
    ) -> Result<Self, TaskError> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let method = match modality {
            Modality::Text(text) => Method::Tokenize(Tokenizer::parse(tokenizer, text)?.into()),
            Modality::Images(images) => Method::Resize(images.clone()),
        };
        Ok(Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            method,
            max_tokens,
        })
    }

    pub(super) fn reads_images(&self) -> bool {
        matches!(self.method, Method::Resize(_))
    }

    pub(super) fn prefix_tokens(&self) -> usize {
        match &self.method {
            Method::Tokenize(tokenizer) => tokenizer.prefix_tokens(),
            Method::Resize(_) => 0,
        }
    }

    pub(super) fn prepare(&self, input: &Input) -> Result<Input, TaskError> {
        let prepared = self.convert(input)?;
        if !input.may_truncate
            && let Some(Features::Tokens { tokens, .. }) = prepared.features()
            && let Method::Tokenize(tokenizer) = &self.method
        {
            tokenizer.expect_whole(tokens)?;
        }
        Ok(prepared)
    }

    fn convert(&self, input: &Input) -> Result<Input, TaskError> {
        let features = match (&*input.contents, &self.method) {
            (Contents::Prepared { by, .. }, _) if *by == self.id => return Ok(input.clone()),
            (Contents::Prepared { .. }, _) => return Err(TaskError::PreparedByOther),
            (Contents::Text(first, second), Method::Tokenize(tokenizer)) => {
                let tokens = tokenizer.encode(first, second.as_deref())?;
                if tokens.ids.len() > self.max_tokens {
                    return Err(TaskError::BeyondLimit {
                        found: tokens.ids.len(),
                        most: self.max_tokens,
                    });
                }
                Features::Tokens {
                    tokens,
                    is_pair: second.is_some(),
                }
            }
            (Contents::File(file), Method::Resize(settings)) => {
                Features::Pixels(RgbImage::decode(file)?.resize_and_crop(settings))
            }
            (Contents::Pixels(image), Method::Resize(settings)) => {
                Features::Pixels(image.resize_and_crop(settings))
            }
            (_, Method::Tokenize(_)) => {
                return Err(TaskError::WrongModality {
                    expected: "text",
                    found: "images",
                });
            }
            (_, Method::Resize(_)) => {
                return Err(TaskError::WrongModality {
                    expected: "images",
                    found: "text",
                });
            }
        };
        Ok(Contents::Prepared {
            by: self.id,
            features,
        }
        .into_input())
    }

    /// Replaces each of `inputs` by its prepared form or by its error, on up to `threads` threads.
    pub(super) fn prepare_each(
        &self,
        inputs: &mut [Result<Input, Error>],
        context: &ExecutionContext,
        threads: usize,
    ) {
        /// Tokenizing less than this takes no longer than waking a thread.
        const BYTES_PER_THREAD: usize = 1024;
        let bytes: usize = inputs.iter().flatten().map(Input::raw_bytes).sum();
        let _on_its_cores = context.placement.enter();
        for_each(
            threads.min(bytes / BYTES_PER_THREAD),
            inputs.iter_mut(),
            |slot| {
                if let Ok(input) = slot {
                    *slot = self.prepare(input).map_err(Error::from);
                }
            },
        );
    }

    /// Prepares `inputs` on the threads of `context`. The first bad one fails the call, with its
    /// index counted from `first_index`.
    pub(super) fn prepare_all(
        &self,
        inputs: &[Input],
        first_index: usize,
        context: &ExecutionContext,
    ) -> Result<Vec<Input>, Error> {
        let mut results: Vec<_> = inputs.iter().cloned().map(Ok).collect();
        self.prepare_each(&mut results, context, context.threads());
        let mut prepared = Vec::with_capacity(results.len());
        for (result, index) in results.into_iter().zip(first_index..) {
            prepared.push(result.map_err(|error| TaskError::AtIndex { index, error })?);
        }
        Ok(prepared)
    }
}

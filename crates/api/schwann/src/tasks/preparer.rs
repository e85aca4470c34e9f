//! Tokenizes texts and decodes images for one model.

use std::sync::atomic::{AtomicU64, Ordering};

use schwann_data::task_config::{Images, Modality};
use schwann_data::{Picture, Tokenizer};
use schwann_runtime::{ExecutionContext, for_each};

use super::Problem;
use super::input::{Contents, Input, Ready};
use crate::Error;

pub(super) struct Preparer {
    /// Unique in the process. What it prepares means nothing to another model.
    number: u64,
    pub reader: Reader,
    /// The longest text that the limits of the model's axes allow.
    most_tokens: usize,
}

pub(super) enum Reader {
    Text(Box<Tokenizer>),
    Images(Images),
}

impl Preparer {
    /// `tokenizer` is the text of a `tokenizer.json`, if the model reads text.
    pub(crate) fn new(
        modality: &Modality,
        tokenizer: &str,
        most_tokens: usize,
    ) -> Result<Self, Problem> {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let reader = match modality {
            Modality::Text(text) => Reader::Text(
                Tokenizer::parse(tokenizer, text)
                    .map_err(Problem::Prepare)?
                    .into(),
            ),
            Modality::Images(images) => Reader::Images(images.clone()),
        };
        Ok(Self {
            number: COUNT.fetch_add(1, Ordering::Relaxed),
            reader,
            most_tokens,
        })
    }

    pub(crate) fn prefix_tokens(&self) -> usize {
        if let Reader::Text(tokenizer) = &self.reader {
            tokenizer.prefix_tokens()
        } else {
            0
        }
    }

    pub(crate) fn prepare(&self, input: &Input) -> Result<Input, Problem> {
        let prepared = self.convert(input)?;
        if !input.may_truncate
            && let (Some(Ready::Tokens { tokens, .. }), Reader::Text(tokenizer)) =
                (prepared.ready(), &self.reader)
        {
            tokenizer.expect_whole(tokens).map_err(Problem::Prepare)?;
        }
        Ok(prepared)
    }

    fn convert(&self, input: &Input) -> Result<Input, Problem> {
        let ready = match (&*input.contents, &self.reader) {
            (Contents::Prepared { by, .. }, _) if *by == self.number => return Ok(input.clone()),
            (Contents::Prepared { .. }, _) => return Err(Problem::Foreign),
            (Contents::Text(first, second), Reader::Text(tokenizer)) => {
                let tokens = tokenizer
                    .encode(first, second.as_deref())
                    .map_err(Problem::Prepare)?;
                if tokens.ids.len() > self.most_tokens {
                    return Err(Problem::BeyondLimit {
                        found: tokens.ids.len(),
                        most: self.most_tokens,
                    });
                }
                Ready::Tokens {
                    tokens,
                    is_pair: second.is_some(),
                }
            }
            (Contents::File(file), Reader::Images(settings)) => Ready::Pixels(
                Picture::decode(file)
                    .map_err(Problem::Prepare)?
                    .fitted(settings),
            ),
            (Contents::Pixels(picture), Reader::Images(settings)) => {
                Ready::Pixels(picture.fitted(settings))
            }
            (_, Reader::Text(_)) => {
                return Err(Problem::WrongMedium {
                    expected: "text",
                    found: "images",
                });
            }
            (_, Reader::Images(_)) => {
                return Err(Problem::WrongMedium {
                    expected: "images",
                    found: "text",
                });
            }
        };
        Ok(Contents::Prepared {
            by: self.number,
            ready,
        }
        .into_input())
    }

    /// Prepares `inputs` on the threads of `context`. An error counts them from `first`.
    pub(crate) fn prepare_all(
        &self,
        inputs: &[Input],
        first: usize,
        context: &ExecutionContext,
    ) -> Result<Vec<Input>, Error> {
        /// Tokenizing less than this takes no longer than waking a thread.
        const BYTES_PER_THREAD: usize = 1024;
        let worthwhile = inputs.iter().map(Input::raw_bytes).sum::<usize>() / BYTES_PER_THREAD;
        let mut prepared = Vec::from_iter(inputs.iter().cloned().map(Ok));
        let _on_its_cores = context.placement.join();
        let slots = prepared.iter_mut().zip(inputs);
        for_each(context.threads().min(worthwhile), slots, |(slot, input)| {
            *slot = self.prepare(input)
        });
        let located = |index, problem: Problem| {
            Problem::At {
                index,
                error: problem.into(),
            }
            .into()
        };
        prepared
            .into_iter()
            .zip(first..)
            .map(|(result, index)| result.map_err(|problem| located(index, problem)))
            .collect()
    }
}

//! Tokenizes texts and decodes images for one model.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::thread;

use schwann_models::usage::{Images, Medium};
use schwann_prepare::{Picture, Tokenizer};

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
    pub fn new(medium: &Medium, tokenizer: &str, most_tokens: usize) -> Result<Self, Problem> {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let reader = match medium {
            Medium::Text(text) => Reader::Text(Tokenizer::parse(tokenizer, text).map_err(Problem::Prepare)?.into()),
            Medium::Images(images) => Reader::Images(images.clone()),
        };
        Ok(Self { number: COUNT.fetch_add(1, Ordering::Relaxed), reader, most_tokens })
    }

    pub fn prefix_tokens(&self) -> usize {
        if let Reader::Text(tokenizer) = &self.reader { tokenizer.prefix_tokens() } else { 0 }
    }

    pub fn prepare(&self, input: &Input) -> Result<Input, Problem> {
        let ready = match (&*input.0, &self.reader) {
            (Contents::Prepared { by, .. }, _) if *by == self.number => return Ok(input.clone()),
            (Contents::Prepared { .. }, _) => return Err(Problem::Foreign),
            (Contents::Text(first, second), Reader::Text(tokenizer)) => {
                let tokens = tokenizer.encode(first, second.as_deref()).map_err(Problem::Prepare)?;
                if tokens.ids.len() > self.most_tokens {
                    return Err(Problem::BeyondLimit { found: tokens.ids.len(), most: self.most_tokens });
                }
                Ready::Tokens { tokens, is_pair: second.is_some() }
            }
            (Contents::File(file), Reader::Images(settings)) => {
                Ready::Pixels(Picture::decode(file).map_err(Problem::Prepare)?.fitted(settings))
            }
            (Contents::Pixels(picture), Reader::Images(settings)) => Ready::Pixels(picture.fitted(settings)),
            (_, Reader::Text(_)) => return Err(Problem::WrongMedium { expected: "text", found: "images" }),
            (_, Reader::Images(_)) => return Err(Problem::WrongMedium { expected: "images", found: "text" }),
        };
        Ok(Contents::Prepared { by: self.number, ready }.into_input())
    }

    /// Prepares `inputs` on up to `threads` threads. An error counts them from `first`.
    pub fn prepare_all(&self, inputs: &[Input], first: usize, threads: usize) -> Result<Vec<Input>, Error> {
        /// Tokenizing less than this takes no longer than starting a thread.
        const BYTES_PER_THREAD: usize = 1024;
        let worthwhile = inputs.iter().map(Input::raw_bytes).sum::<usize>() / BYTES_PER_THREAD;
        let next = AtomicUsize::new(0);
        let work = || {
            let claimed = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
            claimed.map_while(|index| Some((index, self.prepare(inputs.get(index)?)))).collect::<Vec<_>>()
        };
        let mut results = thread::scope(|scope| {
            // If the system refuses a thread, the others do its share.
            let start = |_| thread::Builder::new().spawn_scoped(scope, work).ok();
            let helpers: Vec<_> = (1..threads.min(worthwhile).min(inputs.len())).filter_map(start).collect();
            let mut results = work();
            for helper in helpers {
                results.extend(helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
            }
            results
        });
        results.sort_unstable_by_key(|&(index, _)| index);
        let located = |index, problem: Problem| Problem::At { index: first + index, error: problem.into() }.into();
        results.into_iter().map(|(index, result)| result.map_err(|problem| located(index, problem))).collect()
    }
}

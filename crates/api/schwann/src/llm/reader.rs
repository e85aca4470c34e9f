//! Runs a language model over whole passages of text, to calibrate or to measure it.

use std::sync::Arc;

use schwann_checkpoint::PAGE_SIZE;
use schwann_ir::Tensor;
use schwann_llm::{Engine, Prompt};

use super::failed;
use super::model::observed_scheduler;
use crate::error::Cause;
use crate::{Error, Model, Options, Samples};

/// The most tokens of a passage.
const PASSAGE_LEN: usize = 512;
/// The tokens of the samples that are used. More would take longer, and gain little.
const MAX_SAMPLE_TOKENS: usize = 16_384;

/// Tokens that the model reads from their start.
pub(super) type Passage = Vec<u32>;

/// The samples of a user, in two parts.
pub(super) struct SamplePassages {
    pub calibration: Vec<Passage>,
    /// Every eighth passage, on which the error is measured. If there is only one, it is in both.
    pub held_out: Vec<Passage>,
}

pub(super) struct Reader {
    engine: Engine,
}

impl Reader {
    /// A reader with a KV cache for one passage. `observe` is as for [`observed_scheduler`].
    pub(super) fn new(
        model: &Arc<Model>,
        observe: impl Fn(&mut Vec<Tensor>) + Send + Sync + 'static,
    ) -> Result<Self, Error> {
        // An encoder-decoder holds a passage twice.
        let options = Options::new().cache_tokens(2 * (PASSAGE_LEN + PAGE_SIZE));
        let scheduler = observed_scheduler(model, &options, observe)?;
        let engine = Engine::new(scheduler).map_err(failed)?;
        Ok(Self { engine })
    }

    pub(super) fn vocab_size(&self) -> usize {
        self.engine.model_config().vocab_size
    }

    /// The tokens of `prompt`, without any that the model lacks.
    pub(super) fn tokenize(&self, prompt: Prompt) -> Result<Vec<u32>, Cause> {
        let mut tokens = self.engine.tokenize(prompt).map_err(failed)?;
        tokens.retain(|&token| (token as usize) < self.vocab_size());
        Ok(tokens)
    }

    /// Cuts `tokens` into passages that fit the model's context.
    pub(super) fn passages(&self, tokens: &[u32]) -> Vec<Passage> {
        let len = self
            .engine
            .model_config()
            .context_length
            .clamp(1, PASSAGE_LEN);
        tokens.chunks(len).map(Vec::from).collect()
    }

    /// The passages at the start of `samples`.
    pub(super) fn sample_passages(&self, samples: &Samples) -> Result<SamplePassages, Error> {
        /// No tokenizer makes fewer tokens of ordinary text.
        const BYTES_PER_TOKEN: usize = 16;
        let mut all = Vec::new();
        let mut room = MAX_SAMPLE_TOKENS;
        for index in 0..samples.count {
            let mut text = samples.text(index)?;
            text.truncate(text.floor_char_boundary(room * BYTES_PER_TOKEN));
            let mut tokens = self.tokenize(Prompt::Text(text))?;
            tokens.truncate(room);
            room -= tokens.len();
            all.extend(self.passages(&tokens));
            if room == 0 {
                break;
            }
        }
        let mut split = SamplePassages {
            calibration: Vec::new(),
            held_out: Vec::new(),
        };
        for (index, passage) in all.into_iter().enumerate() {
            match index % 8 {
                1 => split.held_out.push(passage),
                _ => split.calibration.push(passage),
            }
        }
        if split.calibration.is_empty() {
            return Err(Cause::NoSamples.into());
        }
        if split.held_out.is_empty() {
            split.held_out = split.calibration.clone();
        }
        Ok(split)
    }

    /// The logits after each token of `passage`. An encoder-decoder gets it on both sides.
    pub(super) fn logits(&self, passage: &[u32]) -> Result<Vec<f32>, Error> {
        let logits = match self.engine.model_config().decoder_start {
            Some(start) => {
                let shifted = [&[start], &passage[..passage.len() - 1]].concat();
                self.engine.logits(Some(passage), &shifted)
            }
            None => self.engine.logits(None, passage),
        };
        Ok(logits.map_err(failed)?)
    }
}

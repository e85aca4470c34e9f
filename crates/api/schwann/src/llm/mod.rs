//! Generating text.

pub(crate) mod calibration;
mod decoding;
pub(crate) mod device;
pub(crate) mod divergence;
mod draft;
mod engines;
pub(crate) mod kv_cache;
pub(crate) mod model;
mod reader;
mod stream;

use std::fmt;
use std::path::Path;

pub use decoding::Decoding;
use draft::{DraftChoice, DraftSource};
use engines::Engines;
pub use schwann_llm::{Chunk, Completion, DraftStats, Finish, Logprob, Message, Prompt};
use schwann_llm::{Error as Failure, SchedulerError};
pub use stream::Stream;

use crate::error::Cause;
use crate::hub::{self, Purpose};
use crate::{Error, ErrorKind, Model, Options, Tensor};

/// A language model. Several threads may use it at once; their prompts then go through the model
/// together.
///
/// ```no_run
/// use schwann::{Decoding, LLM, Message, Options};
///
/// let llm = LLM::open("SmolLM2-135M-Instruct", &Options::new().weights("int8"))?;
/// println!("{}", llm.generate("Once upon a time", &Decoding::new().max_tokens(64))?.text);
///
/// let conversation = vec![Message::new("user", "Why is the sky blue?")];
/// for chunk in llm.stream(conversation, &Decoding::new().temperature(0.7))? {
///     print!("{}", chunk?.text);
/// }
/// # Ok::<(), schwann::Error>(())
/// ```
pub struct LLM {
    engines: Engines,
}

impl LLM {
    /// Fails if the model's artifact has been overwritten in place, as [`Model::check_file`] does.
    pub fn check_file(&self) -> Result<(), Error> {
        if let DraftSource::Model(draft) = &self.engines.draft {
            draft.check_file()?;
        }
        self.engines.model.check_file()
    }

    /// Compiles a Hugging Face checkpoint folder, a GGUF file or a [hub id](crate::hub), or opens
    /// an artifact that was made of one.
    pub fn open(model: impl AsRef<Path>, options: &Options) -> Result<Self, Error> {
        options.validate()?;
        // A wrong name is refused before the long work.
        DraftChoice::of(options)?;
        let path = hub::resolve(model, Purpose::Generation)?.path;
        Self::new(crate::compile(path, options)?, options)
    }

    /// Gives a compiled language model its cache and its drafter, for which alone `options` count
    /// here. A draft model runs on the device and the cores that they name.
    pub fn new(model: Model, options: &Options) -> Result<Self, Error> {
        Ok(Self {
            engines: Engines::new(model, options)?,
        })
    }

    /// Answers text, token ids or a conversation.
    pub fn generate(
        &self,
        prompt: impl Into<Prompt>,
        decoding: &Decoding,
    ) -> Result<Completion, Error> {
        self.stream(prompt, decoding)?.complete()
    }

    /// Answers several prompts together, which is faster. Each gets the answer that it would get
    /// alone.
    pub fn generate_batch(
        &self,
        prompts: impl IntoIterator<Item = impl Into<Prompt>>,
        decoding: &Decoding,
    ) -> Result<Vec<Completion>, Error> {
        Ok(self
            .stream_batch(prompts, decoding)?
            .0
            .complete_each()
            .map_err(failed)?)
    }

    /// Answers piece by piece. A prompt or a setting that cannot be used is refused at once.
    pub fn stream(&self, prompt: impl Into<Prompt>, decoding: &Decoding) -> Result<Stream, Error> {
        Ok(Stream(
            self.engines
                .current()?
                .stream(prompt.into(), &decoding.0)
                .map_err(failed)?,
        ))
    }

    /// Answers several prompts piece by piece, in one stream. With `n` outputs for each, those of
    /// the second prompt are numbered from `n`. Together they get the same share of the model as
    /// any other stream.
    pub fn stream_batch(
        &self,
        prompts: impl IntoIterator<Item = impl Into<Prompt>>,
        decoding: &Decoding,
    ) -> Result<Stream, Error> {
        Ok(Stream(
            self.engines
                .current()?
                .stream_batch(prompts.into_iter().map(Into::into), &decoding.0)
                .map_err(failed)?,
        ))
    }

    /// The logits after each of `tokens`, as `f32[tokens, vocabulary]`, by the kernels that
    /// generate. An encoder-decoder model needs a `source`, and `tokens` then feed its decoder,
    /// from its start token on.
    pub fn logits(&self, tokens: &[u32], source: Option<&[u32]>) -> Result<Tensor, Error> {
        let logits = self
            .engines
            .current()?
            .logits(source, tokens)
            .map_err(failed)?;
        Tensor::new(
            &[tokens.len(), self.engines.any().model_config().vocab_size],
            logits,
        )
    }

    /// What [speculative decoding](Options::draft) has achieved for all requests so far.
    pub fn draft_stats(&self) -> Result<DraftStats, Error> {
        Ok(self.engines.current()?.draft_stats().map_err(failed)?)
    }

    /// The tokens that the model reads for `prompt`.
    pub fn tokenize(&self, prompt: impl Into<Prompt>) -> Result<Vec<u32>, Error> {
        Ok(self.engines.any().tokenize(prompt.into()).map_err(failed)?)
    }

    /// The text of `tokens`, without the special ones.
    pub fn detokenize(&self, tokens: &[u32]) -> Result<String, Error> {
        Ok(self.engines.any().detokenize(tokens).map_err(failed)?)
    }

    /// What one token stands for, which may be part of a character. A special token gives its name.
    pub fn token_bytes(&self, token: u32) -> Result<Vec<u8>, Error> {
        Ok(self.engines.any().token_bytes(token).map_err(failed)?)
    }

    /// Writes one artifact, with the tokenizer and the chat template in it.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        self.engines.model.save(path)
    }
}

impl fmt::Debug for LLM {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LLM")
            .field(
                "architecture",
                &self.engines.any().model_config().architecture,
            )
            .finish_non_exhaustive()
    }
}

fn failed(failure: Failure) -> Cause {
    Cause::of_kind(kind_of(&failure), failure)
}

fn kind_of(failure: &Failure) -> ErrorKind {
    use Failure::*;
    match failure {
        Setting { .. } | Conflict(..) | Schema(_) | DraftModel(_) => ErrorKind::Option,
        Tokenizer(_) | NotFinite | Broken | Scheduler(SchedulerError::Run(_)) => ErrorKind::Model,
        Forked | Scheduler(SchedulerError::OutOfMemory(_)) => ErrorKind::System,
        FarBeyondContext { .. }
        | Scheduler(SchedulerError::BeyondContext { .. } | SchedulerError::BeyondCache { .. }) => {
            ErrorKind::TooLong
        }
        BeyondMaxLength { .. } => ErrorKind::TooLong,
        Variables(_) | Dropped(_) => ErrorKind::Input,
        NoTokenizer(_) | NoTemplate | NoMessages | Role(_) | Template(_) | NoSource | NoEncoder
        | Scheduler(_) => ErrorKind::Input,
        TooManyBytes { .. } => ErrorKind::TooLong,
        Cancelled => ErrorKind::Cancelled,
    }
}

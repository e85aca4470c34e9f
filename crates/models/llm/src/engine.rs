//! Turns prompts and settings into requests.
//!
//! There is no thread of its own: a caller that needs a token takes the lock and runs a step for
//! everyone. The lock is fair, so a new request joins the batch within a step or so. Tokenizing and
//! compiling a schema happen outside it.

use std::sync::{Arc, OnceLock};

use parking_lot::FairMutex;
use schwann_checkpoint::ModelConfig;

use crate::batch::Batcher;
use crate::beams::BeamSearch;
use crate::detokenizer::{self, Detokenizer};
use crate::draws::Draws;
use crate::sampling::{Bans, Penalties};
use crate::scheduler::{Scheduler, Submission};
use crate::schema::{self, Constraint, SchemaCompiler};
use crate::stop::StopFilter;
use crate::strategy::Strategy;
use crate::template::Template;
use crate::tokenizer::Tokenizer;
use crate::transcript::Transcript;
use crate::{Error, Prompt, SamplingParams, Stream, template};

/// A language model that several threads may use at once.
pub struct Engine {
    card: ModelConfig,
    tokenizer: Option<Arc<Tokenizer>>,
    chat_template: Option<Template>,
    /// For conversations with tools, if the model has one of its own for them.
    tool_template: Option<Template>,
    /// Made on first use, which takes a good part of a second.
    schemas: OnceLock<Result<SchemaCompiler, Error>>,
    /// Made on first use too. Empty unless the tokenizer works on bytes.
    spellings: OnceLock<Vec<Vec<u8>>>,
    scheduler: Arc<FairMutex<Scheduler>>,
}

impl Engine {
    /// Fails if the model's tokenizer is damaged.
    pub fn new(batcher: Batcher) -> Result<Self, Error> {
        let card = batcher.card().clone();
        let tokenizer = card
            .tokenizer
            .as_deref()
            .map(|json| Tokenizer::parse(json, &card))
            .transpose()?
            .map(Arc::new);
        let control_tokens = tokenizer
            .as_deref()
            .map(Tokenizer::control_tokens)
            .unwrap_or_default();
        let template =
            |source: &String| Template::new(source, &card.special_tokens, &control_tokens);
        let chat_template = card.chat_template.as_ref().map(template).transpose()?;
        let tool_template = card.tool_template.as_ref().map(template).transpose()?;
        let scheduler = Arc::new(FairMutex::new(Scheduler::new(batcher)));
        Ok(Self {
            card,
            tokenizer,
            chat_template,
            tool_template,
            schemas: OnceLock::new(),
            spellings: OnceLock::new(),
            scheduler,
        })
    }

    /// What is known of the model.
    pub fn card(&self) -> &ModelConfig {
        &self.card
    }

    /// The tokens that the model reads for `prompt`.
    pub fn tokenize(&self, prompt: Prompt) -> Result<Vec<u32>, Error> {
        self.tokenize_within(prompt, usize::MAX)
    }

    fn tokenize_within(&self, prompt: Prompt, limit: usize) -> Result<Vec<u32>, Error> {
        let variables: template::Variables = match prompt {
            Prompt::Tokens(tokens) => return Ok(tokens),
            Prompt::Text(text) => return self.tokenizer("text")?.encode(&text, limit),
            Prompt::Chat(messages) => template::variables_of(&messages),
            Prompt::ChatJson(json) => {
                serde_json::from_str(&json).map_err(|error| Error::Variables(error.to_string()))?
            }
        };
        let has_tools = variables.get("tools").is_some_and(|tools| !tools.is_null());
        let template = self
            .tool_template
            .as_ref()
            .filter(|_| has_tools)
            .or(self.chat_template.as_ref());
        let chat = template.ok_or(Error::NoTemplate)?.render(variables)?;
        self.tokenizer("a conversation")?.encode_chat(&chat, limit)
    }

    /// What `token` stands for. A special token gives its name.
    pub fn token_bytes(&self, token: u32) -> Result<Vec<u8>, Error> {
        let tokenizer = self.tokenizer("text")?;
        let spellings = self
            .spellings
            .get_or_init(|| schema::spellings(&self.card).unwrap_or_default());
        let spelling = spellings
            .get(token as usize)
            .filter(|_| tokenizer.is_text(token));
        Ok(spelling
            .cloned()
            .unwrap_or_else(|| tokenizer.name(token).into()))
    }

    /// The text of `tokens`, without the special ones.
    pub fn detokenize(&self, tokens: &[u32]) -> Result<String, Error> {
        detokenizer::decode(self.tokenizer("text")?, tokens)
    }

    /// See [`Batcher::logits`].
    pub fn logits(&self, source: Option<&[u32]>, tokens: &[u32]) -> Result<Vec<f32>, Error> {
        match (source, self.card.decoder_start) {
            (None, Some(_)) => Err(Error::NoSource),
            (Some(_), None) => Err(Error::NoEncoder),
            _ => Ok(self
                .scheduler
                .lock()
                .batcher
                .logits(source.unwrap_or_default(), tokens)?),
        }
    }

    /// Puts a prompt into the batch. Nothing is computed until some stream is read.
    pub fn stream(&self, prompt: Prompt, params: &SamplingParams) -> Result<Stream, Error> {
        self.stream_batch([prompt], params)
    }

    /// Puts prompts into the batch as one request, which gets no larger share of a step than any
    /// other.
    pub fn stream_batch(
        &self,
        prompts: impl IntoIterator<Item = Prompt>,
        params: &SamplingParams,
    ) -> Result<Stream, Error> {
        let params = &params.with_model_defaults(&self.card.generation);
        params.validate()?;
        let constraint = self.constraint(params)?;
        let prompts = prompts
            .into_iter()
            .map(|prompt| self.submission(prompt, params, constraint.as_ref()));
        Stream::submit(&self.scheduler, prompts.collect::<Result<_, _>>()?, params)
    }

    fn submission(
        &self,
        prompt: Prompt,
        params: &SamplingParams,
        constraint: Option<&Constraint>,
    ) -> Result<Submission, Error> {
        let is_chat = matches!(prompt, Prompt::Chat(_) | Prompt::ChatJson(_));
        let tokens = self.tokenize_within(prompt, self.card.context_length)?;
        // The decoder of an encoder-decoder model has seen only its start token.
        let preceding = self
            .card
            .decoder_start
            .as_ref()
            .map_or(&tokens[..], std::slice::from_ref);
        let params = &params.with_max_length(&self.card.generation, preceding.len())?;
        let penalties = Penalties::new(params, preceding, Bans::new(&self.card, params, preceding));
        // A reply is a text of its own, which starts without a space.
        let transcript = self.transcript(if is_chat { &[] } else { preceding }, params)?;
        let strategy: Box<dyn Strategy> = match params.search_width() {
            Some(width) => Box::new(BeamSearch::new(width, params, penalties, transcript)),
            None => Box::new(Draws::new(params, penalties, constraint, transcript)),
        };
        Ok(Submission { tokens, strategy })
    }

    fn tokenizer(&self, purpose: &'static str) -> Result<&Tokenizer, Error> {
        self.tokenizer.as_deref().ok_or(Error::NoTokenizer(purpose))
    }

    fn transcript(&self, preceding: &[u32], params: &SamplingParams) -> Result<Transcript, Error> {
        if !params.stop.is_empty() {
            self.tokenizer("a stop string")?;
        }
        Ok(Transcript {
            end_tokens: if params.ignore_eos {
                Arc::default()
            } else {
                self.card.end_tokens.as_slice().into()
            },
            detokenizer: self
                .tokenizer
                .clone()
                .map(|tokenizer| Detokenizer::new(tokenizer, preceding))
                .transpose()?,
            stop_filter: StopFilter::new(&params.stop),
        })
    }

    fn constraint(&self, params: &SamplingParams) -> Result<Option<Constraint>, Error> {
        let Some(schema) = &params.json_schema else {
            return Ok(None);
        };
        let compiler = self
            .schemas
            .get_or_init(|| SchemaCompiler::new(&self.card))
            .as_ref()
            .map_err(Error::clone)?;
        compiler.compile(schema).map(Some)
    }
}

//! The engine: turns prompts and sampling parameters into requests.
//!
//! It has no thread of its own. A caller that needs a token runs a step for all requests, unless
//! another is doing so. Tokenizing and compiling a schema happen outside any lock.

use std::sync::{Arc, OnceLock};

use schwann_checkpoint::ModelConfig;

use crate::chat_template::{self, Template};
use crate::output::{self, Detokenizer, OutputProcessor, StopFilter};
use crate::request_table::{RequestTable, Submission};
use crate::sampling::{Bans, BeamSearch, ParallelSampling, Penalties, Strategy, Task};
use crate::scheduler::Scheduler;
use crate::shared_table::SharedTable;
use crate::structured_output::{self, Constraint, SchemaCompiler};
use crate::tokenizer::Tokenizer;
use crate::{DraftStats, Drafter, Error, Prompt, SamplingParams, Stream};

/// A language model that several threads may use at once.
pub struct Engine {
    model_config: ModelConfig,
    tokenizer: Option<Arc<Tokenizer>>,
    chat_template: Option<Template>,
    /// For conversations with tools, if the model has one of its own for them.
    tool_template: Option<Template>,
    /// Built on first use, which takes a good part of a second.
    schemas: OnceLock<Result<SchemaCompiler, Error>>,
    /// The bytes of each token, built on first use. Empty unless the tokenizer is byte-level or has
    /// byte fallback.
    token_bytes: OnceLock<Vec<Vec<u8>>>,
    requests: Arc<SharedTable>,
}

/// What makes an [`Engine`] faster, and changes none of its answers.
#[derive(Default)]
pub struct EngineOptions {
    /// Proposes tokens for speculative decoding.
    pub drafter: Option<Box<dyn Drafter>>,
    /// Samples the sequences of a step in parallel.
    pub thread_pool: Option<ThreadPool>,
}

/// The threads that an engine may use between two runs of its model.
pub struct ThreadPool {
    /// How many there are.
    pub threads: usize,
    /// Hands work to them.
    pub run: Box<RunTasks>,
}

/// Runs all tasks, in any order, and returns when they are done.
pub type RunTasks = dyn Fn(Vec<Task>) + Send;

impl Engine {
    /// An engine for the model of `scheduler`. Fails if the model's tokenizer is damaged.
    pub fn new(scheduler: Scheduler) -> Result<Self, Error> {
        Self::with_options(scheduler, EngineOptions::default())
    }

    /// An engine as from [`Self::new`], with a drafter or a thread pool.
    pub fn with_options(scheduler: Scheduler, options: EngineOptions) -> Result<Self, Error> {
        let model_config = scheduler.model_config().clone();
        let tokenizer = model_config
            .tokenizer
            .as_deref()
            .map(|json| Tokenizer::parse(json, &model_config))
            .transpose()?
            .map(Arc::new);
        let control_tokens = tokenizer
            .as_deref()
            .map(Tokenizer::control_tokens)
            .unwrap_or_default();
        let template =
            |source: &String| Template::new(source, &model_config.special_tokens, &control_tokens);
        let chat_template = model_config
            .chat_template
            .as_ref()
            .map(template)
            .transpose()?;
        let tool_template = model_config
            .tool_template
            .as_ref()
            .map(template)
            .transpose()?;
        let requests = Arc::new(SharedTable::new(RequestTable::new(scheduler, options)));
        Ok(Self {
            model_config,
            tokenizer,
            chat_template,
            tool_template,
            schemas: OnceLock::new(),
            token_bytes: OnceLock::new(),
            requests,
        })
    }

    /// The config of the model.
    pub fn model_config(&self) -> &ModelConfig {
        &self.model_config
    }

    /// What speculative decoding has achieved for all requests so far.
    pub fn draft_stats(&self) -> Result<DraftStats, Error> {
        self.requests.with_table(|table| table.draft_stats)
    }

    /// Whether this process was forked while another thread was using the engine. All requests then
    /// fail with [`Error::Forked`].
    pub fn is_lost_in_fork(&self) -> bool {
        self.requests.fork_guard.enter().is_err()
    }

    /// The token ids of `prompt`, after any chat template.
    pub fn tokenize(&self, prompt: Prompt) -> Result<Vec<u32>, Error> {
        self.tokenize_within(prompt, usize::MAX)
    }

    /// Tokenizes `prompt`, but gives up early on a text that has far more than `limit` tokens.
    fn tokenize_within(&self, prompt: Prompt, limit: usize) -> Result<Vec<u32>, Error> {
        let variables: chat_template::Variables = match prompt {
            Prompt::Tokens(tokens) => return Ok(tokens),
            Prompt::Text(text) => return self.tokenizer("text")?.encode(&text, limit),
            Prompt::Chat(messages) => chat_template::variables_of(&messages),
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

    /// The bytes that `token` stands for. A special token gives its name.
    pub fn token_bytes(&self, token: u32) -> Result<Vec<u8>, Error> {
        let tokenizer = self.tokenizer("text")?;
        let token_bytes = self
            .token_bytes
            .get_or_init(|| structured_output::token_bytes(&self.model_config).unwrap_or_default());
        let bytes = token_bytes
            .get(token as usize)
            .filter(|_| tokenizer.is_text(token));
        Ok(bytes
            .cloned()
            .unwrap_or_else(|| tokenizer.name(token).into()))
    }

    /// The text of `tokens`, without the special ones.
    pub fn detokenize(&self, tokens: &[u32]) -> Result<String, Error> {
        output::detokenize(self.tokenizer("text")?, tokens)
    }

    /// The logits after each of `tokens`, row by row. `source` is the encoder's input, which an
    /// encoder-decoder needs and other models refuse.
    pub fn logits(&self, source: Option<&[u32]>, tokens: &[u32]) -> Result<Vec<f32>, Error> {
        match (source, self.model_config.decoder_start) {
            (None, Some(_)) => Err(Error::NoSource),
            (Some(_), None) => Err(Error::NoEncoder),
            _ => self.requests.with_table(|table| {
                Ok(table.scheduler.logits(source.unwrap_or_default(), tokens)?)
            })?,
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
        let params = &params.with_model_defaults(&self.model_config.generation);
        params.validate()?;
        let constraint = self.constraint(params)?;
        let prompts = prompts
            .into_iter()
            .map(|prompt| self.submission(prompt, params, constraint.as_ref()));
        Stream::submit(&self.requests, prompts.collect::<Result<_, _>>()?, params)
    }

    fn submission(
        &self,
        prompt: Prompt,
        params: &SamplingParams,
        constraint: Option<&Constraint>,
    ) -> Result<Submission, Error> {
        let is_chat = matches!(prompt, Prompt::Chat(_) | Prompt::ChatJson(_));
        let tokens = self.tokenize_within(prompt, self.model_config.context_length)?;
        // The decoder of an encoder-decoder model has seen only its start token.
        let preceding = self
            .model_config
            .decoder_start
            .as_ref()
            .map_or(&tokens[..], std::slice::from_ref);
        let params = &params.with_max_length(&self.model_config.generation, preceding.len())?;
        let penalties = Penalties::new(
            params,
            preceding,
            Bans::new(&self.model_config, params, preceding),
        );
        // A reply is a text of its own, which starts without a space.
        let output_processor =
            self.output_processor(if is_chat { &[] } else { preceding }, params)?;
        let strategy: Box<dyn Strategy> = match params.search_width() {
            Some(width) => Box::new(BeamSearch::new(width, params, penalties, output_processor)),
            None => Box::new(ParallelSampling::new(
                params,
                penalties,
                constraint,
                output_processor,
            )),
        };
        Ok(Submission { tokens, strategy })
    }

    fn tokenizer(&self, purpose: &'static str) -> Result<&Tokenizer, Error> {
        self.tokenizer.as_deref().ok_or(Error::NoTokenizer(purpose))
    }

    fn output_processor(
        &self,
        preceding: &[u32],
        params: &SamplingParams,
    ) -> Result<OutputProcessor, Error> {
        if !params.stop.is_empty() {
            self.tokenizer("a stop string")?;
        }
        Ok(OutputProcessor {
            end_tokens: if params.ignore_eos {
                Arc::default()
            } else {
                self.model_config.end_tokens.as_slice().into()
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
            .get_or_init(|| SchemaCompiler::new(&self.model_config))
            .as_ref()
            .map_err(Error::clone)?;
        compiler.compile(schema).map(Some)
    }
}

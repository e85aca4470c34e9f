//! The errors of the engine.

use crate::scheduler::SchedulerError;

/// Why a request was refused or failed.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// A sampling parameter is out of its range.
    #[error("{setting} cannot be {found}; give {allowed}")]
    Setting {
        /// Its name.
        setting: &'static str,
        /// Its value.
        found: String,
        /// Its range, in words.
        allowed: &'static str,
    },
    /// Two sampling parameters exclude each other.
    #[error("{0} cannot be combined with {1}; leave one out")]
    Conflict(&'static str, &'static str),
    /// The schema is malformed, unsupported or impossible to follow.
    #[error("cannot follow the JSON schema: {0}")]
    Schema(String),
    /// Something needs a tokenizer, and the model has none.
    #[error(
        "the model has no tokenizer, which {0} needs; add a tokenizer.json to the checkpoint, or use token ids"
    )]
    NoTokenizer(&'static str),
    /// The tokenizer is damaged.
    #[error("the model's tokenizer cannot be used: {0}")]
    Tokenizer(String),
    /// The model is not made for conversations.
    #[error(
        "the model has no chat template; give it a plain prompt, or choose an instruction-tuned model"
    )]
    /// The model has no chat template.
    NoTemplate,
    /// A conversation is empty.
    #[error("the conversation is empty; give at least one message")]
    NoMessages,
    /// A message has a role that is neither a usual one nor named in the chat template.
    #[error("a message has the unknown role {0}; use `system`, `user` or `assistant`")]
    Role(String),
    /// The template is damaged, or refuses the conversation.
    #[error("the model's chat template fails on this conversation: {0}")]
    Template(String),
    /// The JSON of a conversation is not an object.
    #[error("the conversation is not a JSON object: {0}")]
    Variables(String),
    /// The template would leave out a part of the conversation.
    #[error(
        "the model's chat template ignores {0}; leave them out, or choose a model that is made for tools"
    )]
    Dropped(&'static str),
    /// A text was not tokenized to its end.
    #[error(
        "the prompt has over {tokens} tokens, but the model's context holds {limit}; shorten it"
    )]
    /// The beginning of a text already exceeds the context, so the rest was not tokenized.
    FarBeyondContext {
        /// The tokens in that beginning.
        tokens: usize,
        /// The length of the context.
        limit: usize,
    },
    /// The model's own limit leaves no room for an answer.
    #[error(
        "the prompt has {tokens} tokens, but `max_length` in the model's generation settings is {limit}; shorten it, \
         or set `max_tokens`"
    )]
    BeyondMaxLength {
        /// The length of the prompt.
        tokens: usize,
        /// The most tokens in a prompt and its output together.
        limit: usize,
    },
    /// An encoder-decoder was given no input for its encoder.
    #[error("this is an encoder-decoder model; give the tokens of a `source` too")]
    NoSource,
    /// A decoder-only model was given input for an encoder.
    #[error("this model has no encoder, so it takes no `source`")]
    NoEncoder,
    /// No token can be chosen.
    #[error(
        "the model's logits are infinite or not numbers; check its weights, or compile it with wider arithmetic"
    )]
    NotFinite,
    /// The prompt does not fit, or a step failed. All requests of a batch share a step's error.
    #[error(transparent)]
    Scheduler(#[from] SchedulerError),
    /// A text is out of all proportion to the context.
    #[error(
        "the prompt has {bytes} bytes, but at most {limit} are tokenized for this model's context; shorten it"
    )]
    /// A text has far more bytes than could fit the context.
    TooManyBytes {
        /// Its length.
        bytes: usize,
        /// The most that it may have.
        limit: usize,
    },
    /// A draft model cannot draft for the model.
    #[error(
        "the draft model does not suit this model: {0}; choose a smaller model of the same family"
    )]
    DraftModel(&'static str),
    /// The process was forked in the middle of a step, which no thread of the child can finish.
    #[error("this process was forked while another thread was generating; start the request again")]
    Forked,
    /// The caller gave up.
    #[error("the generation was cancelled")]
    Cancelled,
    /// Another thread panicked in the middle of a step.
    #[error("an earlier step of this model broke off; open the model again")]
    Broken,
}

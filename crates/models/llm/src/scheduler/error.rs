//! The errors of the scheduler.

/// Why a prompt was refused, or a step failed.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum SchedulerError {
    /// The prompt has no tokens.
    #[error("the prompt has no tokens; give at least one")]
    Empty,
    /// A token is outside the vocabulary.
    #[error("token {token} does not exist; the model has tokens 0 to {}", vocab_size - 1)]
    UnknownToken {
        /// The id of the token.
        token: u32,
        /// The size of the vocabulary.
        vocab_size: usize,
    },
    /// The prompt is longer than the context.
    #[error("the prompt has {tokens} tokens, but the model's context holds {limit}; shorten it")]
    BeyondContext {
        /// The length of the prompt.
        tokens: usize,
        /// The length of the context.
        limit: usize,
    },
    /// They exceed the cache.
    #[error(
        "the prompt needs room for {tokens} tokens, but the cache holds {limit}; shorten it, or raise `cache_tokens`"
    )]
    /// The prompt needs more pages than the KV cache has.
    BeyondCache {
        /// The tokens that those pages hold.
        tokens: usize,
        /// The tokens that the KV cache holds.
        limit: usize,
    },
    /// The system refused the memory for a KV cache of so many tokens.
    #[error("cannot reserve memory for a cache of {0} tokens; lower `cache_tokens`")]
    OutOfMemory(usize),
    /// Running the model failed.
    #[error("{0}")]
    Run(String),
}

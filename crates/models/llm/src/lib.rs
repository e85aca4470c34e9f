//! Generates text with a compiled language model.
//!
//! A [`Batcher`] turns sequences of tokens into logits. The [`Engine`] above it takes prompts from
//! any number of threads, gives each a strategy that chooses its tokens, and streams their text
//! back.
#![forbid(unsafe_code)]

mod batch;
mod beams;
mod completion;
mod detokenizer;
mod draws;
mod engine;
mod error;
mod params;
mod prompt;
mod sampling;
mod scheduler;
mod schema;
mod stop;
mod strategy;
mod stream;
mod template;
mod tokenizer;
mod transcript;

pub use batch::{
    BatchError, Batcher, Cache, CacheSettings, Forward, Logits, SequenceId, StateSize,
};
pub use completion::{Chunk, Completion, Finish, Logprob};
pub use engine::Engine;
pub use error::Error;
pub use params::{Cancellation, SamplingParams};
pub use prompt::{Message, Prompt};
pub use stream::Stream;

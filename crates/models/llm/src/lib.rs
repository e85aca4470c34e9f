//! Generates text with a compiled language model, by continuous batching over a paged KV cache.
//!
//! A request passes through these modules:
//!
//! 1. The [`Engine`] takes prompts from any number of threads. It applies the `chat_template`, runs
//!    the `tokenizer`, and enters the request in the `request_table`, which the threads share
//!    (`shared_table`).
//! 2. The [`Scheduler`] plans each step as a mix of chunked prefill and decode, and runs the model.
//!    It gets pages from `kv_cache`, which also holds the prefix cache, and preempts sequences when
//!    pages run out. A [`Drafter`] may add guesses of the next tokens to a step (`speculation`).
//! 3. `sampling` turns logits into tokens, by parallel sampling or beam search, and under a JSON
//!    schema with the token masks of `structured_output`. On a device, a sampling head at the end
//!    of the graph does most of that.
//! 4. `output` detokenizes the tokens and finds stop strings. A [`Stream`] hands out the text.
#![forbid(unsafe_code)]

mod chat_template;
mod completion;
mod engine;
mod error;
mod fork_guard;
mod kv_cache;
mod output;
mod params;
mod prompt;
mod request_table;
mod sampling;
mod scheduler;
mod shared_table;
mod speculation;
mod stream;
mod structured_output;
mod tokenizer;

pub use completion::{Chunk, Completion, DraftStats, Finish, Logprob};
pub use engine::{Engine, EngineOptions, RunTasks, ThreadPool};
pub use error::Error;
pub use kv_cache::{KvCache, KvCacheConfig, KvTensorSize, PageCopy};
pub use params::{Cancellation, SamplingParams};
pub use prompt::{Message, Prompt};
pub use sampling::{Sampled, Sampler, Task, head::with_sampling_head};
pub use scheduler::{
    DeviceConfig, Forward, Logits, Prediction, Scheduler, SchedulerError, SequenceId,
};
pub use speculation::{Draft, DraftRequest, Drafter, ModelDrafter, NgramDrafter};
pub use stream::Stream;

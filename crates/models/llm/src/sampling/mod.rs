//! Sampling: from logits to tokens.
//!
//! Each prompt has a [`Strategy`], which is [`ParallelSampling`] or [`BeamSearch`]. The logits pass
//! through the [`Penalties`] and the model's [`Bans`], and then a [`Sampler`] picks the token. On a
//! device the [`head`] picks it instead, unless the host has to see or change the logits.

mod bans;
mod beam_search;
pub mod head;
mod parallel;
mod penalties;
mod sampler;
mod scores;
mod strategy;

pub use bans::Bans;
pub use beam_search::BeamSearch;
pub use head::Sampled;
pub use parallel::ParallelSampling;
pub use penalties::Penalties;
pub use sampler::Sampler;
pub use sampler::logprob;
use scores::Scores;
pub use strategy::{Rows, Strategy, Task};

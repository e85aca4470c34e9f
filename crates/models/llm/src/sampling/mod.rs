//! Sampling: from logits to tokens.
//!
//! Each prompt has a [`Strategy`], which is [`ParallelSampling`] or [`BeamSearch`]. The logits pass
//! through the [`Penalties`] and the model's [`Bans`], and then a [`Sampler`] picks the token.

mod bans;
mod beam_search;
mod parallel;
mod penalties;
mod sampler;
mod scores;
mod strategy;

pub use bans::Bans;
pub use beam_search::BeamSearch;
pub use parallel::ParallelSampling;
pub use penalties::Penalties;
use sampler::{Sampler, logprob};
use scores::Scores;
pub use strategy::Strategy;

//! The parts that architectures are made of. All activations are `float32`, with a row for each
//! token.

mod activation;
mod bias;
mod dropout;
mod heads;
mod layers;
mod network;
mod rope;
mod step;

pub use activation::Activation;
pub use bias::{RelativeBuckets, alibi, padding, sliding_window};
pub use dropout::{Dropout, Place};
pub use heads::Heads;
pub use layers::Scope;
pub use network::{Network, Purpose};
pub use rope::{Pairs, Rope, Theta, Yarn};
pub use step::{Source, Step};

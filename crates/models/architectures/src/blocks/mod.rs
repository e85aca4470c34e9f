//! The parts that architectures are made of. All activations are `float32`, with a row for each
//! token.

mod activation;
mod attention;
mod bias;
mod dropout;
mod experts;
mod heads;
mod layers;
mod network;
mod rope;

pub use activation::Activation;
pub use attention::{DecoderStep, EncoderInputs, KeyValue};
pub use bias::{RelativeBuckets, alibi, padding_mask, sliding_window};
pub use dropout::{Dropout, DropoutSite};
pub use experts::{ExpertNames, Experts, GateAndUp};
pub use heads::Heads;
pub use layers::Scope;
pub use network::{Network, Purpose};
pub use rope::{Rope, RopeStyle, Theta, Yarn};

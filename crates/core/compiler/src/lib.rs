//! From a graph to a plan.
//!
//! 1. [`specialize`] assumes likely equalities between sizes, under guards.
//! 2. [`optimize`] simplifies the graph and recovers composites from their spelled-out forms.
//! 3. [`Plan::new`] cuts it into segments, fuses, picks layouts and kernels, and hoists the work on
//!    frozen weights.
//!
//! [`Plan::for_gpu`] does the same with shaders. The first two are the same for every back end.
//! Sizes stay symbolic throughout.
#![forbid(unsafe_code)]

mod axes;
mod batch;
mod commit;
mod compress;
mod excerpt;
mod hoist;
mod lower;
mod partition;
mod passes;
mod plan;
mod precision;
mod quantized;
mod shader;
mod shard;
mod sides;
mod specialize;
mod view;
mod widen;

pub use batch::Separation;
pub use compress::{WeightFormat, compress, outline_compression};
pub use excerpt::Excerpts;
pub use passes::{optimize, simplify};
pub use plan::{
    Buffer, Instruction, Key, Order, Plan, Program, Recipe, Routine, Segment, Step, Storage,
};
pub use precision::{Format, Layer, Precision};
pub use shader::{Abilities, Product, Reduce, Shader};
pub use shard::{Sharded, Share, Style, TensorPlan, cut_stages, shard};
pub use sides::Side;
pub use specialize::{Assumptions, Specialized, specialize};
pub use view::View;

//! The one intermediate representation: a typed SSA graph whose sizes are symbolic.
//!
//! A [`Graph`] is made through a [`Builder`], which types each node as it is added. It prints,
//! parses back ([`Graph::parse`]) and has a verifier ([`Graph::verify`]). The meaning of every
//! operator is given by the reference evaluator ([`evaluate`]), which is the oracle for all passes
//! and kernels.
#![forbid(unsafe_code)]

mod builder;
mod dim;
mod dtype;
mod eval;
mod expr;
mod fold;
mod graph;
mod limits;
mod minifloat;
mod module;
pub mod ops;
mod placeholder;
pub mod probe;
mod requirement;
mod state;
mod tensor;
mod text;
mod types;
mod verify;

pub use builder::Builder;
pub use dim::{Dim, MAX_SIZE, Sizes, Symbol};
pub use dtype::{DType, Element};
pub use eval::{Datum, EvalError, Weights, evaluate, evaluate_node};
pub use expr::Expr;
pub use graph::{Graph, LIVE_WEIGHT, Name, Node, Port, Value};
pub use limits::MAX_RANK;
pub use module::Module;
pub use ops::Op;
pub use requirement::{Relation, Requirement};
pub use state::{State, Variable};
pub use tensor::{Tensor, TensorError};
pub use text::ParseError;
pub use types::{Container, List, Type, TypeError};
pub use verify::VerifyError;

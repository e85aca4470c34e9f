//! The text form of a graph, which is also how an artifact stores it.
//!
//! ```text
//! fn(x: float32[n, 3]) {
//!   %1 = transpose(x, perm=[1, 0]) @ "source node"
//!   %2 = exp(%1)
//!   return y = %2
//! }
//! ```
//!
//! Attributes follow the operands, all of them, in their declared order. Elementwise functions
//! stand for `unary`, `binary` and `compare`. Types of results are inferred; `{:#}` shows them in
//! `//` comments.

mod attr;
mod parse;
mod print;

pub(crate) use attr::{Attr, Attrs, attrs, keywords};
pub use parse::ParseError;
pub(crate) use parse::Parser;
pub(crate) use print::Word;

//! Decompositions: operators that several frameworks have, written in the primitives of the IR.
//! Importers read a framework's arguments and call these, so each is lowered one way.
//!
//! After a type error the builder yields placeholders. So a decomposition may index the shapes of
//! its operands, whose ranks its caller has checked, but never the shape of a value that it has
//! made.
#![forbid(unsafe_code)]

pub mod activation;
pub mod axes;
pub mod bits;
pub mod conv_transpose;
pub mod filter;
pub mod index;
pub mod loops;
pub mod loss;
pub mod math;
pub mod matmul;
pub mod norm;
pub mod random;
pub mod recurrent;
pub mod reduce;
pub mod region;
pub mod resize;
pub mod slice;
pub mod symbols;
pub mod weights;
pub mod window;

use schwann_ir::{DType, Expr};

/// A result whose error is a message. The caller adds which node it is about.
pub type Outcome<T> = Result<T, String>;

/// Returns the message as a failed [`Outcome`] unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {
        if !$condition {
            return Err(format!($($message)*));
        }
    };
}

/// `x` in a type that can hold its sums: 16-bit floats become `f32`.
pub fn widen(x: Expr<'_>) -> Expr<'_> {
    if matches!(x.dtype(), DType::F16 | DType::BF16) {
        x.cast(DType::F32)
    } else {
        x
    }
}

/// `x * factor`, without a node where the factor is 1.
pub fn scale(x: Expr<'_>, factor: f64) -> Expr<'_> {
    if factor == 1.0 { x } else { x * factor }
}

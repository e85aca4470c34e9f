//! The lowering of each operation, by its name.

mod assertion;
mod axes;
mod bits;
mod branch;
mod call;
mod division;
mod index;
mod layout;
mod logic;
mod math;
mod matmul;
mod reduce;
mod scalar;
mod scan;
mod slice;
mod sort;
mod source;
mod while_loop;
mod window;

pub use assertion::Assertions;
use schwann_decompose::bits::Shift;
use schwann_decompose::{math as functions, widen};
use schwann_ir::Expr;
use schwann_ir::ops::{BinaryFn, UnaryFn};

use crate::error::{Outcome, ensure};
use crate::node::Node;

pub enum Lowering {
    Unary(UnaryFn),
    Binary(BinaryFn),
    /// A function of floats that takes several primitives, between which narrow types must not
    /// round.
    Decomposed(for<'g> fn(Expr<'g>) -> Expr<'g>),
    One(for<'g> fn(&Node<'_, 'g>) -> Outcome<Expr<'g>>),
    Many(for<'g> fn(&Node<'_, 'g>) -> Outcome<Vec<Expr<'g>>>),
}

impl Lowering {
    pub fn apply<'g>(&self, node: &Node<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
        Ok(vec![match *self {
            Self::Unary(function) => node.exactly().map(|[x]| x.unary(function))?,
            Self::Binary(function) => math::binary(function, node.exactly()?),
            Self::Decomposed(decomposition) => {
                let [x] = node.exactly()?;
                ensure!(x.dtype().is_float(), "expected floats, found {}", x.ty());
                decomposition(widen(x)).cast(x.dtype())
            }
            Self::One(lower) => lower(node)?,
            Self::Many(lower) => return lower(node),
        }])
    }
}

pub fn find(name: &str) -> Option<Lowering> {
    use Lowering::*;
    Some(match name {
        "chlo.acos" => Unary(UnaryFn::Acos),
        "chlo.acosh" => Decomposed(functions::acosh),
        "chlo.asin" => Unary(UnaryFn::Asin),
        "chlo.asinh" => Decomposed(functions::asinh),
        "chlo.atan" => Unary(UnaryFn::Atan),
        "chlo.atanh" => Decomposed(functions::atanh),
        "chlo.cosh" => Decomposed(functions::cosh),
        "chlo.erf" => Unary(UnaryFn::Erf),
        "chlo.erfc" => Decomposed(math::erfc),
        "chlo.sinh" => Decomposed(functions::sinh),
        "chlo.square" => One(|node| node.exactly().map(|[x]| x * x)),
        "chlo.top_k" => Many(sort::top_k),
        "func.call" => Many(call::call),
        "sdy.sharding_constraint" => Many(call::identity),
        _ => return find_standard(name.strip_prefix("stablehlo.")?),
    })
}

fn find_standard(name: &str) -> Option<Lowering> {
    use Lowering::*;
    Some(match name {
        "abs" => Unary(UnaryFn::Abs),
        "add" => Binary(BinaryFn::Add),
        "and" => Binary(BinaryFn::And),
        "atan2" => One(math::atan2),
        "batch_norm_inference" => One(math::batch_norm),
        "bitcast_convert" => One(bits::bitcast),
        "broadcast_in_dim" => One(layout::broadcast),
        "case" => Many(branch::case),
        "cbrt" => Decomposed(math::cbrt),
        "ceil" => Unary(UnaryFn::Ceil),
        "clamp" => One(|node| node.exactly().map(|[low, x, high]| x.max(low).min(high))),
        "compare" => One(logic::compare),
        "composite" => Many(call::composite),
        "concatenate" => One(layout::concatenate),
        "constant" => One(source::constant),
        "convert" => One(layout::convert),
        "convolution" => One(matmul::convolution),
        "cosine" => Unary(UnaryFn::Cos),
        "count_leading_zeros" => One(bits::leading_zeros),
        "custom_call" => Many(call::custom),
        "divide" => One(division::divide),
        "dot" => One(matmul::dot),
        "dot_general" => One(matmul::dot_general),
        "dynamic_broadcast_in_dim" => One(layout::dynamic_broadcast),
        "dynamic_conv" => One(matmul::dynamic_convolution),
        "dynamic_gather" => One(index::dynamic_gather),
        "dynamic_iota" => One(source::dynamic_iota),
        "dynamic_pad" => One(slice::dynamic_pad),
        "dynamic_reshape" => One(layout::dynamic_reshape),
        "dynamic_slice" => One(slice::dynamic_slice),
        "dynamic_update_slice" => One(index::dynamic_update_slice),
        "exponential" => Unary(UnaryFn::Exp),
        "exponential_minus_one" => Decomposed(functions::expm1),
        "floor" => Unary(UnaryFn::Floor),
        "gather" => One(index::gather),
        "get_dimension_size" => One(source::dimension_size),
        "if" => Many(branch::if_else),
        "iota" => One(source::iota),
        "is_finite" => One(logic::is_finite),
        "log" => Unary(UnaryFn::Log),
        "log_plus_one" => Decomposed(functions::log1p),
        "logistic" => Unary(UnaryFn::Sigmoid),
        "maximum" => Binary(BinaryFn::Max),
        "minimum" => Binary(BinaryFn::Min),
        "multiply" => Binary(BinaryFn::Mul),
        "negate" => Unary(UnaryFn::Neg),
        "not" => One(|node| node.exactly().map(|[x]| functions::bitwise_not(x))),
        "optimization_barrier" => Many(call::identity),
        "or" => Binary(BinaryFn::Or),
        "pad" => One(slice::pad),
        "popcnt" => One(bits::popcount),
        "power" => Binary(BinaryFn::Pow),
        "real_dynamic_slice" => One(slice::real_dynamic_slice),
        "reduce" => Many(reduce::reduce),
        "reduce_window" => Many(window::reduce_window),
        "remainder" => One(division::remainder),
        "reshape" => One(layout::reshape),
        "reverse" => One(layout::reverse),
        "round_nearest_afz" => Decomposed(math::round_away),
        "round_nearest_even" => Unary(UnaryFn::Round),
        "rsqrt" => Decomposed(functions::rsqrt),
        "scatter" => Many(index::scatter),
        "select" => One(logic::select),
        "shift_left" => One(|node| bits::shift(node, Shift::Left)),
        "shift_right_arithmetic" => One(|node| bits::shift(node, Shift::RightWithSign)),
        "shift_right_logical" => One(|node| bits::shift(node, Shift::Right)),
        "sign" => One(|node| node.exactly().map(|[x]| math::sign(x))),
        "sine" => Unary(UnaryFn::Sin),
        "slice" => One(slice::slice),
        "sort" => Many(sort::sort),
        "sqrt" => Unary(UnaryFn::Sqrt),
        "subtract" => Binary(BinaryFn::Sub),
        "tan" => Decomposed(|x| x.unary(UnaryFn::Sin) / x.unary(UnaryFn::Cos)),
        "tanh" => Unary(UnaryFn::Tanh),
        "transpose" => One(layout::transpose),
        "while" => Many(while_loop::while_loop),
        "xor" => Binary(BinaryFn::Xor),
        _ => return None,
    })
}

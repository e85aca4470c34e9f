//! Elements and the operators on them, as expressions of WGSL.

use schwann_ir::ops::{BinaryFn, Comparison, UnaryFn};
use schwann_ir::{DType, Op, Tensor};

/// The WGSL type that holds an element. A narrow element is held with the value that it would have
/// if it were stored.
pub(super) fn register(dtype: DType) -> &'static str {
    match dtype {
        DType::Bool => "bool",
        DType::I8 | DType::I16 | DType::I32 => "i32",
        DType::U8 | DType::U16 | DType::U32 => "u32",
        DType::I64 => "i64",
        DType::U64 => "vec2u",
        _ => "f32",
    }
}

/// The scalar `value`, spelled by its bits, since no literal may be infinite.
pub(super) fn constant(value: &Tensor) -> String {
    let bits = value
        .bytes()
        .iter()
        .rev()
        .fold(0, |bits, &byte| bits << 8 | u64::from(byte));
    match value.dtype() {
        DType::I64 => format!("from_int64(vec2({}u, {}u))", bits as u32, bits >> 32),
        dtype => format!("from_{dtype}({bits}u)"),
    }
}

pub(super) fn number(dtype: DType, value: f64) -> String {
    constant(&Tensor::from_floats(dtype, &[], [value]))
}

/// The expression for `op` applied to `operands`, and its type.
pub(super) fn apply(op: &Op, operands: &[(String, DType)]) -> (String, DType) {
    let a = &operands[0].0;
    let dtype = operands[0].1;
    let (value, dtype) = match (op, &operands[1..]) {
        (Op::Unary(op), []) => (unary(op.function, a, dtype), dtype),
        (Op::Binary(op), [(b, _)]) => (binary(op.function, [a, b], dtype), dtype),
        (Op::Compare(op), [(b, _)]) => (compare(op.comparison, [a, b], dtype), DType::Bool),
        (Op::Select(_), [(if_true, dtype), (if_false, _)]) => {
            (format!("select({if_false}, {if_true}, {a})"), *dtype)
        }
        (Op::Cast(op), []) => (cast(a, dtype, op.to), op.to),
        (Op::Gelu(op), []) => (
            format!("gelu{}({a})", if op.tanh { "_tanh" } else { "" }),
            dtype,
        ),
        (Op::GeluDerivative(op), []) => (
            format!("gelu{}_derivative({a})", if op.tanh { "_tanh" } else { "" }),
            dtype,
        ),
        (Op::Swish(op), []) => (
            format!("{}swish({a})", if op.hard { "hard_" } else { "" }),
            dtype,
        ),
        _ => unreachable!("`{op}` is not elementwise"),
    };
    (
        // A `float32` goes through its bits too, which keeps fast math from regrouping operators.
        if dtype == DType::F32 || dtype.size() < 4 && dtype != DType::Bool {
            rounded(&value, dtype)
        } else {
            value
        },
        dtype,
    )
}

/// `value`, rounded as if it were stored as `dtype`.
pub(super) fn rounded(value: &str, dtype: DType) -> String {
    format!("from_{dtype}(to_{dtype}({value}))")
}

fn unary(function: UnaryFn, x: &str, dtype: DType) -> String {
    match function {
        UnaryFn::Not => format!("!{x}"),
        UnaryFn::Neg if dtype.is_float() => format!("-{x}"),
        UnaryFn::Neg => format!("{}() - {x}", register(dtype)),
        UnaryFn::Abs | UnaryFn::Sqrt | UnaryFn::Floor | UnaryFn::Ceil | UnaryFn::Round => {
            format!("{function}({x})")
        }
        UnaryFn::Asin | UnaryFn::Acos | UnaryFn::Atan => format!("{function}({x})"),
        _ => format!("math_{function}({x})"),
    }
}

pub(super) fn binary(function: BinaryFn, [a, b]: [&str; 2], dtype: DType) -> String {
    let symbol = match (function, dtype) {
        (BinaryFn::Max, DType::Bool) | (BinaryFn::Or, _) => "|",
        (BinaryFn::Min, DType::Bool) | (BinaryFn::And, _) => "&",
        (BinaryFn::Xor, DType::Bool) => "!=",
        (BinaryFn::Max, _) if dtype.is_float() => return format!("larger({a}, {b})"),
        (BinaryFn::Min, _) if dtype.is_float() => return format!("smaller({a}, {b})"),
        (BinaryFn::Div, _) if dtype.is_float() => return format!("quotient({a}, {b})"),
        (BinaryFn::Max | BinaryFn::Min | BinaryFn::Pow, _) => {
            return format!("{function}({a}, {b})");
        }
        (BinaryFn::Xor, _) => "^",
        (BinaryFn::Add, _) => "+",
        (BinaryFn::Sub, _) => "-",
        (BinaryFn::Mul, _) => "*",
        (BinaryFn::Div, _) => "/",
        (BinaryFn::Rem, _) => "%",
    };
    format!("{a} {symbol} {b}")
}

fn compare(comparison: Comparison, [a, b]: [&str; 2], dtype: DType) -> String {
    let symbol = match comparison {
        Comparison::Equal => "==",
        Comparison::Less => "<",
        Comparison::AtMost => "<=",
    };
    match dtype {
        DType::Bool => format!("u32({a}) {symbol} u32({b})"),
        // Models test for NaN like this, and a driver may assume that a number equals itself.
        _ if dtype.is_float() => format!("({a} {symbol} {b}) & !is_nan({a}) & !is_nan({b})"),
        _ => format!("{a} {symbol} {b}"),
    }
}

fn cast(x: &str, from: DType, to: DType) -> String {
    let result = register(to);
    match (register(from), result) {
        (own, _) if own == result => x.into(),
        ("f32", "bool") => format!("(to_float32({x}) << 1u) != 0u"),
        (own, "bool") => format!("{x} != {own}()"),
        ("f32", _) => {
            let [lowest, highest] = [*to.finite_range().start(), *to.finite_range().end()]
                .map(|end| number(DType::F32, end));
            let saturated = format!(
                "select({result}(max({x}, {lowest})), {}, {x} >= {highest})",
                number(to, f64::INFINITY)
            );
            format!("select({saturated}, {result}(), is_nan({x}))")
        }
        ("bool" | "u32", "i64") => format!("from_int64(vec2(u32({x}), 0u))"),
        ("i64", "i32" | "u32") => format!("from_{to}(to_int64({x}).x)"),
        _ => format!("{result}({x})"),
    }
}

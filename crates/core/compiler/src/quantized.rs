//! Rewrites the matmuls and convolutions of a quantized model for the integer kernels.
//!
//! However a model spells them, their operands are bytes minus a zero point, perhaps times a scale.
//! Where the scales are constant along K, they are applied after an exact integer matmul.

use std::ops::Range;

use schwann_ir::ops::{BinaryFn, Cast, Conv, Pad, UnaryFn};
use schwann_ir::{DType, Dim, Expr, Graph, Op};

pub(crate) fn use_integers(graph: &Graph) -> Graph {
    let rewritten = graph.rewrite(&|expr| {
        unsigned(expr)
            .or_else(|| integer_matmul(expr))
            .unwrap_or(expr)
    });
    rewritten.expect("the rules keep a graph well typed")
}

const SHIFT: f64 = 128.0;

/// The kernels take unsigned bytes on the left, so a value that is quantized to signed bytes and
/// read back is stored unsigned.
fn unsigned(expr: Expr<'_>) -> Option<Expr<'_>> {
    fn split_constant(x: Expr<'_>, function: BinaryFn) -> (Expr<'_>, f64) {
        let split = x
            .as_binary(function)
            .and_then(|[x, constant]| Some((x, constant.as_scalar()?)));
        split
            .filter(|(_, constant)| constant.fract() == 0.0 && constant.abs() <= 2.0 * SHIFT)
            .unwrap_or((x, 0.0))
    }
    let (read, outer) = split_constant(expr, BinaryFn::Sub);
    let (read, inner) = split_constant(read, BinaryFn::Sub);
    let (_, [bytes]) = read
        .matches::<Cast, 1>()
        .filter(|_| expr.dtype() == DType::F32)?;
    let (_, [codes]) = bytes.matches::<Cast, 1>()?;
    let (rounded, zero) = split_constant(codes, BinaryFn::Add);
    rounded
        .as_unary(UnaryFn::Round)
        .filter(|x| x.dtype() == DType::F32)?;
    let plus = |x, constant: f64| if constant == 0.0 { x } else { x + constant };
    let minus = |x, constant: f64| if constant == 0.0 { x } else { x - constant };
    match bytes.dtype() {
        DType::I8 => Some(minus(
            plus(rounded, zero + SHIFT).cast(DType::U8).cast(DType::F32),
            outer + inner + SHIFT,
        )),
        DType::U8 => Some(minus(read, outer + inner)),
        _ => None,
    }
}

/// `(bytes - zero) * scale`, perhaps padded with zeros. The zero point and the scale are `f32`
/// values that broadcast to the bytes.
#[derive(Clone)]
struct Quantized<'g> {
    bytes: Expr<'g>,
    zero: Option<Expr<'g>>,
    scale: Option<Expr<'g>>,
    padding: Option<Pad>,
}

impl<'g> Quantized<'g> {
    /// Looks for the bytes at most `depth` nodes below `expr`.
    fn of(expr: Expr<'g>, depth: usize) -> Option<Self> {
        let (op, operands) = expr.definition()?;
        let inner = |index: usize| {
            Self::of(operands[index], depth.checked_sub(1)?).filter(|x| x.padding.is_none())
        };
        let is_f32 = expr.dtype() == DType::F32;
        match op {
            Op::Cast(_) if is_f32 && matches!(operands[0].dtype(), DType::U8 | DType::I8) => {
                Some(Self {
                    bytes: operands[0],
                    zero: None,
                    scale: None,
                    padding: None,
                })
            }
            Op::Cast(_) if expr.dtype() == DType::I16 => inner(0).filter(|x| x.scale.is_none()),
            Op::Binary(binary) if is_f32 && binary.function == BinaryFn::Sub => {
                let x = inner(0).filter(|x| x.zero.is_none() && x.scale.is_none())?;
                let zero = operands[1].unbroadcast();
                is_byte_of(zero, x.bytes.dtype()).then_some(Self {
                    zero: Some(zero),
                    ..x
                })
            }
            Op::Binary(binary) if is_f32 && binary.function == BinaryFn::Mul => {
                [0, 1].into_iter().find_map(|index| {
                    let scale = Some(operands[1 - index].unbroadcast());
                    inner(index)
                        .filter(|x| x.scale.is_none())
                        .map(|x| Self { scale, ..x })
                })
            }
            Op::Pad(pad) if pad.fill == 0.0 => Some(Self {
                padding: Some(pad),
                ..inner(0)?
            }),
            Op::Broadcast(_) => inner(0).map(|x| Self {
                bytes: x.bytes.broadcast(&expr.shape()),
                ..x
            }),
            Op::Transpose(transpose) => {
                let x = inner(0)?;
                let moved = |parameter: Expr<'g>| {
                    parameter.with_rank(expr.rank()).transpose(&transpose.perm)
                };
                Some(Self {
                    bytes: x.bytes.transpose(&transpose.perm),
                    zero: x.zero.map(moved),
                    scale: x.scale.map(moved),
                    ..x
                })
            }
            Op::Reshape(_) => {
                let x = inner(0).filter(|x| {
                    x.zero
                        .iter()
                        .chain(&x.scale)
                        .all(|parameter| parameter.ty().count().is(1))
                })?;
                let [zero, scale] = [x.zero, x.scale]
                    .map(|parameter| parameter.map(|parameter| parameter.reshape(&[])));
                Some(Self {
                    bytes: x.bytes.reshape(&expr.shape()),
                    zero,
                    scale,
                    ..x
                })
            }
            _ => None,
        }
    }

    fn padded(&self, x: Expr<'g>, fill: f64) -> Expr<'g> {
        self.padding
            .as_ref()
            .map_or(x, |padding| x.pad(&padding.before, &padding.after, fill))
    }

    /// The bytes minus their zero point.
    fn centered(&self, dtype: DType) -> Expr<'g> {
        // Beneath the broadcast, so that a weight is converted once.
        let bytes = self.bytes.unbroadcast().cast(DType::F32);
        let shape = self.bytes.shape();
        self.padded(
            self.zero
                .map_or(bytes, |zero| bytes - zero)
                .cast(dtype)
                .broadcast(&shape),
            0.0,
        )
    }

    /// Whether the scale is constant along `axes`, and along the padded axes.
    fn has_constant_scale_along(&self, axes: Range<usize>) -> bool {
        let Some(scale) = self.scale.map(|scale| scale.with_rank(self.bytes.rank())) else {
            return true;
        };
        let is_padded = |&axis: &usize| {
            self.padding
                .iter()
                .any(|pad| !(&pad.before[axis] + &pad.after[axis]).is(0))
        };
        axes.chain((0..scale.rank()).filter(is_padded))
            .all(|axis| scale.dim(axis).is(1))
    }

    fn constant_zero(&self) -> Option<f64> {
        self.zero.map_or(Some(0.0), Expr::as_scalar)
    }

    /// The operand as unsigned bytes and their zero point, if it has a single one.
    fn as_unsigned(&self) -> Option<(Expr<'g>, Expr<'g>)> {
        let zero = self
            .zero
            .unwrap_or(self.bytes.builder().scalar(DType::F32, 0.0));
        let zero = zero.ty().count().is(1).then(|| zero.reshape(&[]))?;
        let (bytes, zero) = match self.bytes.dtype() {
            DType::U8 => (self.bytes, zero),
            _ => (
                (self.bytes.cast(DType::F32) + SHIFT).cast(DType::U8),
                zero + SHIFT,
            ),
        };
        Some((
            if self.padding.is_some() {
                self.padded(bytes, zero.as_scalar()?)
            } else {
                bytes
            },
            zero,
        ))
    }

    /// The operand as signed bytes, if those need no zero point.
    fn as_signed(&self) -> Option<Expr<'g>> {
        match (self.bytes.dtype(), self.constant_zero()?) {
            (DType::I8, 0.0) => Some(self.padded(self.bytes, 0.0)),
            (DType::U8, SHIFT) => Some(self.centered(DType::I8)),
            _ => None,
        }
    }
}

/// Whether all elements of `x` are values of `dtype`.
fn is_byte_of(x: Expr<'_>, dtype: DType) -> bool {
    if let Some(values) = x.as_const() {
        return values
            .floats()
            .iter()
            .all(|value| value.fract() == 0.0 && dtype.finite_range().contains(value));
    }
    match x.definition() {
        Some((Op::Cast(_), operands)) => operands[0].dtype() == dtype,
        Some((Op::Reshape(_), operands)) => is_byte_of(operands[0], dtype),
        _ => false,
    }
}

fn integer_matmul(expr: Expr<'_>) -> Option<Expr<'_>> {
    /// A sum of this many products of differences of bytes stays below 2^24, up to which `f32` is
    /// exact.
    const EXACT_IN_F32: usize = 256;
    /// A sum of this many such products fits an `i32`.
    const EXACT_IN_I32: usize = 33_000;
    let (op, operands) = expr
        .definition()
        .filter(|(op, _)| matches!(op, Op::MatMul(_) | Op::Conv(_)))?;
    let left = Quantized::of(operands[0], 8)?;
    let right = Quantized::of(operands[1], 8)?;
    let rank = expr.rank();
    let multiply = |left, right| expr.builder().apply(op.clone(), &[left, right]);

    let is_conv = matches!(op, Op::Conv(_));
    let (left_k_axes, right_k_axes) = if is_conv {
        (1..rank, 1..rank)
    } else {
        (rank - 1..rank, rank - 2..rank - 1)
    };
    let k = Dim::product(&operands[1].shape()[right_k_axes.clone()]).as_size();
    let is_depthwise =
        matches!(op, Op::Conv(Conv { groups: 2.., .. })) && operands[1].dim(1).as_size() < Some(4);
    if is_depthwise && k <= Some(EXACT_IN_F32) {
        let in_f32 =
            || multiply(left.centered(DType::F32), right.centered(DType::F32)).cast(expr.dtype());
        return (expr.dtype() != DType::F32).then(in_f32);
    }
    let fits = expr.dtype() != DType::F32 || k.is_some_and(|k| k <= EXACT_IN_I32);
    if !fits
        || !left.has_constant_scale_along(left_k_axes)
        || !right.has_constant_scale_along(right_k_axes)
    {
        return None;
    }

    let sums = match left.as_unsigned().zip(right.as_signed()) {
        Some(((left, zero), right)) if zero.as_scalar() == Some(0.0) => multiply(left, right),
        Some(((left, zero), right)) => {
            multiply(left, right) + column_sums(&op, left, right) * (-zero).cast(DType::I32)
        }
        None => multiply(left.centered(DType::I16), right.centered(DType::I16)),
    };
    // Filters count along their first axis, and results along their second.
    let right_scale = right.scale.map(|scale| {
        if is_conv {
            scale.with_rank(rank).move_axis(0, 1)
        } else {
            scale
        }
    });
    let scale = left
        .scale
        .into_iter()
        .chain(right_scale)
        .reduce(|a, b| a * b);
    let sums = sums.cast(expr.dtype());
    Some(scale.map_or(sums, |scale| sums * scale))
}

/// The sums of `right` along K: `op` applied to a single row of ones, in place of `left`.
fn column_sums<'g>(op: &Op, left: Expr<'g>, right: Expr<'g>) -> Expr<'g> {
    let one = left.scalar(1.0);
    let rank = left.rank();
    let Op::Conv(conv) = op else {
        let distinct = right.without_repeats();
        let matrices = distinct
            .broadcast(&[&distinct.shape()[..rank - 2], &right.shape()[rank - 2..]].concat());
        return one
            .broadcast(&[Dim::ONE, left.dim(rank - 1)])
            .matmul(matrices);
    };
    let window = (2..)
        .zip(&conv.dilations)
        .map(|(axis, &gap)| (right.dim(axis) - Dim::ONE) * gap.into() + Dim::ONE);
    let image: Vec<Dim> = [Dim::ONE, left.dim(1)].into_iter().chain(window).collect();
    left.builder()
        .apply(op.clone(), &[one.broadcast(&image), right])
}

//! The instructions on `f32` that are written over the SIMD layer.

use schwann_ir::ops::{BinaryFn, UnaryFn};
use schwann_ir::{DType, Op};

use super::{Arguments, Routine};
use crate::math;
use crate::simd::{Group, MAX_LANES, Simd, Vector, dispatch};

trait Function<const N: usize> {
    fn apply<V: Vector>(sources: [V; N]) -> V;
}

macro_rules! routine {
    (|$($source:ident),*| $body:expr) => {{
        const N: usize = [$(stringify!($source)),*].len();
        struct Body;
        impl Function<N> for Body {
            #[inline(always)]
            fn apply<V: Vector>([$($source),*]: [V; N]) -> V {
                $body
            }
        }
        let run = |arguments: &Arguments| {
            // SAFETY: the caller of a routine vouches for its arguments.
            dispatch!(arguments.isa, |simd| unsafe { map::<_, Body, N>(simd, arguments) });
            Ok(())
        };
        Routine { run, result_size: 4 }
    }};
}

pub(super) fn routine(op: &Op, dtypes: &[DType]) -> Option<Routine> {
    if dtypes.iter().any(|&dtype| dtype != DType::F32) {
        return None;
    }
    Some(match op {
        Op::Gelu(gelu) if gelu.tanh => routine!(|x| math::gelu_tanh(x)),
        Op::Gelu(_) => routine!(|x| math::gelu(x)),
        Op::GeluDerivative(gelu) if gelu.tanh => routine!(|x| math::gelu_tanh_derivative(x)),
        Op::GeluDerivative(_) => routine!(|x| math::gelu_derivative(x)),
        Op::Swish(swish) if swish.hard => routine!(|x| math::hard_swish(x)),
        Op::Swish(_) => routine!(|x| math::swish(x)),
        Op::Unary(unary) => match unary.function {
            UnaryFn::Neg => routine!(|x| x * x.splat(-1.0)),
            UnaryFn::Abs => routine!(|x| x.abs()),
            UnaryFn::Sqrt => routine!(|x| x.sqrt()),
            UnaryFn::Floor => routine!(|x| x.floor()),
            UnaryFn::Ceil => routine!(|x| (x * x.splat(-1.0)).floor() * x.splat(-1.0)),
            UnaryFn::Round => routine!(|x| x.round()),
            UnaryFn::Sin => periodic::<false>(),
            UnaryFn::Cos => periodic::<true>(),
            UnaryFn::Exp => routine!(|x| math::exp(x)),
            UnaryFn::Tanh => routine!(|x| math::tanh(x)),
            UnaryFn::Sigmoid => routine!(|x| math::sigmoid(x)),
            UnaryFn::Erf => routine!(|x| math::erf(x)),
            _ => return None,
        },
        Op::Binary(binary) => match binary.function {
            BinaryFn::Add => routine!(|a, b| a + b),
            BinaryFn::Sub => routine!(|a, b| a - b),
            BinaryFn::Mul => routine!(|a, b| a * b),
            BinaryFn::Div => routine!(|a, b| a / b),
            BinaryFn::Max => routine!(|a, b| a.at_least(b).or_nan_of(b)),
            BinaryFn::Min => routine!(|a, b| a.at_most(b).or_nan_of(b)),
            _ => return None,
        },
        _ => return None,
    })
}

/// The sine or the cosine. The rare elements beyond the range of the vector form are redone one by
/// one.
fn periodic<const IS_COSINE: bool>() -> Routine {
    #[inline(always)]
    unsafe fn rows<S: Simd>(simd: S, arguments: &Arguments, is_cosine: bool) {
        let Arguments {
            rows,
            columns,
            output,
            sources: [source, ..],
            ..
        } = *arguments;
        for row in 0..rows {
            for column in (0..columns).step_by(S::LANES) {
                let mut lanes = [0.0; MAX_LANES];
                // SAFETY: only the rest of the row is touched, and `lanes` holds a vector.
                unsafe {
                    let x = simd.load_upto(source.at(row, column), columns - column);
                    simd.store_upto(
                        output.at(row, column),
                        columns - column,
                        math::sine(x, is_cosine),
                    );
                    if simd.max_lane(simd.splat(0.0).at_least(x.abs())) <= math::SINE_RANGE {
                        continue;
                    }
                    simd.store(lanes.as_mut_ptr(), x);
                    for (column, x) in (column..columns).zip(lanes) {
                        if x.abs() > math::SINE_RANGE {
                            let y = if is_cosine { x.cos() } else { x.sin() };
                            output.at::<f32>(row, column).write_unaligned(y);
                        }
                    }
                }
            }
        }
    }
    let run = |arguments: &Arguments| {
        // SAFETY: the caller of a routine vouches for its arguments.
        dispatch!(arguments.isa, |simd| unsafe {
            rows(simd, arguments, IS_COSINE)
        });
        Ok(())
    };
    Routine {
        run,
        result_size: 4,
    }
}

#[inline(always)]
unsafe fn map<S: Simd, F: Function<N>, const N: usize>(simd: S, arguments: &Arguments) {
    const GROUP: usize = 4;
    // A copy, which the compiler knows that no store changes.
    let arguments = &Arguments { ..*arguments };
    let Arguments { rows, columns, .. } = *arguments;
    let wide = columns - columns % (GROUP * S::LANES);
    let tall = rows - rows % GROUP;
    // SAFETY: every vector lies within the rows, and takes no more lanes than its row has left.
    unsafe {
        for row in 0..rows {
            for column in (0..wide).step_by(GROUP * S::LANES) {
                apply::<S, F, N, GROUP>(simd, arguments, row, column, Direction::Across, S::LANES);
            }
        }
        // What is too narrow for a group side by side makes groups downwards.
        for column in (wide..columns).step_by(S::LANES) {
            for row in (0..tall).step_by(GROUP) {
                apply::<S, F, N, GROUP>(
                    simd,
                    arguments,
                    row,
                    column,
                    Direction::Down,
                    columns - column,
                );
            }
            for row in tall..rows {
                apply::<S, F, N, 1>(
                    simd,
                    arguments,
                    row,
                    column,
                    Direction::Down,
                    columns - column,
                );
            }
        }
    }
}

/// How the vectors of a group follow each other.
#[derive(Clone, Copy)]
enum Direction {
    Across,
    Down,
}

/// Computes `GROUP` vectors of up to `lanes` lanes, from `row` and `column` on. `direction` should
/// be a constant.
#[inline(always)]
unsafe fn apply<S: Simd, F: Function<N>, const N: usize, const GROUP: usize>(
    simd: S,
    arguments: &Arguments,
    row: usize,
    column: usize,
    direction: Direction,
    lanes: usize,
) {
    let (down, across) = match direction {
        Direction::Across => (0, S::LANES),
        Direction::Down => (1, 0),
    };
    let mut groups = [Group([simd.splat(0.0); GROUP]); N];
    for (group, source) in groups.iter_mut().zip(arguments.sources) {
        for (member, vector) in group.0.iter_mut().enumerate() {
            let from = source.at(row + member * down, column + member * across);
            // SAFETY: the lanes lie in the row, or in the copies of a uniform source.
            *vector = unsafe { simd.load_upto(from, lanes) };
        }
    }
    for (member, vector) in F::apply(groups).0.into_iter().enumerate() {
        let to = arguments
            .output
            .at(row + member * down, column + member * across);
        // SAFETY: the lanes lie in the row.
        unsafe { simd.store_upto(to, lanes, vector) };
    }
}

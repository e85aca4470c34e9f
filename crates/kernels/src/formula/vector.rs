//! The instructions on `f32` that are written over the SIMD layer.

use schwann_ir::ops::{BinaryFn, UnaryFn};
use schwann_ir::{DType, Op};

use super::{Arguments, Routine};
use crate::math;
use crate::simd::{Group, Simd, Vector, dispatch};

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
        Op::Unary(unary) => match unary.function {
            UnaryFn::Neg => routine!(|x| x * x.splat(-1.0)),
            UnaryFn::Abs => routine!(|x| x.abs()),
            UnaryFn::Sqrt => routine!(|x| x.sqrt()),
            UnaryFn::Floor => routine!(|x| x.floor()),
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

#[inline(always)]
unsafe fn map<S: Simd, F: Function<N>, const N: usize>(simd: S, arguments: &Arguments) {
    const GROUP: usize = 4;
    let Arguments { rows, columns, output, sources, .. } = *arguments;
    let (grouped, zero) = (columns - columns % (GROUP * S::LANES), simd.splat(0.0));
    for row in 0..rows {
        let output = output.at::<f32>(row, 0);
        for column in (0..grouped).step_by(GROUP * S::LANES) {
            let mut groups = [Group([zero; GROUP]); N];
            for (group, source) in groups.iter_mut().zip(sources) {
                for (member, vector) in group.0.iter_mut().enumerate() {
                    // SAFETY: the whole vector lies in the row, or in the copies of a uniform source.
                    *vector = unsafe { simd.load(source.at(row, column + member * S::LANES)) };
                }
            }
            for (member, vector) in F::apply(groups).0.into_iter().enumerate() {
                // SAFETY: the whole vector lies in the row.
                unsafe { simd.store(output.add(column + member * S::LANES), vector) };
            }
        }
        for column in (grouped..columns).step_by(S::LANES) {
            let mut vectors = [zero; N];
            for (vector, source) in vectors.iter_mut().zip(sources) {
                // SAFETY: only the rest of the row is read.
                *vector = unsafe { simd.load_upto(source.at(row, column), columns - column) };
            }
            // SAFETY: only the rest of the row is written.
            unsafe { simd.store_upto(output.add(column), columns - column, F::apply(vectors)) };
        }
    }
}

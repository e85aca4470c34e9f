//! Random numbers, as a pure function of a seed and a counter; and the RNG counter, the only
//! operator that is not pure.

use std::sync::atomic::{AtomicI64, Ordering};

use super::{Context, Dynamic, Primitive, RunRegion, exactly};
use crate::requirement::Requirements;
use crate::text::attrs;
use crate::{DType, Datum, Dim, EvalError, Tensor, Type, TypeError};

/// Uniform `float32` in [0, 1), determined by two `int64[]` operands: a seed and a counter.
#[derive(Clone, Debug, PartialEq)]
pub struct Random {
    /// The shape to fill.
    pub shape: Vec<Dim>,
}
attrs!(Random "random" { shape });

/// Output number `index` of the SplitMix64 generator that starts at `state`.
#[inline(always)]
fn split_mix(state: u64, index: u64) -> u64 {
    let x = state.wrapping_add(index.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

/// The counter-based generator behind [`Random`].
#[derive(Clone, Copy)]
pub struct RandomStream(u64);

impl RandomStream {
    /// The stream for a seed and a counter.
    pub fn new(keys: [i64; 2]) -> Self {
        Self(
            keys.into_iter()
                .fold(0, |state, key| split_mix(state, key as u64)),
        )
    }

    /// A seed derived from this stream, statistically independent of other streams' seeds.
    pub fn key(self) -> i64 {
        self.0 as i64
    }

    /// The uniform number in [0, 1) at a row-major position.
    #[inline(always)]
    pub fn uniform(self, position: usize) -> f32 {
        (split_mix(self.0, position as u64) >> 40) as i32 as f32 / (1 << 24) as f32
    }
}

impl Primitive for Random {
    fn infer(
        &self,
        operands: &[&Type],
        requirements: &mut Requirements,
    ) -> Result<Type, TypeError> {
        let keys: [&Type; 2] = exactly(operands)?;
        keys.into_iter()
            .try_for_each(|key| requirements.same_type(key, &Type::new(DType::I64, [])))?;
        Ok(Type::new(DType::F32, self.shape.clone()))
    }

    fn eval(&self, operands: &[&Tensor], context: &Context) -> Result<Tensor, EvalError> {
        let stream = RandomStream::new([0, 1].map(|key| operands[key].ints()[0] as i64));
        Ok(context.floats(
            (0..context.shape.iter().product()).map(|position| stream.uniform(position).into()),
        ))
    }
}

/// An `int64[]` that is new each time that it is evaluated in a process: the counter for a model
/// that has none.
#[derive(Clone, Debug, PartialEq)]
pub struct RngCounter {}
attrs!(RngCounter "rng_counter" {});

impl Dynamic for RngCounter {
    fn infer(&self, operands: &[&Type], _: &mut Requirements) -> Result<Vec<Type>, TypeError> {
        let [] = exactly(operands)?;
        Ok(vec![Type::new(DType::I64, [])])
    }

    fn eval(&self, _: &[Datum], _: &mut RunRegion) -> Result<Vec<Datum>, EvalError> {
        static COUNTER: AtomicI64 = AtomicI64::new(0);
        Ok(vec![Datum::Tensor(Tensor::from_ints(
            DType::I64,
            &[],
            [COUNTER.fetch_add(1, Ordering::Relaxed).into()],
        ))])
    }
}

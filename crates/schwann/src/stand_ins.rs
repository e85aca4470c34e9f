//! Inputs that stand in for real ones.

use schwann_ir::testing::random_tensor;
use schwann_ir::{Dim, EvalError, Sizes};

use crate::error::Cause;
use crate::signature::Signature;
use crate::{Error, Model, Tensor};

impl Model {
    /// Seeded inputs for timing: floats between -2 and 2, and integers that are 0 or 1. A free axis takes the largest
    /// size that its limits allow; without limits, 1 if it is the first axis of an input and 128 otherwise.
    pub fn sample_inputs(&self) -> Result<Vec<(String, Tensor)>, Error> {
        /// Keeps a mistyped limit from exhausting the memory.
        const MAX_BYTES: usize = 1 << 32;
        self.expect_no_state()?;
        let (graph, signature) = (&self.usual.graph, Signature(&self.definition));
        let mut sizes = Sizes::default();
        for (axis, dim) in graph.inputs().iter().rev().flat_map(|port| graph.ty(port.value).shape.iter().enumerate()) {
            for symbol in Dim::symbols(dim) {
                sizes.set(
                    symbol,
                    signature.limit(symbol).map_or(if axis == 0 { 1 } else { 128 }, |range| *range.end() as i64),
                );
            }
        }
        let mut rng = fastrand::Rng::with_seed(0);
        let sample = |port: &schwann_ir::Port| {
            let (ty, fail) =
                (graph.ty(port.value), |error| Cause::Run { inputs: format!("a sample of `{}`", port.name), error });
            if ty.container.is_some() {
                return Err(Cause::NoSample(port.name.clone()).into());
            }
            let shape = ty.eval_shape(&sizes).map_err(fail)?;
            let bytes = shape.iter().product::<usize>() * ty.dtype.size();
            if bytes > MAX_BYTES {
                return Err(fail(EvalError::OutOfMemory(bytes)).into());
            }
            Ok((port.name.to_string(), Tensor(random_tensor(ty.dtype, &shape, &mut rng))))
        };
        graph.inputs().iter().map(sample).collect()
    }
}

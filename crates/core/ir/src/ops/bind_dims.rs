//! Turns run-time values into symbolic dims.

use super::{Dynamic, RunRegion, exactly};
use crate::requirement::Requirements;
use crate::text::attrs;
use crate::{DType, Datum, Dim, EvalError, MAX_SIZE, Tensor, Type, TypeError};

/// Binds a new symbol to each element of an `int64` vector. Like every dynamic operator it binds
/// symbols through the shapes of its results, here an empty `[0, size]` tensor for each element.
#[derive(Clone, Debug, PartialEq)]
pub struct BindDims {
    /// The new symbols.
    pub sizes: Vec<Dim>,
}
attrs!(BindDims "bind_dims" { sizes });

impl Dynamic for BindDims {
    fn infer(
        &self,
        operands: &[&Type],
        requirements: &mut Requirements,
    ) -> Result<Vec<Type>, TypeError> {
        let [values] = exactly(operands)?;
        requirements.same_type(values, &Type::new(DType::I64, [self.sizes.len().into()]))?;
        Ok(self
            .sizes
            .iter()
            .map(|size| Type::new(DType::Bool, [Dim::ZERO, size.clone()]))
            .collect())
    }

    fn eval(&self, operands: &[Datum], _: &mut RunRegion) -> Result<Vec<Datum>, EvalError> {
        let carrier = |size: i128| {
            if !(0..=MAX_SIZE.into()).contains(&size) {
                return Err(EvalError::WrongValue(format!("{size} cannot be a size")));
            }
            Ok(Datum::Tensor(Tensor::from_ints(
                DType::Bool,
                &[0, size as usize],
                [],
            )))
        };
        operands[0]
            .tensor()?
            .ints()
            .into_iter()
            .map(carrier)
            .collect()
    }
}

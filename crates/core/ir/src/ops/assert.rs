//! Conditions that a model checks while it runs.

use super::{Context, Primitive, exactly};
use crate::requirement::Requirements;
use crate::text::attrs;
use crate::{DType, EvalError, Name, Tensor, Type, TypeError};

/// Gives its boolean operand, and fails unless every element is true. Like any node, it runs only
/// if an output needs it.
#[derive(Clone, Debug, PartialEq)]
pub struct Assert {
    /// The error message.
    pub message: Name,
}
attrs!(Assert "assert" { message });

impl Primitive for Assert {
    fn infer(&self, operands: &[&Type], _: &mut Requirements) -> Result<Type, TypeError> {
        let [condition] = exactly(operands)?;
        condition.expect_dtype(DType::Bool)?;
        Ok(condition.clone())
    }

    fn eval(&self, operands: &[&Tensor], _: &Context) -> Result<Tensor, EvalError> {
        let condition = operands[0];
        if condition.bytes().contains(&0) {
            return Err(EvalError::WrongValue(format!(
                "an assertion failed: {}",
                self.message
            )));
        }
        Ok(condition.clone())
    }
}

//! Primitives without operands.

use super::{Context, Primitive, exactly};
use crate::requirement::Requirements;
use crate::text::attrs;
use crate::types::ensure;
use crate::{DType, Dim, EvalError, Name, Tensor, Type, TypeError};

/// A small tensor that is stored in the graph.
#[derive(Clone, Debug, PartialEq)]
pub struct Const {
    /// The elements.
    pub value: Tensor,
}
attrs!(Const "const" { value });

impl Primitive for Const {
    fn infer(&self, operands: &[&Type], _: &mut Requirements) -> Result<Type, TypeError> {
        let [] = exactly(operands)?;
        Ok(self.value.ty())
    }

    fn eval(&self, _: &[&Tensor], _: &Context) -> Result<Tensor, EvalError> {
        Ok(self.value.clone())
    }
}

/// A weight, held outside the graph.
#[derive(Clone, Debug, PartialEq)]
pub struct Param {
    /// Its key among the weights.
    pub name: Name,
    /// Its type, which has no symbols.
    pub ty: Type,
    /// Whether it stays the same between runs. Only then may work on it be done ahead of time.
    pub frozen: bool,
}
attrs!(Param "param" { name, ty, frozen });

impl Primitive for Param {
    fn infer(&self, operands: &[&Type], _: &mut Requirements) -> Result<Type, TypeError> {
        let [] = exactly(operands)?;
        let is_plain = self.ty.container.is_none() && self.ty.static_shape().is_some();
        ensure!(
            is_plain,
            "weight `{}` must be a tensor of fixed shape, not {}",
            self.name,
            self.ty
        );
        Ok(self.ty.clone())
    }

    fn eval(&self, _: &[&Tensor], context: &Context) -> Result<Tensor, EvalError> {
        context.weights.weight(&self.name)
    }
}

/// Sizes as the elements of a small integer tensor.
#[derive(Clone, Debug, PartialEq)]
pub struct SizeValues {
    /// The element type.
    pub dtype: DType,
    /// The shape.
    pub shape: Vec<usize>,
    /// The elements, in row-major order.
    pub values: Vec<Dim>,
}
attrs!(SizeValues "sizes" { dtype, shape, values });

impl Primitive for SizeValues {
    fn infer(&self, operands: &[&Type], _: &mut Requirements) -> Result<Type, TypeError> {
        let [] = exactly(operands)?;
        let ty = Type::new(self.dtype, self.shape.iter().map(|&size| size.into()));
        ensure!(
            !self.dtype.is_float() && ty.count() == self.values.len().into(),
            "the sizes do not make a {ty}"
        );
        Ok(ty)
    }

    fn eval(&self, _: &[&Tensor], context: &Context) -> Result<Tensor, EvalError> {
        let values = self
            .values
            .iter()
            .map(|dim| context.value_of(dim).map(i128::from));
        Ok(context.ints(values.collect::<Result<Vec<_>, _>>()?))
    }
}

/// The `int64` vector `0, 1, .., len - 1`.
#[derive(Clone, Debug, PartialEq)]
pub struct Iota {
    /// The number of elements.
    pub len: Dim,
}
attrs!(Iota "iota" { len });

impl Primitive for Iota {
    fn infer(&self, operands: &[&Type], _: &mut Requirements) -> Result<Type, TypeError> {
        let [] = exactly(operands)?;
        Ok(Type::new(DType::I64, [self.len.clone()]))
    }

    fn eval(&self, _: &[&Tensor], context: &Context) -> Result<Tensor, EvalError> {
        Ok(context.ints(0..context.shape[0] as i128))
    }
}

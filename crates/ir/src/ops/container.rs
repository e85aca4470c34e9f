//! Sequences and optionals. An optional behaves as a sequence of at most one tensor.

use super::control::scalar;
use super::movement::resolve_index;
use super::{Dynamic, RunRegion, exactly};
use crate::requirement::Requirements;
use crate::text::attrs;
use crate::types::ensure;
use crate::{Container, DType, Datum, Dim, EvalError, Tensor, Type, TypeError};

fn expect_item(container: &Type, item: &Type) -> Result<(), TypeError> {
    let fits = item.container.is_none() && (item.dtype, item.rank()) == (container.dtype, container.rank());
    ensure!(container.container.is_some() && fits, "{container} cannot hold {item}");
    Ok(())
}

/// Puts its operands into a container.
#[derive(Clone, Debug, PartialEq)]
pub struct Collect {
    /// The type of the container.
    pub ty: Type,
}
attrs!(Collect "collect" { ty });

impl Dynamic for Collect {
    fn infer(&self, operands: &[&Type], _: &mut Requirements) -> Result<Vec<Type>, TypeError> {
        let has_room = self.ty.container.is_some_and(|kind| kind == Container::Sequence || operands.len() <= 1);
        ensure!(has_room, "{} cannot hold {} tensors", self.ty, operands.len());
        operands.iter().try_for_each(|item| expect_item(&self.ty, item))?;
        Ok(vec![self.ty.clone()])
    }

    fn eval(&self, operands: &[Datum], _: &mut RunRegion) -> Result<Vec<Datum>, EvalError> {
        Ok(vec![Datum::Container(operands.iter().flat_map(Datum::contents).cloned().collect())])
    }
}

/// A sequence with one more tensor at its end.
#[derive(Clone, Debug, PartialEq)]
pub struct Append {}
attrs!(Append "append" {});

impl Dynamic for Append {
    fn infer(&self, operands: &[&Type], _: &mut Requirements) -> Result<Vec<Type>, TypeError> {
        let [sequence, item] = exactly(operands)?;
        ensure!(sequence.container == Some(Container::Sequence), "expected a sequence, found {sequence}");
        expect_item(sequence, item)?;
        Ok(vec![sequence.clone()])
    }

    fn eval(&self, operands: &[Datum], _: &mut RunRegion) -> Result<Vec<Datum>, EvalError> {
        Ok(vec![Datum::Container([operands[0].contents(), operands[1].contents()].concat())])
    }
}

/// The tensor of a container at an `int64[]` index. A negative index counts from the end.
#[derive(Clone, Debug, PartialEq)]
pub struct Item {
    /// Its shape, with a new symbol for each size that is not known.
    pub shape: Vec<Dim>,
}
attrs!(Item "item" { shape });

impl Dynamic for Item {
    fn infer(&self, operands: &[&Type], requirements: &mut Requirements) -> Result<Vec<Type>, TypeError> {
        let [container, index] = exactly(operands)?;
        requirements.same_type(index, &Type::new(DType::I64, []))?;
        let item = container.with_shape(self.shape.clone());
        expect_item(container, &item)?;
        Ok(vec![item])
    }

    fn eval(&self, operands: &[Datum], _: &mut RunRegion) -> Result<Vec<Datum>, EvalError> {
        let items = operands[0].contents();
        Ok(vec![Datum::Tensor(items[resolve_index(scalar(&operands[1])?, items.len())?].clone())])
    }
}

/// The number of tensors in a container, as an `int64[]`.
#[derive(Clone, Debug, PartialEq)]
pub struct Length {}
attrs!(Length "length" {});

impl Dynamic for Length {
    fn infer(&self, operands: &[&Type], _: &mut Requirements) -> Result<Vec<Type>, TypeError> {
        let [container] = exactly(operands)?;
        ensure!(container.container.is_some(), "expected a sequence or an optional, found {container}");
        Ok(vec![Type::new(DType::I64, [])])
    }

    fn eval(&self, operands: &[Datum], _: &mut RunRegion) -> Result<Vec<Datum>, EvalError> {
        Ok(vec![Datum::Tensor(Tensor::from_ints(DType::I64, &[], [operands[0].contents().len() as i128]))])
    }
}

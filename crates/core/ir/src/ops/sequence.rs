//! Sequences and optionals. An optional behaves as a sequence of at most one tensor.

use super::control::{expect_alike, scalar};
use super::movement::resolve_index;
use super::{Dynamic, RunRegion, exactly};
use crate::requirement::Requirements;
use crate::text::attrs;
use crate::types::ensure;
use crate::{Container, DType, Datum, Dim, EvalError, List, Tensor, Type, TypeError};

fn expect_item(container: &Type, item: &Type) -> Result<(), TypeError> {
    let fits = item.container.is_none()
        && (item.dtype, item.rank()) == (container.dtype, container.rank());
    ensure!(
        container.container.is_some() && fits,
        "{container} cannot hold {item}"
    );
    Ok(())
}

fn expect_sequence(ty: &Type) -> Result<(), TypeError> {
    ensure!(
        ty.container == Some(Container::Sequence),
        "expected a sequence, found {ty}"
    );
    Ok(())
}

/// Makes a sequence or an optional of its operands.
#[derive(Clone, Debug, PartialEq)]
pub struct SequenceConstruct {
    /// The type of the container.
    pub ty: Type,
}
attrs!(SequenceConstruct "sequence_construct" { ty });

impl Dynamic for SequenceConstruct {
    fn infer(&self, operands: &[&Type], _: &mut Requirements) -> Result<Vec<Type>, TypeError> {
        let has_room = self
            .ty
            .container
            .is_some_and(|kind| kind == Container::Sequence || operands.len() <= 1);
        ensure!(
            has_room,
            "{} cannot hold {} tensors",
            self.ty,
            operands.len()
        );
        operands
            .iter()
            .try_for_each(|item| expect_item(&self.ty, item))?;
        Ok(vec![self.ty.clone()])
    }

    fn eval(&self, operands: &[Datum], _: &mut RunRegion) -> Result<Vec<Datum>, EvalError> {
        Ok(vec![Datum::Container(
            operands.iter().flat_map(Datum::contents).cloned().collect(),
        )])
    }
}

/// A sequence with one more tensor at its end, or with those of another sequence.
#[derive(Clone, Debug, PartialEq)]
pub struct SequenceAppend {}
attrs!(SequenceAppend "sequence_append" {});

impl Dynamic for SequenceAppend {
    fn infer(&self, operands: &[&Type], _: &mut Requirements) -> Result<Vec<Type>, TypeError> {
        let [sequence, item] = exactly(operands)?;
        expect_sequence(sequence)?;
        expect_item(sequence, &item.with_shape(item.shape.clone()))?;
        Ok(vec![sequence.clone()])
    }

    fn eval(&self, operands: &[Datum], _: &mut RunRegion) -> Result<Vec<Datum>, EvalError> {
        Ok(vec![Datum::Container(
            [operands[0].contents(), operands[1].contents()].concat(),
        )])
    }
}

/// A sequence with one more tensor, before an `int64[]` index or at the end. A negative index
/// counts from the end.
#[derive(Clone, Debug, PartialEq)]
pub struct SequenceInsert {}
attrs!(SequenceInsert "sequence_insert" {});

impl Dynamic for SequenceInsert {
    fn infer(
        &self,
        operands: &[&Type],
        requirements: &mut Requirements,
    ) -> Result<Vec<Type>, TypeError> {
        let [sequence, item, index] = exactly(operands)?;
        requirements.same_type(index, &Type::new(DType::I64, []))?;
        expect_sequence(sequence)?;
        expect_item(sequence, item)?;
        Ok(vec![sequence.clone()])
    }

    fn eval(&self, operands: &[Datum], _: &mut RunRegion) -> Result<Vec<Datum>, EvalError> {
        let items = operands[0].contents();
        let index = scalar(&operands[2])?;
        let position = if index == items.len() as i128 {
            items.len()
        } else {
            resolve_index(index, items.len())?
        };
        Ok(vec![Datum::Container(
            [
                &items[..position],
                operands[1].contents(),
                &items[position..],
            ]
            .concat(),
        )])
    }
}

/// A sequence without the tensor at an `int64[]` index. A negative index counts from the end.
#[derive(Clone, Debug, PartialEq)]
pub struct SequenceErase {}
attrs!(SequenceErase "sequence_erase" {});

impl Dynamic for SequenceErase {
    fn infer(
        &self,
        operands: &[&Type],
        requirements: &mut Requirements,
    ) -> Result<Vec<Type>, TypeError> {
        let [sequence, index] = exactly(operands)?;
        expect_sequence(sequence)?;
        requirements.same_type(index, &Type::new(DType::I64, []))?;
        Ok(vec![sequence.clone()])
    }

    fn eval(&self, operands: &[Datum], _: &mut RunRegion) -> Result<Vec<Datum>, EvalError> {
        let mut items = operands[0].contents().to_vec();
        items.remove(resolve_index(scalar(&operands[1])?, items.len())?);
        Ok(vec![Datum::Container(items)])
    }
}

/// The tensor of a container at an `int64[]` index. A negative index counts from the end.
#[derive(Clone, Debug, PartialEq)]
pub struct SequenceAt {
    /// Its shape, with a new symbol for each size that is not known.
    pub shape: Vec<Dim>,
}
attrs!(SequenceAt "sequence_at" { shape });

impl Dynamic for SequenceAt {
    fn infer(
        &self,
        operands: &[&Type],
        requirements: &mut Requirements,
    ) -> Result<Vec<Type>, TypeError> {
        let [container, index] = exactly(operands)?;
        requirements.same_type(index, &Type::new(DType::I64, []))?;
        let item = container.with_shape(self.shape.clone());
        expect_item(container, &item)?;
        Ok(vec![item])
    }

    fn eval(&self, operands: &[Datum], _: &mut RunRegion) -> Result<Vec<Datum>, EvalError> {
        let items = operands[0].contents();
        Ok(vec![Datum::Tensor(
            items[resolve_index(scalar(&operands[1])?, items.len())?].clone(),
        )])
    }
}

/// The number of tensors in a container, as an `int64[]`.
#[derive(Clone, Debug, PartialEq)]
pub struct SequenceLength {}
attrs!(SequenceLength "sequence_length" {});

impl Dynamic for SequenceLength {
    fn infer(&self, operands: &[&Type], _: &mut Requirements) -> Result<Vec<Type>, TypeError> {
        let [container] = exactly(operands)?;
        ensure!(
            container.container.is_some(),
            "expected a sequence or an optional, found {container}"
        );
        Ok(vec![Type::new(DType::I64, [])])
    }

    fn eval(&self, operands: &[Datum], _: &mut RunRegion) -> Result<Vec<Datum>, EvalError> {
        Ok(vec![Datum::Tensor(Tensor::from_ints(
            DType::I64,
            &[],
            [operands[0].contents().len() as i128],
        ))])
    }
}

/// Concatenates or stacks the tensors of a sequence along one axis. An empty sequence gives the
/// second operand, or fails without one.
#[derive(Clone, Debug, PartialEq)]
pub struct ConcatFromSequence {
    /// The axis of the result.
    pub axis: usize,
    /// Whether that axis is new, with an entry for each tensor.
    pub stacks: bool,
    /// The shape of the result, with a new symbol for each size that is not known.
    pub shape: Vec<Dim>,
}
attrs!(ConcatFromSequence "concat_from_sequence" { axis, stacks, shape });

impl Dynamic for ConcatFromSequence {
    fn infer(&self, operands: &[&Type], _: &mut Requirements) -> Result<Vec<Type>, TypeError> {
        let ([sequence] | [sequence, _]) = operands else {
            return Err(TypeError(format!(
                "expected 1 or 2 operands, found {}",
                operands.len()
            )));
        };
        expect_sequence(sequence)?;
        let result = sequence.with_shape(self.shape.clone());
        result.dim(self.axis)?;
        ensure!(
            result.rank() == sequence.rank() + usize::from(self.stacks),
            "{sequence} cannot be joined to {result}"
        );
        expect_alike(&operands[1..], &vec![&result; operands.len() - 1])?;
        Ok(vec![result])
    }

    fn eval(&self, operands: &[Datum], _: &mut RunRegion) -> Result<Vec<Datum>, EvalError> {
        let items = operands[0].contents();
        let Some(first) = items.first() else {
            let if_empty = operands
                .get(1)
                .ok_or_else(|| EvalError::WrongValue("there is nothing to join".into()))?;
            return Ok(vec![if_empty.clone()]);
        };
        let later = self.axis + usize::from(!self.stacks);
        let before = &first.shape()[..self.axis];
        let after = &first.shape()[later..];
        if let Some(odd) = items
            .iter()
            .find(|item| (&item.shape()[..self.axis], &item.shape()[later..]) != (before, after))
        {
            return Err(EvalError::SizeMismatch(format!(
                "cannot join {} and {}",
                first.ty(),
                odd.ty()
            )));
        }
        let entries = items.iter().map(|item| {
            if self.stacks {
                1
            } else {
                item.shape()[self.axis]
            }
        });
        let shape = [before, &[entries.fold(0, usize::saturating_add)], after].concat();

        let total = items
            .iter()
            .map(|item| item.bytes().len())
            .fold(0, usize::saturating_add);
        let mut bytes = Vec::new();
        bytes
            .try_reserve_exact(total)
            .map_err(|_| EvalError::OutOfMemory(total))?;
        let rows = if total == 0 {
            0
        } else {
            before.iter().product()
        };
        for row in 0..rows {
            for item in items {
                let len = item.bytes().len() / rows;
                bytes.extend_from_slice(&item.bytes()[row * len..][..len]);
            }
        }
        Ok(vec![Datum::Tensor(tensor_of(
            first.dtype(),
            &shape,
            bytes,
        )?)])
    }
}

fn tensor_of(dtype: DType, shape: &[usize], bytes: Vec<u8>) -> Result<Tensor, EvalError> {
    Tensor::from_bytes(dtype, shape, bytes)
        .map_err(|error| EvalError::SizeMismatch(error.to_string()))
}

/// Splits a tensor into a sequence along one axis. The second operand, an `int64` vector, holds the
/// lengths.
#[derive(Clone, Debug, PartialEq)]
pub struct SplitToSequence {
    /// The axis.
    pub axis: usize,
    /// Whether the parts lose that axis. All lengths must then be 1.
    pub unstacks: bool,
}
attrs!(SplitToSequence "split_to_sequence" { axis, unstacks });

impl Dynamic for SplitToSequence {
    fn infer(&self, operands: &[&Type], _: &mut Requirements) -> Result<Vec<Type>, TypeError> {
        let [x, lengths] = exactly(operands)?;
        expect_alike(
            &[x, lengths],
            &[
                &x.with_shape(x.shape.clone()),
                &Type::new(DType::I64, [Dim::ONE]),
            ],
        )?;
        x.dim(self.axis)?;
        let mut result = Type {
            container: Some(Container::Sequence),
            ..x.clone()
        };
        if self.unstacks {
            result.shape.remove(self.axis);
        }
        Ok(vec![result])
    }

    fn eval(&self, operands: &[Datum], _: &mut RunRegion) -> Result<Vec<Datum>, EvalError> {
        let x = operands[0].tensor()?;
        let lengths = operands[1].tensor()?.ints();
        let size = x.shape()[self.axis];
        let after = &x.shape()[self.axis + 1..];
        let is_valid = |&len: &i128| if self.unstacks { len == 1 } else { len >= 0 };
        if !lengths.iter().all(is_valid) || lengths.iter().sum::<i128>() != size as i128 {
            return Err(EvalError::SizeMismatch(format!(
                "cannot cut {size} entries into {}",
                List(&lengths)
            )));
        }
        let entry = if x.is_empty() {
            0
        } else {
            after.iter().product::<usize>() * x.dtype().size()
        };
        let mut start = 0;
        let parts = lengths.into_iter().map(|len| {
            let len = len as usize;
            let mut bytes = Vec::new();
            for row in x.bytes().chunks((size * entry).max(1)) {
                bytes.extend_from_slice(&row[start * entry..][..len * entry]);
            }
            start += len;
            let mut shape = x.shape().to_vec();
            if self.unstacks {
                shape.remove(self.axis);
            } else {
                shape[self.axis] = len;
            }
            tensor_of(x.dtype(), &shape, bytes)
        });
        Ok(vec![Datum::Container(parts.collect::<Result<_, _>>()?)])
    }
}

//! What models take and give: tensors, sequences of them, and optionals.

use schwann_ir::{Container, Datum, Name, Type};

use crate::Tensor;

/// An input or an output of any kind.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Value {
    /// A tensor, or an optional that holds one.
    Tensor(Tensor),
    /// Tensors of one element type and rank, each with its own sizes.
    Sequence(Vec<Tensor>),
    /// An optional that holds nothing.
    Absent,
}

impl Value {
    pub(crate) fn into_tensors(self) -> Vec<Tensor> {
        match self {
            Self::Tensor(tensor) => vec![tensor],
            Self::Sequence(tensors) => tensors,
            Self::Absent => Vec::new(),
        }
    }

    pub(crate) fn from_datum(datum: Datum, ty: &Type) -> Self {
        match datum {
            Datum::Tensor(tensor) => Self::Tensor(Tensor(tensor)),
            Datum::Container(mut tensors) if ty.container == Some(Container::Optional) => {
                tensors.pop().map(Tensor).map_or(Self::Absent, Self::Tensor)
            }
            Datum::Container(tensors) => Self::Sequence(tensors.into_iter().map(Tensor).collect()),
        }
    }
}

/// The results of a run, in the model's order. Only [`Outputs::into_values`] gives sequences and
/// absent optionals.
#[derive(Clone, Debug, PartialEq)]
pub struct Outputs(pub(crate) Vec<(Name, Value)>);

impl Outputs {
    /// The tensor of this name.
    pub fn get(&self, name: &str) -> Option<&Tensor> {
        self.tensors()
            .find(|&(own, _)| own == name)
            .map(|(_, tensor)| tensor)
    }

    /// The tensors with their names.
    pub fn tensors(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        self.0.iter().filter_map(|(name, value)| match value {
            Value::Tensor(tensor) => Some((&**name, tensor)),
            _ => None,
        })
    }

    /// Gives up all outputs with their names.
    pub fn into_values(self) -> impl Iterator<Item = (String, Value)> {
        self.0
            .into_iter()
            .map(|(name, value)| (name.to_string(), value))
    }
}

/// The named tensors as values.
pub(crate) fn from_tensors<'a, N>(
    tensors: impl IntoIterator<Item = (N, &'a Tensor)>,
) -> impl Iterator<Item = (N, Value)> {
    tensors
        .into_iter()
        .map(|(name, tensor)| (name, Value::Tensor(tensor.clone())))
}

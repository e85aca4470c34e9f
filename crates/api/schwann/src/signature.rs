//! Checks inputs against what a model takes, in the user's own names.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use schwann_artifact::Definition;
use schwann_ir::{Container, DType, Datum, Dim, List, MAX_SIZE, Port, Sizes, Symbol, Type};
use schwann_runtime::{DeviceTensor, Placed};

use crate::error::Cause;
use crate::{Error, Tensor, Value};

/// What a caller gives for an input.
#[derive(Clone)]
pub(crate) enum Given {
    Host(Value),
    Device(DeviceTensor),
}

impl From<Value> for Given {
    fn from(value: Value) -> Self {
        Self::Host(value)
    }
}

/// The inputs of a model's definition, with the names and the limits of their axes.
#[derive(Clone, Copy)]
pub(crate) struct Signature<'a>(pub &'a Definition);

impl<'a> Signature<'a> {
    /// Checks that the model's limits name its axes.
    pub(crate) fn validate(self) -> Result<(), Error> {
        let known: BTreeSet<&str> = self
            .free_axes()
            .map(|symbol| self.axis_name(symbol))
            .collect();
        for (name, range) in &self.0.limits {
            if !known.contains(name.as_str()) {
                return Err(Cause::UnknownAxis {
                    name: name.clone(),
                    known: known.into_iter().map(String::from).collect(),
                }
                .into());
            }
            if range.is_empty() || *range.end() > MAX_SIZE as usize {
                return Err(Cause::EmptyRange {
                    name: name.clone(),
                    range: range.clone(),
                }
                .into());
            }
        }
        Ok(())
    }

    /// The symbols whose limits leave one size.
    pub(crate) fn fixed_sizes(self) -> Sizes {
        let mut sizes = Sizes::default();
        for symbol in self.free_axes() {
            if let Some(range) = self
                .limit(symbol)
                .filter(|range| range.start() == range.end())
            {
                sizes.set(symbol, *range.start() as i64);
            }
        }
        sizes
    }

    /// Matches the `given` values to `ports` by name. Gives the values in the order of `ports`, and
    /// the sizes that they bind the symbolic dimensions to.
    pub(crate) fn bind<N: AsRef<str>>(
        self,
        ports: &[Port],
        given: impl IntoIterator<Item = (N, impl Into<Given>)>,
    ) -> Result<(Vec<Placed>, Sizes), Error> {
        let mut slots: Vec<Option<Given>> = vec![None; ports.len()];
        for (position, (name, value)) in given.into_iter().enumerate() {
            let has_name = |port: &Port| *port.name == *name.as_ref();
            // Inputs mostly come in order, and there may be hundreds.
            let index = if ports.get(position).is_some_and(has_name) {
                Some(position)
            } else {
                ports.iter().position(has_name)
            };
            let Some(index) = index else {
                let known = ports.iter().map(|port| port.name.to_string()).collect();
                return Err(Cause::UnknownInput {
                    name: name.as_ref().into(),
                    known,
                }
                .into());
            };
            if slots[index].replace(value.into()).is_some() {
                return Err(Cause::RepeatedInput(ports[index].name.clone()).into());
            }
        }
        let mut sizes = Sizes::default();
        let inputs = ports
            .iter()
            .zip(slots)
            .map(|(port, value)| self.check(port, value, &mut sizes));
        Ok((inputs.collect::<Result<_, _>>()?, sizes))
    }

    fn check(self, port: &Port, given: Option<Given>, sizes: &mut Sizes) -> Result<Placed, Cause> {
        let name = || port.name.clone();
        let ty = self.ty(port);
        let wrong_kind = |found| Cause::WrongKind {
            name: name(),
            found,
            expected: self.type_label(ty),
        };
        let value = match given {
            Some(Given::Device(tensor)) if ty.container.is_none() => {
                self.check_tensor(port, tensor.dtype, &tensor.shape, sizes)?;
                return Ok(Placed::Device(tensor));
            }
            Some(Given::Device(_)) => return Err(wrong_kind("a tensor on a GPU")),
            Some(Given::Host(value)) => Some(value),
            None => None,
        };
        let mut checked = |tensor: Tensor| {
            self.check_tensor(port, tensor.dtype(), tensor.shape(), sizes)
                .map(|()| tensor.0)
        };
        let datum = match (value, ty.container) {
            (Some(Value::Tensor(tensor)), None) => Ok(Datum::Tensor(checked(tensor)?)),
            (Some(Value::Tensor(tensor)), Some(Container::Optional)) => {
                Ok(Datum::Container(vec![checked(tensor)?]))
            }
            (Some(Value::Absent) | None, Some(Container::Optional)) => {
                Ok(Datum::Container(Vec::new()))
            }
            (Some(Value::Sequence(tensors)), Some(Container::Sequence)) => tensors
                .into_iter()
                .map(checked)
                .collect::<Result<_, _>>()
                .map(Datum::Container),
            (Some(Value::Tensor(_)), _) => Err(wrong_kind("a tensor")),
            (Some(Value::Sequence(_)), _) => Err(wrong_kind("a sequence")),
            (Some(Value::Absent), _) => Err(wrong_kind("absent")),
            (None, _) => Err(Cause::MissingInput {
                name: name(),
                expected: self.type_label(ty),
            }),
        };
        datum.map(Placed::Host)
    }

    fn check_tensor(
        self,
        port: &Port,
        dtype: DType,
        shape: &[usize],
        sizes: &mut Sizes,
    ) -> Result<(), Cause> {
        let name = port.name.clone();
        let ty = self.ty(port);
        let wrong_shape = |name| {
            let expected = List(&self.axis_labels(ty)).to_string();
            Cause::WrongShape {
                name,
                found: shape.to_vec(),
                expected,
            }
        };
        if dtype != ty.dtype {
            return Err(Cause::WrongType {
                name,
                found: dtype,
                expected: ty.dtype,
            });
        }
        if ty.container.is_some() {
            // Each tensor in a container has its own sizes.
            return if shape.len() == ty.rank() {
                Ok(())
            } else {
                Err(wrong_shape(name))
            };
        }
        if !sizes.unify(&ty.shape, shape) {
            return Err(wrong_shape(name));
        }
        for (dim, &found) in ty.shape.iter().zip(shape) {
            let Some(symbol) = dim.as_symbol() else {
                continue;
            };
            if let Some(range) = self.limit(symbol).filter(|range| !range.contains(&found)) {
                let axis = self.axis_name(symbol).into();
                return Err(Cause::OutsideLimit {
                    input: name,
                    axis,
                    found,
                    low: *range.start(),
                    high: *range.end(),
                });
            }
        }
        Ok(())
    }

    /// A type as errors show it, such as `sequence of float32[n, 3]`.
    fn type_label(self, ty: &Type) -> String {
        let prefix = ty.container.map_or(String::new(), |container| {
            format!("{} of ", container_name(container))
        });
        format!("{prefix}{}{}", ty.dtype, List(&self.axis_labels(ty)))
    }

    /// Each size as a number, or as the name of its axis.
    pub(crate) fn axis_labels(self, ty: &Type) -> Vec<String> {
        let label = |dim: &Dim| {
            dim.as_symbol()
                .map_or_else(|| dim.to_string(), |symbol| self.axis_name(symbol).into())
        };
        ty.shape.iter().map(label).collect()
    }

    pub(crate) fn limit(self, symbol: &Symbol) -> Option<&'a RangeInclusive<usize>> {
        self.0.limits.get(self.axis_name(symbol))
    }

    pub(crate) fn axis_name<'s>(self, symbol: &'s Symbol) -> &'s str
    where
        'a: 's,
    {
        self.0
            .axis_names
            .get(symbol)
            .map_or(symbol.name(), String::as_str)
    }

    fn ty(self, port: &Port) -> &'a Type {
        self.0.graph.ty(port.value)
    }

    fn free_axes(self) -> impl Iterator<Item = &'a Symbol> {
        let types = self.0.graph.inputs().iter().map(move |port| self.ty(port));
        types
            .filter(|ty| ty.container.is_none())
            .flat_map(|ty| &ty.shape)
            .filter_map(Dim::as_symbol)
    }
}

pub(crate) fn container_name(container: Container) -> &'static str {
    match container {
        Container::Sequence => "sequence",
        Container::Optional => "optional",
    }
}

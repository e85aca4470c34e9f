//! Checks inputs against what a model takes, in the user's own names.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use schwann_artifact::Definition;
use schwann_ir::{Datum, Dim, List, MAX_SIZE, Port, Sizes, Symbol, Type};

use crate::error::Cause;
use crate::{Error, Tensor};

#[derive(Clone, Copy)]
pub(crate) struct Signature<'a>(pub &'a Definition);

impl<'a> Signature<'a> {
    /// Checks that the model's interface can be used, and that its limits name its axes.
    pub fn validate(self) -> Result<(), Error> {
        let graph = &self.0.graph;
        if let Some(port) = graph.inputs().iter().chain(graph.outputs()).find(|port| self.ty(port).container.is_some())
        {
            return Err(Cause::Container(port.name.clone()).into());
        }
        let known: BTreeSet<&str> = self.free_axes().map(|symbol| self.axis_name(symbol)).collect();
        for (name, range) in &self.0.limits {
            if !known.contains(name.as_str()) {
                return Err(Cause::UnknownAxis {
                    name: name.clone(),
                    known: known.into_iter().map(String::from).collect(),
                }
                .into());
            }
            if range.is_empty() || *range.end() > MAX_SIZE as usize {
                return Err(Cause::EmptyRange { name: name.clone(), range: range.clone() }.into());
            }
        }
        Ok(())
    }

    /// The symbols whose limits leave one size.
    pub fn fixed_sizes(self) -> Sizes {
        let mut sizes = Sizes::default();
        for symbol in self.free_axes() {
            if let Some(range) = self.limit(symbol).filter(|range| range.start() == range.end()) {
                sizes.set(symbol, *range.start() as i64);
            }
        }
        sizes
    }

    /// The inputs in the graph's order, and the sizes that they give to its symbols.
    pub fn bind<'t, N: AsRef<str>>(
        self,
        given: impl IntoIterator<Item = (N, &'t Tensor)>,
    ) -> Result<(Vec<Datum>, Sizes), Error> {
        let ports = self.0.graph.inputs();
        let mut slots: Vec<Option<&Tensor>> = vec![None; ports.len()];
        for (name, tensor) in given {
            let Some(place) = ports.iter().position(|port| *port.name == *name.as_ref()) else {
                let known = ports.iter().map(|port| port.name.to_string()).collect();
                return Err(Cause::UnknownInput { name: name.as_ref().into(), known }.into());
            };
            if slots[place].replace(tensor).is_some() {
                return Err(Cause::RepeatedInput(ports[place].name.clone()).into());
            }
        }
        let mut sizes = Sizes::default();
        let inputs = ports.iter().zip(slots).map(|(port, tensor)| self.check(port, tensor, &mut sizes));
        Ok((inputs.collect::<Result<_, _>>()?, sizes))
    }

    fn check(self, port: &Port, tensor: Option<&Tensor>, sizes: &mut Sizes) -> Result<Datum, Cause> {
        let (name, ty) = (port.name.clone(), self.ty(port));
        let shape = || List(&self.axis_labels(ty)).to_string();
        let Some(tensor) = tensor else {
            return Err(Cause::MissingInput { name, expected: format!("{}{}", ty.dtype, shape()) });
        };
        if tensor.dtype() != ty.dtype {
            return Err(Cause::WrongType { name, found: tensor.dtype(), expected: ty.dtype });
        }
        if !sizes.unify(&ty.shape, tensor.shape()) {
            return Err(Cause::WrongShape { name, found: tensor.shape().to_vec(), expected: shape() });
        }
        for (symbol, &found) in
            ty.shape.iter().zip(tensor.shape()).filter_map(|(dim, size)| Some((dim.as_symbol()?, size)))
        {
            if let Some(range) = self.limit(symbol).filter(|range| !range.contains(&found)) {
                let axis = self.axis_name(symbol).into();
                return Err(Cause::OutsideLimit { input: name, axis, found, low: *range.start(), high: *range.end() });
            }
        }
        Ok(Datum::Tensor(tensor.0.clone()))
    }

    /// Each size as a number, or as the name of its axis.
    pub fn axis_labels(self, ty: &Type) -> Vec<String> {
        let label = |dim: &Dim| dim.as_symbol().map_or_else(|| dim.to_string(), |symbol| self.axis_name(symbol).into());
        ty.shape.iter().map(label).collect()
    }

    pub fn limit(self, symbol: &Symbol) -> Option<&'a RangeInclusive<usize>> {
        self.0.limits.get(self.axis_name(symbol))
    }

    pub fn axis_name<'s>(self, symbol: &'s Symbol) -> &'s str
    where
        'a: 's,
    {
        self.0.axis_names.get(symbol).map_or(symbol.name(), String::as_str)
    }

    fn ty(self, port: &Port) -> &'a Type {
        self.0.graph.ty(port.value)
    }

    fn free_axes(self) -> impl Iterator<Item = &'a Symbol> {
        self.0.graph.inputs().iter().flat_map(move |port| &self.ty(port).shape).filter_map(Dim::as_symbol)
    }
}

//! What a run updates in place: inputs such as a language model's KV cache, and the weights of a
//! model in training.
//!
//! The graph stays a pure function. It declares an update by giving an output the name of an input
//! or of a weight.

use std::collections::{BTreeMap, HashMap};

use crate::{Graph, Name, Op, Type, Value};

/// An input that is updated in place, such as a KV cache, and the output that replaces it.
#[derive(Clone, Debug, PartialEq)]
pub struct State {
    /// The name of both the input and the output.
    pub name: Name,
    /// The input: the value when a run begins.
    pub before: Value,
    /// The output: the value when a run ends.
    pub after: Value,
}

/// A weight that is not frozen.
#[derive(Clone, Debug, PartialEq)]
pub struct Variable {
    /// Its name.
    pub name: Name,
    /// Its type.
    pub ty: Type,
    /// The output that takes its place when a run ends, if there is one of its name and type.
    pub update: Option<Value>,
}

impl Graph {
    /// The variables that the graph or its regions read, sorted by name.
    pub fn variables(&self) -> Vec<Variable> {
        let outputs: HashMap<&Name, Value> = self
            .outputs
            .iter()
            .map(|port| (&port.name, port.value))
            .collect();
        let read = self
            .all_nodes()
            .into_iter()
            .filter_map(|node| match &node.op {
                Op::Param(param) if !param.frozen => Some((&param.name, &param.ty)),
                _ => None,
            });
        let variable = |(name, ty): (&Name, &Type)| {
            let update = outputs
                .get(name)
                .copied()
                .filter(|&update| self.ty(update) == ty);
            Variable {
                name: name.clone(),
                ty: ty.clone(),
                update,
            }
        };
        read.collect::<BTreeMap<_, _>>()
            .into_iter()
            .map(variable)
            .collect()
    }

    /// The inputs whose only reader is a scatter that gives the output of their name, in order.
    /// No other node needs their old contents, so they can be updated in place.
    pub fn state(&self) -> Vec<State> {
        let outputs: HashMap<&Name, Value> = self
            .outputs
            .iter()
            .map(|port| (&port.name, port.value))
            .collect();
        let pairs = self.inputs.iter().filter_map(|port| {
            let after = *outputs.get(&port.name)?;
            let node = self
                .producer(after)
                .filter(|node| matches!(node.op, Op::Scatter(_)))?;
            (node.operands[0] == port.value).then(|| State {
                name: port.name.clone(),
                before: port.value,
                after,
            })
        });
        let mut state: Vec<State> = pairs.collect();
        if !state.is_empty() {
            // An output or a dynamic operator would need a tensor of its own.
            let users = self.users();
            let output_count = |value: Value| {
                self.outputs
                    .iter()
                    .filter(|port| port.value == value)
                    .count()
            };
            state.retain(|&State { before, after, .. }| {
                let stays_in_place = users[after.index()]
                    .iter()
                    .all(|user| !user.op.is_dynamic());
                users[before.index()].len() == 1
                    && output_count(before) == 0
                    && output_count(after) == 1
                    && stays_in_place
            });
        }
        state
    }
}

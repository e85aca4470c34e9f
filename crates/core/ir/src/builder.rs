//! Builds graphs, inferring the type of each node as it is added.

use std::cell::RefCell;
use std::collections::HashMap;

use smallvec::SmallVec;

use crate::limits::{self, MAX_NODES};
use crate::placeholder::intended_rank;
use crate::requirement::Requirements;
use crate::types::ensure;
use crate::{
    DType, Dim, Expr, Graph, Name, Node, Op, Port, Tensor, Type, TypeError, Value, fold, ops,
};

/// A graph under construction.
///
/// So that expressions read like arithmetic, adding a node never returns an error. The first
/// [`TypeError`] is kept for [`Builder::check`] or [`Builder::finish`], and what follows it yields
/// placeholders.
pub struct Builder {
    pub(crate) state: RefCell<BuilderState>,
    simplifies: bool,
}

#[derive(Default)]
pub(crate) struct BuilderState {
    pub graph: Graph,
    /// The nodes so far by printed operator and operands, for common subexpression elimination.
    existing: HashMap<(String, SmallVec<[Value; 3]>), usize>,
    origin: Name,
    error: Option<TypeError>,
}

impl Default for Builder {
    fn default() -> Self {
        Self::new()
    }
}

impl Builder {
    /// A builder that shares equal nodes, and folds arithmetic on small constants and on sizes.
    pub fn new() -> Self {
        Self {
            state: RefCell::default(),
            simplifies: true,
        }
    }

    /// A builder that adds every node as it is given.
    pub fn literal() -> Self {
        Self {
            state: RefCell::default(),
            simplifies: false,
        }
    }

    /// Names the source node that the next nodes come from.
    pub fn set_origin(&self, origin: impl Into<Name>) {
        self.state.borrow_mut().origin = origin.into();
    }

    /// Adds an input.
    pub fn input(&self, name: impl Into<Name>, ty: Type) -> Expr<'_> {
        if let Err(error) = limits::check_shape(&ty.shape) {
            self.fail(error.0);
            return self.placeholder(ty.rank());
        }
        let graph = &mut self.state.borrow_mut().graph;
        let value = graph.define(ty, None);
        graph.inputs.push(Port {
            name: name.into(),
            value,
        });
        Expr::new(self, value)
    }

    /// The input of this name, if there is one.
    pub fn input_named(&self, name: &str) -> Option<Expr<'_>> {
        let state = self.state.borrow();
        state
            .graph
            .inputs
            .iter()
            .find(|port| &*port.name == name)
            .map(|port| Expr::new(self, port.value))
    }

    /// Adds an output.
    pub fn output(&self, name: impl Into<Name>, expr: Expr<'_>) {
        self.state.borrow_mut().graph.outputs.push(Port {
            name: name.into(),
            value: expr.value(),
        });
    }

    /// A small constant, stored in the graph itself. `value` is copied, since it may point into a
    /// mapped file.
    pub fn constant(&self, value: Tensor) -> Expr<'_> {
        let value = Tensor::from_bytes(value.dtype(), value.shape(), value.bytes().to_vec())
            .expect("the same size");
        self.apply(ops::Const { value }, &[])
    }

    /// A constant of rank 0.
    pub fn scalar(&self, dtype: DType, value: f64) -> Expr<'_> {
        self.constant(Tensor::from_floats(dtype, &[], [value]))
    }

    /// A frozen weight.
    pub fn param(&self, name: impl Into<Name>, ty: Type) -> Expr<'_> {
        self.apply(
            ops::Param {
                name: name.into(),
                ty,
                frozen: true,
            },
            &[],
        )
    }

    /// A weight that may change between runs. An output of its name is its next value.
    pub fn variable(&self, name: impl Into<Name>, ty: Type) -> Expr<'_> {
        self.apply(
            ops::Param {
                name: name.into(),
                ty,
                frozen: false,
            },
            &[],
        )
    }

    /// `dims` as a vector of `int64`.
    pub fn sizes(&self, dims: &[Dim]) -> Expr<'_> {
        self.apply(
            ops::SizeValues {
                dtype: DType::I64,
                shape: vec![dims.len()],
                values: dims.to_vec(),
            },
            &[],
        )
    }

    /// `dim` as an `int64` of rank 0.
    pub fn size(&self, dim: &Dim) -> Expr<'_> {
        self.sizes(std::slice::from_ref(dim)).reshape(&[])
    }

    /// The `int64` vector `0, 1, .., len - 1`.
    pub fn iota(&self, len: &Dim) -> Expr<'_> {
        self.apply(ops::Iota { len: len.clone() }, &[])
    }

    /// Concatenates `parts` along `axis`.
    pub fn concat<'g>(&'g self, parts: &[Expr<'g>], axis: usize) -> Expr<'g> {
        self.apply(ops::Concat { axis }, parts)
    }

    /// Adds a node with one result. Operands are not broadcast; the methods of [`Expr`] do that.
    pub fn apply<'g>(&'g self, op: impl Into<Op>, operands: &[Expr<'g>]) -> Expr<'g> {
        let op = op.into();
        let rank = intended_rank(&op, operands);
        if let [result] = self.apply_all(op, operands)[..] {
            return result;
        }
        self.fail("expected an operator with one result");
        self.placeholder(rank)
    }

    /// Adds a node with any number of results. There are none after an error.
    pub fn apply_all<'g>(
        &'g self,
        op: impl Into<Op>,
        operands: &[Expr<'g>],
    ) -> SmallVec<[Expr<'g>; 1]> {
        let mut state = self.state.borrow_mut();
        if state.error.is_some() {
            return SmallVec::new();
        }
        let operands = operands.iter().map(|operand| operand.value()).collect();
        match state.add(op.into(), operands, self.simplifies) {
            Ok(results) => results
                .into_iter()
                .map(|value| Expr::new(self, value))
                .collect(),
            Err(error) => {
                state.error = Some(error);
                SmallVec::new()
            }
        }
    }

    /// Records an error, unless there is one already.
    pub fn fail(&self, message: impl Into<String>) {
        self.state
            .borrow_mut()
            .error
            .get_or_insert_with(|| TypeError(message.into()));
    }

    /// Takes the recorded error. Expressions made since that error must not be used again.
    pub fn check(&self) -> Result<(), TypeError> {
        self.state.borrow_mut().error.take().map_or(Ok(()), Err)
    }

    /// The graph, without the nodes that no output needs.
    pub fn finish(self) -> Result<Graph, TypeError> {
        self.check()?;
        Ok(self.state.into_inner().graph.prune())
    }
}

impl BuilderState {
    fn add(
        &mut self,
        op: Op,
        operands: SmallVec<[Value; 3]>,
        simplifies: bool,
    ) -> Result<SmallVec<[Value; 1]>, TypeError> {
        let has_room = self.graph.nodes.len() < MAX_NODES;
        ensure!(
            has_room,
            "the graph has more than {MAX_NODES} operations; write what repeats as a loop"
        );
        let operand_types: Vec<&Type> = operands
            .iter()
            .map(|&operand| self.graph.ty(operand))
            .collect();
        let types = op.infer(&operand_types, &mut Requirements::default())?;
        if simplifies && let Some(folded) = fold::fold(&self.graph, &op, &operands, &types) {
            return self.add(folded, SmallVec::new(), true);
        }
        let mut index = self.graph.nodes.len();
        if simplifies && op.regions().is_empty() {
            index = *self
                .existing
                .entry((op.to_string(), operands.clone()))
                .or_insert(index);
        }
        if index == self.graph.nodes.len() {
            let results = types
                .into_iter()
                .map(|ty| self.graph.define(ty, Some(index)))
                .collect();
            self.graph.nodes.push(Node {
                op,
                operands,
                results,
                origin: self.origin.clone(),
            });
        }
        Ok(self.graph.nodes[index].results.clone())
    }
}

impl Graph {
    /// Copies the graph node by node, regions first. `rewrite` sees each copied node that has one
    /// result, with operands that it has already seen, and returns that result or an equivalent.
    pub fn rewrite(
        &self,
        rewrite: &dyn for<'g> Fn(Expr<'g>) -> Expr<'g>,
    ) -> Result<Graph, TypeError> {
        let builder = Builder::new();
        let outputs = self.inline_rewritten(&builder, &self.declare_inputs(&builder), rewrite)?;
        for (port, output) in self.outputs.iter().zip(outputs) {
            builder.output(port.name.clone(), output);
        }
        builder.finish()
    }

    /// This graph with some of its values as further outputs.
    #[must_use]
    pub fn with_outputs(mut self, outputs: impl IntoIterator<Item = Port>) -> Self {
        self.outputs.extend(outputs);
        self
    }

    /// Gives `builder` inputs like this graph's.
    pub fn declare_inputs<'g>(&self, builder: &'g Builder) -> Vec<Expr<'g>> {
        self.inputs
            .iter()
            .map(|port| builder.input(port.name.clone(), self.ty(port.value).clone()))
            .collect()
    }

    /// The graph's outputs, computed in `builder` from `inputs`.
    pub fn inline<'g>(
        &self,
        builder: &'g Builder,
        inputs: &[Expr<'g>],
    ) -> Result<Vec<Expr<'g>>, TypeError> {
        self.inline_rewritten(builder, inputs, &|expr| expr)
    }

    fn inline_rewritten<'b>(
        &self,
        builder: &'b Builder,
        inputs: &[Expr<'b>],
        rewrite: &dyn for<'g> Fn(Expr<'g>) -> Expr<'g>,
    ) -> Result<Vec<Expr<'b>>, TypeError> {
        let mut copies: Vec<Option<Expr>> = vec![None; self.value_count()];
        for (port, &input) in self.inputs.iter().zip(inputs) {
            copies[port.value.index()] = Some(input);
        }
        let copy_of = |copies: &[Option<_>], value: Value| {
            copies[value.index()].expect("defined before its use")
        };
        for node in &self.nodes {
            let mut op = node.op.clone();
            let operands: Vec<Expr> = node
                .operands
                .iter()
                .map(|&operand| copy_of(&copies, operand))
                .collect();
            // A branch that can no longer be taken need not make sense for the sizes that are now
            // known.
            if let Op::If(branches) = &mut op {
                match operands[0].as_scalar() {
                    Some(0.0) => branches.if_true = branches.if_false.clone(),
                    Some(_) => branches.if_false = branches.if_true.clone(),
                    None => {}
                }
            }
            for region in op.regions_mut() {
                *region = region.rewrite(rewrite)?;
            }
            builder.set_origin(node.origin.clone());
            let mut results = builder.apply_all(op, &operands);
            if let [result] = &mut results[..] {
                *result = rewrite(*result);
            }
            builder
                .check()
                .map_err(|error| TypeError(format!("node `{}`: {error}", node.origin)))?;
            for (old, new) in node.results.iter().zip(results) {
                copies[old.index()] = Some(new);
            }
        }
        Ok(self
            .outputs
            .iter()
            .map(|port| copy_of(&copies, port.value))
            .collect())
    }

    /// The graph with `map` applied to every size.
    pub fn with_dims(&self, map: &dyn Fn(&Dim) -> Dim) -> Result<Graph, TypeError> {
        let mut mapped = self.clone();
        mapped.map_dims(map);
        mapped.rewrite(&|expr| expr)
    }
}

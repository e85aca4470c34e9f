//! Eliminates the parts of values that no output depends on.
//!
//! Both passes go from the outputs to the inputs and ask what part of each value its readers need.
//! Where they all need the same part, and the operator treats its entries separately, only that
//! part is computed.

mod padding;
mod slices;
mod tokens;

use schwann_ir::{Builder, Expr, Graph, Node, TypeError, Value};
pub(super) use slices::move_up as move_slices_up;
pub(super) use tokens::LiveCounts;

/// `graph` without its dead work, or `None` if it has none. Regions stay as they are.
pub(super) fn skip(graph: &Graph, counts: LiveCounts) -> Result<Option<Graph>, TypeError> {
    let sliced = slices::move_up(graph)?;
    let Some(packed) = padding::pack(sliced.as_ref().unwrap_or(graph), counts)? else {
        return Ok(sliced);
    };
    // What is unpacked only to be sliced needs no unpacking.
    Ok(Some(slices::move_up(&packed)?.unwrap_or(packed)))
}

/// The part of its result that a node computes, and the parts of its operands that it needs. `None`
/// stands for the whole of a value.
struct Demand<Part> {
    result: Option<Part>,
    operands: Vec<Option<Part>>,
}

impl<Part> Demand<Part> {
    fn whole(node: &Node) -> Self {
        Self {
            result: None,
            operands: node.operands.iter().map(|_| None).collect(),
        }
    }
}

/// The demand of each node. `decide` is given the one part of its result that is needed, if there
/// is one.
fn demands<Part: Clone + PartialEq>(
    graph: &Graph,
    mut decide: impl FnMut(&Node, Option<Part>) -> Demand<Part>,
) -> Vec<Demand<Part>> {
    // Empty until a value's first reader.
    let mut needed: Vec<Option<Option<Part>>> = vec![None; graph.value_count()];
    for port in graph.outputs().iter() {
        needed[port.value.index()] = Some(None);
    }
    let backwards = graph.nodes().iter().rev().map(|node| {
        if node.op.is_dynamic() {
            for operand in node.operands.iter() {
                needed[operand.index()] = Some(None);
            }
            return Demand::whole(node);
        }
        let demand = decide(node, needed[node.results[0].index()].take().flatten());
        for (operand, part) in node.operands.iter().zip(&demand.operands) {
            let agreed = &mut needed[operand.index()];
            *agreed = Some(
                part.clone()
                    .filter(|_| agreed.as_ref().is_none_or(|earlier| earlier == part)),
            );
        }
        demand
    });
    backwards.collect::<Vec<_>>().into_iter().rev().collect()
}

/// The values of a graph, as they are in its new form.
struct Copies<'g, Part> {
    builder: &'g Builder,
    /// For each value, its new expression and the part of the original that this holds.
    values: Vec<Option<(Expr<'g>, Option<Part>)>>,
}

impl<'g, Part: Clone> Copies<'g, Part> {
    fn of_inputs(graph: &Graph, builder: &'g Builder) -> Self {
        let mut values = vec![None; graph.value_count()];
        for port in graph.inputs() {
            values[port.value.index()] = Some((
                builder.input(port.name.clone(), graph.ty(port.value).clone()),
                None,
            ));
        }
        Self { builder, values }
    }

    fn get(&self, value: Value) -> (Expr<'g>, Option<Part>) {
        self.values[value.index()]
            .clone()
            .expect("defined before its use")
    }

    fn define(&mut self, node: &Node, result: Expr<'g>, part: Option<Part>) {
        self.values[node.results[0].index()] = Some((result, part));
    }

    /// Copies `node` as it is, with whole `operands`.
    fn keep(&mut self, node: &Node, operands: &[Expr<'g>]) -> Result<(), TypeError> {
        let results = self.builder.apply_all(node.op.clone(), operands);
        for (old, new) in node.results.iter().zip(results) {
            self.values[old.index()] = Some((new, None));
        }
        self.builder.check()
    }

    fn add_outputs(self, graph: &Graph) {
        for port in graph.outputs().iter() {
            self.builder
                .output(port.name.clone(), self.get(port.value).0);
        }
    }
}

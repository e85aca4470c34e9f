//! The graph: nodes in an order in which they can run, over values that are defined once.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use smallvec::SmallVec;

use crate::requirement::Requirements;
use crate::{Dim, Op, Requirement, Symbol, Type};

/// The name of an input, output, weight or source node.
pub type Name = Arc<str>;

/// A graph input or the result of a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Value(pub(crate) u32);

impl Value {
    /// A dense number below [`Graph::value_count`], for tables.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// A named input or output.
#[derive(Clone, Debug, PartialEq)]
pub struct Port {
    /// The name that callers use.
    pub name: Name,
    /// The value behind it.
    pub value: Value,
}

/// The prefix of the name of an input that is a live weight. Its owner may change such a weight,
/// and so passes it in every run.
pub const LIVE_WEIGHT: &str = "%weight.";

/// One application of an operator.
#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    /// The operator.
    pub op: Op,
    /// What it reads.
    pub operands: SmallVec<[Value; 3]>,
    /// What it defines.
    pub results: SmallVec<[Value; 1]>,
    /// The node of the source model that it came from, or an empty name.
    pub origin: Name,
}

/// A pure function from inputs and weights to outputs. It is also the region of an `if` or a
/// `loop`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Graph {
    pub(crate) inputs: Vec<Port>,
    pub(crate) outputs: Vec<Port>,
    pub(crate) nodes: Vec<Node>,
    pub(crate) values: Vec<Definition>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Definition {
    pub ty: Type,
    /// The index of the defining node; `None` for an input.
    pub node: Option<usize>,
}

impl Graph {
    /// The inputs, in order.
    pub fn inputs(&self) -> &[Port] {
        &self.inputs
    }

    /// The outputs, in order.
    pub fn outputs(&self) -> &[Port] {
        &self.outputs
    }

    /// The nodes, each after those that it reads.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// The nodes of this graph and of all regions inside it.
    pub fn all_nodes(&self) -> Vec<&Node> {
        let nested = self
            .nodes
            .iter()
            .flat_map(|node| node.op.regions())
            .flat_map(Graph::all_nodes);
        self.nodes.iter().chain(nested).collect()
    }

    /// The number of values.
    pub fn value_count(&self) -> usize {
        self.values.len()
    }

    /// The type of `value`.
    pub fn ty(&self, value: Value) -> &Type {
        &self.values[value.index()].ty
    }

    /// The node that defines `value`; `None` for an input.
    pub fn producer(&self, value: Value) -> Option<&Node> {
        self.values[value.index()]
            .node
            .map(|node| &self.nodes[node])
    }

    /// For each value, the nodes that read it, once for each operand.
    pub fn users(&self) -> Vec<SmallVec<[&Node; 2]>> {
        let mut users = vec![SmallVec::new(); self.values.len()];
        for node in &self.nodes {
            for operand in node.operands.iter() {
                users[operand.index()].push(node);
            }
        }
        users
    }

    /// The relations between sizes that `node` needs and that its types do not prove.
    pub fn requirements_of(&self, node: &Node) -> Vec<Requirement> {
        let mut requirements = Requirements::default();
        let operands: Vec<&Type> = node
            .operands
            .iter()
            .map(|&operand| self.ty(operand))
            .collect();
        node.op
            .infer(&operands, &mut requirements)
            .expect("the builder typed this node");
        requirements.0
    }

    /// The distinct requirements of the nodes outside regions, each with the origin of the first
    /// that has it.
    pub fn requirements(&self) -> Vec<(Requirement, Name)> {
        let mut seen = HashSet::new();
        let all = self.nodes.iter().flat_map(|node| {
            self.requirements_of(node)
                .into_iter()
                .map(|requirement| (requirement, node.origin.clone()))
        });
        all.filter(|(requirement, _)| seen.insert(requirement.clone()))
            .collect()
    }

    /// The symbols that `node` mentions in its attributes, regions, operands and results, with
    /// repeats.
    pub fn symbols_of(&self, node: &Node) -> Vec<Symbol> {
        let dims = node
            .operands
            .iter()
            .chain(&node.results)
            .flat_map(|&value| &self.ty(value).shape);
        dims.flat_map(Dim::symbols)
            .cloned()
            .chain(symbols_in(&node.op))
            .collect()
    }

    /// For each size that depends on data, the result that determines it.
    fn size_sources(&self) -> HashMap<&Symbol, Value> {
        let introduced = |value: Value| {
            let ty = self.ty(value);
            ty.shape
                .iter()
                .filter_map(Dim::as_symbol)
                .filter(|_| ty.container.is_none())
        };
        let mut known: HashSet<&Symbol> = self
            .inputs
            .iter()
            .flat_map(|port| introduced(port.value))
            .collect();
        let results = self
            .nodes
            .iter()
            .filter(|node| node.op.is_dynamic())
            .flat_map(|node| &node.results);
        let sources =
            results.flat_map(|&result| introduced(result).map(move |symbol| (symbol, result)));
        sources
            .filter(|&(symbol, _)| known.insert(symbol))
            .collect()
    }

    /// Adds a value of `node`, or of no node.
    pub(crate) fn define(&mut self, ty: Type, node: Option<usize>) -> Value {
        self.values.push(Definition { ty, node });
        Value(self.values.len() as u32 - 1)
    }

    /// Drops the nodes that no output depends on, through a value or through a size.
    pub(crate) fn prune(self) -> Graph {
        let size_sources = self.size_sources();
        let mut live = vec![false; self.values.len()];
        for port in self.outputs.iter().chain(&self.inputs) {
            live[port.value.index()] = true;
        }
        for node in self.nodes.iter().rev() {
            if node.results.iter().any(|result| live[result.index()]) {
                for value in node.operands.iter().chain(&node.results) {
                    live[value.index()] = true;
                }
                if !size_sources.is_empty() {
                    let symbols = symbols_in(&node.op);
                    for v in symbols.iter().filter_map(|symbol| size_sources.get(symbol)) {
                        live[v.index()] = true;
                    }
                }
            }
        }

        let Graph {
            mut inputs,
            mut outputs,
            mut nodes,
            values: old,
        } = self;
        nodes.retain(|node| node.results.iter().any(|result| live[result.index()]));
        let mut values = Vec::new();
        let mut renamed = vec![Value(0); old.len()];
        let mut define = |value: &mut Value, node: Option<usize>| {
            renamed[value.index()] = Value(values.len() as u32);
            values.push(Definition {
                ty: old[value.index()].ty.clone(),
                node,
            });
            *value = renamed[value.index()];
        };
        for port in inputs.iter_mut() {
            define(&mut port.value, None);
        }
        for (index, node) in nodes.iter_mut().enumerate() {
            for result in node.results.iter_mut() {
                define(result, Some(index));
            }
        }
        let operands = nodes.iter_mut().flat_map(|node| &mut node.operands);
        for value in operands.chain(outputs.iter_mut().map(|port| &mut port.value)) {
            *value = renamed[value.index()];
        }
        Graph {
            inputs,
            outputs,
            nodes,
            values,
        }
    }

    /// Changes every size in place. The types may then be stale: rebuild the graph before using it.
    pub(crate) fn map_dims(&mut self, map: &dyn Fn(&Dim) -> Dim) {
        for dim in self.values.iter_mut().flat_map(|value| &mut value.ty.shape) {
            *dim = map(dim);
        }
        for node in self.nodes.iter_mut() {
            node.op.map_dims(map);
        }
    }
}

/// The symbols in the attributes and regions of `op`.
pub(crate) fn symbols_in(op: &Op) -> Vec<Symbol> {
    let symbols = RefCell::new(Vec::new());
    op.clone().map_dims(&|dim| {
        symbols
            .borrow_mut()
            .extend(dim.symbols().into_iter().cloned());
        dim.clone()
    });
    symbols.into_inner()
}

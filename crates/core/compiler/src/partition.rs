//! Cuts a graph into segments, at its dynamic operators and where it passes between the host and a
//! device, and makes a program of them.

use std::collections::{BTreeSet, HashMap, HashSet};

use schwann_ir::{Graph, Name, Node, Op, Symbol, Value};
use schwann_plan::{Plan, Program, Statement};

use crate::device_assignment::{Assignment, Partition};
use crate::hoist::Hoister;
use crate::in_place::{Update, update_in_place};
use crate::lower::{GraphContext, collective_sequence, lower};
use crate::{Backends, Precision};

pub(crate) fn plan(graph: &Graph, backends: Backends, precision: &Precision) -> Plan {
    let graph_state = graph.state();
    let graph_variables = graph.variables();
    let mut scope = Scope::default();
    for (index, state) in graph_state.iter().enumerate() {
        scope.state.insert(state.before, index);
        scope.state.insert(state.after, index);
    }
    let mut variables = HashMap::new();
    for (variable, index) in graph_variables.iter().zip(graph_state.len()..) {
        variables.insert(variable.name.clone(), index);
        if let Some(value) = variable.update {
            scope.updates.push(Update {
                name: variable.name.clone(),
                state: index,
                value,
                ty: variable.ty.clone(),
            });
        }
    }
    let mut planner = Planner {
        precision,
        variables: &variables,
        hoister: Hoister::default(),
    };
    Plan {
        program: planner.program(graph, backends, &scope),
        prepacks: planner.hoister.into_prepacks(),
    }
}

/// What a graph and its regions share while they are planned.
struct Planner<'a> {
    precision: &'a Precision,
    /// The index of each variable among the state.
    variables: &'a HashMap<Name, usize>,
    hoister: Hoister,
}

/// What one graph or region updates in place. A region updates nothing.
#[derive(Default)]
struct Scope {
    is_region: bool,
    /// For the values of each state before and after a run, the index of that state.
    state: HashMap<Value, usize>,
    updates: Vec<Update>,
}

impl Planner<'_> {
    fn program(&mut self, graph: &Graph, backends: Backends, scope: &Scope) -> Program {
        let assignment = Assignment::new(graph, backends, scope.is_region);
        let partitions = assignment.partitions(!scope.updates.is_empty());
        let cuts = Cuts::new(graph, &partitions, &assignment);
        let context = GraphContext {
            graph,
            backends,
            precision: self.precision,
            assignment: &assignment,
            state: &scope.state,
            variables: self.variables,
            collectives: &collective_sequence(graph),
        };
        let updated: HashSet<&Name> = scope.updates.iter().map(|update| &update.name).collect();
        let outputs: Vec<Value> = graph
            .outputs()
            .iter()
            .filter(|port| !scope.state.contains_key(&port.value) && !updated.contains(&port.name))
            .map(|port| port.value)
            .collect();

        let mut statements = Vec::new();
        let mut nodes_of_statements = Vec::new();
        for (index, partition) in partitions.iter().enumerate() {
            let leaving = cuts.leaving(partition);
            let applies_updates = index + 1 == partitions.len() && !scope.updates.is_empty();
            if !leaving.is_empty() || applies_updates {
                let nodes = cuts.nodes_for(index, &leaving);
                let mut segment = lower(context, partition.location, &nodes, &leaving);
                if applies_updates {
                    update_in_place(&mut segment, &scope.updates, &outputs);
                }
                let backend = backends.at(segment.location);
                backend.finish_segment(&mut segment, context.precision, scope.is_region);
                let segment = self.hoister.hoist(segment, scope.is_region);
                statements.push(Statement::Segment(segment));
                nodes_of_statements.push(nodes);
            }
            if let Some(node) = partition.dynamic_node() {
                statements.push(self.dynamic(graph, node, backends));
                nodes_of_statements.push(vec![node]);
            }
        }
        Program {
            inputs: graph
                .inputs()
                .iter()
                .filter(|port| !scope.state.contains_key(&port.value))
                .map(|port| (port.value, graph.ty(port.value).clone()))
                .collect(),
            last_uses: last_uses(&statements, &outputs),
            last_symbols: last_symbols(graph, &nodes_of_statements),
            statements,
            outputs,
        }
    }

    fn dynamic(&mut self, graph: &Graph, node: &Node, mut backends: Backends) -> Statement {
        // Each iteration of a loop would wait for the device.
        if matches!(node.op, Op::Loop(_)) {
            backends.device = None;
        }
        let scope = Scope {
            is_region: true,
            ..Scope::default()
        };
        let types = node.results.iter().map(|&result| graph.ty(result).clone());
        let regions = node.op.regions().into_iter();
        Statement::Dynamic {
            node: Box::new(node.clone()),
            types: types.collect(),
            regions: regions
                .map(|region| self.program(region, backends, &scope))
                .collect(),
        }
    }
}

fn last_symbols(graph: &Graph, nodes_of_statements: &[Vec<&Node>]) -> Vec<Vec<Symbol>> {
    let mut last = vec![Vec::new(); nodes_of_statements.len()];
    // Most programs are one statement, after which there is nothing to gain.
    if last.len() > 1 {
        let mut needed_later = HashSet::new();
        for (last, nodes) in last.iter_mut().zip(nodes_of_statements).rev() {
            let symbols = nodes.iter().flat_map(|node| graph.symbols_of(node));
            last.extend(symbols.filter(|symbol| needed_later.insert(symbol.clone())));
        }
    }
    last
}

fn last_uses(statements: &[Statement], outputs: &[Value]) -> Vec<Vec<Value>> {
    let mut needed_later: HashSet<Value> = outputs.iter().copied().collect();
    let last_uses = statements.iter().rev().map(|statement| {
        let mut reads = statement.reads();
        reads.retain(|&value| needed_later.insert(value));
        reads
    });
    last_uses.collect::<Vec<_>>().into_iter().rev().collect()
}

/// Which values cross from one partition to another.
struct Cuts<'a> {
    graph: &'a Graph,
    /// For each value of a node that is not dynamic, the index of its partition.
    partition_of: Vec<Option<usize>>,
    /// Variables, and what depends only on frozen weights and sizes. Each segment derives those
    /// again, and hoists them.
    derivable: Vec<bool>,
    /// Values that their segment must give out.
    leaving: HashSet<Value>,
}

impl<'a> Cuts<'a> {
    fn new(graph: &'a Graph, partitions: &[Partition], assignment: &Assignment) -> Self {
        let mut partition_of = vec![None; graph.value_count()];
        let mut derivable = vec![false; graph.value_count()];
        let is_variable = |value| {
            graph
                .producer(value)
                .is_some_and(|node| matches!(&node.op, Op::Param(param) if !param.frozen))
        };
        let mut leaving: HashSet<Value> = graph.outputs().iter().map(|port| port.value).collect();
        for (index, node) in partitions
            .iter()
            .enumerate()
            .flat_map(|(index, partition)| partition.nodes.iter().map(move |node| (index, node)))
        {
            if node.op.is_dynamic() {
                leaving.extend(&node.operands);
                continue;
            }
            let crosses = |operand: &&Value| {
                partition_of[operand.index()] != Some(index) && !derivable[operand.index()]
            };
            leaving.extend(node.operands.iter().filter(crosses));

            partition_of[node.results[0].index()] = Some(index);
            derivable[node.results[0].index()] = !node.op.communicates()
                && assignment.runs_anywhere(node)
                && node
                    .operands
                    .iter()
                    .all(|&operand| derivable[operand.index()] && !is_variable(operand));
        }
        Self {
            graph,
            partition_of,
            derivable,
            leaving,
        }
    }

    /// The values that `partition` must give out.
    fn leaving(&self, partition: &Partition) -> Vec<Value> {
        let nodes = partition.nodes.iter().filter(|node| !node.op.is_dynamic());
        nodes
            .map(|node| node.results[0])
            .filter(|value| self.leaving.contains(value))
            .collect()
    }

    /// The nodes that the segment of partition `index` computes to give `outputs`, in order.
    fn nodes_for(&self, index: usize, outputs: &[Value]) -> Vec<&'a Node> {
        let mut computed = BTreeSet::new();
        let mut pending = outputs.to_vec();
        while let Some(value) = pending.pop() {
            let is_own =
                self.partition_of[value.index()] == Some(index) || self.derivable[value.index()];
            if is_own && computed.insert(value) {
                pending.extend(
                    self.graph
                        .producer(value)
                        .into_iter()
                        .flat_map(|node| &node.operands),
                );
            }
        }
        // Values are numbered in the order of their nodes.
        computed
            .into_iter()
            .filter_map(|value| self.graph.producer(value))
            .collect()
    }
}

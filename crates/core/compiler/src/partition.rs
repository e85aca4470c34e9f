//! Cuts a graph into segments at its dynamic operators, and where it passes between a GPU and the
//! CPU.

use std::collections::{BTreeSet, HashMap, HashSet};

use schwann_ir::{Graph, Name, Node, Op, Port, Symbol, Value, Variable};

use crate::commit::{Update, commit};
use crate::hoist::Hoister;
use crate::lower::{channels, lower};
use crate::plan::Goal;
use crate::sides::{Division, Piece};
use crate::{Instruction, Program};

pub(crate) fn partition(graph: &Graph, goal: Goal, hoister: &mut Hoister) -> Program {
    let first = graph.state().len();
    let variables = graph.variables();
    let places: HashMap<&Name, usize> = variables
        .iter()
        .map(|variable| &variable.name)
        .zip(first..)
        .collect();
    let updates = variables
        .iter()
        .filter_map(|Variable { name, ty, update }| {
            Some((
                name,
                Update {
                    state: places[name],
                    value: (*update)?,
                    ty: ty.clone(),
                },
            ))
        });
    let (updated, updates): (HashSet<&Name>, Vec<Update>) = updates.unzip();
    program(graph, goal, hoister, &places, Some((&updated, &updates)))
}

/// `variables` has the index of each among the state. Only a whole graph has `updates`, with the
/// names of their outputs.
fn program(
    graph: &Graph,
    goal: Goal,
    hoister: &mut Hoister,
    variables: &HashMap<&Name, usize>,
    updates: Option<(&HashSet<&Name>, &[Update])>,
) -> Program {
    let is_region = updates.is_none();
    let none = HashSet::new();
    let (updated, updates) = updates.unwrap_or((&none, &[]));
    let division = Division::new(graph, goal.gpu, is_region);
    let pieces = division.pieces(!updates.is_empty());
    let cuts = Cuts::new(graph, &pieces, &division);
    let channels = channels(graph);
    let pairs = if is_region { Vec::new() } else { graph.state() };
    let state: HashMap<Value, usize> = pairs
        .iter()
        .zip(0..)
        .flat_map(|(state, index)| [(state.before, index), (state.after, index)])
        .collect();
    let is_passed = |port: &&Port| !state.contains_key(&port.value);
    let given_out = graph
        .outputs()
        .iter()
        .filter(is_passed)
        .filter(|port| !updated.contains(&port.name));
    let given_out: Vec<Value> = given_out.map(|port| port.value).collect();

    let mut instructions = Vec::new();
    let mut nodes_of_instructions = Vec::new();
    for (index, Piece { side, nodes: span }) in pieces.iter().enumerate() {
        let results = span
            .iter()
            .filter(|node| !node.op.is_dynamic())
            .map(|node| node.results[0]);
        let outputs: Vec<Value> = results
            .filter(|value| cuts.leaving.contains(value))
            .collect();
        let commits = index + 1 == pieces.len() && !updates.is_empty();
        if !outputs.is_empty() || commits {
            let nodes = cuts.nodes_for(index, &outputs);
            let mut segment = lower(
                graph,
                &nodes,
                &outputs,
                (&state, variables),
                &channels,
                goal,
                (*side, &division),
            );
            if commits {
                segment = commit(segment, updates, &given_out.iter().copied().collect());
            }
            nodes_of_instructions.push(nodes);
            instructions.push(Instruction::Segment(hoister.hoist(segment, is_region)));
        }
        if let Some(&node) = span.last().filter(|node| node.op.is_dynamic()) {
            // Each round of a loop would wait for the GPU.
            let goal = Goal {
                gpu: goal.gpu.filter(|_| !matches!(node.op, Op::Loop(_))),
                ..goal
            };
            nodes_of_instructions.push(vec![node]);
            instructions.push(Instruction::Dynamic {
                node: Box::new(node.clone()),
                types: node
                    .results
                    .iter()
                    .map(|&result| graph.ty(result).clone())
                    .collect(),
                regions: node
                    .op
                    .regions()
                    .into_iter()
                    .map(|region| program(region, goal, hoister, variables, None))
                    .collect(),
            });
        }
    }
    let inputs = graph
        .inputs()
        .iter()
        .filter(is_passed)
        .map(|port| (port.value, graph.ty(port.value).clone()))
        .collect();
    let last_symbols = last_symbols(graph, &nodes_of_instructions);
    Program {
        inputs,
        last_uses: last_uses(&instructions, &given_out),
        last_symbols,
        instructions,
        outputs: given_out,
    }
}

fn last_symbols(graph: &Graph, nodes_of_instructions: &[Vec<&Node>]) -> Vec<Vec<Symbol>> {
    let mut last = vec![Vec::new(); nodes_of_instructions.len()];
    // Most programs are one instruction, after which there is nothing to gain.
    if last.len() > 1 {
        let mut needed_later = HashSet::new();
        for (last, nodes) in last.iter_mut().zip(nodes_of_instructions).rev() {
            let symbols = nodes.iter().flat_map(|node| graph.symbols_of(node));
            last.extend(symbols.filter(|symbol| needed_later.insert(symbol.clone())));
        }
    }
    last
}

fn last_uses(instructions: &[Instruction], outputs: &[Value]) -> Vec<Vec<Value>> {
    let mut needed_later: HashSet<Value> = outputs.iter().copied().collect();
    let last_uses = instructions.iter().rev().map(|instruction| {
        let mut reads = instruction.reads();
        reads.retain(|&value| needed_later.insert(value));
        reads
    });
    last_uses.collect::<Vec<_>>().into_iter().rev().collect()
}

/// Which values cross from one span of nodes to another.
struct Cuts<'a> {
    graph: &'a Graph,
    /// For each value of a node that is not dynamic, its span.
    span_of: Vec<Option<usize>>,
    /// Variables, and what depends only on frozen weights and sizes. Each segment derives those
    /// again, and hoists them.
    derivable: Vec<bool>,
    /// Values that their segment must give out.
    leaving: HashSet<Value>,
}

impl<'a> Cuts<'a> {
    fn new(graph: &'a Graph, pieces: &[Piece], division: &Division) -> Self {
        let mut span_of = vec![None; graph.value_count()];
        let mut derivable = vec![false; graph.value_count()];
        let is_variable = |value| {
            graph
                .producer(value)
                .is_some_and(|node| matches!(&node.op, Op::Param(param) if !param.frozen))
        };
        let mut leaving: HashSet<Value> = graph.outputs().iter().map(|port| port.value).collect();
        for (span, node) in pieces
            .iter()
            .enumerate()
            .flat_map(|(span, piece)| piece.nodes.iter().map(move |node| (span, node)))
        {
            if node.op.is_dynamic() {
                leaving.extend(&node.operands);
                continue;
            }
            let crosses = |operand: &&Value| {
                span_of[operand.index()] != Some(span) && !derivable[operand.index()]
            };
            leaving.extend(node.operands.iter().filter(crosses));

            span_of[node.results[0].index()] = Some(span);
            derivable[node.results[0].index()] = !node.op.communicates()
                && division.suits_any_piece(node)
                && node
                    .operands
                    .iter()
                    .all(|&operand| derivable[operand.index()] && !is_variable(operand));
        }
        Self {
            graph,
            span_of,
            derivable,
            leaving,
        }
    }

    /// The nodes that the segment of `span` computes to give `outputs`, in order.
    fn nodes_for(&self, span: usize, outputs: &[Value]) -> Vec<&'a Node> {
        let mut computed = BTreeSet::new();
        let mut pending = outputs.to_vec();
        while let Some(value) = pending.pop() {
            let is_own = self.span_of[value.index()] == Some(span) || self.derivable[value.index()];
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

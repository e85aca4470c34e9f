//! Cuts a graph into segments at its dynamic operators.

use std::collections::{BTreeSet, HashMap, HashSet};

use schwann_ir::{Graph, Node, Op, Port, Symbol, Value};
use schwann_kernels::Target;

use crate::hoist::Hoister;
use crate::lower::lower;
use crate::{Buffer, Instruction, Precision, Program, Storage};

pub(crate) fn partition(graph: &Graph, goal: (Target, &Precision), hoister: &mut Hoister, is_region: bool) -> Program {
    let spans: Vec<&[Node]> = graph.nodes().split_inclusive(|node| node.op.is_dynamic()).collect();
    let cuts = Cuts::new(graph, &spans);
    let pairs = if is_region { Vec::new() } else { graph.state() };
    let state: HashMap<Value, usize> =
        pairs.iter().zip(0..).flat_map(|(state, index)| [(state.before, index), (state.after, index)]).collect();
    let (mut instructions, mut nodes_of_instructions) = (Vec::new(), Vec::new());
    for (index, span) in spans.iter().enumerate() {
        let results = span.iter().filter(|node| !node.op.is_dynamic()).map(|node| node.results[0]);
        let outputs: Vec<Value> = results.filter(|value| cuts.leaving.contains(value)).collect();
        if !outputs.is_empty() {
            let nodes = cuts.nodes_for(index, &outputs);
            let segment = lower(graph, &nodes, &outputs, &state, goal);
            nodes_of_instructions.push(nodes);
            instructions.push(Instruction::Segment(hoister.hoist(segment, is_region)));
        }
        if let Some(node) = span.last().filter(|node| node.op.is_dynamic()) {
            nodes_of_instructions.push(vec![node]);
            instructions.push(Instruction::Dynamic {
                node: Box::new(node.clone()),
                types: node.results.iter().map(|&result| graph.ty(result).clone()).collect(),
                regions: node.op.regions().into_iter().map(|region| partition(region, goal, hoister, true)).collect(),
            });
        }
    }
    let passed = |ports: &[Port]| {
        ports.iter().map(|port| port.value).filter(|value| !state.contains_key(value)).collect::<Vec<_>>()
    };
    let inputs = passed(graph.inputs()).into_iter().map(|value| (value, graph.ty(value).clone())).collect();
    let outputs = passed(graph.outputs());
    let last_symbols = last_symbols(graph, &nodes_of_instructions);
    Program { inputs, last_uses: last_uses(&instructions, &outputs), last_symbols, instructions, outputs }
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
        let mut reads = match instruction {
            Instruction::Dynamic { node, .. } => node.operands.to_vec(),
            Instruction::Segment(segment) => {
                let input =
                    |buffer: &Buffer| if let Storage::Input(value) = buffer.storage { Some(value) } else { None };
                segment.buffers.iter().filter_map(input).collect()
            }
        };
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
    /// Values that depend only on weights and sizes. Each segment derives them again, so that it can hoist them.
    derivable: Vec<bool>,
    /// Values that their segment must give out.
    leaving: HashSet<Value>,
}

impl<'a> Cuts<'a> {
    fn new(graph: &'a Graph, spans: &[&[Node]]) -> Self {
        let (mut span_of, mut derivable) = (vec![None; graph.value_count()], vec![false; graph.value_count()]);
        let mut leaving: HashSet<Value> = graph.outputs().iter().map(|port| port.value).collect();
        for (span, node) in
            spans.iter().enumerate().flat_map(|(span, nodes)| nodes.iter().map(move |node| (span, node)))
        {
            if node.op.is_dynamic() {
                leaving.extend(&node.operands);
                continue;
            }
            let crosses = |operand: &&Value| span_of[operand.index()] != Some(span) && !derivable[operand.index()];
            leaving.extend(node.operands.iter().filter(crosses));
            let is_mutable = matches!(&node.op, Op::Param(param) if !param.frozen);
            span_of[node.results[0].index()] = Some(span);
            derivable[node.results[0].index()] =
                !is_mutable && node.operands.iter().all(|operand| derivable[operand.index()]);
        }
        Self { graph, span_of, derivable, leaving }
    }

    /// The nodes that the segment of `span` computes to give `outputs`, in order.
    fn nodes_for(&self, span: usize, outputs: &[Value]) -> Vec<&'a Node> {
        let (mut computed, mut pending) = (BTreeSet::new(), outputs.to_vec());
        while let Some(value) = pending.pop() {
            let is_own = self.span_of[value.index()] == Some(span) || self.derivable[value.index()];
            if is_own && computed.insert(value) {
                pending.extend(self.graph.producer(value).into_iter().flat_map(|node| &node.operands));
            }
        }
        // Values are numbered in the order of their nodes.
        computed.into_iter().filter_map(|value| self.graph.producer(value)).collect()
    }
}

//! Divides a graph between a GPU and the CPU, in as few pieces as its dependencies allow.
//!
//! Products, and whatever touches state, go to the GPU; what it cannot run goes to the CPU. All
//! else follows its neighbours, so that no value makes the trip for a little arithmetic.

use std::collections::{HashMap, HashSet};

use schwann_ir::ops::BinaryFn;
use schwann_ir::{Expr, Graph, Node, Op, Value};

use crate::Abilities;

/// Where something runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Side {
    /// On the threads of the host.
    #[default]
    Cpu,
    /// On the device.
    Gpu,
}

/// Nodes for one side, in order. Only the last may be dynamic, which the host runs after the
/// others.
pub(crate) struct Piece<'a> {
    pub side: Side,
    pub nodes: Vec<&'a Node>,
}

/// `graph` with the composites expanded that have no shader.
pub(crate) fn expand_for_gpu(graph: &Graph) -> Graph {
    fn expanded(expr: Expr<'_>) -> Option<Expr<'_>> {
        let (op, operands) = expr
            .definition()
            .filter(|(op, _)| matches!(op, Op::AttentionBackward(_)))?;
        op.expand(&operands)
    }
    graph
        .rewrite(&|expr| expanded(expr).unwrap_or(expr))
        .expect("a composite has the type of its expansion")
}

/// What the nodes of a graph need.
pub(crate) struct Division<'a> {
    graph: &'a Graph,
    gpu: Option<Abilities>,
    is_region: bool,
    /// For each value, whether the CPU makes it before the first run. Only a plan for a GPU looks.
    is_frozen: Vec<bool>,
    /// The values that runs update in place.
    state: HashSet<Value>,
}

impl<'a> Division<'a> {
    pub fn new(graph: &'a Graph, gpu: Option<Abilities>, is_region: bool) -> Self {
        let mut is_frozen = vec![false; graph.value_count()];
        let mut state = HashSet::new();
        for node in graph
            .nodes()
            .iter()
            .filter(|node| gpu.is_some() && !node.op.is_dynamic())
        {
            let is_variable = matches!(&node.op, Op::Param(param) if !param.frozen);
            if is_variable {
                state.insert(node.results[0]);
            }
            is_frozen[node.results[0].index()] = !is_variable
                && node
                    .operands
                    .iter()
                    .all(|operand| is_frozen[operand.index()])
                && !node.op.communicates()
                && !matches!(node.op, Op::SizeValues(_))
                && graph.symbols_of(node).is_empty()
                && (!is_region || cannot_fail(graph, node));
        }
        if gpu.is_some() && !is_region {
            state.extend(
                graph
                    .state()
                    .into_iter()
                    .flat_map(|state| [state.before, state.after]),
            );
        }
        Self {
            graph,
            gpu,
            is_region,
            is_frozen,
            state,
        }
    }

    pub fn is_frozen(&self, value: Value) -> bool {
        self.is_frozen[value.index()]
    }

    /// Whether every piece could compute `node`.
    pub fn suits_any_piece(&self, node: &Node) -> bool {
        self.gpu
            .is_none_or(|gpu| gpu.can_run(self.graph, node) || self.is_frozen(node.results[0]))
    }

    fn need(&self, node: &Node) -> Option<Side> {
        if node.op.is_dynamic() || !self.suits_any_piece(node) {
            return Some(Side::Cpu);
        }
        let is_product = matches!(node.op, Op::MatMul(_) | Op::Conv(_) | Op::Attention(_));
        let touches_state = node
            .operands
            .iter()
            .any(|operand| self.state.contains(operand));
        (is_product && !self.is_frozen(node.results[0]) || touches_state).then_some(Side::Gpu)
    }

    /// The last is on the side that holds the variables, if the graph `updates` any.
    pub fn pieces(&self, updates: bool) -> Vec<Piece<'a>> {
        let nodes = self.graph.nodes();
        let spans = nodes.split_inclusive(|node| node.op.is_dynamic());
        let mut pieces: Vec<Piece> = match self.gpu {
            None => spans
                .map(|span| Piece {
                    side: Side::Cpu,
                    nodes: span.iter().collect(),
                })
                .collect(),
            Some(_)
                if !self.is_region
                    && nodes.iter().all(|node| self.need(node) != Some(Side::Cpu)) =>
            {
                vec![Piece {
                    side: Side::Gpu,
                    nodes: nodes.iter().collect(),
                }]
            }
            Some(_) => spans.flat_map(|span| self.alternate(span)).collect(),
        };
        let home = if self.gpu.is_some() {
            Side::Gpu
        } else {
            Side::Cpu
        };
        let is_open = |last: &Piece| {
            last.side == home && last.nodes.last().is_none_or(|node| !node.op.is_dynamic())
        };
        if updates && !pieces.last().is_some_and(is_open) {
            pieces.push(Piece {
                side: home,
                nodes: Vec::new(),
            });
        }
        pieces
    }

    /// The sides take turns, the CPU first. Each node gets the earliest turn that it can have,
    /// which makes the fewest.
    fn alternate(&self, span: &'a [Node]) -> Vec<Piece<'a>> {
        let side_of = |turn: usize| {
            if turn.is_multiple_of(2) {
                Side::Cpu
            } else {
                Side::Gpu
            }
        };
        let (dynamic, plain) = span
            .split_last()
            .filter(|(last, _)| last.op.is_dynamic())
            .unzip();
        let plain = plain.unwrap_or(span);
        let mut turns = HashMap::<Value, usize>::new();
        for node in plain {
            let earliest = node
                .operands
                .iter()
                .filter_map(|operand| turns.get(operand).copied())
                .max()
                .unwrap_or(0);
            let waits = self
                .need(node)
                .is_some_and(|side| side != side_of(earliest));
            turns.insert(node.results[0], earliest + usize::from(waits));
        }

        // What the CPU need not do in its turn is left to the GPU's next.
        let last = turns.values().copied().max().unwrap_or(0);
        let mut first_read = HashMap::<Value, usize>::new();
        let mut pieces: Vec<Piece> = (0..=last)
            .map(|turn| Piece {
                side: side_of(turn),
                nodes: Vec::new(),
            })
            .collect();
        pieces[last].nodes.extend(dynamic);
        for node in plain.iter().rev() {
            let turn = turns[&node.results[0]];
            let latest = first_read.get(&node.results[0]).copied().unwrap_or(last);
            let turn = turn
                + usize::from(
                    side_of(turn) == Side::Cpu && turn < latest && self.need(node).is_none(),
                );
            for &operand in &node.operands {
                first_read
                    .entry(operand)
                    .and_modify(|first| *first = turn.min(*first))
                    .or_insert(turn);
            }
            pieces[turn].nodes.push(node);
        }
        for piece in pieces.iter_mut() {
            piece.nodes.reverse();
        }
        pieces
    }
}

/// A region may never run, so work that could fail is not hoisted out of it.
fn cannot_fail(graph: &Graph, node: &Node) -> bool {
    match &node.op {
        Op::Const(_) | Op::Param(_) | Op::Dequantize(_) | Op::Concat(_) | Op::Pad(_) => true,
        Op::Reshape(_) | Op::Transpose(_) | Op::Broadcast(_) | Op::Slice(_) => true,
        Op::Binary(binary) if matches!(binary.function, BinaryFn::Div | BinaryFn::Rem) => {
            graph.ty(node.results[0]).dtype.is_float() && crate::lower::fits_formula(graph, node)
        }
        _ => crate::lower::fits_formula(graph, node),
    }
}

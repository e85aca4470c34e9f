//! Chooses the nodes at which work is divided.
//!
//! A matmul is row-parallel if a split of its K axis propagates back to the columns of earlier
//! matmuls with no communication in between. That finds the second layer of a feed-forward network
//! and attention's output projection, however they are written. The split that gets through also
//! reveals the head size.

use std::collections::{HashMap, HashSet};

use schwann_ir::ops::is_summable;
use schwann_ir::{Graph, Name, Node, Op, TypeError, Value};

use super::propagate::{descendants, operands_for};
use super::split::{Split, blocks};
use super::{Style, TensorPlan};

/// Fewer columns for each rank are not worth gathering.
const MIN_COLUMNS: usize = 8;

/// How a node is divided, with the split of the axis that it runs along.
#[derive(Clone)]
pub(super) enum Role {
    /// A row-parallel matmul: each rank sums over a part of K. The split is the left operand's.
    Rows(Split),
    /// A column-parallel matmul: each rank computes some columns, which are gathered only if
    /// needed.
    Columns(Split),
    /// A lookup in a table whose rows are split.
    Lookup(Split),
    /// A cross-entropy whose classes are split.
    Loss(Split),
}

pub(super) struct Chooser<'a> {
    graph: &'a Graph,
    plan: &'a TensorPlan,
    ranks: usize,
    has_weights: Vec<bool>,
    has_inputs: Vec<bool>,
    /// The weights that lookups have split so far.
    tables: HashSet<&'a Name>,
    pub roles: HashMap<Value, Role>,
}

impl<'a> Chooser<'a> {
    pub fn new(graph: &'a Graph, plan: &'a TensorPlan, ranks: usize) -> Result<Self, TypeError> {
        let has_weights = descendants(graph, false, |node| matches!(node.op, Op::Param(_)));
        let has_inputs = descendants(graph, true, |node| {
            node.op.is_dynamic() || node.op.communicates()
        });
        let mut this = Self {
            graph,
            plan,
            ranks,
            has_weights,
            has_inputs,
            tables: HashSet::new(),
            roles: HashMap::new(),
        };
        let mut followed = HashSet::new();
        for node in graph.nodes() {
            if let Some(role) = this.role_of(node) {
                this.tables.extend(
                    this.weight_of(node)
                        .filter(|_| matches!(role, Role::Lookup(_))),
                );
                this.roles.insert(node.results[0], role);
                followed.extend(this.weight_of(node));
            }
        }
        match plan
            .styles
            .iter()
            .flatten()
            .find(|(name, _)| !followed.contains(name) && this.is_read(name))
        {
            Some((name, style)) => Err(TypeError(format!(
                "`{name}` cannot be split as `{}`; {}",
                style.name(),
                style.use_case()
            ))),
            None => Ok(this),
        }
    }

    /// Whether `node` is a matmul of activations and a weight.
    pub fn is_layer(&self, node: &Node) -> bool {
        matches!(node.op, Op::MatMul(_)) && self.weight_of(node).is_some()
    }

    /// Whether `node` is a layer that the user's plan leaves unsplit.
    pub fn keeps_whole(&self, node: &Node) -> bool {
        self.is_layer(node) && self.allows(node, &[Style::Column, Style::Vocabulary]) == Some(false)
    }

    fn is_read(&self, name: &Name) -> bool {
        self.graph
            .nodes()
            .iter()
            .any(|node| matches!(&node.op, Op::Param(param) if param.name == *name))
    }

    /// The right operand of a matmul or the table of a lookup, if that is a weight and the other
    /// operand depends on the inputs.
    fn weight_of(&self, node: &Node) -> Option<&'a Name> {
        let [mut weight, other] = match node.op {
            Op::MatMul(_) => [node.operands[1], node.operands[0]],
            Op::Gather(_) => [node.operands[0], node.operands[1]],
            _ => return None,
        };
        if !self.has_inputs[other.index()] || self.has_inputs[weight.index()] {
            return None;
        }
        loop {
            let source = self.graph.producer(weight)?;
            match &source.op {
                Op::Param(param) => return Some(&param.name),
                _ => weight = *source.operands.first()?,
            }
        }
    }

    /// Whether the user's plan allows one of `styles` for the weight of `node`; `None` without such
    /// a plan.
    fn allows(&self, node: &Node, styles: &[Style]) -> Option<bool> {
        let own = self
            .weight_of(node)
            .and_then(|name| self.plan.styles.as_ref()?.get(name));
        self.plan
            .styles
            .as_ref()
            .map(|_| own.is_some_and(|own| styles.contains(own)))
    }

    fn role_of(&self, node: &Node) -> Option<Role> {
        match &node.op {
            Op::MatMul(_) if self.is_layer(node) => self
                .rows(node)
                .map(Role::Rows)
                .or_else(|| self.columns(node).map(Role::Columns)),
            Op::Gather(gather) if gather.axis == 0 => self.entries(node).map(Role::Lookup),
            Op::CrossEntropy(_) => {
                let split = self.splits_of_last(node.operands[0])?.next()?;
                let is_possible = split.owners()?.len() >= self.ranks
                    && is_summable(self.graph.ty(node.results[0]).dtype);
                self.layers_behind(node.operands[0], &split)
                    .filter(|&layers| layers > 0 && is_possible)
                    .map(|_| Role::Loss(split))
            }
            _ => None,
        }
    }

    /// The candidate splits of `axis` of `value`, the best first; `None` unless its size is static.
    fn splits(&self, value: Value, axis: usize) -> Option<impl Iterator<Item = Split> + Clone> {
        let len = self.graph.ty(value).shape[axis]
            .as_size()
            .filter(|&len| len > 0)?;
        Some(
            blocks(len, self.ranks)
                .into_iter()
                .map(move |block| Split::in_blocks(axis, len, block, self.ranks)),
        )
    }

    fn splits_of_last(&self, value: Value) -> Option<impl Iterator<Item = Split> + Clone> {
        self.splits(value, self.graph.ty(value).rank() - 1)
    }

    /// Whether the weight of `node` is also an embedding table, and so must be split by the
    /// vocabulary.
    fn is_tied(&self, node: &Node) -> bool {
        self.weight_of(node)
            .is_some_and(|name| self.plan.tied.contains(name) || self.tables.contains(name))
    }

    fn rows(&self, layer: &Node) -> Option<Split> {
        let is_named = self.allows(layer, &[Style::Row]);
        let is_allowed = is_named.unwrap_or(!self.is_tied(layer));
        if !is_allowed || !is_summable(self.graph.ty(layer.results[0]).dtype) {
            return None;
        }
        let left = layer.operands[0];
        let right = layer.operands[1];
        let mut usable = self.splits_of_last(left)?.filter(|split| {
            self.layers_behind(right, &split.along(split.axis - 1))
                .is_some()
        });
        let paired = usable.clone().find(|split| {
            self.layers_behind(left, split)
                .is_some_and(|layers| layers > 0)
        });
        paired.or_else(|| is_named.and_then(|_| usable.next()))
    }

    fn columns(&self, layer: &Node) -> Option<Split> {
        let columns = self.graph.ty(layer.results[0]).shape.last()?.as_size()?;
        let pays = columns >= self.ranks * if self.is_tied(layer) { 1 } else { MIN_COLUMNS };
        let is_named = self.allows(layer, &[Style::Column, Style::Vocabulary]);
        if !is_named.unwrap_or(pays) {
            return None;
        }
        self.splits_of_last(layer.results[0])?
            .find(|split| self.layers_behind(layer.operands[1], split).is_some())
    }

    fn entries(&self, lookup: &Node) -> Option<Split> {
        let entries = |node: &Node| {
            self.weight_of(node)
                .and(self.graph.ty(node.operands[0]).shape[0].as_size())
        };
        let len = entries(lookup).filter(|&len| len >= self.ranks)?;
        let result = lookup.results[0];
        // The tables of positions and of token types are too small to be worth an all-reduce.
        let is_largest = || {
            self.graph
                .nodes()
                .iter()
                .filter(|node| matches!(node.op, Op::Gather(_)))
                .filter_map(entries)
                .max()
                == Some(len)
        };
        let is_named = self.allows(lookup, &[Style::Column, Style::Vocabulary]);
        if !is_named.unwrap_or_else(|| self.is_tied(lookup) || is_largest()) {
            return None;
        }
        let is_dequantized = || {
            self.graph.users()[result.index()]
                .iter()
                .all(|reader| matches!(reader.op, Op::Dequantize(_)))
        };
        self.splits(lookup.operands[0], 0)?
            .next()
            .filter(|_| is_summable(self.graph.ty(result).dtype) || is_dequantized())
    }

    /// The number of layers to whose columns `split` of `value` propagates back. `None` if a rank
    /// would need another rank's weights for its part.
    fn layers_behind(&self, value: Value, split: &Split) -> Option<usize> {
        let mut pending = vec![(value, split.clone())];
        let mut seen = HashSet::new();
        let mut layers = 0;
        while let Some((value, split)) = pending.pop() {
            let is_new = self.has_weights[value.index()] && seen.insert((value, split.clone()));
            let Some(node) = self
                .graph
                .producer(value)
                .filter(|node| is_new && !matches!(node.op, Op::Param(_)))
            else {
                continue;
            };
            if self.is_layer(node) {
                let is_row_parallel = matches!(self.roles.get(&value), Some(Role::Rows(_)));
                let splits_columns = split.axis + 1 == self.graph.ty(value).rank();
                if is_row_parallel || self.keeps_whole(node) || !splits_columns {
                    return None;
                }
                layers += 1;
            }
            let operands =
                node.operands
                    .iter()
                    .zip(operands_for(self.graph, node, &split.filled())?);
            pending.extend(operands.filter_map(|(&operand, own)| Some((operand, own?))));
        }
        Some(layers)
    }
}

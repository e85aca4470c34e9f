//! Assigns each node to the host or the device, in as few partitions as the dependencies allow.
//!
//! Contractions, and whatever touches state, go to the device. What the device cannot run goes to
//! the host. All other nodes follow their neighbours, so that no value is transferred for the sake
//! of a little arithmetic.

use std::collections::{HashMap, HashSet};

use schwann_ir::ops::Kind;
use schwann_ir::{Graph, Node, Op, Value};
use schwann_plan::Location;

use crate::backend::can_lower;
use crate::{Backend, Backends};

/// Nodes for one location, in order. Only the last may be dynamic; the host runs it afterwards.
pub(crate) struct Partition<'a> {
    pub location: Location,
    pub nodes: Vec<&'a Node>,
}

impl<'a> Partition<'a> {
    /// The dynamic node that ends the partition, if one does.
    pub fn dynamic_node(&self) -> Option<&'a Node> {
        self.nodes
            .last()
            .copied()
            .filter(|node| node.op.is_dynamic())
    }
}

/// Knows where the nodes of a graph can run.
pub(crate) struct Assignment<'a> {
    graph: &'a Graph,
    device: Option<&'a dyn Backend>,
    is_region: bool,
    /// For each value, whether the host prepacks it for the device. All false without a device.
    is_frozen: Vec<bool>,
    /// The values that runs update in place.
    state: HashSet<Value>,
}

impl<'a> Assignment<'a> {
    pub fn new(graph: &'a Graph, backends: Backends<'a>, is_region: bool) -> Self {
        let mut this = Self {
            graph,
            device: backends.device,
            is_region,
            is_frozen: vec![false; graph.value_count()],
            state: HashSet::new(),
        };
        if backends.device.is_none() {
            return this;
        }
        for node in graph.nodes().iter().filter(|node| !node.op.is_dynamic()) {
            let result = node.results[0];
            if matches!(&node.op, Op::Param(param) if !param.frozen) {
                this.state.insert(result);
                continue;
            }
            // A region may never run, so work that could fail is not hoisted out of it.
            let is_safe = || {
                !node.op.can_fail(graph.ty(result).dtype) && can_lower(backends.host, graph, node)
            };
            this.is_frozen[result.index()] =
                node.operands.iter().all(|&operand| this.is_frozen(operand))
                    && !node.op.communicates()
                    && !matches!(node.op, Op::SizeValues(_))
                    && graph.symbols_of(node).is_empty()
                    && (!is_region || is_safe());
        }
        if !is_region {
            for state in graph.state() {
                this.state.extend([state.before, state.after]);
            }
        }
        this
    }

    /// Whether the host computes `value` for the device, before the first run.
    pub fn is_frozen(&self, value: Value) -> bool {
        self.is_frozen[value.index()]
    }

    /// Whether a partition at any location could compute `node`.
    pub fn runs_anywhere(&self, node: &Node) -> bool {
        self.device.is_none_or(|device| {
            can_lower(device, self.graph, node) || self.is_frozen(node.results[0])
        })
    }

    /// Where `node` has to run, if that matters.
    fn required_location(&self, node: &Node) -> Option<Location> {
        if node.op.is_dynamic() || !self.runs_anywhere(node) {
            return Some(Location::Host);
        }
        let is_heavy = node.op.kind() == Kind::Contraction && !self.is_frozen(node.results[0]);
        let touches_state = node.operands.iter().any(|value| self.state.contains(value));
        (is_heavy || touches_state).then_some(Location::Device)
    }

    /// The graph's partitions, in order. If it `has_updates` of variables, the last partition is
    /// where the variables are, and does not end in a dynamic node.
    pub fn partitions(&self, has_updates: bool) -> Vec<Partition<'a>> {
        let nodes = self.graph.nodes();
        let spans = nodes.split_inclusive(|node| node.op.is_dynamic());
        let needs_host = |node| self.required_location(node) == Some(Location::Host);
        let whole = |location, nodes: &'a [Node]| Partition {
            location,
            nodes: nodes.iter().collect(),
        };
        let mut partitions: Vec<Partition> = if self.device.is_none() {
            spans.map(|span| whole(Location::Host, span)).collect()
        } else if !self.is_region && !nodes.iter().any(needs_host) {
            vec![whole(Location::Device, nodes)]
        } else {
            spans.flat_map(|span| self.alternate(span)).collect()
        };

        let location = match self.device {
            Some(_) => Location::Device,
            None => Location::Host,
        };
        let can_update =
            |last: &Partition| last.location == location && last.dynamic_node().is_none();
        if has_updates && !partitions.last().is_some_and(can_update) {
            partitions.push(whole(location, &[]));
        }
        partitions
    }

    /// Cuts `span` into partitions that alternate between the host, which is first, and the device.
    fn alternate(&self, span: &'a [Node]) -> Vec<Partition<'a>> {
        let location_of = |partition: usize| {
            if partition.is_multiple_of(2) {
                Location::Host
            } else {
                Location::Device
            }
        };
        let (dynamic, plain) = match span.split_last() {
            Some((last, plain)) if last.op.is_dynamic() => (Some(last), plain),
            _ => (None, span),
        };

        // Putting each node into the earliest partition that can take it makes the fewest.
        let mut earliest = HashMap::<Value, usize>::new();
        for node in plain {
            let operands = node.operands.iter().filter_map(|value| earliest.get(value));
            let ready = operands.copied().max().unwrap_or(0);
            let waits = self
                .required_location(node)
                .is_some_and(|location| location != location_of(ready));
            earliest.insert(node.results[0], ready + usize::from(waits));
        }
        let last = earliest.values().copied().max().unwrap_or(0);
        let mut partitions: Vec<Partition> = (0..=last)
            .map(|index| Partition {
                location: location_of(index),
                nodes: Vec::new(),
            })
            .collect();
        partitions[last].nodes.extend(dynamic);

        // Going backwards, what the host need not do is left to the device's next partition.
        let mut first_reader = HashMap::<Value, usize>::new();
        for node in plain.iter().rev() {
            let mut index = earliest[&node.results[0]];
            let latest = first_reader.get(&node.results[0]).copied().unwrap_or(last);
            if location_of(index) == Location::Host
                && index < latest
                && self.required_location(node).is_none()
            {
                index += 1;
            }
            for &operand in &node.operands {
                let first = first_reader.entry(operand).or_insert(index);
                *first = index.min(*first);
            }
            partitions[index].nodes.push(node);
        }
        for partition in &mut partitions {
            partition.nodes.reverse();
        }
        partitions
    }
}

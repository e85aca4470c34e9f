//! Operator fusion: decides which nodes share a kernel.
//!
//! An elementwise node joins the group that holds all its readers, so no value is computed twice. A
//! matmul, convolution or reduction whose readers are all in one group becomes that group's
//! *anchor*, and the group its *epilogue*, if the back end accepts that. A reduction may also take
//! the group that makes its terms as a *prologue*.

use std::collections::{HashMap, HashSet};

use schwann_ir::{Graph, Node, Op, Value};
use schwann_plan::{Location, MAX_OPERANDS};

use crate::lower::{GraphContext, Uses};
use crate::{EpilogueCandidate, weight_behind};

/// Keeps the tiles of a fused expression within the L2 cache.
const MAX_MEMBERS: usize = 24;

/// Nodes that are lowered together.
#[derive(Default)]
pub(crate) struct Group<'a> {
    /// The elementwise nodes before the anchor, in order.
    pub prologue: Vec<&'a Node>,
    pub anchor: Option<&'a Node>,
    /// The elementwise nodes after the anchor, or without one, in order.
    pub members: Vec<&'a Node>,
}

impl<'a> Group<'a> {
    /// All its nodes, in order.
    pub fn nodes(&self) -> impl Iterator<Item = &'a Node> {
        let nodes = self.prologue.iter().chain(&self.anchor);
        nodes.chain(&self.members).copied()
    }

    /// The value that the group makes.
    pub fn result(&self) -> Value {
        self.members
            .last()
            .copied()
            .or(self.anchor)
            .expect("a group is not empty")
            .results[0]
    }
}

/// The groups of one segment.
pub(crate) struct Fusion<'a> {
    context: GraphContext<'a>,
    /// Where the segment runs. Its frozen nodes are for the host, and fuse only with each other.
    location: Location,
    groups: Vec<Group<'a>>,
    group_of: HashMap<Value, usize>,
}

impl<'a> Fusion<'a> {
    pub fn new(
        context: GraphContext<'a>,
        location: Location,
        nodes: &[&'a Node],
        uses: &Uses<'a>,
    ) -> Self {
        let mut this = Self {
            context,
            location,
            groups: Vec::new(),
            group_of: HashMap::new(),
        };
        for &node in nodes.iter().rev() {
            if node.op.is_elementwise() && this.is_supported(node) {
                this.add_member(node, uses);
            }
        }
        for &node in nodes {
            let is_anchor = matches!(node.op, Op::MatMul(_) | Op::Conv(_) | Op::Reduce(_));
            if is_anchor && this.is_supported(node) {
                this.add_anchor(node, uses);
            }
        }
        this
    }

    fn location_of(&self, node: &Node) -> Location {
        self.context.location_of(node, self.location)
    }

    fn is_supported(&self, node: &Node) -> bool {
        let backend = self.context.backends.at(self.location_of(node));
        backend.supports(self.context.graph, node)
    }

    fn add_member(&mut self, node: &'a Node, uses: &Uses) {
        let group = self.group_of_readers(node, uses);
        match group.filter(|&group| self.has_room(group, node)) {
            Some(group) => {
                self.groups[group].members.insert(0, node);
                self.group_of.insert(node.results[0], group);
            }
            None => self.start(Group {
                members: vec![node],
                ..Group::default()
            }),
        }
    }

    fn add_anchor(&mut self, node: &'a Node, uses: &Uses<'a>) {
        // An anchor of weights alone is hoisted, unless its epilogue holds it back.
        let is_frozen = |value| weight_behind(self.context.graph, value).is_some();
        let readers = self
            .group_of_readers(node, uses)
            .filter(|&group| !is_frozen(node.results[0]) || is_frozen(self.groups[group].result()));
        match readers {
            Some(group)
                if self.groups[group].anchor.is_none()
                    && self.is_epilogue(node, &self.groups[group].members) =>
            {
                self.groups[group].anchor = Some(node);
                self.group_of.insert(node.results[0], group);
            }
            _ => {
                let members = readers.map(|group| self.take_chain(group, node, uses));
                self.start(Group {
                    anchor: Some(node),
                    members: members.unwrap_or_default(),
                    ..Group::default()
                });
            }
        }
        if matches!(node.op, Op::Reduce(_)) && uses.sole_reader(node.operands[0]).is_some() {
            self.take_prologue(node);
        }
    }

    /// Whether the back end accepts `members` as the epilogue of `anchor`.
    fn is_epilogue(&self, anchor: &Node, members: &[&Node]) -> bool {
        let graph = self.context.graph;
        let backend = self.context.backends.at(self.location_of(anchor));
        backend.accepts_epilogue(&EpilogueCandidate {
            graph,
            precision: self.context.precision,
            anchor,
            members,
            inputs: input_count(graph, members.iter().copied()).saturating_sub(1),
            result: graph.ty(members[members.len() - 1].results[0]).dtype,
        })
    }

    /// Whether `node` is in some group.
    pub fn contains(&self, node: &Node) -> bool {
        self.group_of.contains_key(&node.results[0])
    }

    /// The group whose result is that of `node`.
    pub fn rooted_at(&self, node: &Node) -> Option<&Group<'a>> {
        let group = &self.groups[*self.group_of.get(&node.results[0])?];
        (group.result() == node.results[0]).then_some(group)
    }

    /// Moves the group that makes the terms of `reduction` into the reduction's own.
    fn take_prologue(&mut self, reduction: &Node) {
        let Some(&terms) = self.group_of.get(&reduction.operands[0]) else {
            return;
        };
        let location = self.location_of(reduction);
        if self.context.backends.at(location).accepts_prologue()
            && self.groups[terms].anchor.is_none()
            && self.location_of(self.groups[terms].members[0]) == location
        {
            let own = self.group_of[&reduction.results[0]];
            let prologue = std::mem::take(&mut self.groups[terms].members);
            self.group_of
                .extend(prologue.iter().map(|member| (member.results[0], own)));
            self.groups[own].prologue = prologue;
        }
    }

    fn start(&mut self, group: Group<'a>) {
        for node in group.anchor.iter().chain(&group.members) {
            self.group_of.insert(node.results[0], self.groups.len());
        }
        self.groups.push(group);
    }

    /// The group that holds all readers of `node`'s result, if it is for the same location.
    fn group_of_readers(&self, node: &Node, uses: &Uses) -> Option<usize> {
        let result = node.results[0];
        let readers = uses.readers(result);
        let first = readers.first()?;
        let group = self.group_of.get(&first.results[0])?;
        let is_in_group = |reader: &&Node| {
            reader.op.is_elementwise() && self.group_of.get(&reader.results[0]) == Some(group)
        };
        (!uses.is_output(result)
            && readers.iter().all(is_in_group)
            && self.location_of(first) == self.location_of(node))
        .then_some(*group)
    }

    fn has_room(&self, group: usize, node: &Node) -> bool {
        let members = &self.groups[group].members;
        let with_node = members.iter().copied().chain([node]);
        members.len() < MAX_MEMBERS && input_count(self.context.graph, with_node) < MAX_OPERANDS
    }

    /// Removes from `group` the members that only continue `anchor`, such as its bias.
    fn take_chain(&mut self, group: usize, anchor: &Node, uses: &Uses<'a>) -> Vec<&'a Node> {
        let mut chain = Vec::new();
        let mut value = anchor.results[0];
        while let Some(reader) = uses.sole_reader(value) {
            let stands_alone = reader
                .operands
                .iter()
                .all(|other| *other == value || self.group_of.get(other) != Some(&group));
            value = reader.results[0];
            if !stands_alone
                || value == self.groups[group].result()
                || !self.is_epilogue(anchor, &[&chain[..], &[reader]].concat())
            {
                break;
            }
            self.groups[group]
                .members
                .retain(|member| member.results[0] != value);
            chain.push(reader);
        }
        chain
    }
}

/// The number of tensors that a fused expression of `members` reads.
fn input_count<'a>(graph: &Graph, members: impl Iterator<Item = &'a Node> + Clone) -> usize {
    let is_input = |value: &&Value| {
        graph.scalar(**value).is_none()
            && members.clone().all(|member| member.results[0] != **value)
    };
    members
        .clone()
        .flat_map(|member| &member.operands)
        .filter(is_input)
        .collect::<HashSet<_>>()
        .len()
}

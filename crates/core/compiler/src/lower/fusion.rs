//! Decides which nodes share a kernel.
//!
//! An elementwise node joins the group that holds all its readers, so no value is computed twice. A
//! matrix product or convolution whose readers are all in one group becomes that group's anchor,
//! and the group its epilogue. On a GPU a reduction can be an anchor too, and takes the group that
//! makes its terms as a prologue.

use std::collections::{HashMap, HashSet};

use schwann_cpu::{Instruction, MAX_OPERANDS};
use schwann_ir::{DType, Graph, Node, Op, Value};

use super::Uses;
use crate::Side;
use crate::precision::weight_behind;

/// What a kernel can read besides its output and an anchor's two operands.
const MAX_INPUTS: usize = MAX_OPERANDS - 3;
/// Keeps a formula's tiles within the second cache.
const MAX_MEMBERS: usize = 24;

/// What a node can be in a group.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Member,
    /// It needs so many more operands for itself.
    Anchor {
        reserved: usize,
    },
    Alone,
}

#[derive(Default)]
pub(super) struct Group<'a> {
    /// The elementwise nodes before the anchor, in order.
    pub prologue: Vec<&'a Node>,
    pub anchor: Option<&'a Node>,
    /// Those after it.
    pub members: Vec<&'a Node>,
}

impl Group<'_> {
    /// The value that it makes.
    pub fn result(&self) -> Value {
        self.members
            .last()
            .copied()
            .or(self.anchor)
            .expect("a group is not empty")
            .results[0]
    }
}

pub(super) struct Groups<'a> {
    groups: Vec<Group<'a>>,
    group_of: HashMap<Value, usize>,
}

impl<'a> Groups<'a> {
    /// Nodes of different sides stay apart.
    pub fn new(
        graph: &Graph,
        nodes: &[&'a Node],
        uses: &Uses<'a>,
        role: &dyn Fn(&Node) -> (Side, Role),
    ) -> Self {
        let mut this = Self {
            groups: Vec::new(),
            group_of: HashMap::new(),
        };
        let joinable = |this: &Self, node: &Node| {
            this.shared_by_readers(node, uses)
                .filter(|&group| role(this.groups[group].members[0]).0 == role(node).0)
        };
        for &node in nodes
            .iter()
            .rev()
            .filter(|node| role(node).1 == Role::Member)
        {
            match joinable(&this, node).filter(|&group| this.has_room(graph, group, node)) {
                Some(group) => {
                    this.groups[group].members.insert(0, node);
                    this.group_of.insert(node.results[0], group);
                }
                None => this.start(Group {
                    members: vec![node],
                    ..Group::default()
                }),
            }
        }

        // The sums wait in the output, so an epilogue must end in a type of their size.
        let is_word = |value: Value| graph.ty(value).dtype.size() == 4;
        for &node in nodes {
            let (_, Role::Anchor { reserved }) = role(node) else {
                continue;
            };
            let fits = |members: &[&Node]| {
                let result = members[members.len() - 1].results[0];
                is_word(result)
                    && input_count(graph, members.iter().copied()) + reserved <= MAX_INPUTS + 1
            };
            // A product of weights alone leaves the run, unless its epilogue holds it back.
            let is_frozen = |value| weight_behind(graph, value).is_some();
            let may_join = |&group: &usize| {
                !is_frozen(node.results[0]) || is_frozen(this.groups[group].result())
            };
            match joinable(&this, node).filter(may_join) {
                Some(group)
                    if this.groups[group].anchor.is_none() && fits(&this.groups[group].members) =>
                {
                    this.groups[group].anchor = Some(node);
                    this.group_of.insert(node.results[0], group);
                }
                Some(group) => {
                    let members = this.take_chain(group, node, uses, &fits);
                    this.start(Group {
                        anchor: Some(node),
                        members,
                        ..Group::default()
                    });
                }
                None => this.start(Group {
                    anchor: Some(node),
                    ..Group::default()
                }),
            }
            let terms = node.operands[0];
            if matches!(node.op, Op::Reduce(_)) && uses.sole_reader(terms).is_some() {
                this.take_prologue(node, &|member| role(member).0 == role(node).0);
            }
        }
        this
    }

    pub fn contains(&self, node: &Node) -> bool {
        self.group_of.contains_key(&node.results[0])
    }

    /// The group whose result is that of `node`.
    pub fn rooted_at(&self, node: &Node) -> Option<&Group<'a>> {
        let group = &self.groups[*self.group_of.get(&node.results[0])?];
        (group.result() == node.results[0]).then_some(group)
    }

    /// Moves the group that makes the terms of `reduction` into its own, if that has only members
    /// that `suit`.
    fn take_prologue(&mut self, reduction: &Node, suit: &dyn Fn(&Node) -> bool) {
        let Some(&terms) = self.group_of.get(&reduction.operands[0]) else {
            return;
        };
        if self.groups[terms].anchor.is_none() && suit(self.groups[terms].members[0]) {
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

    /// The group whose members are the only ones to need the result of `node`.
    fn shared_by_readers(&self, node: &Node, uses: &Uses) -> Option<usize> {
        let group_of = |reader: &&Node| {
            self.group_of
                .get(&reader.results[0])
                .filter(|_| reader.op.is_elementwise())
        };
        let mut groups = uses.readers(node.results[0]).iter().map(group_of);
        let first = groups.next()??;
        (!uses.is_output(node.results[0]) && groups.all(|group| group == Some(first)))
            .then_some(*first)
    }

    fn has_room(&self, graph: &Graph, group: usize, node: &Node) -> bool {
        let members = &self.groups[group].members;
        members.len() < MAX_MEMBERS
            && input_count(graph, members.iter().copied().chain([node])) < MAX_OPERANDS
    }

    /// Removes from `group` the members that only continue `anchor`, such as its bias.
    fn take_chain(
        &mut self,
        group: usize,
        anchor: &Node,
        uses: &Uses<'a>,
        fits: &dyn Fn(&[&Node]) -> bool,
    ) -> Vec<&'a Node> {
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
                || !fits(&[&chain[..], &[reader]].concat())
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

/// The operands that a formula of `members` reads.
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

/// Whether the CPU has a kernel for it.
pub(crate) fn fits_formula(graph: &Graph, node: &Node) -> bool {
    let dtypes: Vec<DType> = node
        .operands
        .iter()
        .map(|&operand| graph.ty(operand).dtype)
        .collect();
    node.op.is_elementwise() && Instruction::is_supported(&node.op, &dtypes)
}

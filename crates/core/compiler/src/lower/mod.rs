//! Lowering: turns the nodes of one segment into steps.
//!
//! Every value becomes a [`View`]. Reshapes, transposes, slices, windows and broadcasts only change
//! the view; a kernel that needs another layout gets a copy. Layouts spread forward: a convolution
//! writes its channels innermost, and what follows keeps the order that it finds.
//!
//! This module holds what is the same for all hardware. For each node that computes something it
//! calls the [`Backend`](crate::Backend), which emits steps through the [`SegmentBuilder`].
//!
//! In a segment for a device, the work on frozen weights is lowered for the host, into buffers of
//! its own. Hoisting then moves all of that into prepacks.

mod builder;
mod collective;
mod epilogue;
mod gemm;
mod layout;
mod movement;
mod narrow_weight;
mod padding;
mod strided;
mod uses;

use std::collections::{HashMap, HashSet};

pub use builder::SegmentBuilder;
pub(crate) use collective::collective_sequence;
pub use epilogue::Epilogue;
pub use gemm::{MatMulAxes, by_group, channels_last, conv_windows, with_channels_last};
pub use narrow_weight::NarrowWeight;
use schwann_ir::ops::Kind;
use schwann_ir::{Graph, Name, Node, Op, Value};
use schwann_plan::{Compute, Location, Segment, View};
pub use uses::Uses;

use crate::backend::can_lower;
use crate::device_assignment::Assignment;
use crate::fusion::{Fusion, Group};
use crate::{Backends, Precision};

/// What all segments of one graph are lowered with.
#[derive(Clone, Copy)]
pub(crate) struct GraphContext<'a> {
    pub graph: &'a Graph,
    pub backends: Backends<'a>,
    pub precision: &'a Precision,
    pub assignment: &'a Assignment<'a>,
    /// For the values of each state before and after a run, the index of that state.
    pub state: &'a HashMap<Value, usize>,
    /// The index of each variable among the state.
    pub variables: &'a HashMap<Name, usize>,
    /// For the result of each collective, its index among the collectives of its ranks.
    pub collectives: &'a HashMap<Value, usize>,
}

impl GraphContext<'_> {
    /// Where `node` is computed, if it is in a segment at `location`.
    pub fn location_of(&self, node: &Node, location: Location) -> Location {
        if self.assignment.is_frozen(node.results[0]) {
            Location::Host
        } else {
            location
        }
    }
}

/// The segment that computes `outputs` with `nodes`. Values that none of the nodes defines are its
/// inputs.
pub(crate) fn lower<'a>(
    context: GraphContext<'a>,
    location: Location,
    nodes: &[&'a Node],
    outputs: &[Value],
) -> Segment {
    let uses = Uses::new(nodes, outputs);
    let fusion = Fusion::new(context, location, nodes, &uses);
    let mut builder = SegmentBuilder::new(context, location, uses);
    let mut required = HashSet::new();
    for &node in nodes {
        for requirement in context.graph.requirements_of(node) {
            if required.insert(requirement.clone()) {
                let origin = node.origin.clone();
                builder.segment.requirements.push((requirement, origin));
            }
        }

        let result = node.results[0];
        let node_location = context.location_of(node, location);
        let view = match fusion.rooted_at(node) {
            Some(group) => {
                builder.attribute_to(result, group.nodes());
                builder.at(node_location, |builder| lower_group(builder, group))
            }
            None if fusion.contains(node) => continue,
            None if node.op.communicates() => {
                builder.attribute_to(result, [node]);
                builder.start_communication(node);
                continue;
            }
            None => {
                builder.attribute_to(result, [node]);
                builder.at(node_location, |builder| lower_node(builder, node))
            }
        };
        builder.define(result, view);
    }
    // No message may be left behind, even if only an empty step would have read it.
    for node in nodes {
        builder.finish_communication(node.results[0]);
    }
    builder.segment
}

fn lower_group(builder: &mut SegmentBuilder, group: &Group) -> View {
    let backend = builder.backend();
    let epilogue = builder.epilogue(group.anchor, &group.members, group.result());
    let Some(anchor) = group.anchor else {
        let output = builder.destination(epilogue.result, &epilogue.order(builder.graph()));
        let (expression, operands) = epilogue.attach(vec![output]);
        return builder.emit(Compute::Fused(expression), operands);
    };
    match &anchor.op {
        Op::Conv(conv) => backend.lower_conv(builder, anchor, conv, epilogue),
        Op::Reduce(reduce) => {
            let mut prologue = builder.epilogue(None, &group.prologue, anchor.operands[0]);
            if group.prologue.is_empty() {
                prologue.inputs.push(builder.operand(anchor, 0));
            }
            backend.lower_reduce(builder, reduce, prologue, epilogue)
        }
        _ => backend.lower_matmul(builder, anchor, epilogue),
    }
}

fn lower_node(builder: &mut SegmentBuilder, node: &Node) -> View {
    let backend = builder.backend();
    if matches!(node.op.kind(), Kind::Data | Kind::View | Kind::Copy) {
        builder.lower_movement(node)
    } else if !can_lower(backend, builder.graph(), node) {
        builder.lower_reference(node)
    } else if let Op::GroupedMatMul(_) = node.op {
        let epilogue = Epilogue {
            expression: Vec::new(),
            inputs: Vec::new(),
            result: node.results[0],
        };
        backend.lower_matmul(builder, node, epilogue)
    } else {
        backend.lower_node(builder, node)
    }
}

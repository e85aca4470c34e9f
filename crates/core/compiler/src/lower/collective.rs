//! Lowers collectives, sends and receives.
//!
//! A collective starts where its node stands, and finishes only when its result is first read. The
//! steps between the two overlap with the transfer.

use std::collections::HashMap;

use schwann_ir::{DType, Graph, Node, Op, Type, Value};
use schwann_plan::{Collective, CollectiveKind, Communication, Compute, View, row_major};

use super::SegmentBuilder;

/// For the result of each collective, its index among the collectives of the same ranks.
pub(crate) fn collective_sequence(graph: &Graph) -> HashMap<Value, usize> {
    let mut counts: HashMap<&[usize], usize> = HashMap::new();
    let mut sequence = HashMap::new();
    for node in graph.nodes() {
        if let Some(group) = node.op.group() {
            let count = counts.entry(&group.ranks).or_default();
            sequence.insert(node.results[0], *count);
            *count += 1;
        }
    }
    sequence
}

impl<'a> SegmentBuilder<'a> {
    /// Sends whatever `node` has to send.
    pub(super) fn start_communication(&mut self, node: &'a Node) {
        let result = node.results[0];
        if let Op::SendTo(send) = &node.op {
            let x = self.operand(node, 0);
            let token = self.destination(result, &[]);
            let send = Communication::Send {
                to: send.to,
                channel: send.channel.clone(),
            };
            let token = self.emit(Compute::Communication(send), vec![token, x]);
            self.define(result, token);
            return;
        }
        if let Some(collective) = self.collective(node) {
            let x = self.collective_operand(node, &collective);
            let token = self.temporary(&Type::new(DType::Bool, []));
            let start = Communication::Start(collective);
            self.emit(Compute::Communication(start), vec![token, x]);
        }
        self.in_flight.insert(result, node);
    }

    /// Waits for `value`, if it is the result of a collective or a receive that is in flight.
    pub(super) fn finish_communication(&mut self, value: Value) {
        let Some(node) = self.in_flight.remove(&value) else {
            return;
        };
        let reader = std::mem::take(&mut self.attribution);
        self.attribute_to(value, [node]);
        let output = match node.op {
            Op::AllReduce(_) => self.dense_destination(value),
            _ => self.destination(value, &row_major(self.graph().ty(value).rank())),
        };
        let mut operands = vec![output];
        let communication = if let Op::Receive(receive) = &node.op {
            Communication::Receive {
                from: receive.from,
                channel: receive.channel.clone(),
            }
        } else {
            let collective = self.collective(node).expect("all else in flight is one");
            operands.push(self.collective_operand(node, &collective));
            Communication::Finish(collective)
        };
        let output = self.emit(Compute::Communication(communication), operands);
        self.define(value, output);
        self.attribution = reader;
    }

    fn collective(&self, node: &Node) -> Option<Collective> {
        let kind = match &node.op {
            Op::AllReduce(_) => CollectiveKind::AllReduce,
            Op::AllGather(gather) => CollectiveKind::AllGather {
                axis: gather.axis,
                parts: gather.parts.clone(),
            },
            Op::ReduceScatter(scatter) => CollectiveKind::ReduceScatter {
                axis: scatter.axis,
                parts: scatter.parts.clone(),
            },
            Op::AllToAll(_) => CollectiveKind::AllToAll,
            Op::CollectiveBroadcast(_) => CollectiveKind::Broadcast,
            _ => return None,
        };
        Some(Collective {
            kind,
            group: node.op.group()?.clone(),
            sequence: self.context.collectives[&node.results[0]],
        })
    }

    fn collective_operand(&mut self, node: &Node, collective: &Collective) -> View {
        let x = self.operand(node, 0);
        if collective.kind == CollectiveKind::AllReduce {
            self.densify(&x)
        } else {
            x
        }
    }
}

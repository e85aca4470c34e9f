//! Lowers collectives to messages and sums.
//!
//! A collective sends where it stands, and receives only when its result is first read. The steps
//! between the two overlap with the transfer.

use std::collections::HashMap;

use schwann_comm::Channel;
use schwann_cpu::{Map, Transfer};
use schwann_ir::ops::Group;
use schwann_ir::{DType, Dim, Graph, Node, Op, Type, Value};

use super::Lowering;
use crate::view::row_major;
use crate::{Storage, View};

/// For the result of each collective.
pub(crate) type Channels = HashMap<Value, Channel>;

/// The ranks of a group know a collective by its turn among theirs.
pub(crate) fn channels(graph: &Graph) -> Channels {
    let mut turns: HashMap<&[usize], usize> = HashMap::new();
    let channels = graph.nodes().iter().filter_map(|node| {
        let ranks = &node.op.group()?.ranks;
        let turn = turns
            .entry(ranks)
            .and_modify(|turn| *turn += 1)
            .or_default();
        Some((node.results[0], Channel::of((ranks, *turn, node.op.name()))))
    });
    channels.collect()
}

/// Whether each rank of an all-reduce sums one part of `ty` and passes that on. That sends less,
/// and waits twice.
fn divides(group: &Group, ty: &Type) -> bool {
    const SMALL: usize = 4096;
    const FEW: usize = 4;
    ty.count().as_size().map_or(group.size() > FEW, |count| {
        count > SMALL && group.size() > 2
    })
}

/// The parts of `axis` of `x`, one after another.
fn cut(x: &View, axis: usize, lens: &[Dim]) -> Vec<View> {
    let part = |start: &mut Dim, len: &Dim| {
        Some(x.slice(axis, &std::mem::replace(start, &*start + len), len, 1))
    };
    lens.iter().scan(Dim::ZERO, part).collect()
}

fn entries(x: &View, group: &Group) -> Vec<View> {
    cut(x, 0, &vec![Dim::ONE; group.size()])
}

/// A part for each rank of the dense `x`.
fn pieces(x: &View, group: &Group) -> Vec<View> {
    let count = [Dim::product(&x.shape)];
    cut(
        &x.reshape(&count).expect("a dense view takes any shape"),
        0,
        &group.even_parts(&count[0]),
    )
}

/// Each starts with its next neighbour, so that not all send to one rank at once.
fn others(group: &Group) -> impl Iterator<Item = usize> {
    (1..group.size()).map(|step| (group.place + step) % group.size())
}

impl<'a> Lowering<'a> {
    /// Sends what `node` has to send.
    pub(super) fn start(&mut self, node: &'a Node) {
        let result = node.results[0];
        if let Op::SendTo(transmit) = &node.op {
            let x = self.operand(node, 0);
            let flag = self.destination(result, &[]);
            let flag = self.emit(
                Transfer::Send(transmit.to, Channel::of(&transmit.channel)),
                vec![flag, x],
            );
            return self.define(result, flag);
        }
        if let Some(group) = node.op.group() {
            let parts = self.outgoing(node, group);
            let channel = self.channels[&result];
            let speaks = group.place == 0 || !matches!(node.op, Op::CollectiveBroadcast(_));
            for peer in others(group).filter(|_| speaks) {
                self.send(group.ranks[peer], channel, &parts[peer]);
            }
        }
        self.awaited.insert(result, node);
    }

    /// Receives `value`, if that is still to do.
    pub(super) fn arrive(&mut self, value: Value) {
        let Some(node) = self.awaited.remove(&value) else {
            return;
        };
        let reader = (std::mem::take(&mut self.origins), self.shape.clone());
        let ty = self.graph.ty(value);
        self.attribute_to([node]);
        self.shape.clone_from(&ty.shape);
        let placed = self.destination(value, &row_major(ty.rank()));
        let view = match (&node.op, node.op.group()) {
            (Op::Receive(receive), _) => self.emit(
                Transfer::Receive(receive.from, Channel::of(&receive.channel)),
                vec![placed],
            ),
            (_, group) => self.finish(node, group.expect("it is a collective"), placed),
        };
        self.define(value, view);
        (self.origins, self.shape) = reader;
    }

    /// What this rank has for each of `group`, itself included.
    fn outgoing(&mut self, node: &Node, group: &Group) -> Vec<View> {
        let x = self.operand(node, 0);
        match &node.op {
            Op::AllReduce(_) if divides(group, self.graph.ty(node.results[0])) => {
                pieces(&self.densify(&x), group)
            }
            Op::ReduceScatter(scatter) => cut(&x, scatter.axis, &scatter.parts),
            Op::AllToAll(_) => entries(&x, group),
            _ => vec![x; group.size()],
        }
    }

    fn finish(&mut self, node: &Node, group: &Group, output: View) -> View {
        let ty = self.graph.ty(node.results[0]);
        let channel = self.channels[&node.results[0]];
        let own = self.outgoing(node, group).swap_remove(group.place);
        match &node.op {
            Op::AllReduce(_) if divides(group, ty) => {
                // All that write a buffer must come before all that read it.
                let output = if output.is_dense() {
                    output
                } else {
                    self.whole(Storage::Temporary, ty)
                };
                let sum = self.whole(Storage::Temporary, &ty.with_shape(own.shape.clone()));
                self.sum(group, channel, own, &sum);
                for peer in others(group) {
                    self.send(group.ranks[peer], channel, &sum);
                }
                self.collect(group, channel, &sum, pieces(&output, group));
                return output;
            }
            Op::AllGather(gather) => self.collect(
                group,
                channel,
                &own,
                cut(&output, gather.axis, &gather.parts),
            ),
            Op::AllToAll(_) => self.collect(group, channel, &own, entries(&output, group)),
            Op::CollectiveBroadcast(_) if group.place == 0 => self.copy(&output, &own),
            Op::CollectiveBroadcast(_) => {
                _ = self.emit(
                    Transfer::Receive(group.ranks[0], channel),
                    vec![output.clone()],
                )
            }
            _ => self.sum(group, channel, own, &output),
        }
        output
    }

    fn send(&mut self, to: usize, channel: Channel, x: &View) {
        let flag = self.whole(Storage::Temporary, &Type::new(DType::Bool, []));
        self.emit(Transfer::Send(to, channel), vec![flag, x.clone()]);
    }

    /// Fills the place of each rank with what that has sent.
    fn collect(&mut self, group: &Group, channel: Channel, own: &View, places: Vec<View>) {
        self.copy(&places[group.place], own);
        for peer in others(group) {
            self.emit(
                Transfer::Receive(group.ranks[peer], channel),
                vec![places[peer].clone()],
            );
        }
    }

    /// Adds what all ranks have sent, in their order, as it is taken out of their messages.
    fn sum(&mut self, group: &Group, channel: Channel, own: View, output: &View) {
        let ty = Type::new(own.dtype, own.shape.clone());
        let mut places = Vec::from_iter(0..group.size());
        // The first two terms commute, and a sum that starts with this rank's own needs no copy.
        if group.place == 1 {
            places.swap(0, 1);
        }
        let mut so_far = None;
        for (count, place) in (1..).zip(places) {
            let rank = group.ranks[place];
            let is_last = count == group.size();
            let mut next = || {
                if is_last {
                    output.clone()
                } else {
                    self.whole(Storage::Temporary, &ty)
                }
            };
            so_far = Some(match (so_far, place == group.place) {
                (None, true) => own.clone(),
                (None, false) => {
                    let first = next();
                    self.emit(Transfer::Receive(rank, channel), vec![first])
                }
                (Some(sum), is_own) => {
                    let operands = vec![next(), sum];
                    if is_own {
                        self.emit(Map::sum(ty.dtype), [operands, vec![own.clone()]].concat())
                    } else {
                        self.emit(Transfer::Accumulate(rank, channel), operands)
                    }
                }
            });
        }
        self.copy(output, &so_far.expect("a group has a rank"));
    }
}

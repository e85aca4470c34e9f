//! Runs collectives, sends and receives, as messages between pairs of ranks.
//!
//! Sums go in the order of the ranks, so threads and MPI give the same bits. A term is added
//! straight out of its message. A message holds its elements in row-major order.
#![allow(unsafe_code)]

use std::sync::Arc;

use schwann_comm::{Channel, Message, Rank};
use schwann_ir::ops::{BinaryFn, Group};
use schwann_ir::{Dim, Sizes};
use schwann_plan::{Collective, CollectiveKind, Communication, Compute, Instruction, Source};

use crate::RunError;
use crate::kernel::{BindContext, Job, KernelLibrary, Layout, Pointers, Work};

/// A communication step that is bound to its operands: a list of transfers for one thread.
pub(crate) struct CommunicationJob {
    rank: Option<Arc<Rank>>,
    channel: Channel,
    /// Whether the output is only a token to set.
    has_token: bool,
    transfers: Vec<Transfer>,
}

/// One copy or addition, with the message that it fills or reads.
struct Transfer {
    direction: Direction,
    /// The bytes in the message.
    len: usize,
    job: Box<dyn Job>,
    operands: Vec<Region>,
}

#[derive(Clone, Copy)]
enum Direction {
    Local,
    To(usize),
    From(usize),
}

/// Some elements of the step's output, of its input, or of a message.
#[derive(Clone)]
struct Region {
    memory: Memory,
    offset: isize,
    layout: Layout,
}

#[derive(Clone, Copy)]
enum Memory {
    Operand(usize),
    Message,
}

impl Region {
    fn operand(operands: &[Layout], index: usize) -> Self {
        Self {
            memory: Memory::Operand(index),
            offset: 0,
            layout: operands[index].clone(),
        }
    }

    /// A message for the elements of this region.
    fn message(&self) -> Self {
        Self {
            memory: Memory::Message,
            offset: 0,
            layout: Layout::dense(self.layout.dtype, &self.layout.shape),
        }
    }

    /// Consecutive parts of `axis`, of the given lengths.
    fn split(&self, axis: usize, lens: &[usize]) -> Vec<Self> {
        let total: usize = lens.iter().sum();
        assert_eq!(total, self.layout.shape[axis], "the parts make the axis");
        let mut parts = Vec::new();
        let mut offset = self.offset;
        for &len in lens {
            let mut part = Self {
                offset,
                ..self.clone()
            };
            part.layout.shape[axis] = len;
            parts.push(part);
            offset += len as isize * self.layout.strides[axis];
        }
        parts
    }

    /// One part of this dense region for each of `count` ranks.
    fn even_parts(&self, count: usize) -> Vec<Self> {
        assert!(self.layout.is_dense(), "an all-reduce has dense operands");
        let len = self.layout.count();
        let flat = Self {
            layout: Layout::dense(self.layout.dtype, &[len]),
            ..self.clone()
        };
        let start = |part: usize| len * part / count;
        let lens: Vec<usize> = (0..count)
            .map(|part| start(part + 1) - start(part))
            .collect();
        flat.split(0, &lens)
    }
}

/// Collects the transfers of one step.
struct Planner<'a> {
    kernels: &'a dyn KernelLibrary,
    sizes: &'a Sizes,
    transfers: Vec<Transfer>,
}

impl Planner<'_> {
    fn start(&mut self, collective: &Collective, x: &Region) {
        let group = &collective.group;
        if collective.kind == CollectiveKind::Broadcast && group.place != 0 {
            return;
        }
        let parts = self.outgoing(collective, x);
        for peer in peers(group) {
            self.send(group.ranks[peer], &parts[peer]);
        }
    }

    fn finish(&mut self, collective: &Collective, output: &Region, x: &Region) {
        let group = &collective.group;
        let own = self.outgoing(collective, x).swap_remove(group.place);
        match &collective.kind {
            CollectiveKind::AllReduce if is_two_phase(group, x) => {
                let parts = output.even_parts(group.size());
                self.sum(group, &parts[group.place], &own);
                for peer in peers(group) {
                    self.send(group.ranks[peer], &parts[group.place]);
                }
                self.gather(group, &parts);
            }
            CollectiveKind::AllReduce | CollectiveKind::ReduceScatter { .. } => {
                self.sum(group, output, &own);
            }
            CollectiveKind::AllGather { axis, parts } => {
                let parts = output.split(*axis, &self.lens(parts));
                self.copy(&parts[group.place], &own);
                self.gather(group, &parts);
            }
            CollectiveKind::AllToAll => {
                let parts = output.split(0, &vec![1; group.size()]);
                self.copy(&parts[group.place], &own);
                self.gather(group, &parts);
            }
            CollectiveKind::Broadcast if group.place == 0 => self.copy(output, &own),
            CollectiveKind::Broadcast => self.receive(group.ranks[0], output),
        }
    }

    /// What this rank has for each rank of the group, itself included.
    fn outgoing(&self, collective: &Collective, x: &Region) -> Vec<Region> {
        let ranks = collective.group.size();
        match &collective.kind {
            CollectiveKind::AllReduce if is_two_phase(&collective.group, x) => x.even_parts(ranks),
            CollectiveKind::ReduceScatter { axis, parts } => x.split(*axis, &self.lens(parts)),
            CollectiveKind::AllToAll => x.split(0, &vec![1; ranks]),
            CollectiveKind::AllReduce
            | CollectiveKind::AllGather { .. }
            | CollectiveKind::Broadcast => vec![x.clone(); ranks],
        }
    }

    fn lens(&self, parts: &[Dim]) -> Vec<usize> {
        let len = |part: &Dim| usize::try_from(part.eval(self.sizes)?).ok();
        let lens: Option<_> = parts.iter().map(len).collect();
        lens.expect("the operator's requirements have been checked")
    }

    /// Fills the part of each other rank with what that rank has sent.
    fn gather(&mut self, group: &Group, parts: &[Region]) {
        for peer in peers(group) {
            self.receive(group.ranks[peer], &parts[peer]);
        }
    }

    /// Adds `own` and what the other ranks have sent, in the order of the ranks.
    fn sum(&mut self, group: &Group, output: &Region, own: &Region) {
        let mut places: Vec<usize> = (0..group.size()).collect();
        // The first two terms commute, and a sum that starts with this rank's own needs no copy.
        if group.place == 1 {
            places.swap(0, 1);
        }
        let mut so_far = own;
        if places[0] != group.place {
            self.receive(group.ranks[places[0]], output);
            so_far = output;
        } else if group.size() == 1 {
            self.copy(output, own);
        }
        let dtype = output.layout.dtype;
        let add = Instruction::binary(BinaryFn::Add, dtype, Source::Operand(1), Source::Operand(2));
        let add = Compute::Fused(vec![add]);
        for &place in &places[1..] {
            if place == group.place {
                self.push(Direction::Local, &add, &[output, so_far, own]);
            } else {
                let from = Direction::From(group.ranks[place]);
                self.push(from, &add, &[output, so_far, &output.message()]);
            }
            so_far = output;
        }
    }

    fn send(&mut self, to: usize, x: &Region) {
        self.push(Direction::To(to), &Compute::Copy, &[&x.message(), x]);
    }

    fn receive(&mut self, from: usize, output: &Region) {
        self.push(
            Direction::From(from),
            &Compute::Copy,
            &[output, &output.message()],
        );
    }

    fn copy(&mut self, to: &Region, from: &Region) {
        self.push(Direction::Local, &Compute::Copy, &[to, from]);
    }

    fn push(&mut self, direction: Direction, compute: &Compute, operands: &[&Region]) {
        let layouts: Vec<Layout> = operands.iter().map(|own| own.layout.clone()).collect();
        let len = layouts[0].count() * layouts[0].dtype.size();
        // An empty message is neither sent nor waited for.
        if len == 0 {
            return;
        }
        let context = BindContext {
            threads: 1,
            sizes: self.sizes,
        };
        self.transfers.push(Transfer {
            direction,
            len,
            job: self.kernels.kernel(compute).bind(&layouts, context),
            operands: operands.iter().map(|&own| own.clone()).collect(),
        });
    }
}

/// Whether an all-reduce of `x` runs as a reduce-scatter and then an all-gather. That sends less,
/// and waits twice.
fn is_two_phase(group: &Group, x: &Region) -> bool {
    const SMALL: usize = 4096;
    group.size() > 2 && x.layout.count() > SMALL
}

/// The places of the other ranks, from the next one on, so that not all address one rank at once.
fn peers(group: &Group) -> impl Iterator<Item = usize> {
    (1..group.size()).map(|distance| (group.place + distance) % group.size())
}

fn channel_of(communication: &Communication) -> Channel {
    match communication {
        Communication::Start(own) | Communication::Finish(own) => {
            Channel::of((&own.group.ranks, own.sequence, own.kind.name()))
        }
        Communication::Send { channel, .. } | Communication::Receive { channel, .. } => {
            Channel::of(channel)
        }
    }
}

impl CommunicationJob {
    pub fn new(
        communication: &Communication,
        operands: &[Layout],
        sizes: &Sizes,
        kernels: &dyn KernelLibrary,
        rank: Option<&Arc<Rank>>,
    ) -> Self {
        let mut planner = Planner {
            kernels,
            sizes,
            transfers: Vec::new(),
        };
        let operand = |index| Region::operand(operands, index);
        match communication {
            Communication::Start(collective) => planner.start(collective, &operand(1)),
            Communication::Finish(collective) => {
                planner.finish(collective, &operand(0), &operand(1))
            }
            Communication::Send { to, .. } => planner.send(*to, &operand(1)),
            Communication::Receive { from, .. } => planner.receive(*from, &operand(0)),
        }
        Self {
            rank: rank.cloned(),
            channel: channel_of(communication),
            has_token: matches!(
                communication,
                Communication::Start(_) | Communication::Send { .. }
            ),
            transfers: planner.transfers,
        }
    }

    /// The bytes that the job sends to other ranks.
    pub fn sent(&self) -> usize {
        let is_sent = |transfer: &&Transfer| matches!(transfer.direction, Direction::To(_));
        self.transfers
            .iter()
            .filter(is_sent)
            .map(|transfer| transfer.len)
            .sum()
    }

    /// This rank, if it has such a `peer`.
    fn rank_with(&self, peer: usize) -> Result<&Rank, RunError> {
        let rank = self.rank.as_deref().filter(|rank| peer < rank.count());
        rank.ok_or_else(|| RunError::Ranks(format!("there is no rank {peer}")))
    }

    /// How much there is to do.
    pub fn work(&self) -> Work {
        let scratch = self.transfers.iter().map(|own| own.job.work().scratch);
        Work {
            chunks: 1,
            scratch: scratch.max().unwrap_or(0),
            flops: 0,
        }
    }

    /// Makes the transfers.
    ///
    /// # Safety
    /// As for the one chunk of a [`Job`].
    pub unsafe fn run(&self, operands: &Pointers, scratch: *mut u8) -> Result<(), RunError> {
        if self.has_token {
            // SAFETY: the output is one byte.
            unsafe { operands.0[0].write(1) };
        }
        for transfer in &self.transfers {
            let mut message = match transfer.direction {
                Direction::Local => None,
                Direction::To(_) => Some(Message::new(transfer.len)),
                Direction::From(peer) => {
                    let rank = self.rank_with(peer)?;
                    let received = rank.receive_exactly(peer, self.channel, transfer.len);
                    Some(received.map_err(|error| RunError::Ranks(error.to_string()))?)
                }
            };
            let mut pointers = Pointers::NULL;
            for (pointer, region) in pointers.0.iter_mut().zip(&transfer.operands) {
                *pointer = match (region.memory, &mut message) {
                    (Memory::Operand(index), _) => operands.0[index].wrapping_offset(region.offset),
                    (Memory::Message, Some(message)) => message.as_mut_ptr(),
                    (Memory::Message, None) => unreachable!("a local transfer has no message"),
                };
            }
            for chunk in 0..transfer.job.work().chunks {
                // SAFETY: each region lies within its operand or is the whole message, with the
                // layout that the job was bound for. Only a sum reads its output, in place. The
                // scratch is enough for every transfer.
                unsafe { transfer.job.run(chunk, &pointers, scratch)? };
            }
            if let (Direction::To(peer), Some(message)) = (transfer.direction, message) {
                self.rank_with(peer)?.send(peer, self.channel, message);
            }
        }
        Ok(())
    }
}

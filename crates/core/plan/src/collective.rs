//! Communication between ranks. The plan says what is exchanged; the runtime picks the algorithm.

use schwann_ir::ops::Group;
use schwann_ir::{Dim, Name};

/// A step that involves other ranks. It must happen exactly once in each run.
///
/// A collective is split in two, so that the steps between its halves overlap with the transfer.
#[derive(Clone, Debug, PartialEq, Hash)]
pub enum Communication {
    /// Sends what the others need of operand 1, without waiting. The output is a `bool[]` token.
    Start(Collective),
    /// Waits for the others and writes the result. Operand 1 is the same as at the start.
    Finish(Collective),
    /// Sends operand 1 to one rank, without waiting. The output is a `bool[]` token.
    Send {
        /// The receiving rank.
        to: usize,
        /// Messages on one channel keep their order.
        channel: Name,
    },
    /// Waits for the output to come from one rank.
    Receive {
        /// The sending rank.
        from: usize,
        /// The channel of the matching send.
        channel: Name,
    },
}

impl Communication {
    pub(crate) fn name(&self) -> String {
        match self {
            Self::Start(collective) => format!("{}_start", collective.kind.name()),
            Self::Finish(collective) => collective.kind.name().into(),
            Self::Send { .. } => "send".into(),
            Self::Receive { .. } => "receive".into(),
        }
    }
}

/// One collective operation, as one rank sees it.
#[derive(Clone, Debug, PartialEq, Hash)]
pub struct Collective {
    /// What it does.
    pub kind: CollectiveKind,
    /// The ranks that take part.
    pub group: Group,
    /// Its index among the graph's collectives of these ranks, by which they match their messages.
    pub sequence: usize,
}

/// What a [`Collective`] does. Each kind means what the operator of that name means.
#[derive(Clone, Debug, PartialEq, Hash)]
pub enum CollectiveKind {
    /// Sums the operands of all ranks, in the order of the ranks. The operand and the result are
    /// dense.
    AllReduce,
    /// Joins the operands of all ranks.
    AllGather {
        /// The axis to join along.
        axis: usize,
        /// The length of each rank's part.
        parts: Vec<Dim>,
    },
    /// Gives each rank one part of the sum.
    ReduceScatter {
        /// The axis to cut.
        axis: usize,
        /// The length of each rank's part.
        parts: Vec<Dim>,
    },
    /// Sends each entry of the first axis to the rank at that place.
    AllToAll,
    /// Gives all ranks the operand of the first.
    Broadcast,
}

impl CollectiveKind {
    /// The usual name of the operation.
    pub fn name(&self) -> &'static str {
        match self {
            Self::AllReduce => "all_reduce",
            Self::AllGather { .. } => "all_gather",
            Self::ReduceScatter { .. } => "reduce_scatter",
            Self::AllToAll => "all_to_all",
            Self::Broadcast => "broadcast",
        }
    }
}

//! Tensor parallelism: runs one model on several ranks, each with its shard of the weights.
//!
//! Rank 0 *leads*: it has the caller, and tells the others what to compile and what to run. They
//! *follow* in the same way whether they are threads of its process or processes of an MPI job.

mod command;
#[cfg_attr(not(feature = "llm"), path = "no_kv_cache.rs")]
mod kv_cache;
mod member;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};

use command::Command;
pub(crate) use command::Paging;
use member::Member;
use schwann_artifact::Definition;
use schwann_comm::Rank;
use schwann_ir::{Datum, Graph, Sizes};
use schwann_runtime::{Executable, ExecutionContext, RunControl, RunError, Store};

use crate::error::Cause;
use crate::{Error, Options};

/// Rank 0 of a model.
pub(crate) struct Leader {
    pub context: ExecutionContext,
    rank: Arc<Rank>,
    /// The leader's own shard. Its lock keeps the ranks to one command at a time.
    member: Mutex<Member>,
    /// The followers' threads. Under MPI there are none.
    threads: Vec<JoinHandle<()>>,
    /// The process that has those threads, which do not survive a fork.
    process_id: u32,
}

/// A graph that all ranks have compiled.
pub(crate) struct ShardedGraph {
    pub leader: Arc<Leader>,
    graph_id: usize,
    /// The leader's shard of the graph.
    pub graph: Graph,
}

impl Leader {
    /// Starts the followers. In an MPI job, the other ranks follow from here until rank 0 ends, and
    /// then end their process.
    pub(crate) fn new(
        definition: &Definition,
        whole: Store,
        options: &Options,
        context: &ExecutionContext,
    ) -> Result<Arc<Self>, Error> {
        static HAS_MODEL: AtomicBool = AtomicBool::new(false);
        let degree = options.degree();
        let mut contexts = options.rank_contexts(context, degree)?;
        let rank = contexts[0].rank.clone().expect("there are several ranks");
        if rank.count() != degree {
            return Err(Cause::OtherDegree {
                degree,
                ranks: rank.count(),
            }
            .into());
        }
        if contexts.len() == 1 && HAS_MODEL.swap(true, Ordering::Relaxed) {
            return Err(Cause::SecondModel.into());
        }
        let member = |context: ExecutionContext| Member::new(context, whole.clone(), definition);
        let context = contexts.remove(0);
        let own = member(context.clone());
        let followers: Vec<_> = contexts.into_iter().map(member).collect();
        drop(whole);
        if rank.index() > 0 {
            own.follow().map_err(Cause::Ranks)?;
            std::process::exit(0);
        }
        // A follower's failures reach the leader as messages.
        let spawn = |follower: Member| {
            thread::Builder::new()
                .name("schwann-rank".into())
                .spawn(move || _ = follower.follow())
        };
        let mut leader = Self {
            context,
            rank,
            member: own.into(),
            threads: Vec::new(),
            process_id: std::process::id(),
        };
        for follower in followers {
            leader
                .threads
                .push(spawn(follower).map_err(Cause::NoThread)?);
        }
        Ok(leader.into())
    }

    pub(crate) fn degree(&self) -> usize {
        self.rank.count()
    }

    /// Whether this process has all ranks.
    pub(crate) fn has_all_ranks(&self) -> bool {
        !self.threads.is_empty()
    }

    /// The leader's shard of the weights.
    pub(crate) fn store(&self) -> Store {
        self.member().own.clone()
    }

    /// Has all ranks compile their shards of `graph`.
    pub(crate) fn compile(
        self: &Arc<Self>,
        graph: &Graph,
    ) -> Result<(ShardedGraph, Executable), Error> {
        let mut member = self.member();
        let (graph, executable) = self.rank.round(|| {
            self.broadcast(&Command::Compile(graph.to_string()));
            member.compile(graph)
        })?;
        Ok((
            ShardedGraph {
                leader: self.clone(),
                graph_id: member.compiled,
                graph,
            },
            executable,
        ))
    }

    fn broadcast(&self, command: &Command) {
        let bytes = command.encode();
        for peer in self.rank.others() {
            self.rank.send(peer, command::channel(), bytes[..].into());
        }
    }

    fn member(&self) -> MutexGuard<'_, Member> {
        self.member.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl ShardedGraph {
    /// Runs the graph on all ranks. `own` is the leader's executable.
    pub(crate) fn run(
        &self,
        own: &Executable,
        inputs: &[Datum],
        sizes: &Sizes,
        control: RunControl,
        paging: Paging,
    ) -> Result<Vec<Datum>, RunError> {
        let leader = &self.leader;
        if leader.process_id != std::process::id() {
            return Err(RunError::Ranks(
                "its other ranks did not survive the fork; open the model in this process".into(),
            ));
        }
        let _one_command_at_a_time = leader.member();
        let values = command::symbols(&self.graph)
            .map(|symbol| sizes.get(symbol))
            .collect();
        leader.rank.round(|| {
            leader.broadcast(&Command::Run {
                graph_id: self.graph_id,
                inputs: inputs.to_vec(),
                sizes: values,
                paging,
            });
            own.run_with(inputs, sizes, control)
        })
    }
}

impl Drop for Leader {
    fn drop(&mut self) {
        if self.has_all_ranks() && self.process_id == std::process::id() {
            self.rank.leave();
            for thread in self.threads.drain(..) {
                _ = thread.join();
            }
        }
    }
}

//! The arguments that divide training among ranks, and the threads of the ranks of one process.

use std::num::NonZeroUsize;
use std::sync::OnceLock;
use std::thread;

use anyhow::{Context, Result, ensure};
use clap::Args;
use schwann_compiler::TensorPlan;
use schwann_runtime::ExecutionContext;
use schwann_train::{Mesh, Parallelism};

use crate::UsageError;
use crate::running::parse_count;

#[derive(Args)]
#[command(next_help_heading = "Ranks")]
pub struct ParallelArguments {
    /// The ranks that share each layer
    #[arg(long, value_name = "N", default_value = "1", value_parser = parse_count)]
    pub tp_degree: NonZeroUsize,
    /// The stages of a pipeline, through which the batches of an update follow one another
    #[arg(long, value_name = "N", default_value = "1", value_parser = parse_count)]
    pub pp_degree: NonZeroUsize,
    /// The ranks that divide each batch [default: as many as an MPI job leaves over, or 1]
    #[arg(long, value_name = "N", value_parser = parse_count)]
    pub dp_degree: Option<NonZeroUsize>,
    /// Let those divide the optimizer's state too
    #[arg(long)]
    pub zero1: bool,
    /// Let the ranks that share a layer divide the tokens between layers
    #[arg(long)]
    pub sequence_parallel: bool,
}

impl ParallelArguments {
    /// Unless an MPI job has more.
    pub fn ranks(&self) -> usize {
        [Some(self.tp_degree), Some(self.pp_degree), self.dp_degree]
            .into_iter()
            .flatten()
            .fold(1, |all, own| own.get().saturating_mul(all))
    }

    /// For rank `own` of `count`.
    pub fn mesh(&self, own: usize, count: usize) -> Result<Mesh> {
        let agrees = self.dp_degree.is_none() || count == self.ranks();
        ensure!(
            agrees,
            UsageError(format!(
                "the job has {count} processes, but the three degrees multiply to {}",
                self.ranks()
            ))
        );
        let plan = TensorPlan {
            splits_tokens: self.sequence_parallel,
            ..TensorPlan::default()
        };
        let parallelism = Parallelism {
            tensor: self.tp_degree.get(),
            plan,
            pipeline: self.pp_degree.get(),
            divides_optimizer: self.zero1,
        };
        Mesh::new(parallelism, own, count)
            .map_err(|error| anyhow::anyhow!(UsageError(error.to_string())))
    }
}

/// The rank of `host`, and the number of ranks in its job.
pub fn place_of(host: &ExecutionContext) -> [usize; 2] {
    host.rank
        .as_ref()
        .map_or([0, 1], |rank| [rank.index(), rank.count()])
}

/// Does the `first` work for the first of the `hosts` on this thread, and `other` for each of the
/// others on a thread of its own. The first failure is the cause of any later ones.
pub fn on_each<T>(
    hosts: Vec<ExecutionContext>,
    first: impl FnOnce(&ExecutionContext) -> Result<T>,
    other: impl Fn(&ExecutionContext) -> Result<T> + Sync,
) -> Result<T> {
    let failure = OnceLock::new();
    let mut hosts = hosts.into_iter();
    let own = hosts.next().expect("a process has a rank");
    let outcome = thread::scope(|scope| {
        // A rank leaves when its host is dropped, after any failure has been recorded.
        let failure = &failure;
        let other = &other;
        let work =
            move |host: ExecutionContext| _ = other(&host).map_err(|error| failure.set(error));
        let spawned = hosts.try_for_each(|host| {
            thread::Builder::new()
                .spawn_scoped(scope, move || work(host))
                .map(drop)
        });
        drop(hosts);
        let own = own;
        spawned
            .context("cannot start the thread of a rank")
            .and_then(|()| first(&own))
            .map_err(|error| failure.set(error))
            .ok()
    });
    failure
        .into_inner()
        .map_or_else(|| Ok(outcome.expect("it has not failed")), Err)
}

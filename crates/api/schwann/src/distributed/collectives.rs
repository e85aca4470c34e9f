//! Times collectives, as nccl-tests does.

use std::time::Instant;

use schwann_comm::{Message, Rank};
use schwann_compiler::Precision;
use schwann_ir::ops::{
    AllGather, AllReduce, AllToAll, CollectiveBroadcast, Group, Receive, ReduceScatter, SendTo,
};
use schwann_ir::{Builder, DType, Datum, Dim, Graph, Sizes, Tensor, Type, TypeError};
use schwann_runtime::{Executable, ExecutionContext, RunControl, RunError, Store};
use serde::Serialize;

use super::on_each_rank;
use crate::error::Cause;
use crate::{Error, ErrorKind, Options};

/// A pattern of communication among all ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Collective {
    /// Every rank gets the sum of all ranks' tensors.
    AllReduce,
    /// Every rank gets the concatenation of all ranks' tensors.
    AllGather,
    /// Each rank gets one shard of the sum of all ranks' tensors.
    ReduceScatter,
    /// Each rank gets one shard of every rank's tensor.
    AllToAll,
    /// Every rank gets the tensor of rank 0.
    Broadcast,
    /// Each rank sends its tensor to the next, in a ring.
    SendReceive,
}

/// Times one collective on `float32` tensors, compiled and run as it would be in a model.
///
/// ```
/// use schwann::distributed::{Collective, CollectiveBenchmark};
///
/// let benchmark = CollectiveBenchmark::new(Collective::AllReduce).check(true);
/// let timings = benchmark.run(&[1 << 10, 1 << 16])?;
/// assert_eq!(timings[0].bytes, 1 << 10);
/// # Ok::<(), schwann::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct CollectiveBenchmark {
    collective: Collective,
    ranks: usize,
    warmup: usize,
    runs: usize,
    check: bool,
}

/// The speed of a collective at one size.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CollectiveTiming {
    /// The size of the whole tensor, rounded so that the ranks can divide it.
    pub bytes: usize,
    /// The elements of the whole tensor.
    pub count: usize,
    /// The median, over the runs, of the slowest rank's time.
    pub seconds: f64,
    /// The algorithm bandwidth: the size over the time.
    pub algbw_gb_per_second: f64,
    /// The bus bandwidth: what each rank must send, over the time. Compare it with a link's speed.
    pub busbw_gb_per_second: f64,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum BenchmarkError {
    #[error("a collective needs two ranks or more")]
    OneRank,
    #[error(transparent)]
    Run(RunError),
    #[error("rank {rank} got a wrong result for {bytes} bytes")]
    WrongResult { rank: usize, bytes: usize },
}

impl BenchmarkError {
    pub(crate) fn kind(&self) -> ErrorKind {
        match self {
            Self::OneRank => ErrorKind::Option,
            Self::Run(_) | Self::WrongResult { .. } => ErrorKind::System,
        }
    }
}

impl From<BenchmarkError> for Error {
    fn from(error: BenchmarkError) -> Self {
        Cause::Collective(error).into()
    }
}

impl CollectiveBenchmark {
    /// A benchmark of `collective` with the default settings.
    pub fn new(collective: Collective) -> Self {
        Self {
            collective,
            ranks: 2,
            warmup: 5,
            runs: 20,
            check: false,
        }
    }

    /// The number of ranks to start as threads of this process; 2 by default. In an MPI
    /// [job](super::job), the ranks are its processes instead.
    pub fn ranks(self, ranks: usize) -> Self {
        Self { ranks, ..self }
    }

    /// The number of untimed runs at each size; 5 by default.
    pub fn warmup(self, warmup: usize) -> Self {
        Self { warmup, ..self }
    }

    /// The number of timed runs at each size; 20 by default, and at least 1.
    pub fn runs(self, runs: usize) -> Self {
        Self {
            runs: runs.max(1),
            ..self
        }
    }

    /// Whether to fail unless every rank gets the right result in every run.
    pub fn check(self, check: bool) -> Self {
        Self { check, ..self }
    }

    /// Times the collective at each of the `sizes`, in bytes. Every process of an MPI job must make
    /// the same call.
    pub fn run(&self, sizes: &[usize]) -> Result<Vec<CollectiveTiming>, Error> {
        let options = Options::new();
        let contexts = options.rank_contexts(&options.context()?, self.ranks)?;
        let measure = |context: &ExecutionContext| {
            let rank = context.rank.as_ref().ok_or(BenchmarkError::OneRank)?;
            let _placement = context.placement.enter();
            sizes
                .iter()
                .map(|&size| self.time(context, rank, size))
                .collect()
        };
        on_each_rank(contexts, measure, measure)
    }

    fn time(
        &self,
        context: &ExecutionContext,
        rank: &Rank,
        size: usize,
    ) -> Result<CollectiveTiming, Error> {
        let case = Case {
            collective: self.collective,
            rank: rank.index(),
            ranks: rank.count(),
            shard_len: (size / size_of::<f32>() / rank.count()).max(1),
        };
        let count = case.ranks * case.shard_len;
        let bytes = count * size_of::<f32>();
        let graph = case.graph().map_err(Cause::Invalid)?;
        let plan = context.plan(&graph, &Precision::default());
        let executable = Executable::new(plan, &mut Store::default(), context.clone())
            .map_err(BenchmarkError::Run)?;
        let inputs = [Datum::Tensor(case.input())];
        let expected = self.check.then(|| case.expected());

        let mut times = Vec::new();
        for _ in 0..self.warmup.saturating_add(self.runs) {
            rank.exchange("ready", &[]).map_err(Cause::Ranks)?;
            // In a model the result goes into memory that has been used before.
            let mut buffers: Vec<_> = graph
                .outputs()
                .iter()
                .map(|_| Some(Box::new(Message::new(size.max(bytes))) as _))
                .collect();
            let start = Instant::now();
            let control = RunControl {
                outputs: &mut buffers,
                ..RunControl::default()
            };
            let outputs = executable
                .run_with(&inputs, &Sizes::default(), control)
                .map_err(BenchmarkError::Run)?;
            times.push(slowest(rank, start.elapsed().as_secs_f64())?);
            if let Some(expected) = &expected {
                let result = outputs[outputs.len() - 1].tensor();
                let result = result
                    .map_err(|error| BenchmarkError::Run(error.into()))?
                    .to_vec::<f32>();
                if result.map_err(Cause::Tensor)? != *expected {
                    let rank = case.rank;
                    return Err(BenchmarkError::WrongResult { rank, bytes }.into());
                }
            }
        }

        let timed = &mut times[self.warmup..];
        timed.sort_by(f64::total_cmp);
        let seconds = timed[timed.len() / 2];
        let algbw_gb_per_second = bytes as f64 / seconds / 1e9;
        Ok(CollectiveTiming {
            bytes,
            count,
            seconds,
            algbw_gb_per_second,
            busbw_gb_per_second: algbw_gb_per_second * case.bus_factor(),
        })
    }
}

/// The largest of all ranks' `seconds`.
fn slowest(rank: &Rank, seconds: f64) -> Result<f64, Cause> {
    let messages = rank
        .exchange("time", &seconds.to_le_bytes())
        .map_err(Cause::Ranks)?;
    Ok(messages
        .iter()
        .map(|message| f64::from_le_bytes(message.as_chunks().0[0]))
        .fold(0.0, f64::max))
}

/// One rank's part in a collective of one size. The whole tensor is `[ranks, shard_len]`.
struct Case {
    collective: Collective,
    rank: usize,
    ranks: usize,
    shard_len: usize,
}

impl Case {
    fn input_shape(&self) -> [usize; 2] {
        match self.collective {
            Collective::AllGather => [1, self.shard_len],
            _ => [self.ranks, self.shard_len],
        }
    }

    fn input(&self) -> Tensor {
        let shape = self.input_shape();
        let values = (0..shape.iter().product()).map(|index| input_element(self.rank, index));
        Tensor::new(&shape, values.collect()).expect("the values fill the shape")
    }

    fn previous_rank(&self) -> usize {
        (self.rank + self.ranks - 1) % self.ranks
    }

    /// A graph whose last output is the collective's result.
    fn graph(&self) -> Result<Graph, TypeError> {
        let builder = Builder::new();
        let ty = Type::new(DType::F32, self.input_shape().map(Dim::from));
        let x = builder.input("x", ty.clone());
        let group = Group {
            ranks: (0..self.ranks).collect(),
            place: self.rank,
        };
        let axis = 0;
        let parts = vec![Dim::ONE; self.ranks];
        let result = match self.collective {
            Collective::AllReduce => builder.apply(AllReduce { group }, &[x]),
            Collective::AllGather => builder.apply(AllGather { group, axis, parts }, &[x]),
            Collective::ReduceScatter => builder.apply(ReduceScatter { group, axis, parts }, &[x]),
            Collective::AllToAll => builder.apply(AllToAll { group }, &[x]),
            Collective::Broadcast => builder.apply(CollectiveBroadcast { group }, &[x]),
            Collective::SendReceive => {
                let send = SendTo {
                    to: (self.rank + 1) % self.ranks,
                    channel: "ring".into(),
                };
                let receive = Receive {
                    from: self.previous_rank(),
                    channel: "ring".into(),
                    ty,
                };
                builder.output("sent", builder.apply(send, &[x]));
                builder.apply(receive, &[])
            }
        };
        builder.output("result", result);
        builder.finish()
    }

    fn expected(&self) -> Vec<f32> {
        let shard_len = self.shard_len;
        let own_shard = self.rank * shard_len;
        let sum = |index| (0..self.ranks).map(|rank| input_element(rank, index)).sum();
        let element = |index: usize| match self.collective {
            Collective::AllReduce => sum(index),
            Collective::AllGather => input_element(index / shard_len, index % shard_len),
            Collective::ReduceScatter => sum(own_shard + index),
            Collective::AllToAll => input_element(index / shard_len, own_shard + index % shard_len),
            Collective::Broadcast => input_element(0, index),
            Collective::SendReceive => input_element(self.previous_rank(), index),
        };
        let len = match self.collective {
            Collective::ReduceScatter => shard_len,
            _ => self.ranks * shard_len,
        };
        (0..len).map(element).collect()
    }

    /// The least that a rank has to send, as a multiple of the whole tensor.
    fn bus_factor(&self) -> f64 {
        let other_shards = 1.0 - 1.0 / self.ranks as f64;
        match self.collective {
            Collective::AllReduce => 2.0 * other_shards,
            Collective::AllGather | Collective::ReduceScatter | Collective::AllToAll => {
                other_shards
            }
            Collective::Broadcast | Collective::SendReceive => 1.0,
        }
    }
}

/// The element at `index` of the input of `rank`. Sums of these are exact.
fn input_element(rank: usize, index: usize) -> f32 {
    ((index * 7 + rank * 131) % 1009) as f32
}

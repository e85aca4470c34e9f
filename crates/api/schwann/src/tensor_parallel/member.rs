//! One rank of a model: its shard of the weights, and a follower's command loop.

use std::collections::BTreeMap;
use std::sync::Arc;

use schwann_artifact::Definition;
use schwann_comm::Rank;
use schwann_compiler::{Precision, Sharded, TensorPlan, TensorShard, shard};
use schwann_ir::ops::{Group, Param, Variant};
use schwann_ir::{EvalError, Graph, Name, Sizes, Tensor};
use schwann_runtime::counters::{Charge, MemoryCategory};
use schwann_runtime::{Executable, ExecutionContext, RunControl, RunError, Store};

use super::command::{self, Command};
use super::kv_cache::FollowerCache;
use crate::Error;
use crate::error::Cause;

pub(super) struct Member {
    context: ExecutionContext,
    rank: Arc<Rank>,
    precision: Precision,
    /// The unsharded weights, mostly a mapped file. A language model needs one graph only, and then
    /// drops them.
    whole: Option<Store>,
    /// This rank's shards of the weights.
    pub own: Store,
    shards: BTreeMap<Name, TensorShard>,
    /// A hash of the precision and of a sample of each weight, which all ranks must agree on.
    fingerprint: blake3::Hash,
    /// The graph_id of graphs compiled so far, failed ones included. It is the id of the last.
    pub compiled: usize,
}

/// What only a follower keeps.
#[derive(Default)]
struct FollowerState {
    programs: BTreeMap<usize, (Graph, Executable)>,
    cache: FollowerCache,
    weights: Option<Charge>,
}

impl Member {
    pub(crate) fn new(context: ExecutionContext, whole: Store, definition: &Definition) -> Self {
        let rank = context.rank.clone().expect("it is one of several ranks");
        let precision = definition.precision.clone();
        let mut hasher = blake3::Hasher::new();
        hasher.update(format!("{precision:?}").as_bytes());
        for bytes in whole
            .table
            .weights
            .values()
            .map(|weight| weight.tensor.bytes())
        {
            for part in bytes.chunks(bytes.len().div_ceil(4).max(1)) {
                hasher.update(&part[..part.len().min(256)]);
            }
        }
        Self {
            context,
            rank,
            precision,
            fingerprint: hasher.finalize(),
            whole: Some(whole),
            own: Store::default(),
            shards: BTreeMap::new(),
            compiled: 0,
        }
    }

    /// Compiles this rank's shard of `graph`, and waits until all ranks have done so.
    pub(crate) fn compile(&mut self, graph: &Graph) -> Result<(Graph, Executable), Error> {
        self.compiled += 1;
        let _on_its_cores = self.context.placement.enter();
        let group = Group {
            ranks: (0..self.rank.count()).collect(),
            place: self.rank.index(),
        };
        let sharded = shard(graph, &group, &TensorPlan::default()).map_err(Cause::Invalid)?;
        if sharded.shards.is_empty() && self.compiled == 1 {
            return Err(Cause::NothingToSplit.into());
        }
        self.take_shares(&sharded).map_err(Cause::Prepare)?;
        self.whole.take_if(|_| !graph.state().is_empty());
        let plan = self.context.plan(&sharded.graph, &self.precision);
        let executable =
            Executable::new(plan, &mut self.own, self.context.clone()).map_err(Cause::Prepare)?;
        if let Some(other) = self
            .rank
            .first_differing_rank("compiled", self.fingerprint.as_bytes())
            .map_err(Cause::Ranks)?
        {
            return Err(Cause::OtherModel(other).into());
        }
        Ok((sharded.graph, executable))
    }

    /// Cuts this rank's shards out of the whole weights. If it has the right ones already, it keeps
    /// them with their packed copies.
    fn take_shares(&mut self, Sharded { graph, shards }: &Sharded) -> Result<(), RunError> {
        let params: Vec<&Param> = graph
            .all_nodes()
            .into_iter()
            .filter_map(|node| Param::of(&node.op))
            .collect();
        if params.iter().all(|Param { name, .. }| {
            self.own.table.weights.contains_key(name) && self.shards.get(name) == shards.get(name)
        }) {
            return Ok(());
        }
        let own = |&Param { name, ty, .. }: &&Param| {
            let whole = self
                .whole
                .as_ref()
                .ok_or_else(|| EvalError::MissingWeight(name.clone()))?;
            let plain = whole.plain(name, self.context.machine)?;
            let shape = ty.eval_shape(&Sizes::default())?;
            let mut own = shards
                .get(name)
                .map_or(plain.clone(), |share| share.taken_from(&plain, &shape));
            // A weight that had to be unpacked would otherwise stay whole in memory.
            if whole.table.weights[name].order.is_some() {
                own = Tensor::from_bytes(own.dtype(), &shape, own.bytes().to_vec())
                    .expect("it has that shape");
            }
            Ok((name.clone(), own))
        };
        self.own = Store::borrowing(params.iter().map(own).collect::<Result<_, RunError>>()?);
        self.shards.clone_from(shards);
        Ok(())
    }

    /// Executes the leader's commands until the leader ends. The leader hears of a command that
    /// fails, and the next may well succeed.
    pub(crate) fn follow(mut self) -> Result<(), schwann_comm::Error> {
        let rank = self.rank.clone();
        let mut follower = FollowerState::default();
        let _on_its_cores = self.context.placement.enter();
        while let Some(message) = rank.listen(0, command::channel())? {
            _ = rank.round(|| {
                self.execute(
                    Command::decode(&message).ok_or("it runs another release of schwann")?,
                    &mut follower,
                )
            });
        }
        Ok(())
    }

    fn execute(
        &mut self,
        command: Command,
        follower: &mut FollowerState,
    ) -> Result<(), Box<dyn std::error::Error>> {
        match command {
            Command::Compile(text) => {
                let program = self.compile(&Graph::parse(&text)?)?;
                let weights = follower
                    .weights
                    .get_or_insert_with(|| self.context.meter.charge(MemoryCategory::Weights));
                weights.raise_to(Store::bytes_read(program.1.plan()).total());
                follower.programs.insert(self.compiled, program);
            }
            Command::Run {
                graph_id,
                inputs,
                sizes: values,
                paging,
            } => {
                let (graph, executable) = follower
                    .programs
                    .get(&graph_id)
                    .ok_or("it lacks that graph")?;
                let mut sizes = Sizes::default();
                for (symbol, value) in command::symbols(graph).zip(values) {
                    if let Some(own) = value {
                        sizes.set(symbol, own);
                    }
                }
                executable.run_with(
                    &inputs,
                    &sizes,
                    RunControl {
                        state: &mut follower.cache.state(graph, paging)?,
                        ..RunControl::default()
                    },
                )?;
            }
        }
        Ok(())
    }
}

//! Turns options and the environment into the device, the cores, the instruction set and the custom
//! operators of a model.

use std::sync::Arc;

use schwann_comm::Rank;
use schwann_cpu::{Isa, Target};
use schwann_runtime::topology::{Cores, ProcessCores, Topology};
use schwann_runtime::{Device, ExecutionContext, Machine, Placement, available_cores};

use crate::error::Cause;
use crate::options::{Choice, DeviceChoice};
use crate::{Error, Options};

pub(crate) const MAX_THREADS: usize = 1024;
pub(crate) const MAX_RANKS: usize = 1024;

/// The options that say where a model runs.
#[derive(Clone, Debug, Default)]
pub(crate) struct PlacementOptions {
    pub device: DeviceChoice,
    pub threads: Option<usize>,
    pub cores: Option<Cores>,
    pub replicas: Option<usize>,
    pub stages: Option<usize>,
    pub tp_degree: Option<usize>,
}

impl Options {
    /// Checks the options, and makes the context that a model with them runs in.
    pub(crate) fn context(&self) -> Result<ExecutionContext, Error> {
        self.validate()?;
        let isa = best_isa()?;
        let (placement, threads) = self
            .placement
            .place(schwann_runtime::topology::process_cores().map_err(Cause::Claim)?)?;
        let machine = isa.machine(threads);
        Ok(ExecutionContext {
            weights_file: None,
            machine,
            placement: placement.into(),
            operators: self.operators.load()?,
            meter: Default::default(),
            rank: None,
            device: self.placement.open_device()?,
        })
    }

    /// A context for each rank in this process: one in an MPI job, or else `count`, which divide
    /// the cores of `whole`. With too few cores, each rank has one thread that is not pinned.
    pub(crate) fn rank_contexts(
        &self,
        whole: &ExecutionContext,
        count: usize,
    ) -> Result<Vec<ExecutionContext>, Error> {
        let cores = whole
            .placement
            .groups()
            .first()
            .map_or_else(schwann_runtime::topology::allowed, |&cores| cores.clone());
        let context = |rank: Arc<Rank>, index: usize, sharers: usize| {
            let own = Topology::of_this_machine(&cores)
                .split(sharers)
                .map(|mut groups| groups.swap_remove(index));
            let default_threads = own.as_ref().map_or(1, |own| {
                useful_threads(own)
                    .min(available_cores() / sharers)
                    .clamp(1, MAX_THREADS)
            });
            let machine = Machine {
                threads: self.placement.threads.unwrap_or(default_threads),
                ..whole.machine
            };
            let placement = own.map_or(whole.placement.clone(), |own| {
                Placement::new(Some(own), &[]).into()
            });
            ExecutionContext {
                machine,
                placement,
                rank: Some(rank),
                ..whole.clone()
            }
        };
        let launched = schwann_comm::launched().map_err(Cause::Ranks)?;
        if whole.device.is_some() && launched.as_ref().map_or(count, |rank| rank.count()) > 1 {
            return Err(Cause::NotOnGpu.into());
        }
        if let Some(rank) = launched {
            // A launcher may or may not have bound its processes to cores.
            let own = format!("{} {cores}", schwann_os::machine::host_name());
            let all = rank
                .exchange("cores", own.as_bytes())
                .map_err(Cause::Ranks)?;
            let same_cores = |ranks: usize| {
                let others = all[..ranks].iter();
                others.filter(|other| ***other == *own.as_bytes()).count()
            };
            let index = same_cores(rank.index());
            let sharers = same_cores(rank.count());
            return Ok(vec![context(rank, index, sharers)]);
        }
        match count {
            1 => Ok(vec![whole.clone()]),
            2..=MAX_RANKS => {
                let ranks = Rank::in_process(count)
                    .map_err(Cause::Ranks)?
                    .into_iter()
                    .enumerate();
                Ok(ranks
                    .map(|(index, rank)| context(rank.into(), index, count))
                    .collect())
            }
            _ => Err(Cause::RankCount(count).into()),
        }
    }
}

/// The best instruction set of this CPU, within the cap of `SCHWANN_ISA`.
fn best_isa() -> Result<Isa, Cause> {
    const VARIABLE: &str = "SCHWANN_ISA";
    let cap = match std::env::var_os(VARIABLE).filter(|name| !name.is_empty()) {
        Some(name) => <Option<Target>>::parse(VARIABLE, &name.to_string_lossy())?,
        None => None,
    };
    let [.., best] = Target::ALL;
    Ok(Isa::best_within(cap.unwrap_or(best)))
}

impl PlacementOptions {
    fn open_device(&self) -> Result<Option<Arc<dyn Device>>, Cause> {
        let DeviceChoice::Gpu(choice) = self.device else {
            return Ok(None);
        };
        if [self.replicas, self.stages, self.tp_degree]
            .into_iter()
            .flatten()
            .any(|count| count > 1)
        {
            return Err(Cause::NotOnGpu);
        }
        crate::gpu::open(choice).map(Some)
    }

    /// Divides the cores among the replicas and stages. Also gives the threads of each stage.
    fn place(&self, process: ProcessCores) -> Result<(Placement, usize), Cause> {
        let kept_to = self
            .cores
            .as_ref()
            .map(|indices| select_cores(&process.own, indices))
            .transpose()?
            .or(process.preferred);
        let cores = kept_to.clone().unwrap_or(process.own);
        let replicas = self.replicas.unwrap_or(1);
        let stages = self.stages.unwrap_or(1);
        let indivisible = || Cause::Indivisible {
            cores: cores.len(),
            replicas,
            stages,
        };
        let groups = match replicas.checked_mul(stages) {
            None | Some(0) => return Err(indivisible()),
            Some(1) => Vec::new(),
            Some(count) => Topology::of_this_machine(&cores)
                .split(count)
                .ok_or_else(indivisible)?,
        };
        // A cgroup's quota may allow fewer than there are cores.
        let share = available_cores() / groups.len().max(1);
        let default_threads = groups
            .iter()
            .map(useful_threads)
            .fold(useful_threads(&cores).min(share), usize::min);
        let threads = self
            .threads
            .unwrap_or(default_threads.clamp(1, MAX_THREADS));
        if !(1..=MAX_THREADS).contains(&threads) {
            return Err(Cause::Threads(threads));
        }
        Ok((
            Placement::new(kept_to, &groups.chunks(stages).collect::<Vec<_>>()),
            threads,
        ))
    }
}

/// The cores at `indices` in `own`, which are the process's.
fn select_cores(own: &Cores, indices: &Cores) -> Result<Cores, Cause> {
    let chosen: Option<Cores> = indices
        .iter()
        .map(|&index| own.get(index).copied())
        .collect();
    chosen
        .filter(|cores| !cores.is_empty())
        .ok_or_else(|| Cause::NoSuchCores {
            asked: indices.clone(),
            own: own.len(),
        })
}

fn useful_threads(cores: &Cores) -> usize {
    Topology::of_this_machine(cores).useful_threads()
}

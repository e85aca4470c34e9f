//! The device mesh: how the ranks of a job divide a step by pipeline, data and tensor parallelism.

use schwann_compiler::TensorPlan;
use schwann_ir::ops::Group;

use crate::Error;

/// The degrees of model parallelism. The ranks that they leave over are data-parallel.
#[derive(Clone, Debug)]
pub struct MeshConfig {
    /// The tensor-parallel degree: the number of ranks that share each layer.
    pub tensor: usize,
    /// Which layers the tensor-parallel ranks split, and how.
    pub plan: TensorPlan,
    /// The number of pipeline stages.
    pub pipeline: usize,
    /// Whether the data-parallel ranks also shard the optimizer's state and work (ZeRO-1).
    pub zero1: bool,
}

/// An axis of a [`Mesh`], from the outermost to the innermost.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MeshAxis {
    /// The stages of the pipeline.
    Pipeline,
    /// The replicas, each of which takes a part of the batch.
    Data,
    /// The shards of a layer. These communicate the most, so they are adjacent ranks.
    Tensor,
}

const AXES: [MeshAxis; 3] = [MeshAxis::Pipeline, MeshAxis::Data, MeshAxis::Tensor];

/// The ranks of a job arranged along three axes, as one rank sees them. The default is a single
/// rank.
#[derive(Clone, Debug)]
pub struct Mesh {
    pub(crate) plan: TensorPlan,
    pub(crate) zero1: bool,
    /// Indexed by [`MeshAxis`].
    sizes: [usize; 3],
    rank: usize,
}

impl Default for Mesh {
    fn default() -> Self {
        Self {
            plan: TensorPlan::default(),
            zero1: false,
            sizes: [1; 3],
            rank: 0,
        }
    }
}

impl Mesh {
    /// The mesh of a job of `count` ranks, as `rank` sees it.
    pub fn new(config: MeshConfig, rank: usize, count: usize) -> Result<Self, Error> {
        let MeshConfig {
            tensor,
            plan,
            pipeline,
            zero1,
        } = config;
        let data = match tensor.checked_mul(pipeline) {
            Some(per_replica) if per_replica > 0 && count.is_multiple_of(per_replica) => {
                count / per_replica
            }
            _ => {
                return Err(Error::Indivisible {
                    count,
                    tensor,
                    pipeline,
                });
            }
        };
        if zero1 && data == 1 {
            return Err(Error::NeedsRanks(
                "ZeRO-1 divides the optimizer among data-parallel ranks",
            ));
        }
        if tensor == 1 && (plan.splits_tokens || plan.styles.is_some()) {
            return Err(Error::NeedsRanks(
                "sequence parallelism and a plan are for tensor-parallel ranks",
            ));
        }
        Ok(Self {
            plan,
            zero1,
            sizes: [pipeline, data, tensor],
            rank,
        })
    }

    /// The number of ranks in the job.
    pub fn count(&self) -> usize {
        self.sizes.iter().product()
    }

    /// The number of ranks along `axis`.
    pub fn size(&self, axis: MeshAxis) -> usize {
        self.sizes[axis as usize]
    }

    /// This rank's coordinate along `axis`.
    pub fn index(&self, axis: MeshAxis) -> usize {
        self.index_of(self.rank, axis)
    }

    fn index_of(&self, rank: usize, axis: MeshAxis) -> usize {
        let stride: usize = self.sizes[axis as usize + 1..].iter().product();
        rank / stride % self.size(axis)
    }

    /// The number of pipeline stages after this rank's.
    pub(crate) fn later_stages(&self) -> usize {
        self.size(MeshAxis::Pipeline) - 1 - self.index(MeshAxis::Pipeline)
    }

    /// The ranks that differ from this one only along `axes`.
    pub(crate) fn group(&self, axes: &[MeshAxis]) -> Group {
        self.group_where(|rank| {
            AXES.iter()
                .all(|axis| axes.contains(axis) || self.index_of(rank, *axis) == self.index(*axis))
        })
    }

    /// This rank's peers in the pipeline `stages`, which include its own stage.
    pub(crate) fn in_stages(&self, stages: &[usize]) -> Group {
        let pipeline = self.group(&[MeshAxis::Pipeline]);
        self.group_where(|rank| stages.iter().any(|&stage| pipeline.ranks[stage] == rank))
    }

    /// All ranks of the job.
    pub(crate) fn world(&self) -> Group {
        self.group_where(|_| true)
    }

    fn group_where(&self, belongs: impl Fn(usize) -> bool) -> Group {
        let ranks: Vec<usize> = (0..self.count()).filter(|&rank| belongs(rank)).collect();
        Group {
            place: ranks.partition_point(|&rank| rank < self.rank),
            ranks,
        }
    }

    /// The rank that this one receives activations from, unless it is in the first stage.
    pub(crate) fn previous_stage(&self) -> Option<usize> {
        let stage = self.index(MeshAxis::Pipeline).checked_sub(1)?;
        Some(self.group(&[MeshAxis::Pipeline]).ranks[stage])
    }

    /// The rank that this one sends activations to, unless it is in the last stage.
    pub(crate) fn next_stage(&self) -> Option<usize> {
        let stage = self.index(MeshAxis::Pipeline) + 1;
        self.group(&[MeshAxis::Pipeline]).ranks.get(stage).copied()
    }
}

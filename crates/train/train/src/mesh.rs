//! How the ranks of a job divide a step.

use schwann_compiler::TensorPlan;
use schwann_ir::ops::Group;

use crate::Error;

/// What is asked for. The ranks that it leaves over divide the data.
#[derive(Clone, Debug)]
pub struct Parallelism {
    /// The ranks that share each layer.
    pub tensor: usize,
    /// How they do.
    pub plan: TensorPlan,
    /// The stages of the pipeline.
    pub pipeline: usize,
    /// Whether the ranks that divide the data also divide the optimizer's state and work: ZeRO-1.
    pub divides_optimizer: bool,
}

impl Default for Parallelism {
    fn default() -> Self {
        Self {
            tensor: 1,
            plan: TensorPlan::default(),
            pipeline: 1,
            divides_optimizer: false,
        }
    }
}

/// A direction in a [`Mesh`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Axis {
    /// From stage to stage.
    Pipeline,
    /// From one part of a batch to the next.
    Data,
    /// Between the shares of a layer. These exchange the most, so they are neighbours.
    Tensor,
}

/// The ranks of a job in three directions, as one of them sees them. By default it is alone.
#[derive(Clone, Debug)]
pub struct Mesh {
    pub(crate) plan: TensorPlan,
    pub(crate) divides_optimizer: bool,
    sizes: [usize; 3],
    own: usize,
}

impl Default for Mesh {
    fn default() -> Self {
        Self {
            plan: TensorPlan::default(),
            divides_optimizer: false,
            sizes: [1; 3],
            own: 0,
        }
    }
}

impl Mesh {
    /// For rank `own` of `count`.
    pub fn new(parallelism: Parallelism, own: usize, count: usize) -> Result<Self, Error> {
        let Parallelism {
            tensor,
            plan,
            pipeline,
            divides_optimizer,
        } = parallelism;
        let each = tensor
            .checked_mul(pipeline)
            .filter(|&each| each > 0 && count.is_multiple_of(each));
        let data = count
            / each.ok_or(Error::Indivisible {
                count,
                tensor,
                pipeline,
            })?;
        if divides_optimizer && data == 1 {
            return Err(Error::Pointless(
                "ZeRO-1 divides the optimizer among data-parallel ranks",
            ));
        }
        if tensor == 1 && (plan.splits_tokens || plan.styles.is_some()) {
            return Err(Error::Pointless(
                "sequence parallelism and a plan are for tensor-parallel ranks",
            ));
        }
        Ok(Self {
            plan,
            divides_optimizer,
            sizes: [pipeline, data, tensor],
            own,
        })
    }

    /// The number of all ranks.
    pub fn count(&self) -> usize {
        self.sizes.iter().product()
    }

    /// The ranks along `axis`.
    pub fn size(&self, axis: Axis) -> usize {
        self.sizes[axis as usize]
    }

    /// Which of those this one is.
    pub fn place(&self, axis: Axis) -> usize {
        self.place_of(self.own, axis)
    }

    fn place_of(&self, rank: usize, axis: Axis) -> usize {
        rank / self.sizes[axis as usize + 1..].iter().product::<usize>() % self.size(axis)
    }

    /// The ranks that differ from this one only along `axes`.
    pub(crate) fn group(&self, axes: &[Axis]) -> Group {
        let others = [Axis::Pipeline, Axis::Data, Axis::Tensor]
            .into_iter()
            .filter(|axis| !axes.contains(axis));
        self.those(|rank| {
            others
                .clone()
                .all(|axis| self.place_of(rank, axis) == self.place(axis))
        })
    }

    /// This rank's counterparts in `stages`, among which is its own.
    pub(crate) fn in_stages(&self, stages: &[usize]) -> Group {
        let line = self.group(&[Axis::Pipeline]);
        self.those(|rank| stages.iter().any(|&stage| line.ranks[stage] == rank))
    }

    pub(crate) fn all(&self) -> Group {
        self.those(|_| true)
    }

    fn those(&self, belongs: impl Fn(usize) -> bool) -> Group {
        let ranks: Vec<usize> = (0..self.count()).filter(|&rank| belongs(rank)).collect();
        Group {
            place: ranks.partition_point(|&rank| rank < self.own),
            ranks,
        }
    }

    /// Its counterparts in the stage before and in the stage after.
    pub(crate) fn neighbours(&self) -> [Option<usize>; 2] {
        let Group { ranks, place } = self.group(&[Axis::Pipeline]);
        [place.checked_sub(1), Some(place + 1)].map(|stage| ranks.get(stage?).copied())
    }
}

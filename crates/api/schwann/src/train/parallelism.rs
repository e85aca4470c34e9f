//! How training is divided among ranks.

use std::collections::BTreeMap;

use schwann_compiler::{Style, TensorPlan};
use schwann_runtime::ExecutionContext;
use schwann_train::{Mesh, MeshConfig};

use super::error::{failed, invalid_option};
use crate::Error;

/// How training is divided among ranks. By default it is not, except that the processes of an MPI
/// job are data-parallel.
#[derive(Clone, Debug)]
#[must_use]
pub struct Parallelism {
    tp_degree: usize,
    pub(super) pp_degree: usize,
    dp_degree: Option<usize>,
    zero1: bool,
    sequence_parallel: bool,
    /// The name of the style of each weight.
    tp_plan: Option<BTreeMap<String, String>>,
}

impl Default for Parallelism {
    fn default() -> Self {
        Self::new()
    }
}

impl Parallelism {
    /// The defaults.
    pub fn new() -> Self {
        Self {
            tp_degree: 1,
            pp_degree: 1,
            dp_degree: None,
            zero1: false,
            sequence_parallel: false,
            tp_plan: None,
        }
    }

    /// Sets the tensor-parallel degree: the number of ranks that share each layer.
    pub fn tp_degree(mut self, ranks: usize) -> Self {
        self.tp_degree = ranks;
        self
    }

    /// Sets the number of pipeline stages, through which the batches of an update follow one
    /// another.
    pub fn pp_degree(mut self, stages: usize) -> Self {
        self.pp_degree = stages;
        self
    }

    /// Sets the data-parallel degree: the number of ranks that divide each batch. By default it is
    /// what the other degrees leave of an MPI job, or 1.
    pub fn dp_degree(mut self, ranks: usize) -> Self {
        self.dp_degree = Some(ranks);
        self
    }

    /// Whether the data-parallel ranks also shard the optimizer's state (ZeRO-1).
    pub fn zero1(mut self, shards: bool) -> Self {
        self.zero1 = shards;
        self
    }

    /// Whether the tensor-parallel ranks divide the tokens between the layers that they share.
    pub fn sequence_parallel(mut self, divides: bool) -> Self {
        self.sequence_parallel = divides;
        self
    }

    /// Splits only the named weights among the tensor-parallel ranks, each in its style: `column`,
    /// `row` or `vocabulary`. By default every layer that gains from it is split.
    pub fn tp_plan(mut self, styles: impl IntoIterator<Item = (String, String)>) -> Self {
        self.tp_plan = Some(styles.into_iter().collect());
        self
    }

    /// The product of the three degrees. An MPI job may have more ranks, unless
    /// [`dp_degree`](Self::dp_degree) is set.
    pub fn ranks(&self) -> usize {
        let per_replica = self.tp_degree.saturating_mul(self.pp_degree);
        per_replica.saturating_mul(self.dp_degree.unwrap_or(1))
    }

    /// The mesh as the rank of `context` sees it.
    pub(super) fn mesh_of(&self, context: &ExecutionContext) -> Result<Mesh, Error> {
        match &context.rank {
            Some(rank) => self.mesh(rank.index(), rank.count()),
            None => self.mesh(0, 1),
        }
    }

    /// The mesh of `count` ranks, as `rank` sees it.
    pub(super) fn mesh(&self, rank: usize, count: usize) -> Result<Mesh, Error> {
        if self.dp_degree.is_some() && count != self.ranks() {
            return Err(invalid_option(format!(
                "the job has {count} processes, but the three degrees multiply to {}",
                self.ranks()
            )));
        }
        let mut plan = TensorPlan {
            splits_tokens: self.sequence_parallel,
            ..TensorPlan::default()
        };
        if let Some(named) = &self.tp_plan {
            let styles = plan.styles.insert(BTreeMap::new());
            for (weight, style) in named {
                styles.insert(weight.as_str().into(), parse_style(weight, style)?);
            }
        }
        let config = MeshConfig {
            tensor: self.tp_degree,
            plan,
            pipeline: self.pp_degree,
            zero1: self.zero1,
        };
        Mesh::new(config, rank, count).map_err(failed)
    }
}

fn parse_style(weight: &str, name: &str) -> Result<Style, Error> {
    let style = Style::ALL.into_iter().find(|style| style.name() == name);
    style.ok_or_else(|| {
        let choices = Style::ALL.map(Style::name).join(", ");
        invalid_option(format!(
            "`{weight}` cannot be split as `{name}`; choose {choices}"
        ))
    })
}

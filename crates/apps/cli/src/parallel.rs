//! The arguments that divide training among ranks.

use std::num::NonZeroUsize;

use clap::Args;
use schwann::train::Parallelism;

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
    /// Let the ranks that divide each batch also divide the optimizer's state
    #[arg(long)]
    pub zero1: bool,
    /// Let the ranks that share a layer divide the tokens between layers
    #[arg(long)]
    pub sequence_parallel: bool,
}

impl ParallelArguments {
    pub fn parallelism(&self) -> Parallelism {
        let parallelism = Parallelism::new()
            .tp_degree(self.tp_degree.get())
            .pp_degree(self.pp_degree.get())
            .zero1(self.zero1)
            .sequence_parallel(self.sequence_parallel);
        match self.dp_degree {
            Some(degree) => parallelism.dp_degree(degree.get()),
            None => parallelism,
        }
    }

    /// The product of the three degrees.
    pub fn ranks(&self) -> usize {
        self.parallelism().ranks()
    }
}

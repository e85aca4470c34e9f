//! `schwann collectives`.

use std::num::NonZeroUsize;

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use schwann::distributed::{self, Collective, CollectiveBenchmark, CollectiveTiming};
use serde::Serialize;

use crate::UsageError;
use crate::running::parse_count;
use crate::table::Align::Right;
use crate::table::{self, Table};

const MAX_SIZE: u64 = 4 << 30;

const EXAMPLES: &str = "\
A size is that of the whole tensor of float32. A time is the median over the rounds of the slowest rank's. algbw is the size
over the time; busbw is what each rank sends in that time, so it can be compared with the speed of a link.

Examples:
  schwann collectives all-reduce --ranks 2 --check
  mpiexec -n 8 schwann collectives reduce-scatter --min-size 1MB --max-size 256MB";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Collectives {
    #[arg(value_enum, default_value = "all-reduce")]
    operation: Operation,
    /// The ranks [default: the processes of an MPI job, or else 2 in this process]
    #[arg(long, value_name = "N")]
    ranks: Option<usize>,
    /// The first size
    #[arg(long, value_name = "SIZE", default_value = "1kB", value_parser = super::cache::size)]
    min_size: u64,
    /// The largest size
    #[arg(long, value_name = "SIZE", default_value = "32MB", value_parser = super::cache::size)]
    max_size: u64,
    /// The ratio of each size to the one before
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = clap::value_parser!(u64).range(2..))]
    factor: u64,
    /// The timed rounds for each size
    #[arg(long, value_name = "N", default_value = "20", value_parser = parse_count)]
    runs: NonZeroUsize,
    /// The untimed rounds that come first
    #[arg(long, value_name = "N", default_value_t = 5)]
    warmup: usize,
    /// Fail unless every rank gets the right result in every round
    #[arg(long)]
    check: bool,
    /// Report as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
enum Operation {
    AllReduce,
    AllGather,
    ReduceScatter,
    AllToAll,
    Broadcast,
    /// Each rank sends to the next
    SendReceive,
}

impl From<Operation> for Collective {
    fn from(operation: Operation) -> Self {
        match operation {
            Operation::AllReduce => Self::AllReduce,
            Operation::AllGather => Self::AllGather,
            Operation::ReduceScatter => Self::ReduceScatter,
            Operation::AllToAll => Self::AllToAll,
            Operation::Broadcast => Self::Broadcast,
            Operation::SendReceive => Self::SendReceive,
        }
    }
}

#[derive(Serialize)]
struct CollectiveReport {
    operation: Operation,
    ranks: usize,
    checked: bool,
    rows: Vec<CollectiveTiming>,
}

impl Collectives {
    pub fn execute(&self) -> Result<Vec<String>> {
        let sizes = self.sizes()?;
        let job = distributed::job()?;
        let ranks = match &job {
            Some(job) => job.world_size(),
            None => self.ranks.unwrap_or(2),
        };
        ensure!(
            self.ranks.is_none_or(|asked| asked == ranks),
            UsageError(format!(
                "the job has {ranks} processes; leave out `--ranks`"
            ))
        );
        let benchmark = CollectiveBenchmark::new(self.operation.into())
            .ranks(ranks)
            .warmup(self.warmup)
            .runs(self.runs.get())
            .check(self.check);
        let report = CollectiveReport {
            operation: self.operation,
            ranks,
            checked: self.check,
            rows: benchmark.run(&sizes)?,
        };
        if job.is_some_and(|job| job.rank() > 0) {
            Ok(Vec::new())
        } else if self.json {
            table::json(&report)
        } else {
            Ok(report.lines())
        }
    }

    fn sizes(&self) -> Result<Vec<usize>> {
        ensure!(
            (1..=self.max_size).contains(&self.min_size) && self.max_size <= MAX_SIZE,
            UsageError("the sizes must ascend from above zero to at most 4GB".into())
        );
        let mut sizes = Vec::new();
        let mut size = self.min_size;
        while size <= self.max_size {
            sizes.push(size as usize);
            size = size.saturating_mul(self.factor);
        }
        Ok(sizes)
    }
}

impl CollectiveReport {
    fn lines(&self) -> Vec<String> {
        let mut table = Table::new([
            ("size (B)", Right),
            ("count", Right),
            ("time (us)", Right),
            ("algbw (GB/s)", Right),
            ("busbw (GB/s)", Right),
        ]);
        for row in &self.rows {
            table.push([
                row.bytes.to_string(),
                row.count.to_string(),
                format!("{:.1}", row.seconds * 1e6),
                format!("{:.2}", row.algbw_gb_per_second),
                format!("{:.2}", row.busbw_gb_per_second),
            ]);
        }
        let total: f64 = self.rows.iter().map(|row| row.busbw_gb_per_second).sum();
        let mean = total / self.rows.len() as f64;
        let mut fields = vec![
            ("ranks", self.ranks.to_string()),
            ("mean busbw", format!("{mean:.2} GB/s")),
        ];
        if self.checked {
            fields.push(("check", "all results are right".into()));
        }
        table::paragraphs([table.lines(), table::fields(fields)])
    }
}

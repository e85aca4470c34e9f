//! `schwann collectives`.

use std::num::NonZeroUsize;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use schwann::Options;
use schwann_comm::Message;
use schwann_compiler::{Plan, Precision};
use schwann_ir::ops::{
    AllGather, AllReduce, AllToAll, CollectiveBroadcast, Group, Receive, ReduceScatter, SendTo,
};
use schwann_ir::{Builder, DType, Datum, Dim, Graph, Sizes, Tensor, Type};
use schwann_runtime::{Control, Executable, ExecutionContext, Store};
use serde::Serialize;

use crate::UsageError;
use crate::parallel::{on_each, place_of};
use crate::running::parse_count;
use crate::table::{self, Align};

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
    /// The largest
    #[arg(long, value_name = "SIZE", default_value = "32MB", value_parser = super::cache::size)]
    max_size: u64,
    /// From each size to the next
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = clap::value_parser!(u64).range(2..))]
    factor: u64,
    /// The timed rounds for each size
    #[arg(long, value_name = "N", default_value = "20", value_parser = parse_count)]
    runs: NonZeroUsize,
    /// The rounds before those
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

#[derive(Serialize)]
struct Report {
    operation: Operation,
    ranks: usize,
    checked: bool,
    rows: Vec<Row>,
}

#[derive(Serialize)]
struct Row {
    bytes: usize,
    count: usize,
    seconds: f64,
    algbw_gb_per_second: f64,
    busbw_gb_per_second: f64,
}

/// What `rank` starts with at `place`. Sums of these are exact.
fn element(rank: usize, place: usize) -> f32 {
    ((place * 7 + rank * 131) % 1009) as f32
}

impl Operation {
    /// From `[ranks or 1, part]`.
    fn graph(self, group: Group, part: usize) -> Result<Graph> {
        let builder = Builder::new();
        let [own, ranks] = [group.place, group.size()];
        let ty = Type::new(DType::F32, [self.parts_given(ranks), part].map(Dim::from));
        let x = builder.input("x", ty.clone());
        let parts = vec![Dim::ONE; ranks];
        let result = match self {
            Self::AllReduce => builder.apply(AllReduce { group }, &[x]),
            Self::AllGather => builder.apply(
                AllGather {
                    group,
                    axis: 0,
                    parts,
                },
                &[x],
            ),
            Self::ReduceScatter => builder.apply(
                ReduceScatter {
                    group,
                    axis: 0,
                    parts,
                },
                &[x],
            ),
            Self::AllToAll => builder.apply(AllToAll { group }, &[x]),
            Self::Broadcast => builder.apply(CollectiveBroadcast { group }, &[x]),
            Self::SendReceive => {
                builder.output(
                    "sent",
                    builder.apply(
                        SendTo {
                            to: (own + 1) % ranks,
                            channel: "ring".into(),
                        },
                        &[x],
                    ),
                );
                builder.apply(
                    Receive {
                        from: (own + ranks - 1) % ranks,
                        channel: "ring".into(),
                        ty,
                    },
                    &[],
                )
            }
        };
        builder.output("result", result);
        Ok(builder.finish()?)
    }

    fn parts_given(self, ranks: usize) -> usize {
        if let Self::AllGather = self { 1 } else { ranks }
    }

    fn expected(self, [own, ranks]: [usize; 2], part: usize) -> Vec<f32> {
        let sum = |place: usize| (0..ranks).map(|rank| element(rank, place)).sum();
        let at = |place: usize| match self {
            Self::AllReduce => sum(place),
            Self::AllGather => element(place / part, place % part),
            Self::ReduceScatter => sum(own * part + place),
            Self::AllToAll => element(place / part, own * part + place % part),
            Self::Broadcast => element(0, place),
            Self::SendReceive => element((own + ranks - 1) % ranks, place),
        };
        (0..if let Self::ReduceScatter = self {
            part
        } else {
            ranks * part
        })
            .map(at)
            .collect()
    }

    /// What a rank has to send at least, as a share of the size.
    fn traffic(self, ranks: usize) -> f64 {
        let others = 1.0 - 1.0 / ranks as f64;
        match self {
            Self::AllReduce => 2.0 * others,
            Self::AllGather | Self::ReduceScatter | Self::AllToAll => others,
            Self::Broadcast | Self::SendReceive => 1.0,
        }
    }
}

impl Collectives {
    pub fn execute(&self) -> Result<Vec<String>> {
        let is_range =
            self.min_size > 0 && self.min_size <= self.max_size && self.max_size <= 4 << 30;
        ensure!(
            is_range,
            UsageError("the sizes must ascend from above zero to at most 4GB".into())
        );
        let (hosts, _) =
            schwann::internal::training::setting(&Options::new(), self.ranks.unwrap_or(2))?;
        let [own, ranks] = place_of(&hosts[0]);
        ensure!(
            ranks > 1,
            UsageError("a collective needs two ranks or more".into())
        );
        ensure!(
            self.ranks.is_none_or(|asked| asked == ranks),
            UsageError(format!(
                "the job has {ranks} processes; leave out `--ranks`"
            ))
        );
        let sizes = || {
            std::iter::successors(Some(self.min_size), |size| size.checked_mul(self.factor))
                .take_while(|&size| size <= self.max_size)
        };
        let measure = |host: &ExecutionContext| {
            sizes()
                .map(|size| self.row(host, size as usize))
                .collect::<Result<Vec<_>>>()
        };
        let report = Report {
            operation: self.operation,
            ranks,
            checked: self.check,
            rows: on_each(hosts, measure, measure)?,
        };
        match (own, self.json) {
            (0, true) => table::json(&report),
            (0, false) => Ok(report.lines()),
            _ => Ok(Vec::new()),
        }
    }

    fn row(&self, host: &ExecutionContext, size: usize) -> Result<Row> {
        let rank = host.rank.as_ref().expect("there are several");
        let _on_its_cores = host.placement.join();
        let [own, ranks] = place_of(host);
        let operation = self.operation;
        let part = (size / size_of::<f32>() / ranks).max(1);
        let given = operation.parts_given(ranks);
        let graph = operation.graph(
            Group {
                ranks: (0..ranks).collect(),
                place: own,
            },
            part,
        )?;
        let executable = Executable::new(
            Plan::new(&graph, host.machine.isa.target(), &Precision::default()),
            &mut Store::default(),
            host.clone(),
        )?;
        let input = [Datum::Tensor(Tensor::new(
            &[given, part],
            (0..given * part).map(|place| element(own, place)).collect(),
        )?)];
        let expected = self.check.then(|| operation.expected([own, ranks], part));
        let mut times = Vec::new();
        for _ in 0..self.warmup.saturating_add(self.runs.get()) {
            rank.exchange("ready", &[])?;
            // In a model the result goes into memory that has been used before.
            let mut lent: Vec<_> = graph
                .outputs()
                .iter()
                .map(|_| Some(Box::new(Message::new(size.max(4 * ranks))) as _))
                .collect();
            let start = Instant::now();
            let control = Control {
                outputs: &mut lent,
                ..Control::default()
            };
            let outputs = executable.run_with(&input, &Sizes::default(), control)?;
            let all = rank.exchange("time", &start.elapsed().as_secs_f64().to_le_bytes())?;
            times.push(
                all.iter()
                    .map(|theirs| f64::from_le_bytes(theirs.as_chunks().0[0]))
                    .fold(0.0, f64::max),
            );
            if let Some(expected) = &expected {
                ensure!(
                    outputs[outputs.len() - 1].tensor()?.to_vec::<f32>()? == *expected,
                    "rank {own} got a wrong result for {size} bytes"
                );
            }
        }
        let timed = &mut times[self.warmup..];
        let seconds = *timed
            .select_nth_unstable_by(timed.len() / 2, f64::total_cmp)
            .1;
        let count = ranks * part;
        let bytes = count * size_of::<f32>();
        let speed = (count * size_of::<f32>()) as f64 / seconds / 1e9;
        Ok(Row {
            bytes,
            count,
            seconds,
            algbw_gb_per_second: speed,
            busbw_gb_per_second: speed * operation.traffic(ranks),
        })
    }
}

impl Report {
    fn lines(&self) -> Vec<String> {
        let heading = [
            "size (B)",
            "count",
            "time (us)",
            "algbw (GB/s)",
            "busbw (GB/s)",
        ]
        .map(String::from);
        let rows = self.rows.iter().map(|row| {
            let [algorithm, bus] = [row.algbw_gb_per_second, row.busbw_gb_per_second]
                .map(|speed| format!("{speed:.2}"));
            [
                row.bytes.to_string(),
                row.count.to_string(),
                format!("{:.1}", row.seconds * 1e6),
                algorithm,
                bus,
            ]
        });
        let mean = self
            .rows
            .iter()
            .map(|row| row.busbw_gb_per_second)
            .sum::<f64>()
            / self.rows.len() as f64;
        let facts = [
            ("ranks", self.ranks.to_string()),
            ("mean busbw", format!("{mean:.2} GB/s")),
        ];
        let facts = table::fields(
            facts.into_iter().chain(
                self.checked
                    .then(|| ("check", "all results are right".into())),
            ),
        );
        [
            table::columns([Align::Right; 5], [heading].into_iter().chain(rows)),
            facts,
        ]
        .join(&String::new())
    }
}

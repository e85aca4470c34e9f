//! `schwann calc`.

mod training;

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use clap::Args;
use schwann::Options;
use schwann::estimate::{Footprint, Hardware, MemoryEstimate, SpeedEstimate};
use schwann::hub::Purpose;
use schwann::system::Roofline;
use serde::Serialize;

use crate::UsageError;
use crate::parallel::ParallelArguments;
use crate::running::{parse_count, parse_positive};
use crate::table::Align::{Left, Right};
use crate::table::{self, Table};

const DEFAULT_BATCH_SIZES: [usize; 2] = [1, 8];
const DEFAULT_SHORT_LENGTH: usize = 128;
/// The tensor-parallel degrees that are tried, to find the least at which a model fits.
const DEGREES: [usize; 12] = [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64];

const EXAMPLES: &str = "\
No weights are read or downloaded. Lists are separated by commas.

Examples:
  schwann calc HuggingFaceTB/SmolLM2-360M-Instruct
  schwann calc config.json --weights int4 --batch-size 1,8,32 --length 4096
  schwann calc config.json --bandwidth 300 --gflops 5000 --memory 64GB
  schwann calc EleutherAI/gpt-neox-20b --tp-degree 8
  schwann calc EleutherAI/gpt-neox-20b --train --tp-degree 8 --pp-degree 4 --dp-degree 2 --zero1 --accumulation 16";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Calc {
    /// The config.json of a language model, its folder, or a Hugging Face id
    model: PathBuf,
    /// What the weights are stored as; f32 leaves them as the checkpoint has them
    #[arg(long, value_name = "FORMATS", value_delimiter = ',')]
    #[arg(default_value = "f32,int8,int4", value_parser = ["f32", "bf16", "int8", "int4"])]
    weights: Vec<String>,
    /// The type of the KV cache [default: bf16 with int8 and int4 weights, or else f32]
    #[arg(long, value_name = "TYPE", value_parser = ["f32", "bf16", "int8"])]
    kv_cache: Option<String>,
    /// Sequences at once [default: 1,8]
    #[arg(long, value_name = "NUMBERS", value_delimiter = ',', value_parser = parse_count)]
    batch_size: Vec<NonZeroUsize>,
    /// Tokens in each sequence [default: 128, and the whole context]
    #[arg(long, value_name = "NUMBERS", value_delimiter = ',', value_parser = parse_count)]
    length: Vec<NonZeroUsize>,
    /// The threads to measure this machine with [default: the cores that this process may use]
    #[arg(long, value_name = "N", conflicts_with = "bandwidth")]
    threads: Option<usize>,
    /// Describes another machine: the GB/s that it reads from memory
    #[arg(long, value_name = "GB/S", requires = "gflops", value_parser = parse_positive)]
    bandwidth: Option<f64>,
    /// That machine's float32 peak
    #[arg(long, value_name = "GFLOP/S", requires = "bandwidth", value_parser = parse_positive)]
    gflops: Option<f64>,
    /// Mark what needs more memory than this on a rank, and find the ranks that it needs
    #[arg(long, value_name = "SIZE", value_parser = super::cache::size)]
    memory: Option<u64>,
    /// Report as JSON
    #[arg(long)]
    json: bool,
    /// Work out an update of AdamW in float32 instead, for one batch size [default: 1] and length
    /// [default: 2048]
    #[arg(long, conflicts_with_all = ["weights", "kv_cache", "bandwidth", "threads"])]
    train: bool,
    /// The batches in one update
    #[arg(long, value_name = "N", default_value = "1", requires = "train", value_parser = parse_count)]
    accumulation: NonZeroUsize,
    /// Recompute most activations in the backward pass rather than keep them
    #[arg(long, requires = "train")]
    checkpointing: bool,
    #[command(flatten)]
    parallel: ParallelArguments,
}

#[derive(Serialize)]
struct InferenceReport {
    tp_degree: usize,
    parameters: usize,
    context_length: usize,
    #[serde(flatten)]
    roofline: Roofline,
    /// The threads that the roofline was measured on; absent for a machine that is only described.
    threads: Option<usize>,
    rows: Vec<InferenceRow>,
}

#[derive(Serialize)]
struct InferenceRow {
    weights: String,
    batch: usize,
    length: usize,
    #[serde(flatten)]
    memory: MemoryEstimate,
    /// Whether the memory is within `--memory`, if that is given.
    fits: Option<bool>,
    /// The fewest ranks that the model fits on, among the [`DEGREES`].
    ranks_needed: Option<usize>,
    /// What one rank sends in a decode step.
    sent_bytes: u64,
    #[serde(flatten)]
    speed: SpeedEstimate,
}

impl Calc {
    pub fn execute(&self) -> Result<Vec<String>> {
        let config = self.config()?;
        if self.train {
            return self.training(&config);
        }
        let report = self.inference(&config)?;
        if self.json {
            table::json(&report)
        } else {
            Ok(table::paragraphs([report.summary(), report.table()]))
        }
    }

    /// The path of the model's `config.json`.
    fn config(&self) -> Result<PathBuf> {
        if self.model.is_dir() {
            return Ok(self.model.join("config.json"));
        }
        let is_other_file = self.model.is_file()
            && self
                .model
                .extension()
                .is_some_and(|extension| extension != "json");
        ensure!(
            !is_other_file,
            UsageError(format!(
                "`{}` is no configuration; give the config.json of a language model, its folder \
                 or its id; `schwann inspect` describes a file",
                self.model.display()
            ))
        );
        Ok(schwann::hub::resolve(&self.model, Purpose::Config)?.path)
    }

    fn inference(&self, config: &Path) -> Result<InferenceReport> {
        let parallel = &self.parallel;
        let tp_degree = parallel.tp_degree.get();
        ensure!(
            parallel.ranks() == tp_degree && !parallel.zero1 && !parallel.sequence_parallel,
            UsageError("without `--train`, ranks can only share layers, by `--tp-degree`".into())
        );
        let mut footprints = Vec::new();
        for weights in &self.weights {
            footprints.push(self.footprint(config, weights, tp_degree)?);
        }
        let first = &footprints[0];
        let lengths = self.lengths(first.context_length)?;
        let described = self.described_roofline();
        let roofline = described.unwrap_or_else(|| Roofline::of_cpu(&first.isa, first.threads));
        let hardware = described.map_or(Hardware::ThisMachine(roofline), Hardware::Other);

        let mut rows = Vec::new();
        for (weights, footprint) in self.weights.iter().zip(&footprints) {
            let start = rows.len();
            for batch in self.batch_sizes() {
                for &length in &lengths {
                    let memory = footprint.memory(batch, length);
                    let sent_per_token = footprint.sent_bytes_per_token as u64;
                    rows.push(InferenceRow {
                        weights: weights.clone(),
                        batch,
                        length,
                        memory,
                        fits: self.memory.map(|limit| memory.total_bytes <= limit),
                        ranks_needed: None,
                        sent_bytes: sent_per_token.saturating_mul(batch as u64),
                        speed: footprint.decode_speed(batch, length, hardware),
                    });
                }
            }
            self.find_ranks_needed(config, weights, &mut rows[start..])?;
        }
        Ok(InferenceReport {
            tp_degree,
            parameters: first.parameters,
            context_length: first.context_length,
            roofline,
            threads: described.is_none().then_some(first.threads),
            rows,
        })
    }

    fn footprint(&self, config: &Path, weights: &str, tp_degree: usize) -> Result<Footprint> {
        let mut options = Options::new().weights(weights).tp_degree(tp_degree);
        if let Some(name) = &self.kv_cache {
            options = options.kv_cache(name);
        }
        if let Some(threads) = self.threads {
            options = options.threads(threads);
        }
        Ok(Footprint::of(config, &options)?)
    }

    fn described_roofline(&self) -> Option<Roofline> {
        Some(Roofline {
            peak_gflops: self.gflops?,
            bandwidth_gb_per_second: self.bandwidth?,
        })
    }

    fn batch_sizes(&self) -> Vec<usize> {
        if self.batch_size.is_empty() {
            return DEFAULT_BATCH_SIZES.into();
        }
        self.batch_size.iter().map(|batch| batch.get()).collect()
    }

    fn lengths(&self, context_length: usize) -> Result<Vec<usize>> {
        let mut lengths: Vec<usize> = self.length.iter().map(|length| length.get()).collect();
        if let Some(length) = lengths.iter().find(|&&length| length > context_length) {
            bail!(UsageError(format!(
                "the model's context has {context_length} tokens, not {length}"
            )));
        }
        if lengths.is_empty() {
            if DEFAULT_SHORT_LENGTH < context_length {
                lengths.push(DEFAULT_SHORT_LENGTH);
            }
            lengths.push(context_length);
        }
        Ok(lengths)
    }

    /// Sets `ranks_needed` in the `rows` of one format of `weights`, if `--memory` is given.
    fn find_ranks_needed(
        &self,
        config: &Path,
        weights: &str,
        rows: &mut [InferenceRow],
    ) -> Result<()> {
        let Some(limit) = self.memory else {
            return Ok(());
        };
        for degree in DEGREES {
            if rows.iter().all(|row| row.ranks_needed.is_some()) {
                break;
            }
            let shard = self.footprint(config, weights, degree)?;
            for row in &mut *rows {
                if shard.memory(row.batch, row.length).total_bytes <= limit {
                    row.ranks_needed.get_or_insert(degree);
                }
            }
        }
        Ok(())
    }
}

impl InferenceReport {
    fn summary(&self) -> Vec<String> {
        let model = format!(
            "{:.0}M parameters, a context of {}",
            self.parameters as f64 / 1e6,
            self.context_length
        );
        let origin = match self.threads {
            Some(threads) => format!("measured here on {}", table::count(threads, "thread")),
            None => "as described".into(),
        };
        let machine = format!("{}, {origin}", self.roofline);
        let mut fields = vec![("model", model), ("machine", machine)];
        if self.tp_degree > 1 {
            let sent = self.rows[0].sent_bytes / self.rows[0].batch as u64;
            let ranks = format!(
                "{}, each such a machine, which sends {} a token; the speeds leave that out",
                self.tp_degree,
                table::bytes(sent)
            );
            fields.push(("ranks", ranks));
        }
        table::fields(fields)
    }

    fn table(&self) -> Vec<String> {
        let mut table = Table::new([
            ("weights", Left),
            ("batch", Right),
            ("length", Right),
            ("for weights", Right),
            ("KV cache", Right),
            ("other", Right),
            ("together", Right),
            ("tokens/s", Right),
            ("limit", Left),
        ]);
        for row in &self.rows {
            table.push([
                row.weights.clone(),
                row.batch.to_string(),
                row.length.to_string(),
                table::bytes(row.memory.weight_bytes),
                table::bytes(row.memory.cache_bytes),
                table::bytes(row.memory.other_bytes),
                table::bytes(row.memory.total_bytes),
                row.speed_cell(),
                row.limit_cell(),
            ]);
        }
        table.lines()
    }
}

impl InferenceRow {
    fn speed_cell(&self) -> String {
        match self.speed.tokens_per_second {
            _ if self.fits == Some(false) => "-".into(),
            speed @ ..10.0 => format!("{speed:.1}"),
            speed => format!("{speed:.0}"),
        }
    }

    fn limit_cell(&self) -> String {
        match (self.fits, self.ranks_needed) {
            (Some(false), Some(ranks)) => format!("does not fit; needs {ranks} ranks"),
            (Some(false), None) => "does not fit".into(),
            _ => self.speed.limit.into(),
        }
    }
}

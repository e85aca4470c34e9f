//! `schwann calc`.

mod training;

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;
use schwann::Options;
use schwann::internal::Footprint;
use schwann::report::Roof;
use serde::Serialize;

use crate::UsageError;
use crate::parallel::ParallelArguments;
use crate::running::{parse_count, parse_positive};
use crate::table::{self, Align};

/// The shares of the bandwidth and of the peak that the products of decoding reach, as measured on
/// Zen 4.
const SHARE_OF_BANDWIDTH: f64 = 0.9;
const SHARE_OF_PEAK: f64 = 0.6;
/// Attention reads its cache in small pieces.
const SHARE_FOR_CACHE: f64 = 0.4;
/// For the threads to meet, and for the small kernels between the products.
const SECONDS_PER_CALL: f64 = 2e-6;
/// As measured: the code, the plan and the temporaries of a step; and the tokenizer's tables for
/// each of its tokens.
const RUNTIME_BYTES: u64 = 28_000_000;
const TOKENIZER_BYTES: u64 = 600;

/// The numbers of ranks that are tried for a model that does not fit.
const DEGREES: [usize; 11] = [2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64];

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
    #[arg(long, value_name = "FORMATS", value_delimiter = ',', default_value = "f32,int8,int4", value_parser = ["f32", "bf16", "int8", "int4"])]
    weights: Vec<String>,
    /// Sequences at once [default: 1,8]
    #[arg(long, value_name = "NUMBERS", value_delimiter = ',', value_parser = parse_count)]
    batch_size: Vec<NonZeroUsize>,
    /// Tokens in each [default: 128, and the whole context]
    #[arg(long, value_name = "NUMBERS", value_delimiter = ',', value_parser = parse_count)]
    length: Vec<NonZeroUsize>,
    /// The threads to measure this machine with [default: the cores that this process may use]
    #[arg(long, value_name = "N", conflicts_with = "bandwidth")]
    threads: Option<usize>,
    /// Describes another machine: the GB/s that it reads from memory
    #[arg(long, value_name = "GB/S", requires = "gflops", value_parser = parse_positive)]
    bandwidth: Option<f64>,
    /// Its float32 peak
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
    #[arg(long, conflicts_with_all = ["weights", "bandwidth", "threads"])]
    train: bool,
    /// The batches in that update
    #[arg(long, value_name = "N", default_value = "1", requires = "train", value_parser = parse_count)]
    accumulation: NonZeroUsize,
    /// Compute most of its activations twice rather than keep them
    #[arg(long, requires = "train")]
    checkpointing: bool,
    #[command(flatten)]
    parallel: ParallelArguments,
}

#[derive(Serialize)]
struct Report {
    tp_degree: usize,
    parameters: usize,
    context_length: usize,
    #[serde(flatten)]
    roof: Roof,
    /// Absent for a machine that is only described.
    threads: Option<usize>,
    rows: Vec<Row>,
}

#[derive(Serialize)]
struct Row {
    weights: String,
    batch: usize,
    length: usize,
    weight_bytes: u64,
    cache_bytes: u64,
    /// The tokenizer, the logits and the runtime.
    other_bytes: u64,
    total_bytes: u64,
    fits: Option<bool>,
    /// The fewest ranks that it fits on, among those that were tried.
    ranks_needed: Option<usize>,
    /// By one rank, for a token of each sequence.
    sent_bytes: u64,
    /// Of all sequences together, at that length.
    tokens_per_second: f64,
    limit: &'static str,
}

impl Calc {
    pub fn execute(&self) -> Result<Vec<String>> {
        let config = self.config()?;
        let options = self
            .threads
            .into_iter()
            .fold(Options::new(), Options::threads);
        if self.train {
            return self.training(&config);
        }
        let parallel = &self.parallel;
        let tp_degree = self.parallel.tp_degree.get();
        let is_for_inference =
            parallel.ranks() == tp_degree && !parallel.zero1 && !parallel.sequence_parallel;
        ensure!(
            is_for_inference,
            UsageError("without `--train`, ranks can only share layers, by `--tp-degree`".into())
        );
        let footprint = |weights: &str, degree: usize| {
            Footprint::of(&config, &options.clone().weights(weights).tp_degree(degree))
        };
        let footprints = self
            .weights
            .iter()
            .map(|weights| footprint(weights, tp_degree))
            .collect::<Result<Vec<_>, _>>()?;
        let Footprint {
            parameters,
            context_length,
            ref isa,
            threads,
            ..
        } = footprints[0];
        let mut lengths: Vec<usize> = self.length.iter().map(|length| length.get()).collect();
        if let Some(length) = lengths.iter().find(|&&length| length > context_length) {
            anyhow::bail!(UsageError(format!(
                "the model's context has {context_length} tokens, not {length}"
            )));
        } else if lengths.is_empty() {
            lengths = [128]
                .into_iter()
                .filter(|&short| short < context_length)
                .chain([context_length])
                .collect();
        }

        let described =
            self.gflops
                .zip(self.bandwidth)
                .map(|(peak_gflops, bandwidth_gb_per_second)| Roof {
                    peak_gflops,
                    bandwidth_gb_per_second,
                });
        let roof = described.unwrap_or_else(|| Roof::measure(isa, threads));
        let mut rows = Vec::new();
        let batches = if self.batch_size.is_empty() {
            vec![1, 8]
        } else {
            self.batch_size.iter().map(|batch| batch.get()).collect()
        };
        for (weights, own) in self.weights.iter().zip(&footprints) {
            let sizes = batches
                .iter()
                .flat_map(|&batch| lengths.iter().map(move |&length| [batch, length]));
            let mut found: Vec<Row> = sizes
                .map(|sizes| self.row(weights, own, sizes, roof))
                .collect();
            for degree in [1]
                .into_iter()
                .chain(DEGREES)
                .filter(|_| self.memory.is_some())
            {
                let mut open = found
                    .iter_mut()
                    .filter(|row| row.ranks_needed.is_none())
                    .peekable();
                let Some(split) = open
                    .peek()
                    .map(|_| footprint(weights, degree))
                    .transpose()?
                else {
                    break;
                };
                for row in open.filter(|row| {
                    self.row(weights, &split, [row.batch, row.length], roof)
                        .fits
                        == Some(true)
                }) {
                    row.ranks_needed = Some(degree);
                }
            }
            rows.append(&mut found);
        }
        let report = Report {
            tp_degree,
            parameters,
            context_length,
            roof,
            threads: described.is_none().then_some(threads),
            rows,
        };
        if self.json {
            table::json(&report)
        } else {
            Ok(report.lines())
        }
    }

    fn config(&self) -> Result<PathBuf> {
        const CONFIG: &str = "config.json";
        if self.model.is_dir() {
            return Ok(self.model.join(CONFIG));
        }
        let is_model = self.model.is_file()
            && self
                .model
                .extension()
                .is_some_and(|extension| extension != "json");
        let remedy = "give the config.json of a language model, its folder or its id; `schwann inspect` describes a file";
        ensure!(
            !is_model,
            UsageError(format!(
                "`{}` is no configuration; {remedy}",
                self.model.display()
            ))
        );
        Ok(schwann::hub::resolve(&self.model, schwann::hub::Purpose::Config)?.path)
    }

    fn row(
        &self,
        weights: &str,
        footprint: &Footprint,
        [batch, length]: [usize; 2],
        roof: Roof,
    ) -> Row {
        let cache_bytes = (length.next_multiple_of(schwann_checkpoint::PAGE_SIZE) as u64)
            .saturating_mul(batch as u64)
            .saturating_mul(footprint.token_bytes as u64);
        let for_a_token = (batch as u64)
            .saturating_mul(size_of::<f32>() as u64)
            .saturating_add(TOKENIZER_BYTES);
        let other_bytes = for_a_token
            .saturating_mul(footprint.vocabulary as u64)
            .saturating_add(RUNTIME_BYTES);
        let total_bytes = cache_bytes
            .saturating_add(other_bytes)
            .saturating_add(footprint.weight_bytes as u64);
        let reading = |bytes: f64, share: f64| bytes / (share * roof.bandwidth_gb_per_second * 1e9);
        // The sequences share one reading of the weights, which mostly overlaps their arithmetic.
        // Each reads its own cache.
        let streaming = reading(footprint.streamed_bytes as f64, SHARE_OF_BANDWIDTH);
        // Of a machine that is only described, no more than the `float32` peak is known.
        let peak = roof.peak_gflops
            * if footprint.has_double_rate && self.gflops.is_none() {
                2e9
            } else {
                1e9
            };
        // Bringing the weights into the registers costs about as much as one more sequence.
        let computing =
            (batch as f64 + 1.0) * footprint.token_flops as f64 / (SHARE_OF_PEAK * peak);
        let attending = reading(cache_bytes as f64, SHARE_FOR_CACHE);
        let calling = footprint.steps as f64 * SECONDS_PER_CALL;
        Row {
            weights: weights.into(),
            batch,
            length,
            weight_bytes: footprint.weight_bytes as u64,
            cache_bytes,
            other_bytes,
            total_bytes,
            fits: self.memory.map(|memory| total_bytes <= memory),
            ranks_needed: None,
            sent_bytes: (batch as u64).saturating_mul(footprint.sent_bytes as u64),
            tokens_per_second: batch as f64 / (streaming.hypot(computing) + attending + calling),
            limit: if computing > streaming.max(attending) {
                "arithmetic"
            } else {
                "bandwidth"
            },
        }
    }
}

impl Report {
    fn lines(&self) -> Vec<String> {
        use Align::{Left, Right};
        let origin = self.threads.map_or("as described".into(), |threads| {
            format!("measured here on {}", table::count(threads, "thread"))
        });
        let sent = self.rows[0].sent_bytes / self.rows[0].batch as u64;
        let ranks = format!(
            "{}, each such a machine, which sends {} a token; the speeds leave that out",
            self.tp_degree,
            table::bytes(sent)
        );
        let facts = table::fields(
            [
                (
                    "model",
                    format!(
                        "{:.0}M parameters, a context of {}",
                        self.parameters as f64 / 1e6,
                        self.context_length
                    ),
                ),
                ("machine", format!("{}, {origin}", table::roof(self.roof))),
            ]
            .into_iter()
            .chain((self.tp_degree > 1).then_some(("ranks", ranks))),
        );
        let heading = [
            "weights",
            "batch",
            "length",
            "for weights",
            "KV cache",
            "other",
            "together",
            "tokens/s",
            "limit",
        ]
        .map(String::from);
        let rows = self.rows.iter().map(|row| {
            let [weights, cache, other, total] = [
                row.weight_bytes,
                row.cache_bytes,
                row.other_bytes,
                row.total_bytes,
            ]
            .map(table::bytes);
            let (speed, limit) = match row.fits {
                Some(false) => (
                    "-".into(),
                    row.ranks_needed.map_or("does not fit".into(), |ranks| {
                        format!("does not fit; needs {ranks} ranks")
                    }),
                ),
                _ => (
                    format!(
                        "{:.*}",
                        usize::from(row.tokens_per_second < 10.0),
                        row.tokens_per_second
                    ),
                    row.limit.into(),
                ),
            };
            [
                row.weights.clone(),
                row.batch.to_string(),
                row.length.to_string(),
                weights,
                cache,
                other,
                total,
                speed,
                limit,
            ]
        });
        let rows = table::columns(
            [Left, Right, Right, Right, Right, Right, Right, Right, Left],
            [heading].into_iter().chain(rows),
        );
        [facts, rows].join(&String::new())
    }
}

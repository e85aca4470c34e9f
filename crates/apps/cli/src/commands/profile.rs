//! `schwann profile`.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;
use schwann::profile::{Report, ReportFormat};
use schwann::{Decoding, LLM, Model, Options, Profiler, Task};
use serde::Serialize;

use crate::arguments::ModelArguments;
use crate::inputs::{InputArguments, InputReport};
use crate::running::parse_count;
use crate::{UsageError, table, terminal};

const DEFAULT_PROMPT_TOKENS: usize = 128;
/// Beyond any context. It keeps a mistyped number from exhausting the memory.
const MAX_PROMPT_TOKENS: i64 = 100_000_000;

const EXAMPLES: &str = "\
Without --input it times random samples, whose sizes --dim chooses. GFLOP/s counts matmuls only.

Examples:
  schwann profile model.schwann --input inputs.npz --threads 1
  schwann profile model.onnx --dim batch=8 -o report.html -o trace.json
  schwann profile HuggingFaceTB/SmolLM2-135M-Instruct --weights int8 --prompt-tokens 256";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Profile {
    #[command(flatten)]
    inputs: InputArguments,
    /// Report the median of this many runs, after one to warm up
    #[arg(long, value_name = "N", default_value = "10", value_parser = parse_count)]
    runs: NonZeroUsize,
    /// The tokens that a language model prefills before it decodes --runs more [default: 128]
    #[arg(long, value_name = "N", conflicts_with = "files")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=MAX_PROMPT_TOKENS))]
    prompt_tokens: Option<u32>,
    /// Write a .html report, a .json trace for Perfetto, a .csv table or a folder for TensorBoard;
    /// may be repeated
    #[arg(short, long, value_name = "OUT")]
    output: Vec<PathBuf>,
    /// Report as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelArguments,
}

#[derive(Serialize)]
struct ReportWithInputs<'a> {
    #[serde(flatten)]
    inputs: Option<InputReport<'a>>,
    #[serde(flatten)]
    report: &'a Report,
}

impl Profile {
    pub fn execute(&self) -> Result<Vec<String>> {
        let mut formats = Vec::new();
        for path in &self.output {
            formats.push(ReportFormat::from_path(path)?);
        }
        let model = self.model.open()?;
        let (inputs, profile) = if model.can(Task::Generate) {
            ensure!(
                self.inputs.is_empty(),
                UsageError("a language model takes `--prompt-tokens`, not `--input`".into())
            );
            (None, self.profile_generation(model)?)
        } else {
            ensure!(
                self.prompt_tokens.is_none(),
                UsageError("`--prompt-tokens` is for language models".into())
            );
            let inputs = self.inputs.read_or_sample(&model)?;
            model.run(inputs.named())?;
            let profiler = Profiler::start();
            for _ in 0..self.runs.get() {
                model.run(inputs.named())?;
            }
            (Some(inputs), profiler.stop())
        };
        let report = Report::new(profile);
        for (path, format) in self.output.iter().zip(formats) {
            report.save(path, format)?;
            terminal::note(&format!("Wrote {}", path.display()));
        }
        let inputs = inputs.as_ref().map(|inputs| inputs.report());
        if self.json {
            let report = &report;
            table::json(&ReportWithInputs { inputs, report })
        } else if self.output.is_empty() {
            let fields: Vec<_> = inputs.iter().flat_map(InputReport::fields).collect();
            Ok(report.lines(&fields))
        } else {
            Ok(Vec::new())
        }
    }

    fn profile_generation(&self, model: Model) -> Result<schwann::Profile> {
        let llm = LLM::new(model, &Options::new().prefix_cache(false).draft("none"))?;
        let length = self
            .prompt_tokens
            .map_or(DEFAULT_PROMPT_TOKENS, |tokens| tokens as usize);
        // Which tokens they are makes no difference to the time.
        let prompt = vec![0_u32; length];
        let greedy = |tokens| {
            Decoding::new()
                .max_tokens(tokens)
                .temperature(0.0)
                .ignore_eos(true)
        };
        llm.generate(prompt.clone(), &greedy(2))?;
        let profiler = Profiler::start();
        llm.generate(prompt, &greedy(self.runs.get().saturating_add(1)))?;
        Ok(profiler.stop())
    }
}

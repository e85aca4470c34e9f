//! `schwann profile`.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;
use schwann::report::{Form, Report};
use schwann::{Decoding, LLM, Model, Options, Profiler, Task};
use serde::Serialize;

use crate::arguments::ModelArguments;
use crate::inputs::{InputArguments, InputReport};
use crate::running::parse_count;
use crate::{UsageError, steps, table, terminal};

const USUAL_PROMPT: usize = 128;
/// Beyond any context. It keeps a mistyped number from exhausting the memory.
const MAX_PROMPT: i64 = 100_000_000;

const EXAMPLES: &str = "\
Without --input it times random samples, whose sizes --dim chooses. GFLOP/s counts matrix products only.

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
    /// What a language model reads before it writes --runs tokens [default: 128]
    #[arg(long, value_name = "N", conflicts_with = "files", value_parser = clap::value_parser!(u32).range(1..=MAX_PROMPT))]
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
struct WithInputs<'a> {
    #[serde(flatten)]
    inputs: Option<InputReport<'a>>,
    #[serde(flatten)]
    report: &'a Report,
}

impl Profile {
    pub fn execute(&self) -> Result<Vec<String>> {
        let form = |path: &PathBuf| {
            Form::of(path).map_err(|remedy| {
                anyhow::anyhow!(UsageError(format!(
                    "cannot write `{}`; {remedy}",
                    path.display()
                )))
            })
        };
        let forms = self.output.iter().map(form).collect::<Result<Vec<_>>>()?;
        let model = self.model.open()?;
        let (inputs, profile) = if model.can(Task::Generate) {
            ensure!(
                self.inputs.is_empty(),
                UsageError("a language model takes `--prompt-tokens`, not `--input`".into())
            );
            (None, self.generate(model)?)
        } else {
            ensure!(
                self.prompt_tokens.is_none(),
                UsageError("`--prompt-tokens` is for language models".into())
            );
            let inputs = self.inputs.read_or_sample(&model)?;
            model.run(inputs.named())?;
            let profiler = Profiler::start();
            (0..self.runs.get()).try_for_each(|_| model.run(inputs.named()).map(drop))?;
            (Some(inputs), profiler.stop())
        };
        let report = Report::new(profile);
        for (path, form) in self.output.iter().zip(forms) {
            report
                .save(path, form)
                .with_context(|| format!("cannot write `{}`", path.display()))?;
            terminal::note(&format!("Wrote {}", path.display()));
        }
        let inputs = inputs.as_ref().map(|inputs| inputs.report());
        match (self.json, self.output.is_empty()) {
            (true, _) => table::json(&WithInputs {
                inputs,
                report: &report,
            }),
            (false, true) => Ok(steps::lines(
                &report,
                inputs.iter().flat_map(InputReport::fields).collect(),
            )),
            (false, false) => Ok(Vec::new()),
        }
    }

    fn generate(&self, model: Model) -> Result<schwann::Profile> {
        let llm = LLM::new(model, &Options::new().prefix_cache(false))?;
        // Which tokens they are makes no difference to the time.
        let prompt = vec![
            0_u32;
            self.prompt_tokens
                .map_or(USUAL_PROMPT, |tokens| tokens as usize)
        ];
        let writing = |tokens| {
            Decoding::new()
                .max_tokens(tokens)
                .temperature(0.0)
                .ignore_eos(true)
        };
        llm.generate(prompt.clone(), &writing(2))?;
        let profiler = Profiler::start();
        llm.generate(prompt, &writing(self.runs.get().saturating_add(1)))?;
        Ok(profiler.stop())
    }
}

//! `schwann run`.

use std::path::PathBuf;
use std::time::Duration;

use crate::running::parse_seconds;
use anyhow::{Result, ensure};
use clap::Args;
use schwann::Options;
use schwann::data::write_npz;

use crate::arguments::{ModelArguments, protect_inputs, protect_model};
use crate::inputs::{InputArguments, expect_tensors};
use crate::{UsageError, table, terminal, values};

const EXAMPLES: &str = "\
Examples:
  schwann run model.onnx --input inputs.npz
  schwann run model.schwann --input input_ids=ids.npy --input attention_mask=mask.npy -o outputs.npz";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Run {
    #[command(flatten)]
    model: ModelArguments,
    #[command(flatten)]
    inputs: InputArguments,
    /// Write the outputs to this file instead of printing them
    #[arg(short, long, value_name = "OUT.npz")]
    output: Option<PathBuf>,
    /// Give up a run that takes longer
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds, help_heading = "Running")]
    timeout: Option<Duration>,
}

impl Run {
    pub fn execute(&self) -> Result<Vec<String>> {
        let options = self
            .timeout
            .into_iter()
            .fold(self.model.options()?, Options::timeout);
        let inputs = self.inputs.read()?;
        let source = self.model.locate()?.path;
        if let Some(path) = &self.output {
            protect_model(&source, path)?;
            protect_inputs(&self.inputs.files, path)?;
            let is_npz = path
                .extension()
                .is_some_and(|extension| extension.eq_ignore_ascii_case("npz"));
            ensure!(
                is_npz,
                UsageError(
                    "outputs are written by name, as an archive; give `-o` a .npz file".into()
                )
            );
        }
        let model = schwann::compile(source, &options)?;
        self.model.remark_on(&model);
        let description = model.describe();
        expect_tensors(description.inputs.iter().chain(&description.outputs))?;
        let outputs = model.run(inputs.named())?;
        if let Some(path) = &self.output {
            crate::task::replace(path, |file| {
                write_npz(file, outputs.tensors())?;
                Ok(Some(()))
            })?;
            terminal::note(&format!("Wrote {}", path.display()));
            return Ok(Vec::new());
        }
        let sections = outputs.tensors().map(|(name, tensor)| {
            [
                vec![table::signature(name, tensor.dtype(), tensor.shape())],
                values::lines(tensor),
            ]
            .concat()
        });
        Ok(sections.collect::<Vec<_>>().join(&String::new()))
    }
}

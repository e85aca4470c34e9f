//! `schwann run`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;
use schwann::OptionSpec;
use schwann::data::write_npz;

use crate::arguments::{ModelArguments, protect_inputs, protect_model};
use crate::flags::{Flags, Selection};
use crate::inputs::{InputArguments, expect_tensors};
use crate::{UsageError, table, terminal};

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
    #[command(flatten)]
    timeout: Flags<Timeout>,
}

struct Timeout;

impl Selection for Timeout {
    const HEADING: Option<&str> = Some("Running");

    fn includes(spec: &OptionSpec) -> bool {
        spec.name == "timeout"
    }
}

impl Run {
    pub fn execute(&self) -> Result<Vec<String>> {
        let options = self.timeout.add_to(self.model.options()?)?;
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
        let mut lines = Vec::new();
        for (name, tensor) in outputs.tensors() {
            if !lines.is_empty() {
                lines.push(String::new());
            }
            lines.push(table::signature(name, tensor.dtype(), tensor.shape()));
            lines.extend(tensor.to_string().lines().map(String::from));
        }
        Ok(lines)
    }
}

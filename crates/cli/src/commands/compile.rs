//! `schwann compile`.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;
use clap::Args;

use crate::arguments::{ModelArguments, protect_model};
use crate::{table, terminal};

const EXAMPLES: &str = "\
Examples:
  schwann compile model.onnx
  schwann compile model.onnx -o server.schwann --target avx512 --dim batch=1..64
  schwann compile model.onnx --auto-cast matmult --samples samples/ --max-error 0.01
  schwann compile Xenova/all-MiniLM-L6-v2";

const TARGETS: [&str; 8] = ["native", "avx2", "avx2-vnni", "avx512", "avx512-vnni", "avx512-bf16", "neon", "portable"];

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Compile {
    #[command(flatten)]
    model: ModelArguments,
    /// The artifact to write [default: the model's name with .schwann, in the current folder]
    #[arg(short, long, value_name = "OUT")]
    output: Option<PathBuf>,
    /// The CPUs to pack the weights for; any other packs them again on loading
    #[arg(long, default_value = "native", value_parser = TARGETS)]
    target: String,
}

impl Compile {
    pub fn execute(&self) -> Result<Vec<String>> {
        let options = self.model.options()?.target(&self.target);
        let source = self.model.locate()?;
        let output = self.output.clone().unwrap_or_else(|| source.stem.with_added_extension("schwann"));
        // An artifact loses nothing by being compiled onto itself.
        if !schwann_artifact::is_artifact(&output) {
            protect_model(&source.path, &output)?;
        }
        let start = Instant::now();
        let model = schwann::compile(&source.path, &options)?;
        self.model.remark_on(&model);
        model.save(&output)?;
        let (size, time) = (table::bytes(output.metadata()?.len()), table::time(start.elapsed().as_secs_f64()));
        terminal::note(&format!("Wrote {} ({size}) in {time}", output.display()));
        Ok(Vec::new())
    }
}

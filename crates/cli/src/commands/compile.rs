//! `schwann compile`.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;
use clap::Args;

use crate::arguments::{ModelArguments, protect_model};
use crate::reading::{PreparationArguments, ReadingArguments};
use crate::{table, terminal};

const EXAMPLES: &str = "\
Examples:
  schwann compile model.onnx
  schwann compile model.onnx -o server.schwann --target avx512 --dim batch=1..64
  schwann compile model.onnx --auto-cast matmult --samples samples/ --max-error 0.01
  schwann compile intfloat/e5-small-v2 --prefix 'query: ' --auto-cast matmult --samples queries.txt
  schwann compile Xenova/all-MiniLM-L6-v2";

const TARGETS: [&str; 8] = ["native", "avx2", "avx2-vnni", "avx512", "avx512-vnni", "avx512-bf16", "neon", "portable"];

#[derive(Args)]
#[command(after_help = EXAMPLES, mut_group("ReadingArguments", |group| group.requires("samples")))]
pub struct Compile {
    #[command(flatten)]
    model: ModelArguments,
    /// The artifact to write [default: the model's name with .schwann, in the current folder]
    #[arg(short, long, value_name = "OUT")]
    output: Option<PathBuf>,
    /// The CPUs to pack the weights for; any other packs them again on loading
    #[arg(long, default_value = "native", value_parser = TARGETS)]
    target: String,
    #[command(flatten)]
    preparation: PreparationArguments,
    #[command(flatten)]
    reading: ReadingArguments,
    /// Pair each text of the samples with this, as a reranker needs
    #[arg(long, value_name = "TEXT", requires = "samples", allow_hyphen_values = true)]
    query: Option<String>,
}

impl Compile {
    pub fn execute(&self) -> Result<Vec<String>> {
        let options = self.model.options_with(&self.reading.hints(), self.query.as_deref())?;
        let options = self.preparation.add_to(options).target(&self.target);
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

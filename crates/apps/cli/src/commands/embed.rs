//! `schwann embed`.

use anyhow::Result;
use clap::Args;
use schwann::PredictionKind;

use crate::task::{TaskArguments, TaskCommand};

const EXAMPLES: &str = "\
Examples:
  schwann embed sentence-transformers/all-MiniLM-L6-v2 'A first text' 'And a second'
  schwann embed model.schwann reviews.csv --column review -o vectors.npy
  cat queries.txt | schwann embed intfloat/e5-small-v2 --prefix 'query: ' --json";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Embed {
    #[command(flatten)]
    task: TaskArguments,
}

impl Embed {
    pub fn execute(&self) -> Result<Vec<String>> {
        self.task.execute(self)
    }
}

impl TaskCommand for Embed {
    fn kind(&self) -> PredictionKind {
        PredictionKind::Embedding
    }
}

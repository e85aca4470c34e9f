//! `schwann embed`.

use anyhow::Result;
use clap::Args;
use schwann::{Input, Model};

use crate::task::{Answer, Job, TaskArguments};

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

impl Job for Embed {
    fn answer(&self, model: &Model, inputs: Vec<Input>) -> Result<Vec<Answer>, schwann::Error> {
        let vectors = model.embed(inputs)?;
        let width = vectors.shape()[1].max(1);
        Ok(vectors
            .to_vec::<f32>()?
            .chunks(width)
            .map(|vector| Answer::Embedding(vector.into()))
            .collect())
    }
}

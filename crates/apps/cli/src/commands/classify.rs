//! `schwann classify`.

use std::num::NonZeroUsize;

use anyhow::{Result, ensure};
use clap::Args;
use schwann::PredictionKind;

use crate::UsageError;
use crate::running::parse_count;
use crate::task::{TaskArguments, TaskCommand};

const EXAMPLES: &str = "\
Examples:
  schwann classify distilbert/distilbert-base-uncased-finetuned-sst-2-english 'What a fine film'
  schwann classify microsoft/resnet-50 photos/ --top-k 3
  schwann classify model.schwann reviews.csv -o labels.jsonl";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Classify {
    /// How many of the likeliest labels to give for each input
    #[arg(long, value_name = "K", default_value = "5", value_parser = parse_count)]
    top_k: NonZeroUsize,
    #[command(flatten)]
    task: TaskArguments,
}

impl Classify {
    pub fn execute(&self) -> Result<Vec<String>> {
        ensure!(
            !self.task.writes_array(),
            UsageError("an array cannot hold labels; give `-o` a .jsonl file".into())
        );
        self.task.execute(self)
    }
}

impl TaskCommand for Classify {
    fn kind(&self) -> PredictionKind {
        PredictionKind::Labels {
            top_k: self.top_k.get(),
        }
    }
}

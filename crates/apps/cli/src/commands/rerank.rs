//! `schwann rerank`.

use std::num::NonZeroUsize;

use anyhow::{Result, ensure};
use clap::Args;
use schwann::PredictionKind;

use crate::UsageError;
use crate::running::parse_count;
use crate::task::{Answer, Entry, Groups, TaskArguments, TaskCommand};

const EXAMPLES: &str = "\
Examples:
  schwann rerank cross-encoder/ms-marco-MiniLM-L6-v2 --query 'Is it loud?' reviews.csv --top-k 3
  schwann rerank model.schwann --query 'How do I log in?' manual/ --json";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Rerank {
    /// What the inputs should answer
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    query: String,
    /// Keep only this many of the best [default: all]
    #[arg(long, value_name = "K", value_parser = parse_count)]
    top_k: Option<NonZeroUsize>,
    /// Give each score as soon as it is known, in the order of the inputs
    #[arg(long, conflicts_with = "top_k")]
    unsorted: bool,
    #[command(flatten)]
    task: TaskArguments,
}

impl Rerank {
    pub fn execute(&self) -> Result<Vec<String>> {
        ensure!(
            !self.query.trim().is_empty(),
            UsageError("`--query` is empty".into())
        );
        ensure!(
            self.top_k.is_none() || !self.task.writes_array(),
            UsageError("an array has the score of every input; leave out `--top-k`, or give `-o` a .jsonl file".into())
        );
        self.task.execute(self)
    }
}

impl TaskCommand for Rerank {
    fn query(&self) -> Option<&str> {
        Some(&self.query)
    }

    fn kind(&self) -> PredictionKind {
        PredictionKind::Relevance
    }

    fn arrange<'a>(&self, groups: Groups<'a>) -> Groups<'a> {
        if self.unsorted || self.task.writes_array() {
            return groups;
        }
        let count = self.top_k.map_or(usize::MAX, NonZeroUsize::get);
        Box::new(std::iter::once_with(move || best(groups, count)))
    }
}

/// The `count` best entries, the best first, and equals in the order of the inputs. It holds little
/// more than twice `count` at a time.
fn best(groups: Groups, count: usize) -> Result<Vec<Entry>> {
    let score = |entry: &Entry| match entry.outcome {
        Ok(Answer::Score(score)) if !score.is_nan() => score,
        _ => f32::NEG_INFINITY,
    };
    let keep_best = |entries: &mut Vec<_>| {
        entries.sort_by(|a, b| score(b).total_cmp(&score(a)));
        entries.truncate(count);
    };
    let mut entries = Vec::new();
    for group in groups {
        entries.extend(group?);
        if entries.len() / 2 > count {
            keep_best(&mut entries);
        }
    }
    keep_best(&mut entries);
    Ok(entries)
}

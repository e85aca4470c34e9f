//! What is asked of a model for an input, and what it gives.

use schwann_data::task_config::Labels;

use super::Task;

/// What a model should make of each input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PredictionKind {
    /// A vector, as from [`Model::embed`](crate::Model::embed).
    Embedding,
    /// The likeliest labels, as from [`Model::classify`](crate::Model::classify).
    Labels {
        /// How many labels to give at most.
        top_k: usize,
    },
    /// The relevance of a pair of texts, as from [`Model::score`](crate::Model::score).
    Relevance,
}

impl PredictionKind {
    pub(super) fn task(self) -> Task {
        match self {
            Self::Embedding => Task::Embed,
            Self::Labels { .. } => Task::Classify,
            Self::Relevance => Task::Rerank,
        }
    }
}

/// What a model makes of one input.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Prediction {
    /// The embedding, the scores of the labels with the best first, or the one relevance score.
    pub values: Vec<f32>,
    /// For [`PredictionKind::Labels`], the label that each of the values belongs to.
    pub labels: Vec<String>,
    /// Whether the input was cut to the model's length limit.
    pub is_truncated: bool,
}

impl Prediction {
    /// Post-processes one `row` of the graph's output. A model that has a task with logits has
    /// `labels`.
    pub(super) fn new(
        kind: PredictionKind,
        row: &[f32],
        labels: Option<&Labels>,
        is_truncated: bool,
    ) -> Self {
        let mut prediction = Self {
            values: Vec::new(),
            labels: Vec::new(),
            is_truncated,
        };
        match kind {
            PredictionKind::Embedding => prediction.values = row.into(),
            PredictionKind::Relevance => {
                let scoring = labels.and_then(|labels| labels.relevance);
                prediction.values = scoring.expect("the model can rerank").apply(row);
            }
            PredictionKind::Labels { top_k } => {
                let labels = labels.expect("the model can classify");
                let mut scored: Vec<_> =
                    labels.names.iter().zip(labels.scoring.apply(row)).collect();
                scored.sort_by(|(_, a), (_, b)| b.total_cmp(a));
                for (name, score) in scored.into_iter().take(top_k) {
                    prediction.labels.push(name.clone());
                    prediction.values.push(score);
                }
            }
        }
        prediction
    }
}

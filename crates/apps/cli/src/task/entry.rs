//! A document with its answer, as the outputs show it.

use anyhow::Result;
use schwann::data::{Document, Origin, excerpt};
use schwann::{Input, Prediction, PredictionKind};
use serde::Serialize;

/// Entries in groups that arrived together. An error ends the command.
pub type Groups<'a> = Box<dyn Iterator<Item = Result<Vec<Entry>>> + 'a>;

/// What is kept of a document while the model works on it.
pub struct Tag {
    origin: Origin,
    text: Option<String>,
    blanks_before: u64,
}

impl Tag {
    /// Unless it `keeps_whole_text` it keeps an excerpt, since hundreds of tags wait at a time.
    pub fn of(document: &Document, keeps_whole_text: bool) -> Self {
        let text = document.input.as_ref().ok().and_then(Input::text);
        Self {
            origin: document.origin.clone(),
            text: text.map(if keeps_whole_text {
                str::to_owned
            } else {
                excerpt
            }),
            blanks_before: document.blanks_before,
        }
    }
}

pub struct Entry {
    pub origin: Origin,
    /// As much of the document's text as the output shows.
    pub text: Option<String>,
    pub blanks_before: u64,
    /// Whether the model read only the start of the text.
    pub is_truncated: bool,
    pub outcome: Result<Answer, schwann::Error>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Answer {
    Embedding(Vec<f32>),
    Labels(Vec<Label>),
    Score(f32),
}

#[derive(Serialize)]
pub struct Label {
    pub label: String,
    pub score: f32,
}

impl Entry {
    pub fn new(
        tag: Tag,
        kind: PredictionKind,
        prediction: Result<Prediction, schwann::Error>,
    ) -> Self {
        Self {
            origin: tag.origin,
            text: tag.text,
            blanks_before: tag.blanks_before,
            is_truncated: prediction.as_ref().is_ok_and(|one| one.is_truncated),
            outcome: prediction.map(|prediction| Answer::new(kind, prediction)),
        }
    }
}

impl Answer {
    fn new(kind: PredictionKind, prediction: Prediction) -> Self {
        match kind {
            PredictionKind::Embedding => Self::Embedding(prediction.values),
            PredictionKind::Relevance => Self::Score(prediction.values[0]),
            PredictionKind::Labels { .. } => {
                let scored = prediction.labels.into_iter().zip(prediction.values);
                Self::Labels(
                    scored
                        .map(|(label, score)| Label { label, score })
                        .collect(),
                )
            }
        }
    }
}

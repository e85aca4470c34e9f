//! Task configs: the preprocessing from a text or a photo to a model's inputs, and the
//! postprocessing from its outputs to an embedding or to scores.
//!
//! Artifacts store a [`TaskConfig`] as JSON, so the serialized names of its fields and variants
//! must not change.

mod embedding;
mod head;
mod images;
mod labels;
mod read;
mod text;

pub use read::{Companions, read, read_modality};
use serde::{Deserialize, Serialize};

/// The pre- and postprocessing that make a graph an embedder, a classifier or a reranker.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TaskConfig {
    /// What the model takes, and how that is preprocessed.
    #[serde(rename = "reads")]
    pub modality: Modality,
    /// The name of the graph's output that the head is applied to.
    pub output: String,
    /// How that output is postprocessed.
    #[serde(rename = "gives")]
    pub head: Head,
}

/// What a model takes, with its preprocessing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Modality {
    /// Texts, or pairs of them.
    Text(Text),
    /// Images in RGB, as its only input.
    Images(Images),
}

/// The preprocessing of a text besides its tokenizer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Text {
    /// Goes before each text, or before the first of a pair.
    pub prefix: String,
    /// Whether the text is put in lower case first.
    pub lowercase: bool,
    /// The number of tokens that a text is truncated to, special ones included.
    pub max_length: usize,
    /// The model's context length, if that is known.
    pub longest: Option<usize>,
}

/// How an image is resized, cropped at its centre, and turned into numbers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Images {
    /// The size before cropping.
    pub resize: Resize,
    /// The resampling filter.
    pub filter: Filter,
    /// The height and the width after cropping.
    pub size: [usize; 2],
    /// For each channel, what its byte is multiplied by.
    pub scale: [f32; 3],
    /// For each channel, what is added after scaling.
    pub offset: [f32; 3],
}

/// A size for images.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Resize {
    /// This height and width, whatever the proportions were.
    Exactly([usize; 2]),
    /// This length of the shorter edge, in the same proportions.
    ShortEdge(usize),
}

/// A resampling filter, as in Pillow.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Filter {
    /// A triangle.
    Bilinear,
    /// The Catmull-Rom spline.
    Bicubic,
}

/// The postprocessing of a model's output.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Head {
    /// A vector for each input.
    Embedding(Embedding),
    /// A score for each label.
    Labels(Labels),
}

/// The steps from hidden states to a vector.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Embedding {
    /// The pooling modes, whose results are concatenated. Empty if the graph gives a vector
    /// already.
    pub pooling: Vec<Pooling>,
    /// Whether pooling counts the tokens of the prefix.
    pub pools_prefix: bool,
    /// The linear layers after pooling.
    pub dense: Vec<Dense>,
    /// Whether the vector is then scaled to a length of one.
    pub normalize: bool,
}

/// A way to reduce the hidden states of all tokens to one vector.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Pooling {
    /// The state of the first token.
    Cls,
    /// The elementwise maximum.
    Max,
    /// The mean.
    Mean,
    /// The sum, divided by the square root of the number of tokens.
    MeanSqrtLenTokens,
    /// The mean, weighted by position.
    Weightedmean,
    /// The state of the last token.
    Lasttoken,
}

impl Pooling {
    /// The modes by their names in sentence-transformers, in the order in which it concatenates
    /// them.
    pub const NAMES: [(&str, Self); 6] = [
        ("cls", Self::Cls),
        ("max", Self::Max),
        ("mean", Self::Mean),
        ("mean_sqrt_len_tokens", Self::MeanSqrtLenTokens),
        ("weightedmean", Self::Weightedmean),
        ("lasttoken", Self::Lasttoken),
    ];
}

/// A linear layer whose `float32` weights are stored with those of the graph.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Dense {
    /// The name of its matrix, which has a row for each output.
    pub weight: String,
    /// The name of its bias.
    pub bias: Option<String>,
    /// The number of its outputs.
    #[serde(rename = "width")]
    pub out_features: usize,
    /// Whether a hyperbolic tangent follows.
    pub tanh: bool,
}

/// What the logits of a classifier mean.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Labels {
    /// The label of each logit.
    pub names: Vec<String>,
    /// How the logits become the scores of the labels.
    pub scoring: Scoring,
    /// For a reranker, which has one logit: how that becomes the relevance of a pair of texts.
    pub relevance: Option<Scoring>,
}

/// A function of a row of logits.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Scoring {
    /// The logits are the scores.
    Raw,
    /// Each logit becomes a probability of its own.
    Sigmoid,
    /// The logits become probabilities that add up to one.
    Softmax,
}

impl Scoring {
    /// The scores for `logits`.
    pub fn apply(self, logits: &[f32]) -> Vec<f32> {
        match self {
            Self::Raw => logits.to_vec(),
            Self::Sigmoid => logits
                .iter()
                .map(|logit| (1.0 + (-logit).exp()).recip())
                .collect(),
            Self::Softmax => {
                let largest = logits.iter().copied().fold(f32::MIN, f32::max);
                let powers = logits.iter().map(|logit| f64::from(logit - largest).exp());
                let sum: f64 = powers.clone().sum();
                powers.map(|power| (power / sum) as f32).collect()
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde::de::DeserializeOwned;
    use serde_json::{Value, json};

    use super::*;

    fn assert_kept<T: Serialize + DeserializeOwned>(stored: Value) {
        let kept =
            serde_json::to_value(serde_json::from_value::<T>(stored.clone()).unwrap()).unwrap();
        assert_eq!(kept, stored);
    }

    /// With no `null`, since an optional field under a new name would read as one.
    #[test]
    fn every_name_of_format_1_is_understood() {
        let text = json!({"text": {"prefix": "query: ", "lowercase": true, "max_length": 8, "longest": 16}});
        let embedding = json!({"embedding": {
            "pooling": ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"],
            "pools_prefix": true,
            "dense": [{"weight": "w", "bias": "b", "width": 4, "tanh": true}],
            "normalize": true,
        }});
        assert_kept::<TaskConfig>(json!({"reads": text, "output": "y", "gives": embedding}));
        for (resize, filter) in [
            (json!({"exactly": [4, 4]}), "bilinear"),
            (json!({"short_edge": 4}), "bicubic"),
        ] {
            let each = [0.5; 3];
            let images = json!({"resize": resize, "filter": filter, "size": [4, 4], "scale": each, "offset": each});
            assert_kept::<Modality>(json!({"images": images}));
        }
        for scoring in ["raw", "sigmoid", "softmax"] {
            assert_kept::<Head>(
                json!({"labels": {"names": ["a"], "scoring": scoring, "relevance": scoring}}),
            );
        }
        assert_kept::<schwann_checkpoint::ModelConfig>(json!({
            "architecture": "t5", "context_length": 8, "vocabulary": 4, "end_tokens": [1], "decoder_start": 0,
            "tokenizer": "{}", "chat_template": "", "special_tokens": {"eos_token": "</s>"},
        }));
    }
}

//! Requests of texts or images.

use bytes::Bytes;
use schwann::data::image_size;
use schwann::{Input, Model, Pending, Prediction, PredictionKind};

use super::BatchedModel;
use crate::{ApiError, blocking};

/// The most texts or images in a request, as at OpenAI.
pub const MAX_INPUTS: usize = 2048;
/// The longest side of an image, as in JPEG and GIF. Resizing takes memory and time by the length
/// of a side, however few pixels a strip has.
const MAX_SIDE: usize = 65_535;
/// A part of a request ends once it has this many tokens.
const PART_TOKENS: usize = 4096;
/// The most images in a part of a request.
const PART_IMAGES: usize = 16;

/// The texts or images of a request.
pub trait Inputs: ExactSizeIterator<Item = Input> + Send + 'static {}

impl<T: ExactSizeIterator<Item = Input> + Send + 'static> Inputs for T {}

/// The result of a request.
pub struct Predictions {
    /// One prediction for each input.
    pub rows: Vec<Prediction>,
    /// The tokens in all inputs.
    pub tokens: usize,
}

/// A part of a request that is in the model's queue.
struct Part {
    pending: Pending<Vec<Prediction>>,
    tokens: usize,
}

impl BatchedModel {
    /// The predictions for `texts`, which are read a part at a time.
    pub async fn predict_texts(
        &self,
        kind: PredictionKind,
        texts: impl Inputs,
    ) -> Result<Predictions, ApiError> {
        self.predict_in_parts(kind, texts, 0).await
    }

    /// The predictions for image `files`. If one claims too many pixels, none is decoded.
    pub async fn predict_images(
        &self,
        kind: PredictionKind,
        files: Vec<Bytes>,
    ) -> Result<Predictions, ApiError> {
        let headers = files.clone();
        let limit = self.budgets.images.size();
        let max_pixels = blocking(move || check_sizes(&headers, limit)).await?;
        self.predict_in_parts(kind, files.into_iter().map(Input::image), max_pixels)
            .await
    }

    /// `max_pixels` are those of the largest input, since a part decodes one input at a time.
    async fn predict_in_parts(
        &self,
        kind: PredictionKind,
        inputs: impl Inputs,
        max_pixels: usize,
    ) -> Result<Predictions, ApiError> {
        let budget = &self.budgets.images;
        let max_inputs = if budget.is_large(max_pixels) {
            1
        } else if self.model.reads_images() {
            PART_IMAGES
        } else {
            usize::MAX
        };
        let mut predictions = Predictions {
            rows: Vec::new(),
            tokens: 0,
        };
        let mut rest = inputs.enumerate();
        while rest.len() > 0 {
            let model = self.model.clone();
            let permit = budget.acquire(max_pixels).await;
            let (part, later) = blocking(move || {
                let part = submit_part(&model, kind, rest.by_ref().take(max_inputs));
                drop(permit);
                (part, rest)
            })
            .await;
            rest = later;
            let Part { pending, tokens } = part?;
            predictions.tokens += tokens;
            self.input_tokens.inc_by(tokens as u64);
            predictions.rows.extend(self.finish(pending).await?);
        }
        Ok(predictions)
    }
}

/// Prepares and submits one part's worth of `inputs`, each of which comes with its index in the
/// request.
fn submit_part(
    model: &Model,
    kind: PredictionKind,
    inputs: impl Iterator<Item = (usize, Input)>,
) -> Result<Part, ApiError> {
    let mut prepared = Vec::new();
    let mut tokens = 0;
    for (index, input) in inputs {
        let input = model.prepare(input).map_err(|error| ApiError {
            message: format!("input {index} cannot be used: {error}"),
            ..error.into()
        })?;
        tokens += input.tokens();
        prepared.push(input);
        if tokens >= PART_TOKENS {
            break;
        }
    }
    Ok(Part {
        pending: model.submit_inputs(kind, prepared)?,
        tokens,
    })
}

/// The pixels of the largest of `files`, unless one is too large.
fn check_sizes(files: &[Bytes], limit: usize) -> Result<usize, ApiError> {
    let mut largest = 0;
    for (index, file) in files.iter().enumerate() {
        // What is wrong with a file is told when it is decoded.
        let (width, height) = image_size(file).unwrap_or_default();
        let pixels = width * height;
        if pixels > limit {
            return Err(ApiError::invalid(format!(
                "input {index} has {pixels} pixels, but the limit is {limit}; scale it down, or raise `--max-pixels`"
            )));
        }
        if width.max(height) > MAX_SIDE {
            return Err(ApiError::invalid(format!(
                "input {index} has {width}x{height} pixels, but the limit is {MAX_SIDE} along a side; crop it"
            )));
        }
        largest = largest.max(pixels);
    }
    Ok(largest)
}

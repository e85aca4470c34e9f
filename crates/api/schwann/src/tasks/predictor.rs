//! Runs prepared inputs through a graph that gives a row of numbers for each, in batches of like
//! length.

use std::cmp::Reverse;
use std::ops::RangeInclusive;

use schwann_artifact::Definition;
use schwann_checkpoint::graph_inputs::ATTENTION_MASK;
use schwann_data::task_config::{Head, Labels, Modality, TaskConfig};
use schwann_ir::{List, TypeError};

use super::preprocessor::{Method, Preprocessor};
use super::{Input, TaskError, collate};
use crate::error::Cause;
use crate::signature::Signature;
use crate::{Error, Model, Tensor};

/// The most tokens in a batch, padding included. Matmuls run at full speed on this many rows, and a
/// layer's activations still fit the cache.
const BATCH_TOKENS: usize = 1600;
/// The pixels that count as one token: a patch of a ViT.
const PIXELS_PER_TOKEN: usize = 256;
const BATCH_AXIS: usize = 0;
const SEQUENCE_AXIS: usize = 1;

/// A model with its preprocessing and its head.
pub(crate) struct Predictor {
    pub(super) preprocessor: Preprocessor,
    /// The graph with pooling and last layers added. It shares its packed weights with the model
    /// that it was derived from.
    pub model: Model,
    /// The number of values in an embedding, or of logits.
    pub(super) output_size: usize,
    /// What the logits mean, unless the model gives embeddings.
    pub(super) labels: Option<Labels>,
    /// Whether the graph takes an attention mask. Without one, padding would change its output.
    has_mask: bool,
}

impl Predictor {
    pub(super) fn new(source: &Model, config: &TaskConfig) -> Result<Self, Error> {
        let own = &source.definition;
        let max_tokens = *allowed_sizes(source, SEQUENCE_AXIS).end();
        let preprocessor = Preprocessor::new(&config.modality, tokenizer(own), max_tokens)?;
        let graph = config
            .with_head(&own.graph, preprocessor.prefix_tokens())
            .map_err(Cause::Invalid)?;
        let mut definition = Definition {
            graph,
            axis_names: own.axis_names.clone(),
            limits: own.limits.clone(),
            precision: own.precision.clone(),
            weights: own.weights,
            metadata: Default::default(),
        };
        if let Modality::Images(images) = &config.modality {
            fix_image_size(&mut definition, source, images.size)?;
        }
        let model = Model {
            run_options: source.run_options,
            ..Model::assemble(definition, source.weights(), &source.context)?
        };
        let graph = &model.usual.graph;
        let output_size = graph.ty(graph.outputs()[0].value).shape[1]
            .as_size()
            .filter(|&size| size > 0)
            .ok_or_else(|| invalid("its answers have no fixed width"))?;
        Ok(Self {
            preprocessor,
            output_size,
            labels: match &config.head {
                Head::Labels(labels) => Some(labels.clone()),
                Head::Embedding(_) => None,
            },
            has_mask: model
                .inputs
                .iter()
                .any(|port| &*port.name == ATTENTION_MASK),
            model,
        })
    }

    /// Sorts the prepared `inputs` by length, and calls `run` for each batch of them. `run` gives a
    /// result for each input, and those come back in the order of `inputs`.
    pub(super) fn map_batches<T>(
        &self,
        inputs: &[Input],
        run: impl Fn(Vec<Input>) -> Result<Vec<T>, Error>,
    ) -> Result<Vec<T>, Error> {
        let mut order: Vec<usize> = (0..inputs.len()).collect();
        order.sort_by_key(|&index| Reverse(inputs[index].tokens()));
        let mut results: Vec<Option<T>> = inputs.iter().map(|_| None).collect();
        let mut rest = &order[..];
        while let Some(&first) = rest.first() {
            let longest = inputs[first].tokens();
            let batch: Vec<Input> = rest
                .iter()
                .take(self.batch_size(longest, rest.len()))
                .map(|&index| inputs[index].clone())
                .take_while(|input| self.has_mask || input.tokens() == longest)
                .collect();
            let (indices, later) = rest.split_at(batch.len());
            for (&index, result) in indices.iter().zip(run(batch)?) {
                results[index] = Some(result);
            }
            rest = later;
        }
        Ok(results.into_iter().flatten().collect())
    }

    /// How many of the `waiting` inputs to run with the longest of them, so that the last batch is
    /// not a small one.
    fn batch_size(&self, longest: usize, waiting: usize) -> usize {
        let tokens = match &self.preprocessor.method {
            Method::Tokenize(_) => longest.max(*allowed_sizes(&self.model, SEQUENCE_AXIS).start()),
            Method::Resize(images) => images.size[0] * images.size[1] / PIXELS_PER_TOKEN,
        };
        let (least, most) = allowed_sizes(&self.model, BATCH_AXIS).into_inner();
        let room = (self.model.context.placement.concurrency() * BATCH_TOKENS / tokens.max(1))
            .min(most)
            .max(least)
            .max(1);
        waiting.div_ceil(waiting.div_ceil(room)).max(least)
    }

    /// One run of the graph, which gives a row for each input.
    pub(super) fn run_batch(&self, batch: &[Input]) -> Result<Vec<Vec<f32>>, Error> {
        let tensors = self.tensors(batch);
        let outputs = self
            .model
            .run(tensors.iter().map(|(name, tensor)| (name, tensor)))?;
        let (_, output) = outputs.tensors().next().expect("the graph has an output");
        let values: Vec<f32> = output.to_vec()?;
        let padded_rows = tensors[0].1.shape()[BATCH_AXIS];
        if values.len() != padded_rows * self.output_size {
            return Err(invalid("it does not give one answer for each input"));
        }
        Ok(values
            .chunks(self.output_size)
            .take(batch.len())
            .map(Vec::from)
            .collect())
    }

    /// The graph's inputs for a run on `input` alone.
    pub(crate) fn sample(&self, input: &Input) -> Result<Vec<(String, Tensor)>, Error> {
        Ok(self.tensors(&[self.preprocessor.prepare(input)?]))
    }

    /// The graph's inputs for `batch`. If the model needs a larger batch, inputs are repeated.
    fn tensors(&self, batch: &[Input]) -> Vec<(String, Tensor)> {
        let count = batch
            .len()
            .max(*allowed_sizes(&self.model, BATCH_AXIS).start());
        let rows: Vec<_> = batch
            .iter()
            .cycle()
            .take(count)
            .filter_map(Input::features)
            .collect();
        let mut length = batch.iter().map(Input::tokens).max().unwrap_or(0);
        if self.has_mask {
            length = length.max(*allowed_sizes(&self.model, SEQUENCE_AXIS).start());
        }
        let mut tensors = Vec::new();
        for port in &self.model.inputs {
            let dtype = self.model.definition.graph.ty(port.value).dtype;
            let tensor = match &self.preprocessor.method {
                Method::Tokenize(_) => collate::tokens(&rows, &port.name, length, dtype),
                Method::Resize(images) => collate::pixels(&rows, images, dtype),
            };
            tensors.push((port.name.to_string(), Tensor(tensor)));
        }
        tensors
    }
}

fn invalid(problem: &str) -> Error {
    Cause::Invalid(TypeError(problem.into())).into()
}

/// The text of the model's `tokenizer.json`, which is empty if it has none.
fn tokenizer(definition: &Definition) -> &str {
    definition
        .metadata
        .get(crate::task_config::TOKENIZER)
        .and_then(serde_json::Value::as_str)
        .unwrap_or_default()
}

/// Fixes the free image axes to `size`, since the best way to convolve depends on it.
fn fix_image_size(
    definition: &mut Definition,
    source: &Model,
    size: [usize; 2],
) -> Result<(), TaskError> {
    let signature = Signature(&source.definition);
    for port in &source.inputs {
        let ty = source.definition.graph.ty(port.value);
        for ((axis, dim), edge) in ty.shape.iter().enumerate().skip(2).zip(size) {
            if !allowed_sizes(source, axis).contains(&edge) {
                let shape = List(&signature.axis_labels(ty)).to_string();
                return Err(TaskError::ImageSize { size, shape });
            }
            if let Some(symbol) = dim.as_symbol() {
                definition
                    .limits
                    .insert(signature.axis_name(symbol).into(), edge..=edge);
            }
        }
    }
    Ok(())
}

/// The sizes that `axis` of the model's first input may have.
fn allowed_sizes(model: &Model, axis: usize) -> RangeInclusive<usize> {
    let dim = model
        .inputs
        .first()
        .and_then(|port| model.definition.graph.ty(port.value).shape.get(axis));
    if let Some(size) = dim.and_then(|dim| dim.as_size()) {
        return size..=size;
    }
    let limit = dim.and_then(|dim| Signature(&model.definition).limit(dim.as_symbol()?));
    limit.cloned().unwrap_or(0..=usize::MAX)
}

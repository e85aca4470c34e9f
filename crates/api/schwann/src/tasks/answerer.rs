//! Runs prepared inputs in batches, through a graph that gives a row of numbers for each.

use std::ops::RangeInclusive;

use schwann_artifact::Definition;
use schwann_checkpoint::graph_inputs::{ATTENTION_MASK, INPUT_IDS};
use schwann_data::task_config::{Modality, TaskConfig};
use schwann_ir::{self as ir, DType, List, Port, TypeError};

use super::input::{Input, Ready};
use super::preparer::{Preparer, Reader};
use super::{Problem, usage};
use crate::error::Cause;
use crate::log::Log;
use crate::signature::Signature;
use crate::{Error, Model, Tensor};

/// The most tokens in a batch, padding included. Products run at full speed on this many rows, and
/// a layer's activations still fit the cache.
const BATCH_TOKENS: usize = 1600;
/// The pixels that count as one token: a patch of a ViT.
const PIXELS_PER_TOKEN: usize = 256;

pub(crate) struct Answerer {
    pub(super) preparer: Preparer,
    /// Shares its packed weights with the model that it was derived from.
    pub model: Model,
    /// The numbers in an answer.
    pub(super) width: usize,
}

impl Answerer {
    pub(super) fn new(source: &Model, usage: &TaskConfig) -> Result<Self, Error> {
        let own = &source.definition;
        let preparer = Preparer::new(
            &usage.modality,
            usage::tokenizer(own),
            *sizes(source, 1).end(),
        )?;
        let graph = usage
            .answering(&own.graph, preparer.prefix_tokens())
            .map_err(Cause::Invalid)?;
        let mut definition = Definition {
            graph,
            axis_names: own.axis_names.clone(),
            limits: own.limits.clone(),
            precision: own.precision.clone(),
            weights: own.weights,
            metadata: Default::default(),
        };
        if let Modality::Images(images) = &usage.modality {
            fix_image_size(&mut definition, source, images.size)?;
        }
        let model = Model {
            run_options: source.run_options,
            ..Model::assemble(definition, source.weights(), &source.context)?
        };
        let graph = &model.usual.graph;
        let width = graph.ty(graph.outputs()[0].value).shape[1]
            .as_size()
            .filter(|&width| width > 0);
        let width = width
            .ok_or_else(|| Cause::Invalid(TypeError("its answers have no fixed width".into())))?;
        Ok(Self {
            preparer,
            model,
            width,
        })
    }

    /// A row for each of `inputs`, in their order.
    pub(super) fn answer(
        &self,
        mut inputs: impl Iterator<Item = Input>,
    ) -> Result<Vec<f32>, Error> {
        let threads = self.model.context.threads();
        // Enough to keep all threads busy and to find texts of like length, yet little memory.
        let at_once = if let Reader::Images(_) = self.preparer.reader {
            32 * threads
        } else {
            8192
        };
        let mut rows = Vec::new();
        let mut truncated = 0;
        loop {
            let some = inputs.by_ref().take(at_once).collect::<Vec<_>>();
            let done = rows.len() / self.width;
            let prepared = self
                .preparer
                .prepare_all(&some, done, &self.model.context)?;
            rows.resize((done + prepared.len()) * self.width, 0.0);
            self.answer_prepared(&prepared, &mut rows[done * self.width..])?;
            // A caller that has prepared an input can see its mark.
            truncated += some
                .iter()
                .zip(&prepared)
                .filter(|(given, own)| own.is_truncated() && !given.is_truncated())
                .count();
            if some.len() < at_once {
                break;
            }
        }
        if truncated > 0 {
            Log::from_environment()?.warn(format!(
                "truncated {truncated} of {} inputs to the model's length limit; `Model::prepare_all` marks which",
                rows.len() / self.width
            ));
        }
        Ok(rows)
    }

    fn answer_prepared(&self, inputs: &[Input], rows: &mut [f32]) -> Result<(), Error> {
        let mut order: Vec<usize> = (0..inputs.len()).collect();
        order.sort_by_key(|&index| std::cmp::Reverse(inputs[index].tokens()));
        let mut rest = &order[..];
        while let [longest, ..] = *rest {
            // Without a mask, padding would change the answer.
            let pads = self
                .model
                .inputs
                .iter()
                .any(|port| &*port.name == ATTENTION_MASK);
            let fits =
                |&&index: &&usize| pads || inputs[index].tokens() == inputs[longest].tokens();
            let count = rest
                .iter()
                .take(self.batch_size(&inputs[longest], rest.len()))
                .take_while(fits)
                .count();
            let batch = rest.split_off(..count).expect("they were counted");

            let tensors = self.tensors(
                &batch
                    .iter()
                    .map(|&index| &inputs[index])
                    .collect::<Vec<_>>(),
            );
            let outputs = self
                .model
                .run(tensors.iter().map(|(name, tensor)| (name, tensor)))?;
            let answers: Vec<f32> = outputs
                .tensors()
                .next()
                .expect("the graph has an output")
                .1
                .to_vec()?;
            if answers.len() != tensors[0].1.shape()[0] * self.width {
                return Err(Cause::Invalid(TypeError(
                    "it does not give one answer for each input".into(),
                ))
                .into());
            }
            for (&index, answer) in batch.iter().zip(answers.chunks(self.width)) {
                rows[index * self.width..][..self.width].copy_from_slice(answer);
            }
        }
        Ok(())
    }

    /// How many of the `waiting` inputs to run with the longest of them, so that the last batch is
    /// not a small one.
    fn batch_size(&self, longest: &Input, waiting: usize) -> usize {
        let tokens = match &self.preparer.reader {
            Reader::Text(_) => longest.tokens().max(*sizes(&self.model, 1).start()),
            Reader::Images(images) => images.size[0] * images.size[1] / PIXELS_PER_TOKEN,
        };
        let (least, most) = sizes(&self.model, 0).into_inner();
        let room = (self.model.context.placement.width() * BATCH_TOKENS / tokens.max(1))
            .min(most)
            .max(least)
            .max(1);
        waiting.div_ceil(waiting.div_ceil(room)).max(least)
    }

    /// The inputs of one run on `input` alone.
    pub(crate) fn sample(&self, input: &Input) -> Result<Vec<(String, Tensor)>, Error> {
        Ok(self.tensors(&[&self.preparer.prepare(input)?]))
    }

    /// The inputs of one run. A model that needs a larger batch gets some of them again.
    fn tensors(&self, batch: &[&Input]) -> Vec<(String, Tensor)> {
        let count = batch.len().max(*sizes(&self.model, 0).start());
        let length = batch.iter().map(|input| input.tokens()).fold(0, usize::max);
        let pads = self
            .model
            .inputs
            .iter()
            .any(|port| &*port.name == ATTENTION_MASK);
        let length = if pads {
            length.max(*sizes(&self.model, 1).start())
        } else {
            length
        };
        let rows = || {
            batch
                .iter()
                .cycle()
                .take(count)
                .filter_map(|input| input.ready())
        };
        let tensor = |port: &Port| {
            let dtype = self.model.definition.graph.ty(port.value).dtype;
            match &self.preparer.reader {
                Reader::Text(_) => {
                    let numbers = rows().flat_map(|row| padded(row, &port.name, length));
                    ir::Tensor::from_ints(dtype, &[count, length], numbers)
                }
                Reader::Images(images) => {
                    let shape = [count, 3, images.size[0], images.size[1]];
                    let mut numbers = Vec::new();
                    for row in rows() {
                        if let Ready::Pixels(picture) = row {
                            picture.write_channels(images, &mut numbers);
                        }
                    }
                    match dtype {
                        DType::F32 => {
                            ir::Tensor::new(&shape, numbers).expect("each image has that size")
                        }
                        _ => ir::Tensor::from_floats(
                            dtype,
                            &shape,
                            numbers.into_iter().map(f64::from),
                        ),
                    }
                }
            }
        };
        self.model
            .inputs
            .iter()
            .map(|port| (port.name.to_string(), Tensor(tensor(port))))
            .collect()
    }
}

/// The best way to convolve depends on the size.
fn fix_image_size(
    definition: &mut Definition,
    source: &Model,
    size: [usize; 2],
) -> Result<(), Problem> {
    let own = &source.definition;
    for ty in source.inputs.iter().map(|port| own.graph.ty(port.value)) {
        for ((axis, dim), edge) in ty.shape.iter().enumerate().skip(2).zip(size) {
            if !sizes(source, axis).contains(&edge) {
                return Err(Problem::ImageSize {
                    size,
                    shape: List(&Signature(own).axis_labels(ty)).to_string(),
                });
            }
            definition.limits.extend(
                dim.as_symbol()
                    .map(|symbol| (Signature(own).axis_name(symbol).into(), edge..=edge)),
            );
        }
    }
    Ok(())
}

/// The row of a text in the input called `name`.
fn padded(row: &Ready, name: &str, length: usize) -> Vec<i128> {
    let mut numbers = match row {
        Ready::Tokens { tokens, .. } if name == ATTENTION_MASK => vec![1; tokens.ids.len()],
        Ready::Tokens { tokens, .. } => if name == INPUT_IDS {
            &tokens.ids
        } else {
            &tokens.types
        }
        .iter()
        .map(|&number| number.into())
        .collect(),
        Ready::Pixels(_) => Vec::new(),
    };
    numbers.resize(length, 0);
    numbers
}

/// What `axis` of the model's first input allows.
fn sizes(model: &Model, axis: usize) -> RangeInclusive<usize> {
    let dim = model
        .inputs
        .first()
        .and_then(|port| model.definition.graph.ty(port.value).shape.get(axis));
    let limit = dim.and_then(|dim| Signature(&model.definition).limit(dim.as_symbol()?));
    dim.and_then(|dim| dim.as_size())
        .map(|size| size..=size)
        .or(limit.cloned())
        .unwrap_or(0..=usize::MAX)
}

//! Splits and joins batches along their first axis, where the graph proves that rows cannot affect
//! each other.

use std::ops::{Range, RangeInclusive};

use schwann_compiler::Separation;
use schwann_ir::{self as ir, Name};
use schwann_runtime::{Control, Limits};

use crate::error::Cause;
use crate::internal::concurrently;
use crate::signature::Signature;
use crate::{Error, Model, Outputs, Tensor, Value};

/// Joining more would gain nothing, and keep the first caller waiting.
const MAX_JOINED: usize = 64;
/// A pipeline fills and drains during one part each, so it takes several for each stage to keep it
/// busy.
const PARTS_PER_STAGE: usize = 4;

/// What the first axis of a model allows.
pub(crate) struct Rows {
    proof: Separation,
    /// Those of one run.
    sizes: RangeInclusive<usize>,
    /// Whether the model was exported for one size, and takes any nevertheless.
    pub is_freed: bool,
}

/// Named tensors that have the same number of rows, at least one.
#[derive(Clone)]
pub(crate) struct Batch(Vec<(Name, ir::Tensor)>);

impl Rows {
    fn of(model: &Model) -> Option<Self> {
        let definition = &model.definition;
        let proof = Separation::prove(&definition.graph, &definition.axis_names)?;
        let axes = || {
            model
                .inputs
                .iter()
                .map(|port| &definition.graph.ty(port.value).shape[0])
        };
        let limits = axes().filter_map(|dim| Signature(definition).limit(dim.as_symbol()?));
        let limited = limits.fold(1..=usize::MAX, |all, own| {
            *all.start().max(own.start())..=*all.end().min(own.end())
        });
        let fixed = axes().find_map(|dim| dim.as_size());
        let sizes = fixed.map_or(limited, |size| size..=size);
        Some(Self {
            proof,
            sizes,
            is_freed: fixed.is_some() && model.run_options.dynamic_batch,
        })
    }

    pub(crate) fn most_joined(&self) -> usize {
        MAX_JOINED.max(*self.sizes.start()).min(*self.sizes.end())
    }
}

impl Model {
    pub(crate) fn joined_rows(&self) -> usize {
        self.rows().map_or(0, Rows::most_joined)
    }

    pub(crate) fn rows(&self) -> Option<&Rows> {
        self.batching.rows.get_or_init(|| Rows::of(self)).as_ref()
    }

    /// `inputs` in the model's order, if they are such as the proof speaks of. If not, a plain run
    /// says what is wrong.
    pub(crate) fn batch_of(&self, inputs: &[(impl AsRef<str>, Value)]) -> Option<Batch> {
        let rows = self.rows().filter(|_| inputs.len() == self.inputs.len())?;
        let tensors = self.inputs.iter().map(|port| {
            match inputs.iter().find(|(name, _)| *name.as_ref() == *port.name) {
                Some((_, Value::Tensor(tensor))) => Some((port.name.clone(), tensor.0.clone())),
                _ => None,
            }
        });
        let batch = Batch(tensors.collect::<Option<_>>()?);
        let shapes: Vec<_> = batch.0.iter().map(|(_, tensor)| tensor.shape()).collect();
        (rows.proof.covers(&shapes) && (rows.is_freed || rows.sizes.contains(&batch.rows())))
            .then_some(batch)
    }

    /// The outputs, if `inputs` need several runs or a filled one, or if several are faster.
    pub(super) fn run_in_parts(
        &self,
        inputs: &[(impl AsRef<str>, Value)],
        limits: Limits,
    ) -> Option<Result<Outputs, Error>> {
        let placement = &self.context.placement;
        if placement.width() == 1 && !self.run_options.dynamic_batch {
            return None;
        }
        let Some(Rows {
            sizes, is_freed, ..
        }) = self.rows()
        else {
            return self.refuse_other_batch(inputs).map(Err);
        };
        let batch = self.batch_of(inputs)?;
        let least = *sizes.start();
        let count = batch.rows();
        let at_once = placement.vacancies().max(1);
        let parts: Vec<Range<usize>> = if *is_freed {
            (0..count)
                .step_by(least)
                .map(|start| start..count.min(start + least))
                .collect()
        } else {
            let wanted = if placement.stages() > 1 && at_once > 1 {
                at_once * PARTS_PER_STAGE
            } else {
                at_once
            };
            let parts = wanted.min(count / least);
            (0..parts)
                .map(|part| part * count / parts..(part + 1) * count / parts)
                .collect()
        };
        let run = |part: &Range<usize>| {
            // Copies of a real row are valid inputs, and by the proof they change no other row.
            let fillers = (part.len()..least).map(|_| batch.take(part.start..part.start + 1));
            let filled = Batch::join(
                [batch.take(part.clone())]
                    .into_iter()
                    .chain(fillers)
                    .collect(),
            );
            let outputs = self.compute(
                filled.into_values(),
                Control {
                    limits,
                    ..Control::default()
                },
            )?;
            Ok::<_, Error>(Batch::from(outputs).take(0..part.len()))
        };
        (parts.len() > 1 || count < least)
            .then(|| Ok(Batch::join(concurrently(&parts, at_once, run)?).into()))
    }

    /// The error for inputs that dynamic batching would have helped.
    fn refuse_other_batch(&self, inputs: &[(impl AsRef<str>, Value)]) -> Option<Error> {
        let port = self
            .inputs
            .first()
            .filter(|_| self.run_options.dynamic_batch)?;
        let (_, Value::Tensor(tensor)) = inputs
            .iter()
            .find(|(name, _)| *name.as_ref() == *port.name)?
        else {
            return None;
        };
        let shape = &self.definition.graph.ty(port.value).shape;
        let found = *tensor.shape().first()?;
        let expected = shape.first()?.as_size()?;
        let is_at_fault = found != expected && tensor.shape().len() == shape.len();
        is_at_fault.then(|| {
            Cause::Inseparable {
                name: port.name.clone(),
                found,
                expected,
            }
            .into()
        })
    }
}

impl Batch {
    pub(crate) fn rows(&self) -> usize {
        self.0[0].1.shape()[0]
    }

    /// Whether the two differ only in their rows.
    pub(crate) fn is_like(&self, other: &Self) -> bool {
        self.0
            .iter()
            .zip(&other.0)
            .all(|((_, a), (_, b))| a.dtype() == b.dtype() && a.shape()[1..] == b.shape()[1..])
    }

    /// It shares their memory.
    pub(crate) fn take(&self, rows: Range<usize>) -> Self {
        self.map(rows.len(), |_, tensor| {
            let width = tensor.bytes().len() / tensor.shape()[0];
            tensor.bytes().slice(rows.start * width..rows.end * width)
        })
    }

    /// The parts are alike, and there is one at least.
    pub(crate) fn join(parts: Vec<Self>) -> Self {
        if let [whole] = &parts[..] {
            return whole.clone();
        }
        let bytes = |place: usize| {
            parts
                .iter()
                .map(|part| &part.0[place].1.bytes()[..])
                .collect::<Vec<_>>()
                .concat()
        };
        parts[0].map(parts.iter().map(Self::rows).sum(), |place, _| {
            bytes(place).into()
        })
    }

    pub(crate) fn into_values(self) -> Vec<(Name, Value)> {
        self.0
            .into_iter()
            .map(|(name, tensor)| (name, Value::Tensor(Tensor(tensor))))
            .collect()
    }

    fn map(&self, rows: usize, bytes: impl Fn(usize, &ir::Tensor) -> bytes::Bytes) -> Self {
        let tensors = self.0.iter().enumerate().map(|(place, (name, like))| {
            let tensor = ir::Tensor::from_bytes(
                like.dtype(),
                &[&[rows], &like.shape()[1..]].concat(),
                bytes(place, like),
            );
            (name.clone(), tensor.expect("it has that many rows"))
        });
        Self(tensors.collect())
    }
}

/// By the proof, all outputs are tensors that follow the first axis.
impl From<Outputs> for Batch {
    fn from(outputs: Outputs) -> Self {
        Self(
            outputs
                .tensors()
                .map(|(name, tensor)| (name.into(), tensor.0.clone()))
                .collect(),
        )
    }
}

impl From<Batch> for Outputs {
    fn from(batch: Batch) -> Self {
        Self(batch.into_values())
    }
}

//! Data parallelism: splits the rows of a batch among replicas and pipeline stages.
//!
//! A run is split only if the compiler proves that rows cannot affect each other.

use std::ops::{Range, RangeInclusive};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use schwann_compiler::BatchIndependence;
use schwann_runtime::{Cancellation, RunControl};

use super::batch::Batch;
use crate::error::Cause;
use crate::signature::Signature;
use crate::{Error, Model, Outputs, Tensor, Value, value};

/// A larger batch of submissions would gain nothing, and keep the first caller waiting.
const MAX_BATCH_ROWS: usize = 64;
/// A pipeline fills and drains during one micro-batch each, so it takes several for each stage to
/// keep it busy.
const MICRO_BATCHES_PER_STAGE: usize = 4;

/// The first axis of a model whose rows are independent.
pub(crate) struct BatchAxis {
    proof: BatchIndependence,
    /// The numbers of rows that one run takes.
    sizes: RangeInclusive<usize>,
    /// Whether the model was exported for one batch size, and takes any through `dynamic_batch`.
    pub is_freed: bool,
}

impl BatchAxis {
    fn of(model: &Model) -> Option<Self> {
        let definition = &model.definition;
        let proof = BatchIndependence::prove(&definition.graph, &definition.axis_names)?;
        let mut fixed = None;
        let mut limited = 1..=usize::MAX;
        for port in &model.inputs {
            let dim = &definition.graph.ty(port.value).shape[0];
            fixed = fixed.or(dim.as_size());
            if let Some(symbol) = dim.as_symbol()
                && let Some(limit) = Signature(definition).limit(symbol)
            {
                limited = *limited.start().max(limit.start())..=*limited.end().min(limit.end());
            }
        }
        Some(Self {
            proof,
            sizes: fixed.map_or(limited, |size| size..=size),
            is_freed: fixed.is_some() && model.run_options.dynamic_batch,
        })
    }
}

impl Model {
    /// The most rows that [`Model::submit`] puts into one run from several submissions. It is 0 if
    /// rows might affect each other, so that each submission runs alone.
    pub fn max_batch_rows(&self) -> usize {
        self.batch_axis().map_or(0, |BatchAxis { sizes, .. }| {
            MAX_BATCH_ROWS.max(*sizes.start()).min(*sizes.end())
        })
    }

    /// Whether running `inputs` in [slices](Tensor::slice_rows), and
    /// [concatenating](Tensor::concat_rows) the outputs, provably gives the outputs of one run.
    pub fn can_split_rows<'a, N: AsRef<str>>(
        &self,
        inputs: impl IntoIterator<Item = (N, &'a Tensor)>,
    ) -> bool {
        let inputs: Vec<_> = value::from_tensors(inputs).collect();
        self.batch_of(&inputs).is_some()
    }

    /// Splits `rows` into parts for the idle replicas and stages, calls `run` for each part on the
    /// model's threads, and gives the results in order. After a failure no more parts are begun.
    ///
    /// [`Model::run`] does this by itself where it can prove that rows are independent. This method
    /// is for a caller that knows better, or whose rows lie along another axis; `run` then slices
    /// the inputs and runs the model.
    ///
    /// Each part has one of `sizes`, except that the last is smaller where no such split exists.
    pub fn split_rows<T: Send, E: Send>(
        &self,
        rows: usize,
        sizes: RangeInclusive<usize>,
        run: impl Fn(Range<usize>) -> Result<T, E> + Sync,
    ) -> Result<Vec<T>, E> {
        self.run_parts(self.plan_split(rows, &sizes), run)
    }

    fn plan_split(&self, rows: usize, sizes: &RangeInclusive<usize>) -> Split {
        let placement = &self.context.placement;
        let threads = placement.vacancies().max(1);
        let wanted = if placement.stages() > 1 && threads > 1 {
            threads * MICRO_BATCHES_PER_STAGE
        } else {
            threads
        };
        Split {
            parts: parts(rows, sizes, wanted),
            threads,
        }
    }

    /// Each part that runs at once gets a thread of its own. Parts are whole runs, which wait for a
    /// replica and use its thread pool, and a pool's caller would spin until the last had ended.
    fn run_parts<T: Send, E: Send>(
        &self,
        split: Split,
        run: impl Fn(Range<usize>) -> Result<T, E> + Sync,
    ) -> Result<Vec<T>, E> {
        let mut results: Vec<_> = split.parts.iter().map(|_| None).collect();
        let has_failed = AtomicBool::new(false);
        let threads = split.threads.min(split.parts.len());
        let slots = Mutex::new(results.iter_mut().zip(split.parts));
        let next_slot = || slots.lock().ok()?.next();
        let work = || {
            while !has_failed.load(Ordering::Relaxed)
                && let Some((slot, part)) = next_slot()
            {
                if slot.insert(run(part)).is_err() {
                    has_failed.store(true, Ordering::Relaxed);
                }
            }
        };
        thread::scope(|scope| {
            for _ in 1..threads {
                // If the system refuses a thread, the others do its share.
                _ = thread::Builder::new().spawn_scoped(scope, work);
            }
            work();
        });
        results.into_iter().flatten().collect()
    }

    pub(crate) fn batch_axis(&self) -> Option<&BatchAxis> {
        self.batching
            .axis
            .get_or_init(|| BatchAxis::of(self))
            .as_ref()
    }

    /// `inputs` in the model's order, if the proof of independence covers them. If it does not, a
    /// plain run says what is wrong with them.
    pub(super) fn batch_of(&self, inputs: &[(impl AsRef<str>, Value)]) -> Option<Batch> {
        let axis = self.batch_axis()?;
        if inputs.len() != self.inputs.len() {
            return None;
        }
        let mut batch = Batch(Vec::new());
        for port in &self.inputs {
            batch
                .0
                .push((port.name.clone(), find_tensor(inputs, &port.name)?.clone()));
        }
        let shapes: Vec<_> = batch.0.iter().map(|(_, tensor)| tensor.shape()).collect();
        let is_covered =
            axis.proof.covers(&shapes) && (axis.is_freed || axis.sizes.contains(&batch.rows()));
        is_covered.then_some(batch)
    }

    /// The outputs, if `inputs` need several runs or a padded one, or if several runs are faster.
    pub(super) fn run_in_parts(
        &self,
        inputs: &[(impl AsRef<str>, Value)],
        cancellation: Cancellation,
    ) -> Option<Result<Outputs, Error>> {
        if self.context.placement.concurrency() == 1 && !self.run_options.dynamic_batch {
            return None;
        }
        let Some(axis) = self.batch_axis() else {
            return self.inseparable_error(inputs).map(Err);
        };
        let batch = self.batch_of(inputs)?;
        let least = *axis.sizes.start();
        let split = self.plan_split(batch.rows(), &axis.sizes);
        if split.parts.len() <= 1 && batch.rows() >= least {
            return None;
        }
        let outputs = self.run_parts(split, |part| {
            let rows = part.len();
            let inputs = batch.slice(part).padded(least).into_values();
            let control = RunControl {
                cancellation,
                ..RunControl::default()
            };
            Ok(Batch::from(self.compute(inputs, control)?).slice(0..rows))
        });
        Some(outputs.map(|parts| Batch::concat(&parts).into()))
    }

    /// The error for a batch size that `dynamic_batch` would allow, if rows were independent.
    fn inseparable_error(&self, inputs: &[(impl AsRef<str>, Value)]) -> Option<Error> {
        if !self.run_options.dynamic_batch {
            return None;
        }
        let port = self.inputs.first()?;
        let tensor = find_tensor(inputs, &port.name)?;
        let shape = &self.definition.graph.ty(port.value).shape;
        let found = *tensor.shape().first()?;
        let expected = shape.first()?.as_size()?;
        if found == expected || tensor.shape().len() != shape.len() {
            return None;
        }
        Some(
            Cause::Inseparable {
                name: port.name.clone(),
                found,
                expected,
            }
            .into(),
        )
    }
}

/// The parts of a batch, and how many of them run at once.
struct Split {
    parts: Vec<Range<usize>>,
    threads: usize,
}

/// Cuts `rows` into about `wanted` even parts whose lengths are among `sizes`. Where there is no
/// such cut, as for most batches of a model with a fixed size, the parts are full but for the last.
fn parts(rows: usize, sizes: &RangeInclusive<usize>, wanted: usize) -> Vec<Range<usize>> {
    let least = (*sizes.start()).max(1);
    let most = (*sizes.end()).max(least);
    let fewest_parts = rows.div_ceil(most);
    let most_parts = rows / least;
    if fewest_parts > most_parts {
        let starts = (0..rows).step_by(most);
        return starts
            .map(|start| start..rows.min(start.saturating_add(most)))
            .collect();
    }
    let count = wanted.clamp(fewest_parts, most_parts);
    (0..count)
        .map(|part| part * rows / count..(part + 1) * rows / count)
        .collect()
}

fn find_tensor<'a>(inputs: &'a [(impl AsRef<str>, Value)], name: &str) -> Option<&'a Tensor> {
    match inputs.iter().find(|(own, _)| own.as_ref() == name)? {
        (_, Value::Tensor(tensor)) => Some(tensor),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_keep_to_the_allowed_sizes() {
        let cases: [(_, _, _, &[usize]); 8] = [
            (9, 1..=usize::MAX, 2, &[4, 5]),
            (1, 0..=usize::MAX, 2, &[1]),
            (0, 0..=8, 2, &[]),
            (7, 3..=8, 4, &[3, 4]),
            (20, 1..=8, 2, &[6, 7, 7]),
            (8, 4..=4, 1, &[4, 4]),
            (9, 4..=4, 2, &[4, 4, 1]),
            (2, 3..=usize::MAX, 2, &[2]),
        ];
        for (rows, sizes, wanted, expected) in cases {
            let lengths: Vec<_> = parts(rows, &sizes, wanted).iter().map(Range::len).collect();
            assert_eq!(lengths, expected, "{rows} rows in sizes {sizes:?}");
        }
    }
}

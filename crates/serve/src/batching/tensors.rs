//! Joins the tensors of several requests along their first axis, where the model is proved to keep them apart.

use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use schwann::{Batching, Description, Model, Tensor, TensorInfo, Value};

use super::queue::Work;
use crate::Failure;

/// Joining more would gain nothing, and keep the first request waiting.
const MAX_ROWS: usize = 64;

pub type Named = Vec<(String, Tensor)>;

pub struct Joining {
    model: Arc<Model>,
    pub description: Description,
    /// Both are absent if requests must run as they are.
    proof: Option<Batching>,
    rows: Option<Rows>,
}

/// The sizes that the first axis may have.
enum Rows {
    Within(RangeInclusive<usize>),
    /// The model was exported for this many.
    Exactly(usize),
}

pub struct Job {
    /// In the model's order, if it has `rows`.
    inputs: Named,
    /// Absent if it must run alone.
    rows: Option<usize>,
}

impl Joining {
    pub fn new(model: Arc<Model>) -> Self {
        let (description, proof) = (model.describe(), model.batching());
        let rows = proof.is_some().then(|| {
            let labels = description.inputs.iter().map(|input| &input.shape[0]);
            let limits = labels.filter_map(|label| description.dims.get(label));
            let [low, high] = limits.fold([1, usize::MAX], |all, own| [all[0].max(own[0]), all[1].min(own[1])]);
            description.inputs[0].shape[0].parse().map_or(Rows::Within(low..=high), Rows::Exactly)
        });
        Self { model, description, proof, rows }
    }

    /// The most rows that are joined; 0 if none are.
    pub fn capacity(&self) -> usize {
        match &self.rows {
            Some(Rows::Within(sizes)) => MAX_ROWS.min(*sizes.end()),
            Some(Rows::Exactly(size)) => *size,
            None => 0,
        }
    }

    /// Whether a request may have any number of rows, whatever the shapes of the inputs say.
    pub fn frees_first_axis(&self) -> bool {
        matches!(self.rows, Some(Rows::Exactly(_)))
    }

    /// Cuts a request into jobs for one run each.
    pub fn jobs(&self, inputs: Named) -> Box<dyn Iterator<Item = Result<Job, Failure>> + Send> {
        let whole = |inputs, rows| Box::new(std::iter::once(Ok(Job { inputs, rows })));
        match (&self.rows, self.regular(&inputs)) {
            (Some(Rows::Within(sizes)), Some((inputs, rows))) if sizes.contains(&rows) => whole(inputs, Some(rows)),
            (&Some(Rows::Exactly(size)), Some((inputs, rows))) => {
                let parts = (0..rows).step_by(size).map(move |start| start..rows.min(start + size));
                Box::new(parts.map(move |part| Ok(Job { rows: Some(part.len()), inputs: take(&inputs, part)? })))
            }
            // If something is wrong with it, the model says what.
            _ => whole(inputs, None),
        }
    }

    /// The inputs in the model's order and their number of rows, if they are such as the proof speaks of.
    fn regular(&self, given: &Named) -> Option<(Named, usize)> {
        let find = |input: &TensorInfo| given.iter().find(|(name, _)| *name == input.name).cloned();
        let inputs: Named = self.description.inputs.iter().map(find).collect::<Option<_>>()?;
        let shapes: Vec<_> = inputs.iter().map(|(_, tensor)| tensor.shape()).collect();
        let rows = (inputs.len() == given.len() && self.proof.as_ref()?.covers(&shapes)).then(|| shapes[0][0])?;
        Some((inputs, rows))
    }

    /// Sequences and absent optionals are left out.
    fn compute(&self, inputs: Named) -> Result<Named, Failure> {
        let outputs = self.model.run_values(inputs.into_iter().map(|(name, tensor)| (name, Value::Tensor(tensor))))?;
        Ok(outputs.tensors().map(|(name, tensor)| (name.into(), tensor.clone())).collect())
    }
}

impl Work for Joining {
    type Job = Job;
    type Answer = Named;

    fn fits(&self, batch: &[Job], next: &Job) -> bool {
        let rows: Option<usize> = batch.iter().chain([next]).map(|job| job.rows).sum();
        let mut pairs = batch[0].inputs.iter().zip(&next.inputs);
        rows.is_some_and(|rows| rows <= self.capacity())
            && pairs.all(|((_, a), (_, b))| a.dtype() == b.dtype() && a.shape()[1..] == b.shape()[1..])
    }

    fn run(&self, batch: &[Job]) -> Result<Vec<Named>, Failure> {
        let mut parts: Vec<&Named> = batch.iter().map(|job| &job.inputs).collect();
        let rows: Vec<usize> = batch.iter().filter_map(|job| job.rows).collect();
        // Copies of a real row are valid inputs, and by the proof they change no other row.
        let filler;
        if let (Some(Rows::Exactly(size)), [_, ..]) = (&self.rows, &rows[..]) {
            filler = take(parts[0], 0..1)?;
            parts.extend(std::iter::repeat_n(&filler, size - rows.iter().sum::<usize>()));
        }
        let outputs = self.compute(join(&parts)?)?;
        if parts.len() == 1 {
            return Ok(vec![outputs]);
        }
        let ranges = rows.iter().scan(0, |end, count| Some(std::mem::replace(end, *end + count)..*end));
        ranges.map(|range| take(&outputs, range)).collect()
    }
}

/// The parts have the same tensors, but for the size of the first axis.
pub fn join(parts: &[&Named]) -> Result<Named, Failure> {
    if let [whole] = parts {
        return Ok(whole.to_vec());
    }
    let joined = parts[0].iter().enumerate().map(|(place, (name, first))| {
        let tensors = || parts.iter().map(|part| &part[place].1);
        let bytes = tensors().map(Tensor::as_bytes).collect::<Vec<_>>().concat();
        Ok((name.clone(), with_rows(first, tensors().map(|tensor| tensor.shape()[0]).sum(), bytes)?))
    });
    joined.collect()
}

fn take(tensors: &Named, rows: Range<usize>) -> Result<Named, Failure> {
    let taken = tensors.iter().map(|(name, tensor)| {
        let width = tensor.as_bytes().len() / tensor.shape()[0];
        Ok((
            name.clone(),
            with_rows(tensor, rows.len(), tensor.as_bytes()[rows.start * width..rows.end * width].into())?,
        ))
    });
    taken.collect()
}

fn with_rows(like: &Tensor, rows: usize, bytes: Vec<u8>) -> Result<Tensor, Failure> {
    Ok(Tensor::from_bytes(like.dtype(), &[&[rows], &like.shape()[1..]].concat(), bytes)?)
}

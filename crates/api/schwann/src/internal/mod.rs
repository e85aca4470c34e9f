//! What the command line, the server and the bindings need beyond the public interface. It may
//! change in any release.

mod concurrently;
mod footprint;
pub mod training;

pub use concurrently::concurrently;
pub use footprint::Footprint;

use crate::{Error, LLM, Model, Pending, Tensor, Value};

/// The most rows that [`Model::submit`] joins into one run; 0 if they might affect each other, so
/// that it joins none.
pub fn joined_rows(model: &Model) -> usize {
    model.joined_rows()
}

/// Whether running `inputs` in parts along their first axis, and joining the outputs, gives those
/// of one run.
pub fn rows_are_independent(model: &Model, inputs: &[(String, Tensor)]) -> bool {
    let inputs: Vec<_> = inputs
        .iter()
        .map(|(name, tensor)| (name, Value::Tensor(tensor.clone())))
        .collect();
    model.batch_of(&inputs).is_some()
}

/// Fails if the artifact of `model` has been overwritten, so that all its runs would.
pub fn check_file(model: &Model) -> Result<(), Error> {
    model.check_file()
}

/// The model that `llm` runs.
pub fn model_of(llm: &LLM) -> &Model {
    &llm.model
}

/// How many submissions shared the run, this one included; 0 until it has given its outputs.
pub fn company(pending: &Pending) -> usize {
    pending.company
}

//! What every compiled model is asked about being a language model. The module `llm` runs one.

use schwann_checkpoint::graph_inputs::{DECODER, ENCODER};
use schwann_compiler::{Format, Precision};
use schwann_runtime::Placed;

use crate::Model;

/// The key of a language model's `ModelConfig` in an artifact's metadata.
pub(crate) const MODEL_CONFIG: &str = "language";

/// The name that profiles give a run of `model` on `inputs`: `prefill`, `decode`, or `run` if it is
/// not a language model.
pub(crate) fn phase(model: &Model, inputs: &[Placed]) -> &'static str {
    let rows = |name: &str| {
        let index = model
            .inputs
            .iter()
            .position(|port| *port.name == *name)
            .filter(|_| !model.state.is_empty())?;
        inputs[index].shape()?.first().copied()
    };
    match rows(DECODER.tokens).zip(rows(DECODER.page_table)) {
        Some((tokens, sequences)) if tokens + rows(ENCODER.tokens).unwrap_or(0) > sequences => {
            "prefill"
        }
        Some(_) => "decode",
        None => "run",
    }
}

/// The precision of a language model whose options ask for none. Quantized weights get `int16`
/// arithmetic, whose error is small beside their own.
pub(crate) fn default_precision(is_quantized: bool) -> Precision {
    let mut precision = Precision::default();
    if is_quantized {
        precision.weighted = Format::Auto;
    }
    precision
}

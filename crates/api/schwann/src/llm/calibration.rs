//! Measures the activations of a language model, to fit its quantization to them.
//!
//! Which channels are large is a trait of the model more than of the text, so a short built-in text
//! finds them. The correlations that error-aware rounding needs take a user's samples.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use schwann_artifact::Definition;
use schwann_compiler::{InputStatistics, QuantizationPlan, WeightFormat};
use schwann_cpu::quantize_weights;
use schwann_ir::{Name, Tensor};
use schwann_llm::{Message, Prompt};
use schwann_runtime::{ExecutionContext, Store};

use super::reader::{Passage, Reader};
use crate::language::default_precision;
use crate::{Error, Model, Samples};

/// Prose, code, and text in several scripts.
const TEXTS: [&str; 3] = [
    include_str!("calibration/prose.txt"),
    include_str!("calibration/code.txt"),
    include_str!("calibration/languages.txt"),
];
/// The messages of a conversation, with `---` between them.
const CONVERSATION: &str = include_str!("calibration/conversation.txt");

/// The plan that stores the `weights` of `definition` in `format`, and the statistics that it needs.
pub(crate) fn calibrate(
    definition: &Definition,
    weights: &BTreeMap<Name, Tensor>,
    format: WeightFormat,
    samples: Option<&Samples>,
    context: &ExecutionContext,
) -> Result<(QuantizationPlan, BTreeMap<Name, InputStatistics>), Error> {
    let plan = QuantizationPlan::calibrated(&definition.graph, format);
    if plan.rotations.is_empty() {
        return Ok((plan, BTreeMap::new()));
    }
    let has_grams = samples.is_some();
    let observed = Definition {
        graph: plan.with_statistics(&definition.graph, has_grams),
        weights: format,
        precision: default_precision(true),
        ..definition.clone()
    };
    let model = Arc::new(stand_in(observed, weights.clone(), context)?);

    let totals = Arc::new(Mutex::new(Vec::new()));
    let shared = totals.clone();
    let reader = Reader::new(&model, move |outputs| {
        let mut totals = shared.lock().unwrap_or_else(PoisonError::into_inner);
        accumulate(&mut totals, outputs.split_off(1));
    })?;
    let mut passages = built_in_passages(&reader);
    if let Some(samples) = samples {
        passages.extend(reader.sample_passages(samples)?.calibration);
    }
    for passage in &passages {
        reader.logits(passage)?;
    }

    let mut totals = totals.lock().unwrap_or_else(PoisonError::into_inner);
    let mut totals = totals.drain(..);
    let mut statistics = BTreeMap::new();
    for (name, rotation) in &plan.rotations {
        let grams = if has_grams {
            rotation.windows().count()
        } else {
            0
        };
        let measured = InputStatistics {
            rows: passages.iter().map(Vec::len).sum(),
            squares: totals.next().expect("the model has run"),
            grams: totals.by_ref().take(grams).collect(),
        };
        statistics.insert(name.clone(), measured);
    }
    Ok((plan, statistics))
}

/// The model with plainly rounded weights, on the CPU. Its activations are close enough, and it
/// needs about the memory that the result will.
fn stand_in(
    mut definition: Definition,
    mut weights: BTreeMap<Name, Tensor>,
    context: &ExecutionContext,
) -> Result<Model, Error> {
    let graph = &definition.graph;
    let plan = QuantizationPlan::plain(graph, definition.weights);
    definition.graph =
        quantize_weights(graph, &mut weights, plan, BTreeMap::new(), context.machine);
    let context = ExecutionContext {
        device: None,
        meter: Default::default(),
        ..context.clone()
    };
    Model::assemble(definition, Store::borrowing(weights), &context)
}

fn accumulate(totals: &mut Vec<Vec<f32>>, outputs: Vec<Tensor>) {
    totals.resize_with(outputs.len(), Vec::new);
    for (total, output) in totals.iter_mut().zip(outputs) {
        total.resize(output.len(), 0.0);
        for (sum, &bytes) in total.iter_mut().zip(output.bytes().as_chunks().0) {
            *sum += f32::from_le_bytes(bytes);
        }
    }
}

/// The built-in texts, or scattered tokens for a model that cannot read them.
fn built_in_passages(reader: &Reader) -> Vec<Passage> {
    const SCATTERED_TOKENS: usize = 512;
    const LARGE_PRIME: usize = 1_000_003;
    let roles = ["user", "assistant"].into_iter().cycle();
    let messages = roles.zip(CONVERSATION.split("---"));
    let chat = messages.map(|(role, text)| Message::new(role, text.trim()));
    let conversation = reader
        .tokenize(Prompt::Chat(chat.collect()))
        .or_else(|_| reader.tokenize(Prompt::Text(CONVERSATION.into())));
    let texts = TEXTS.map(|text| reader.tokenize(Prompt::Text(text.into())));
    let mut passages = Vec::new();
    for tokens in texts.into_iter().chain([conversation]).flatten() {
        passages.extend(reader.passages(&tokens));
    }
    if passages.is_empty() {
        let token = |index: usize| (index * LARGE_PRIME % reader.vocab_size()) as u32;
        passages = reader.passages(&Vec::from_iter((1..=SCATTERED_TOKENS).map(token)));
    }
    passages
}

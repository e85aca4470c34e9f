//! Makes the input tensors of the step graph, which [`schwann_checkpoint::graph_inputs`] describes.

use schwann_checkpoint::PAGE_SIZE;
use schwann_checkpoint::graph_inputs::{DECODER, ENCODER, LOGIT_ROWS, PAGE_COUNT, SequenceInputs};
use schwann_ir::{DType, Tensor};

use super::{Scheduled, Scheduler};

/// The columns of a page table are padded to a multiple of this. Sizes that rarely change let the
/// runtime keep its binding.
const PAGE_TABLE_ALIGNMENT: usize = 4;

/// What the decoder, or the encoder, sees of one sequence in a step.
struct SequenceView<'a> {
    /// The cached tokens, and then those that are new in this step.
    tokens: &'a [u32],
    cached: usize,
    page_table: &'a [usize],
}

impl Scheduler {
    pub(super) fn inputs(&self, batch: &[Scheduled]) -> Vec<(&'static str, Tensor)> {
        let mut decoder = Vec::new();
        let mut encoder = Vec::new();
        let mut logit_rows = Vec::new();
        let mut end = 0;
        for scheduled in batch {
            let sequence = &self.sequences[&scheduled.id];
            decoder.push(SequenceView {
                tokens: &sequence.tokens[..sequence.computed + scheduled.tokens],
                cached: sequence.computed,
                page_table: &sequence.page_table,
            });
            let is_encoded = sequence.computed > 0;
            encoder.push(SequenceView {
                tokens: &sequence.encoder_tokens,
                cached: if is_encoded {
                    sequence.encoder_tokens.len()
                } else {
                    0
                },
                page_table: &sequence.encoder_page_table,
            });
            end += scheduled.tokens as i64;
            logit_rows.extend(end - scheduled.logit_rows as i64..end);
        }

        let mut inputs = pack(&decoder, &DECODER);
        let page_count = Tensor::from_ints(DType::Bool, &[0, self.allocator.capacity()], []);
        inputs.push((LOGIT_ROWS, vector(logit_rows)));
        inputs.push((PAGE_COUNT, page_count));
        if self.model_config.decoder_start.is_some() {
            inputs.extend(pack(&encoder, &ENCODER));
        }
        inputs
    }
}

/// Packs the new tokens of `sequences` along one axis, with the offsets and the page table by which
/// attention finds each sequence.
fn pack(sequences: &[SequenceView], names: &SequenceInputs) -> Vec<(&'static str, Tensor)> {
    let lengths = sequences.iter().map(|sequence| sequence.tokens.len());
    let longest = lengths.max().unwrap_or(0);
    let columns = longest
        .div_ceil(PAGE_SIZE)
        .next_multiple_of(PAGE_TABLE_ALIGNMENT);

    let mut tokens = Vec::new();
    let mut positions = Vec::new();
    let mut slots = Vec::new();
    let mut query_offsets = vec![0];
    let mut key_offsets = vec![0];
    let mut page_table = Vec::new();
    let mut key_count = 0;
    for sequence in sequences {
        for position in sequence.cached..sequence.tokens.len() {
            let page = sequence.page_table[position / PAGE_SIZE];
            tokens.push(sequence.tokens[position].into());
            positions.push(position as i64);
            slots.push((page * PAGE_SIZE + position % PAGE_SIZE) as i64);
        }
        key_count += sequence.tokens.len() as i64;
        query_offsets.push(tokens.len() as i64);
        key_offsets.push(key_count);
        for column in 0..columns {
            page_table.push(
                sequence
                    .page_table
                    .get(column)
                    .map_or(0, |&page| page as i64),
            );
        }
    }
    let page_table =
        Tensor::new(&[sequences.len(), columns], page_table).expect("all rows are padded");
    vec![
        (names.tokens, vector(tokens)),
        (names.positions, vector(positions)),
        (names.slots, vector(slots)),
        (names.query_offsets, vector(query_offsets)),
        (names.key_offsets, vector(key_offsets)),
        (names.page_table, page_table),
    ]
}

fn vector(values: Vec<i64>) -> Tensor {
    Tensor::new(&[values.len()], values).expect("the shape is its length")
}

//! Makes the input tensors of the step graph, which [`schwann_checkpoint::graph_inputs`] describes.

use schwann_checkpoint::PAGE_SIZE;
use schwann_checkpoint::graph_inputs::{DECODER, ENCODER, LOGIT_ROWS, PAGE_COUNT, SequenceInputs};
use schwann_ir::{DType, Tensor};

use super::{Scheduled, Scheduler, padding, scratch_pages};

/// On a CPU, the columns of a page table are padded to a multiple of this. Sizes that rarely change
/// let the runtime keep its binding.
const PAGE_TABLE_ALIGNMENT: usize = 4;

/// What the decoder, or the encoder, sees of one sequence in a step.
struct SequenceView<'a> {
    /// The cached tokens, and then those that are new in this step.
    tokens: &'a [u32],
    cached: usize,
    page_table: &'a [usize],
    /// Whether it only pads the batch. It may then be longer than the model's context.
    is_dummy: bool,
}

impl Scheduler {
    /// The inputs for `batch`, and the number of rows of logits that they ask for.
    pub(super) fn inputs(&self, batch: &[Scheduled]) -> (Vec<(&'static str, Tensor)>, usize) {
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
                is_dummy: false,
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
                is_dummy: false,
            });
            end += scheduled.tokens as i64;
            logit_rows.extend(end - scheduled.logit_rows as i64..end);
        }

        let dummy_lengths = match self.device {
            Some(_) => padding::dummy_lengths(batch.len(), end as usize),
            None => Vec::new(),
        };
        let dummy_tokens = vec![0; dummy_lengths.iter().copied().max().unwrap_or(0)];
        let scratch = vec![self.allocator.capacity(); dummy_tokens.len().div_ceil(PAGE_SIZE)];
        let dummy = |length: usize, cached| SequenceView {
            tokens: &dummy_tokens[..length],
            cached,
            page_table: &scratch,
            is_dummy: true,
        };
        for length in dummy_lengths {
            decoder.push(dummy(length, 0));
            // Cross-attention needs a key, and any will do.
            encoder.push(dummy(1, 1));
        }
        if self.device.is_some() && (1..decoder.len()).contains(&logit_rows.len()) {
            logit_rows.resize(decoder.len(), logit_rows[0]);
        }
        let has_draft = |scheduled: &Scheduled| self.sequences[&scheduled.id].drafted > 0;
        if self.device.is_some() && !logit_rows.is_empty() && batch.iter().any(has_draft) {
            logit_rows.resize(padding::bucket(logit_rows.len()), logit_rows[0]);
        }

        let row_count = logit_rows.len();
        let pages = self.allocator.capacity() + scratch_pages(self.device);
        let mut inputs = pack(&decoder, &DECODER, self.columns(&decoder));
        inputs.push((LOGIT_ROWS, vector(logit_rows)));
        inputs.push((PAGE_COUNT, Tensor::from_ints(DType::Bool, &[0, pages], [])));
        if self.model_config.decoder_start.is_some() {
            inputs.extend(pack(&encoder, &ENCODER, self.columns(&encoder)));
        }
        (inputs, row_count)
    }

    /// The width of the page table of `sequences`.
    fn columns(&self, sequences: &[SequenceView]) -> usize {
        let lengths = sequences.iter().map(|sequence| sequence.tokens.len());
        let pages = lengths.max().unwrap_or(0).div_ceil(PAGE_SIZE);
        match self.device {
            Some(_) => padding::columns(pages),
            None => pages.next_multiple_of(PAGE_TABLE_ALIGNMENT),
        }
    }
}

/// Packs the new tokens of `sequences` along one axis, with the offsets and the page table by which
/// attention finds each sequence.
fn pack(
    sequences: &[SequenceView],
    names: &SequenceInputs,
    columns: usize,
) -> Vec<(&'static str, Tensor)> {
    let mut tokens = Vec::new();
    let mut positions = Vec::new();
    let mut slots = Vec::new();
    let mut query_offsets = vec![0];
    let mut key_offsets = vec![0];
    let mut page_table = Vec::with_capacity(sequences.len() * columns);
    let mut key_count = 0;
    for sequence in sequences {
        for position in sequence.cached..sequence.tokens.len() {
            let page = sequence.page_table[position / PAGE_SIZE];
            tokens.push(sequence.tokens[position].into());
            positions.push(if sequence.is_dummy {
                0
            } else {
                position as i64
            });
            slots.push((page * PAGE_SIZE + position % PAGE_SIZE) as i64);
        }
        key_count += sequence.tokens.len() as i64;
        query_offsets.push(tokens.len() as i64);
        key_offsets.push(key_count);
        let row_end = page_table.len() + columns;
        let pages = sequence.page_table.iter().take(columns);
        page_table.extend(pages.map(|&page| page as i64));
        page_table.resize(row_end, 0);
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

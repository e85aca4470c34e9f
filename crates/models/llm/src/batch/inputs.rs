//! The inputs of a model's graph for one step.

use schwann_checkpoint::PAGE_SIZE;
use schwann_ir::{DType, Tensor};

use super::sequence::Sequence;

/// The next `count` tokens of a sequence, the last `wanted` of which give logits.
pub(super) struct Part<'a> {
    pub sequence: &'a Sequence,
    pub count: usize,
    pub wanted: usize,
}

pub(super) fn inputs(
    parts: &[Part],
    pages: usize,
    has_encoder: bool,
) -> Vec<(&'static str, Tensor)> {
    let new = Tokens::of(parts.iter().map(
        |Part {
             sequence, count, ..
         }| {
            (
                &sequence.tokens[..sequence.read + count],
                sequence.read,
                &sequence.pages[..],
            )
        },
    ));
    let wanted = parts
        .iter()
        .zip(&new.offsets[1..])
        .flat_map(|(part, &end)| end - part.wanted as i64..end)
        .collect();
    let mut inputs = new.named([
        "tokens",
        "positions",
        "slots",
        "query_offsets",
        "key_offsets",
        "page_table",
    ]);
    inputs.extend([
        ("wanted", vector(wanted)),
        ("pages", Tensor::from_ints(DType::Bool, &[0, pages], [])),
    ]);
    if has_encoder {
        let source = Tokens::of(parts.iter().map(|Part { sequence, .. }| {
            (
                &sequence.source[..],
                if sequence.read == 0 {
                    0
                } else {
                    sequence.source.len()
                },
                &sequence.source_pages[..],
            )
        }));
        let names = [
            "source_tokens",
            "source_positions",
            "source_slots",
            "source_offsets",
            "memory_offsets",
            "memory_table",
        ];
        inputs.extend(source.named(names));
    }
    inputs
}

/// The new tokens of several sequences, one after another, and where all their tokens are.
#[derive(Default)]
struct Tokens {
    ids: Vec<i64>,
    positions: Vec<i64>,
    slots: Vec<i64>,
    offsets: Vec<i64>,
    /// Like `offsets`, but counting the earlier tokens too.
    all_offsets: Vec<i64>,
    table: Vec<i64>,
}

impl Tokens {
    /// Each sequence comes as its tokens, the index of the first new one, and its pages.
    fn of<'a>(sequences: impl Iterator<Item = (&'a [u32], usize, &'a [usize])> + Clone) -> Self {
        /// Sizes that rarely change let the runtime keep its binding.
        const WIDTH_STEP: usize = 4;
        let longest = sequences
            .clone()
            .map(|(tokens, ..)| tokens.len())
            .max()
            .unwrap_or(0);
        let width = longest.div_ceil(PAGE_SIZE).next_multiple_of(WIDTH_STEP);
        let mut total = 0;
        let mut all = Self {
            offsets: vec![0],
            all_offsets: vec![0],
            ..Self::default()
        };
        for (tokens, first, pages) in sequences {
            for (position, &id) in tokens.iter().enumerate().skip(first) {
                all.ids.push(id.into());
                all.positions.push(position as i64);
                all.slots
                    .push((pages[position / PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE) as i64);
            }
            total += tokens.len() as i64;
            all.offsets.push(all.ids.len() as i64);
            all.all_offsets.push(total);
            all.table
                .extend((0..width).map(|index| pages.get(index).map_or(0, |&page| page as i64)));
        }
        all
    }

    fn named(self, names: [&'static str; 6]) -> Vec<(&'static str, Tensor)> {
        let rows = self.offsets.len() - 1;
        let table =
            Tensor::new(&[rows, self.table.len() / rows], self.table).expect("the rows are alike");
        let vectors = [
            self.ids,
            self.positions,
            self.slots,
            self.offsets,
            self.all_offsets,
        ]
        .map(vector);
        names
            .into_iter()
            .zip(vectors.into_iter().chain([table]))
            .collect()
    }
}

fn vector(values: Vec<i64>) -> Tensor {
    Tensor::new(&[values.len()], values).expect("the shape is its length")
}

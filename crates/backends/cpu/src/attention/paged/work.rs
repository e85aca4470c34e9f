//! Deals the work of a step to chunks by its cost.
//!
//! The heads of all sequences are laid end to end, each as long as it is costly, and every chunk
//! takes an equal stretch of that line. A head can be cut between blocks of keys if it has few
//! queries, and otherwise between queries. Lengths are known only at run time, so each chunk works
//! out its own stretch.

use std::ops::Range;

use super::{FEW_QUERIES, KEY_BLOCK, MAX_ROWS};
use crate::Split;

/// Costs are counted in products of one row of queries with one key. Fetching a key and its value
/// from memory takes about as long as this many.
const FETCH_COST: u64 = 8;
/// What a row costs besides its products.
const ROW_COST: u64 = 64;
/// Each piece fetches and packs its keys anew, which this many rows pay for.
pub(super) const MIN_ROWS: usize = 48;

/// The tokens of one sequence.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Sequence {
    /// Its queries among those of the step.
    pub queries: Range<usize>,
    pub keys: usize,
    pub is_causal: bool,
}

impl Sequence {
    /// The number of keys that one of its queries sees.
    #[inline(always)]
    pub fn visible_keys(&self, query: usize) -> usize {
        if self.is_causal {
            self.keys.saturating_sub(self.queries.end - 1 - query)
        } else {
            self.keys
        }
    }

    /// The blocks that hold those keys. A query that sees none has one empty block.
    #[inline(always)]
    pub fn visible_blocks(&self, query: usize) -> usize {
        self.visible_keys(query).div_ceil(KEY_BLOCK).max(1)
    }
}

/// Some queries of one KV head, with some blocks of their keys.
#[derive(Debug, PartialEq)]
pub(super) struct Piece {
    pub sequence: usize,
    pub head: usize,
    pub queries: Range<usize>,
    pub blocks: Range<usize>,
    /// Set if the sequence is cut between blocks.
    pub slots: Option<Slots>,
}

/// The spare rows of partial results that a sequence has: one for each query and each block but the
/// first.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Slots {
    first_row: usize,
    first_query: usize,
    per_query: usize,
}

impl Slots {
    #[inline(always)]
    pub fn row(self, query: usize, block: usize) -> usize {
        self.first_row + (query - self.first_query) * self.per_query + block - 1
    }
}

/// What the chunks of a step have in common.
pub(super) struct Dealer {
    /// The KV heads.
    pub heads: usize,
    /// The query heads for each.
    pub group: usize,
    /// The rows of partial results that belong to no query.
    pub spare_rows: Range<usize>,
    pub chunks: usize,
}

impl Dealer {
    /// The pieces of `chunk`. Over all chunks, each query meets each block that it sees once.
    pub fn pieces(&self, sequences: &[Sequence], chunk: usize) -> Vec<Piece> {
        /// A head that is less than this part of a chunk is not worth cutting between blocks.
        const FINEST_PART: u64 = 16;
        let head_cost = |sequence: &Sequence| self.cost(sequence, sequence.queries.len());
        let heads = self.heads as u64;
        let total = heads * sequences.iter().map(head_cost).sum::<u64>();
        let chunk_cost = total.div_ceil(self.chunks as u64);
        let own = chunk as u64 * chunk_cost..(chunk as u64 + 1) * chunk_cost;

        let mut pieces = Vec::new();
        let mut spare_rows = self.spare_rows.clone();
        let mut start = 0;
        for (index, sequence) in sequences.iter().enumerate() {
            if sequence.queries.is_empty() {
                continue;
            }
            let cost = head_cost(sequence);
            let mut slots = None;
            if cost * FINEST_PART > chunk_cost {
                slots = self.take_slots(sequence, &mut spare_rows);
            }
            let first_head = own.start.saturating_sub(start) / cost;
            let end_head = own.end.saturating_sub(start).div_ceil(cost).min(heads);
            for head in first_head..end_head {
                let head_start = start + head * cost;
                let stretch = own.start.saturating_sub(head_start)..own.end - head_start;
                let mut add = |queries, blocks| {
                    pieces.push(Piece {
                        sequence: index,
                        head: head as usize,
                        queries,
                        blocks,
                        slots,
                    });
                };
                if slots.is_some() {
                    self.cut_between_blocks(sequence, stretch, &mut add);
                } else {
                    self.cut_between_queries(sequence, stretch, &mut add);
                }
            }
            start += heads * cost;
        }
        pieces
    }

    /// The cost of the first `count` queries of `sequence`, for one KV head.
    fn cost(&self, sequence: &Sequence, count: usize) -> u64 {
        if count == 0 {
            return 0;
        }
        let first = sequence.queries.start;
        let mean_keys = sequence.visible_keys(first + (count - 1) / 2) as u64;
        let fetching = FETCH_COST * (sequence.keys * count / sequence.queries.len()) as u64;
        (count * self.group) as u64 * (mean_keys + ROW_COST) + fetching
    }

    /// Takes the rows that `sequence` needs to be cut between blocks, if it can be.
    fn take_slots(&self, sequence: &Sequence, spare_rows: &mut Range<usize>) -> Option<Slots> {
        let queries = sequence.queries.len();
        let slots = Slots {
            first_row: spare_rows.start,
            first_query: sequence.queries.start,
            per_query: sequence.keys.saturating_sub(1) / KEY_BLOCK,
        };
        let needed = queries * slots.per_query;
        let is_few = queries <= FEW_QUERIES && queries * self.group <= MAX_ROWS;
        if !is_few || !(1..=spare_rows.len()).contains(&needed) {
            return None;
        }
        spare_rows.start += needed;
        Some(slots)
    }

    /// Adds the blocks that start within a `stretch` of the cost of a head.
    fn cut_between_blocks(
        &self,
        sequence: &Sequence,
        stretch: Range<u64>,
        add: &mut impl FnMut(Range<usize>, Range<usize>),
    ) {
        let cost = self.cost(sequence, sequence.queries.len());
        let block_at = |position: u64| {
            let key = position.min(cost) * sequence.keys as u64 / cost;
            (key as usize).div_ceil(KEY_BLOCK)
        };
        let blocks = block_at(stretch.start)..block_at(stretch.end);
        if !blocks.is_empty() {
            add(sequence.queries.clone(), blocks);
        }
    }

    /// Adds the queries that start within a `stretch` of the cost of a head.
    fn cut_between_queries(
        &self,
        sequence: &Sequence,
        stretch: Range<u64>,
        add: &mut impl FnMut(Range<usize>, Range<usize>),
    ) {
        let len = sequence.queries.len();
        let query_at = |position: u64| {
            let mut cuts = (0..len).step_by(MIN_ROWS.div_ceil(self.group));
            let cut = cuts.find(|&count| self.cost(sequence, count) >= position);
            sequence.queries.start + cut.unwrap_or(len)
        };
        let first = query_at(stretch.start);
        let count = query_at(stretch.end) - first;
        if count == 0 {
            return;
        }
        for part in Split::at_most(count, MAX_ROWS / self.group).ranges() {
            let queries = first + part.start..first + part.end;
            let blocks = sequence.visible_blocks(queries.end - 1);
            add(queries, 0..blocks);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    /// Causal sequences with these numbers of queries and of keys.
    fn sequences(lengths: impl IntoIterator<Item = (usize, usize)>) -> Vec<Sequence> {
        let mut end = 0;
        let sequence = |(queries, keys)| {
            end += queries;
            Sequence {
                queries: end - queries..end,
                keys,
                is_causal: true,
            }
        };
        lengths.into_iter().map(sequence).collect()
    }

    fn dealer(heads: usize, group: usize, chunks: usize) -> Dealer {
        Dealer {
            heads,
            group,
            spare_rows: 1000..1200,
            chunks,
        }
    }

    #[test]
    fn each_query_meets_each_block_once() {
        let lengths = [(1, 4000), (0, 9), (300, 700), (16, 520), (3, 0), (16, 9000)];
        let sequences = sequences(lengths);
        for (heads, group, chunks) in [(1, 1, 1), (2, 7, 8), (3, 40, 64), (8, 4, 500)] {
            let mut met = BTreeSet::new();
            for chunk in 0..chunks {
                for piece in dealer(heads, group, chunks).pieces(&sequences, chunk) {
                    assert!(piece.queries.len() * group <= MAX_ROWS);
                    for query in piece.queries {
                        let visible = sequences[piece.sequence].visible_blocks(query);
                        for block in piece.blocks.start..piece.blocks.end.min(visible) {
                            assert!(met.insert((piece.head, query, block)));
                        }
                    }
                }
            }
            let blocks = |own: &Sequence| -> usize {
                let queries = own.queries.clone();
                queries.map(|query| own.visible_blocks(query)).sum()
            };
            assert_eq!(
                met.len(),
                heads * sequences.iter().map(blocks).sum::<usize>()
            );
        }
    }

    #[test]
    fn one_long_sequence_with_two_kv_heads_fills_many_chunks() {
        let sequences = sequences([(1, 8192)]);
        let has_work = |&chunk: &usize| !dealer(2, 7, 64).pieces(&sequences, chunk).is_empty();
        assert!((0..64).filter(has_work).count() >= 60);
    }

    #[test]
    fn a_prompt_among_decoding_sequences_is_spread_over_the_chunks() {
        let sequences = sequences([(256, 2048)].into_iter().chain([(1, 500); 32]));
        let products = |chunk| -> usize {
            let pieces = dealer(32, 1, 64).pieces(&sequences, chunk).into_iter();
            pieces
                .map(|piece| piece.queries.len() * piece.blocks.len())
                .sum()
        };
        let total: usize = (0..64).map(products).sum();
        assert!((0..64).all(|chunk| products(chunk) < 2 * total / 64));
    }
}

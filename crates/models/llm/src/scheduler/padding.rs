//! Pads the sizes of an engine step on a device to a few buckets. A device prepares each new shape
//! of a run, which takes longer than a whole decode step, and it remembers only so many.

/// Page tables on a device have at least this many columns.
const MIN_COLUMNS: usize = 32;
/// Larger counts of tokens are padded to a multiple of this, since their time grows with the count.
const TOKEN_MULTIPLE: usize = 128;

/// The next of 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on.
pub(super) fn bucket(count: usize) -> usize {
    count.next_multiple_of((count.next_power_of_two() / 4).max(1))
}

/// The columns of a page table whose longest row has `pages`.
pub(super) fn columns(pages: usize) -> usize {
    pages.next_power_of_two().max(MIN_COLUMNS)
}

/// The number of tokens in each of the dummy sequences that pad a batch.
pub(super) fn dummy_lengths(sequences: usize, tokens: usize) -> Vec<usize> {
    let missing =
        |tokens: usize| bucket(tokens).min(tokens.next_multiple_of(TOKEN_MULTIPLE)) - tokens;
    let mut dummies = bucket(sequences) - sequences;
    if dummies == 0 && missing(tokens) > 0 {
        dummies = bucket(sequences + 1) - sequences;
    }
    let mut lengths = vec![1; dummies];
    if let Some(last) = lengths.last_mut() {
        *last += missing(tokens + dummies);
    }
    lengths
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn padded(sequences: usize, tokens: usize) -> [usize; 2] {
        let lengths = dummy_lengths(sequences, tokens);
        assert!(
            lengths
                .iter()
                .all(|length| (1..=TOKEN_MULTIPLE).contains(length))
        );
        [
            sequences + lengths.len(),
            tokens + lengths.iter().sum::<usize>(),
        ]
    }

    #[test]
    fn decode_has_few_shapes_and_one_token_for_each_sequence() {
        let shapes: BTreeSet<_> = (1..=128).map(|count| padded(count, count)).collect();
        let buckets = [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128];
        assert!(shapes.into_iter().eq(buckets.map(|count| [count; 2])));
    }

    #[test]
    fn a_prompt_has_few_shapes() {
        let shapes: BTreeSet<_> = (1..=2048).map(|tokens| padded(1, tokens)).collect();
        assert!(shapes.len() < 60, "{shapes:?}");
        assert_eq!(padded(1, 2048), [1, 2048]);
        assert_eq!(padded(1, 2000), [2, 2048]);
        assert_eq!(padded(5, 45), [6, 48]);
    }
}

//! Lays out temporaries in one block, so that those which are never alive together share memory.

use std::ops::Range;

/// An allocator that only hands out offsets.
#[derive(Default)]
pub struct Arena {
    /// Sorted, and never touching one another.
    gaps: Vec<Range<usize>>,
    /// The size of the block so far.
    pub len: usize,
}

impl Arena {
    /// The offset of `len` free bytes: the tightest gap, or else the end. `None` if the total
    /// overflows.
    pub fn allocate(&mut self, len: usize) -> Option<usize> {
        let fitting = self
            .gaps
            .iter()
            .enumerate()
            .filter(|(_, gap)| gap.len() >= len)
            .min_by_key(|(_, gap)| gap.len());
        if let Some((index, _)) = fitting {
            let start = self.gaps[index].start;
            self.gaps[index].start += len;
            self.gaps.retain(|gap| !gap.is_empty());
            return Some(start);
        }
        let start = self
            .gaps
            .pop_if(|gap| gap.end == self.len)
            .map_or(self.len, |gap| gap.start);
        self.len = start.checked_add(len)?;
        Some(start)
    }

    /// Makes `freed` available again.
    pub fn release(&mut self, mut freed: Range<usize>) {
        if freed.is_empty() {
            return;
        }
        let first = self.gaps.partition_point(|gap| gap.end < freed.start);
        let last = self.gaps.partition_point(|gap| gap.start <= freed.end);
        for gap in self.gaps.drain(first..last) {
            freed = freed.start.min(gap.start)..freed.end.max(gap.end);
        }
        self.gaps.insert(first, freed);
    }
}

/// Offsets for buffers, each with its size and the steps that it lives for, and the size of their
/// block.
///
/// The largest are placed first, each as low as it fits. That takes quadratic time, and wastes less
/// than an [`Arena`], in which a small buffer may split the gap that a large one needs later.
pub(crate) fn pack(buffers: &[(usize, Range<usize>)]) -> (Vec<usize>, usize) {
    let mut order: Vec<usize> = (0..buffers.len()).collect();
    order.sort_by_key(|&index| std::cmp::Reverse(buffers[index].0));
    let mut offsets = vec![0; buffers.len()];
    let mut placed = Vec::<(Range<usize>, &Range<usize>)>::new();
    for index in order {
        let (len, life) = &buffers[index];
        let offset = &mut offsets[index];
        for (taken, _) in placed
            .iter()
            .filter(|(_, other)| other.start < life.end && life.start < other.end)
        {
            if taken.start >= *offset + len {
                break;
            }
            *offset = taken.end.max(*offset);
        }
        placed.insert(
            placed.partition_point(|(taken, _)| taken.start < *offset),
            (*offset..*offset + len, life),
        );
    }
    (
        offsets,
        placed.iter().map(|(taken, _)| taken.end).max().unwrap_or(0),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn live_ranges_never_overlap_and_freed_ones_merge() {
        let mut arena = Arena::default();
        let mut rng = fastrand::Rng::with_seed(1);
        let mut live: Vec<Range<usize>> = Vec::new();
        for _ in 0..2000 {
            if live.len() > 8 || !live.is_empty() && rng.bool() {
                arena.release(live.swap_remove(rng.usize(..live.len())));
                continue;
            }
            let len = rng.usize(1..100);
            let start = arena.allocate(len).unwrap();
            assert!(
                live.iter()
                    .all(|other| other.end <= start || start + len <= other.start)
            );
            live.push(start..start + len);
        }
        for range in live {
            arena.release(range);
        }
        assert_eq!((arena.gaps.len(), arena.gaps[0].len()), (1, arena.len));
        assert!(arena.len < 2000, "memory is reused");
    }

    #[test]
    fn packed_buffers_that_live_together_do_not_overlap() {
        let rng = &mut fastrand::Rng::with_seed(0);
        let mut buffer = |_| {
            let first = rng.usize(..100);
            (rng.usize(1..1000), first..first + rng.usize(1..20))
        };
        let buffers: Vec<_> = (0..200).map(&mut buffer).collect();
        let (offsets, len) = super::pack(&buffers);
        for step in 0..120 {
            let alive = buffers
                .iter()
                .zip(&offsets)
                .filter(|((_, life), _)| life.contains(&step));
            let mut taken: Vec<_> = alive
                .map(|((len, _), &offset)| [offset, offset + len])
                .collect();
            taken.sort_unstable();
            assert!(taken.as_flattened().iter().chain([&len]).is_sorted());
        }
        assert!(len < buffers.iter().map(|(len, _)| len).sum::<usize>() / 4);
    }
}

//! Lays out temporaries in one block, so that those which are never alive together share memory.

use std::ops::Range;

/// An allocator that only hands out offsets.
#[derive(Default)]
pub(crate) struct Arena {
    /// Sorted, and never touching one another.
    gaps: Vec<Range<usize>>,
    /// The size of the block so far.
    pub len: usize,
}

impl Arena {
    /// The offset of `len` free bytes: the tightest gap, or else the end. `None` if the total overflows.
    pub fn allocate(&mut self, len: usize) -> Option<usize> {
        let fitting = self.gaps.iter().enumerate().filter(|(_, gap)| gap.len() >= len).min_by_key(|(_, gap)| gap.len());
        if let Some((index, _)) = fitting {
            let start = self.gaps[index].start;
            self.gaps[index].start += len;
            self.gaps.retain(|gap| !gap.is_empty());
            return Some(start);
        }
        let start = self.gaps.pop_if(|gap| gap.end == self.len).map_or(self.len, |gap| gap.start);
        self.len = start.checked_add(len)?;
        Some(start)
    }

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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn live_ranges_never_overlap_and_freed_ones_merge() {
        let (mut arena, mut rng) = (Arena::default(), fastrand::Rng::with_seed(1));
        let mut live: Vec<Range<usize>> = Vec::new();
        for _ in 0..2000 {
            if live.len() > 8 || !live.is_empty() && rng.bool() {
                arena.release(live.swap_remove(rng.usize(..live.len())));
                continue;
            }
            let len = rng.usize(1..100);
            let start = arena.allocate(len).unwrap();
            assert!(live.iter().all(|other| other.end <= start || start + len <= other.start));
            live.push(start..start + len);
        }
        live.into_iter().for_each(|range| arena.release(range));
        assert_eq!((arena.gaps.len(), arena.gaps[0].len()), (1, arena.len));
        assert!(arena.len < 2000, "memory is reused");
    }
}

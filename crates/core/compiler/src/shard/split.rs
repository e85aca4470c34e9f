//! How the entries of an axis are divided among ranks.

use std::ops::Range;
use std::sync::Arc;

use schwann_ir::Dim;
use schwann_ir::ops::{Group, Slice};

/// An entry that no reader needs.
const NOBODY: u16 = u16::MAX;

/// Each rank has some entries of one axis of a value, in their order.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Split {
    pub axis: usize,
    pub parts: Parts,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Parts {
    /// For each entry, its owner's index in the group. The pattern repeats along the axis.
    Owners(Arc<[u16]>),
    /// [`Group::even_parts`] of any size, for the tokens of a sequence.
    Even,
}

impl Split {
    /// `len` entries in blocks of `block`, of which each of `ranks` gets a contiguous range.
    pub fn in_blocks(axis: usize, len: usize, block: usize, ranks: usize) -> Self {
        let owner = |entry: usize| (entry / block * ranks / (len / block)) as u16;
        Self {
            axis,
            parts: Parts::Owners((0..len).map(owner).collect()),
        }
    }

    pub fn along(&self, axis: usize) -> Self {
        Self {
            axis,
            parts: self.parts.clone(),
        }
    }

    pub fn owners(&self) -> Option<&[u16]> {
        if let Parts::Owners(owners) = &self.parts {
            Some(owners)
        } else {
            None
        }
    }

    /// The owner of each of `len` entries.
    pub fn each_of(&self, len: usize) -> Option<impl Iterator<Item = u16> + Clone> {
        Some(self.owners()?.iter().copied().cycle().take(len))
    }

    /// For each rank, how many entries it has of an axis of `len`.
    pub fn lens(&self, len: &Dim, group: &Group) -> Vec<Dim> {
        let Some(owners) = self.owners() else {
            return group.even_parts(len);
        };
        let repeats = len
            .exact_div(&owners.len().into())
            .expect("the pattern fills its axis");
        let mut counts = vec![0_usize; group.size()];
        for &owner in owners.iter() {
            counts[usize::from(owner)] += 1;
        }
        counts
            .into_iter()
            .map(|count| &repeats * &count.into())
            .collect()
    }

    /// Where this rank's entries begin, if the ranks have contiguous ranges of the `len` entries,
    /// in order.
    pub fn start(&self, len: &Dim, group: &Group) -> Option<Dim> {
        let is_in_order = self
            .owners()
            .is_none_or(|owners| owners.is_sorted() && len.as_size() == Some(owners.len()));
        is_in_order.then(|| {
            self.lens(len, group)[..group.place]
                .iter()
                .fold(Dim::ZERO, |start, len| &start + len)
        })
    }

    /// The ranges of the pattern that the rank at `place` owns.
    pub fn runs(&self, place: usize) -> Vec<Range<usize>> {
        let runs = self
            .owners()
            .unwrap_or_default()
            .chunk_by(PartialEq::eq)
            .scan(0, |start, run| {
                *start += run.len();
                Some((usize::from(run[0]), *start - run.len()..*start))
            });
        runs.filter(|&(owner, _)| owner == place)
            .map(|(_, run)| run)
            .collect()
    }

    /// The same split of the same elements in the shape `to`, if one axis of that shape can express
    /// it.
    pub fn reshaped(&self, from: &[Dim], to: &[Dim]) -> Option<Self> {
        let owners = self.owners()?;
        let inner = Dim::product(&from[self.axis + 1..]);
        // Counted in elements, the owner changes only after multiples of `grain`, and repeats after
        // `period`.
        let grain = owners
            .chunk_by(PartialEq::eq)
            .map(<[_]>::len)
            .fold(0, greatest_common_divisor);
        let step = &inner * &grain.into();
        let period = &inner * &owners.len().into();
        (0..to.len())
            .rev()
            .filter(|&axis| !to[axis].is(1) || owners.len() == grain)
            .find_map(|axis| {
                let own_inner = Dim::product(&to[axis + 1..]);
                let repeats = step.exact_div(&own_inner)?.as_size()?;
                to[axis].exact_div(&period.exact_div(&own_inner)?)?;
                let each = owners
                    .iter()
                    .step_by(grain)
                    .flat_map(|&owner| std::iter::repeat_n(owner, repeats));
                Some(Self {
                    axis,
                    parts: Parts::Owners(each.collect()),
                })
            })
    }

    /// This split of `count` entries, placed at `start` in an axis of `len` whose other entries
    /// nobody owns.
    pub fn within(&self, start: usize, count: usize, len: usize) -> Option<Self> {
        let each = std::iter::repeat_n(NOBODY, start)
            .chain(self.each_of(count)?)
            .chain(std::iter::repeat(NOBODY));
        Some(Self {
            axis: self.axis,
            parts: Parts::Owners(each.take(len).collect()),
        })
    }

    /// How many entries the rank at `place` owns before `slice`, if this split divides the slice as
    /// `inside` does.
    pub fn entries_before(&self, slice: &Slice, inside: &Self, place: usize) -> Option<usize> {
        let start = slice.start.as_size()?;
        let len = slice.len.as_size()?;
        let agrees = self.axis == slice.axis
            && self
                .each_of(start + len)?
                .skip(start)
                .eq(inside.each_of(len)?);
        Some(
            self.each_of(start)?
                .filter(|&owner| usize::from(owner) == place)
                .count(),
        )
        .filter(|_| agrees)
    }

    /// The split that gives each rank what it has in either, if they do not conflict.
    pub fn joined(&self, other: &Self) -> Option<Self> {
        if self == other {
            return Some(self.clone());
        }
        let own = self.owners()?;
        let theirs = other.owners()?;
        let both = |(&a, &b): (&u16, &u16)| (a == b || a.max(b) == NOBODY).then_some(a.min(b));
        let owners = own.iter().zip(theirs).map(both).collect::<Option<_>>()?;
        (self.axis == other.axis && own.len() == theirs.len()).then_some(Self {
            axis: self.axis,
            parts: Parts::Owners(owners),
        })
    }

    /// This split, with each entry that nobody needs given to the owner of the entry before.
    pub fn filled(&self) -> Self {
        let Some(owners) = self.owners().filter(|owners| owners.contains(&NOBODY)) else {
            return self.clone();
        };
        let filled = owners.iter().scan(0, |last, &owner| {
            *last = if owner == NOBODY { *last } else { owner };
            Some(*last)
        });
        Self {
            axis: self.axis,
            parts: Parts::Owners(filled.collect()),
        }
    }
}

fn greatest_common_divisor(a: usize, b: usize) -> usize {
    if b == 0 {
        a
    } else {
        greatest_common_divisor(b, a % b)
    }
}

/// The block sizes in which `len` entries can be dealt out, the best first: those that balance the
/// ranks and leave none empty, and among those the ones that fill a matmul's packed panels.
pub(super) fn blocks(len: usize, ranks: usize) -> Vec<usize> {
    const PANEL: usize = 64;
    let mut blocks: Vec<usize> = (1..=len)
        .filter(|&block| len.is_multiple_of(block))
        .collect();
    // Shards that differ by a few percent count as equal.
    let excess = |block: usize| ((len / block).div_ceil(ranks) * block * ranks - len) * 25 / len;
    blocks.sort_by_key(|&block| {
        (
            excess(block),
            len / block < ranks,
            std::cmp::Reverse(greatest_common_divisor(block, PANEL)),
            block,
        )
    });
    blocks
}

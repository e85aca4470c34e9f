//! Sums gradients over the data-parallel ranks, many in one message.
//!
//! A bucket is sent as soon as it is full, and travels while the gradients of earlier layers are
//! computed.

use std::ops::Range;

use schwann_decompose::axes::merge;
use schwann_decompose::slice::part;
use schwann_ir::ops::{AllGather, Group, ReduceScatter};
use schwann_ir::{Dim, Expr};

use crate::portion::element_count;

/// In a full bucket. More would only start later, and fall out of the last cache between being sent
/// and being read.
const ELEMENTS: usize = 1 << 20;

/// Of `len` elements, those that the rank at `place` among `count` updates under ZeRO-1.
pub(crate) fn piece(len: usize, place: usize, count: usize) -> Range<usize> {
    len * place / count..len * (place + 1) / count
}

fn stretch(x: Expr<'_>, range: Range<usize>) -> Expr<'_> {
    part(
        merge(x, 0..x.rank()),
        0,
        &range.start.into(),
        &range.len().into(),
    )
}

/// That of `x` for the rank at `place` in `group`, as a vector.
pub(crate) fn piece_of<'g>(x: Expr<'g>, place: usize, group: &Group) -> Expr<'g> {
    stretch(x, piece(element_count(&x.ty()), place, group.size()))
}

/// Takes stretches of a vector, one after another.
struct Reader<'g>(Expr<'g>, usize);

impl<'g> Reader<'g> {
    fn take(&mut self, len: usize) -> Expr<'g> {
        self.1 += len;
        stretch(self.0, self.1 - len..self.1)
    }
}

/// Tensors that travel together, each with the place of its parameter.
type Contents<'g> = Vec<(usize, Expr<'g>)>;

pub(crate) struct Buckets<'g> {
    group: Group,
    /// Whether each rank gets only its pieces of the sums.
    scatters: bool,
    filling: Contents<'g>,
    sent: Vec<(Contents<'g>, Expr<'g>)>,
}

impl<'g> Buckets<'g> {
    pub fn new(group: Group, scatters: bool) -> Self {
        Self {
            group,
            scatters,
            filling: Vec::new(),
            sent: Vec::new(),
        }
    }

    pub fn add(&mut self, place: usize, gradient: Expr<'g>) {
        self.filling.push((place, gradient));
        if self
            .filling
            .iter()
            .map(|(_, own)| element_count(&own.ty()))
            .sum::<usize>()
            >= ELEMENTS
        {
            self.send();
        }
    }

    fn send(&mut self) {
        let contents = std::mem::take(&mut self.filling);
        let group = &self.group;
        let Some(builder) = contents.first().map(|(_, first)| first.builder()) else {
            return;
        };
        let sum = if self.scatters {
            let pieces = (0..group.size()).flat_map(|place| {
                contents
                    .iter()
                    .map(move |&(_, own)| piece_of(own, place, group))
            });
            let all = if let [(_, only)] = contents[..] {
                merge(only, 0..only.rank())
            } else {
                builder.concat(&pieces.collect::<Vec<_>>(), 0)
            };
            builder.apply(
                ReduceScatter {
                    group: group.clone(),
                    axis: 0,
                    parts: self.parts(&contents),
                },
                &[all],
            )
        } else {
            builder
                .concat(
                    &contents
                        .iter()
                        .map(|&(_, own)| merge(own, 0..own.rank()))
                        .collect::<Vec<_>>(),
                    0,
                )
                .all_reduce(group)
        };
        self.sent.push((contents, sum));
    }

    /// For each rank, the length of its pieces of `contents`.
    fn parts(&self, contents: &Contents) -> Vec<Dim> {
        let len = |place: usize| {
            contents
                .iter()
                .map(|&(_, own)| self.piece_len(own, place))
                .sum::<usize>()
        };
        (0..self.group.size())
            .map(|place| len(place).into())
            .collect()
    }

    fn piece_len(&self, whole: Expr, place: usize) -> usize {
        piece(element_count(&whole.ty()), place, self.group.size()).len()
    }

    /// Sends what is left, and gives the number of buckets.
    pub fn close(&mut self) -> usize {
        self.send();
        self.sent.len()
    }

    /// The sums of the gradients in one bucket, or this rank's pieces of them.
    pub fn sums(&self, bucket: usize) -> Contents<'g> {
        let (contents, sum) = &self.sent[bucket];
        let mut reader = Reader(*sum, 0);
        let own = |&(place, gradient): &(usize, Expr)| {
            if self.scatters {
                (
                    place,
                    reader.take(self.piece_len(gradient, self.group.place)),
                )
            } else {
                (
                    place,
                    reader
                        .take(element_count(&gradient.ty()))
                        .reshape(&gradient.shape()),
                )
            }
        };
        contents.iter().map(own).collect()
    }

    /// Sends the other ranks the new `pieces` of the parameters in one bucket.
    pub fn share(&self, bucket: usize, pieces: &[Expr<'g>]) -> Expr<'g> {
        let builder = pieces[0].builder();
        let parts = self.parts(&self.sent[bucket].0);
        builder.apply(
            AllGather {
                group: self.group.clone(),
                axis: 0,
                parts,
            },
            &[builder.concat(pieces, 0)],
        )
    }

    /// The whole parameters, from what [`Self::share`] has `gathered`.
    pub fn reassemble(&self, bucket: usize, gathered: Expr<'g>) -> Contents<'g> {
        let contents = &self.sent[bucket].0;
        let mut reader = Reader(gathered, 0);
        if let [(place, only)] = contents[..] {
            return vec![(place, gathered.reshape(&only.shape()))];
        }
        let mut pieces = vec![Vec::new(); contents.len()];
        for place in 0..self.group.size() {
            for (own, &(_, whole)) in pieces.iter_mut().zip(contents) {
                own.push(reader.take(self.piece_len(whole, place)));
            }
        }
        let whole = |(&(place, like), own): (&(usize, Expr), Vec<_>)| {
            (
                place,
                gathered.builder().concat(&own, 0).reshape(&like.shape()),
            )
        };
        contents.iter().zip(pieces).map(whole).collect()
    }
}

//! The part of a tensor that one rank holds.

use std::ops::Range;

use schwann_ir::{Tensor, Type};
use serde::{Deserialize, Serialize};

use super::split::Split;

/// Some elements of a tensor, by their row-major positions. Checkpoints store it, so its fields
/// keep their names.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Share {
    /// The elements of the whole.
    pub count: usize,
    /// Each stretch of this many has the same `runs`.
    period: usize,
    runs: Vec<Range<usize>>,
    /// Of the elements in those, the ones that it has.
    window: Range<usize>,
}

impl Share {
    /// All of `count` elements.
    pub fn whole(count: usize) -> Self {
        Self {
            count,
            period: count,
            runs: std::iter::once(0..count).collect(),
            window: 0..count,
        }
    }

    pub(super) fn of(ty: &Type, split: &Split, place: usize) -> Self {
        let shape = ty.static_shape().expect("a weight has a fixed shape");
        let count = shape.iter().product();
        let inner = shape[split.axis + 1..].iter().product::<usize>();
        let period = inner
            * split
                .owners()
                .expect("a weight is not split by tokens")
                .len();
        let runs: Vec<_> = split
            .runs(place)
            .into_iter()
            .map(|run| run.start * inner..run.end * inner)
            .collect();
        let len = runs.iter().map(Range::len).sum::<usize>() * (count / period.max(1));
        Self {
            count,
            period,
            runs,
            window: 0..len,
        }
    }

    /// Only `part` of its elements.
    #[must_use]
    pub fn narrowed(&self, part: Range<usize>) -> Self {
        Self {
            window: self.window.start + part.start..self.window.start + part.end,
            ..self.clone()
        }
    }

    /// The number of its elements.
    pub fn len(&self) -> usize {
        self.window.len()
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.window.is_empty()
    }

    /// Whether it has all.
    pub fn is_whole(&self) -> bool {
        self.len() == self.count
    }

    /// Whether it makes sense, which one from a file may not.
    pub fn is_sound(&self) -> bool {
        let bounds = self
            .runs
            .iter()
            .flat_map(|run| [run.start, run.end])
            .chain([self.period]);
        bounds.is_sorted()
            && self.count.is_multiple_of(self.period)
            && self.window.start <= self.window.end
            && self.window.end
                <= self.runs.iter().map(Range::len).sum::<usize>()
                    * (self.count / self.period.max(1))
    }

    /// The stretches of the whole that it has, in order, for elements of `size` bytes.
    fn spans(&self, size: usize) -> impl Iterator<Item = Range<usize>> {
        let periods = (0..self.count).step_by(self.period.max(1));
        let runs = periods.flat_map(|start| {
            self.runs
                .iter()
                .map(move |run| start + run.start..start + run.end)
        });
        let clipped = runs.scan(0, move |before, run| {
            let [from, to] = [self.window.start, self.window.end]
                .map(|bound| run.start + bound.saturating_sub(*before).min(run.len()));
            *before += run.len();
            Some(from * size..to * size)
        });
        clipped.filter(|span| !span.is_empty())
    }

    /// Copies its elements out of the `whole`.
    pub fn take(&self, whole: &[u8], mut own: &mut [u8]) {
        for span in self.spans(whole.len() / self.count.max(1)) {
            own.split_off_mut(..span.len())
                .expect("it has the size of the share")
                .copy_from_slice(&whole[span]);
        }
    }

    /// Copies its elements into the `whole`.
    pub fn put(&self, mut own: &[u8], whole: &mut [u8]) {
        for span in self.spans(whole.len() / self.count.max(1)) {
            whole[span.clone()].copy_from_slice(
                own.split_off(..span.len())
                    .expect("it has the size of the share"),
            );
        }
    }

    /// Its elements of `whole`, in `shape`. They are not copied if they follow one another.
    pub fn taken_from(&self, whole: &Tensor, shape: &[usize]) -> Tensor {
        let size = whole.dtype().size();
        let bytes = match &self.spans(size).take(2).collect::<Vec<_>>()[..] {
            [span] => whole.bytes().slice(span.clone()),
            _ => {
                let mut own = vec![0; self.len() * size];
                self.take(whole.bytes(), &mut own);
                own.into()
            }
        };
        Tensor::from_bytes(whole.dtype(), shape, bytes).expect("the shape is that of the share")
    }
}
